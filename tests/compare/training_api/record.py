"""Stores PyTorch's outcome of every case in expected/, for `make test` and `make test-long`.

PYTHONPATH=tests .venv/peer/bin/python -m compare.training_api.record
"""

import tempfile
from pathlib import Path

from compare.training_api import outcome, peer
from compare.training_api.cases import CASES, CUDA_CASES
from support.program import Nibble


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Nibble(Path(folder)) as nibble:
        for case in (*CASES, *CUDA_CASES):
            model = case.write_model(Path(folder) / case.name)
            exact = peer.run(nibble, case, model)
            rounded = peer.run(nibble, case, model, in_bf16=True) if case in CUDA_CASES else exact
            outcome.store(case, model, exact, outcome.errors(rounded, exact))


if __name__ == "__main__":
    main()
