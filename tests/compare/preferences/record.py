"""Stores TRL's outcome of every case, and its tokens of every row, in expected/ for `make test`.

PYTHONPATH=tests .venv/peer/bin/python -m compare.preferences.record
"""

import tempfile
from pathlib import Path

from compare.preferences import cases, outcome, peer
from support.data import write_rows
from support.program import Nibble


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Nibble(Path(folder)) as nibble:
        for case in cases.CASES:
            job = case.write(Path(folder) / case.name)
            outcome.store(case.name, job, peer.run(nibble, job))
        lines = []
        for template in cases.TEMPLATES:
            model = cases.write_tokenizer(Path(folder) / template, template)
            for name, row in cases.rows_for(template).items():
                examples = peer.examples_of(model, [row], cases.MAX_LENGTH)
                lines.append({"template": template, "name": name, "examples": examples})
        write_rows(cases.EXPECTED / "rows.jsonl", lines)


if __name__ == "__main__":
    main()
