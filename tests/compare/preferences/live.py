"""`make compare`: DPO on a real model with nibble and with TRL, and the tokens of real pairs."""

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import huggingface_hub

from compare.mathematics.outcome import past_tolerance
from compare.preferences import cases, outcome, peer
from compare.preferences.cases import Job, Settings
from support.data import Row, read_rows, write_rows
from support.program import ROOT, Nibble, Output

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA_SETS = ROOT.parent / "shared/models/datasets"
TIME_LIMIT_S = 900
NO_CUT = 1 << 16
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}

SETTINGS = Settings(
    quant="none", max_length=96, batch_size=2, micro_batch_tokens=200, learning_rate=2e-5
)
LOSSES = {
    "sigmoid": SETTINGS,
    "ipo": replace(SETTINGS, dpo_loss="ipo"),
    "hinge with sft": replace(SETTINGS, dpo_loss="hinge", sft_weight=0.2),
}


def demo_pairs(count: int) -> list[Row]:
    """The demo's questions, each with its own answer and that of the next."""
    chats = [row["messages"] for row in read_rows(ROOT / "examples/demo/train.jsonl")]
    return [
        {"prompt": chats[i][:1], "chosen": chats[i][1:], "rejected": chats[i + 1][1:]}
        for i in range(count)
    ]


def as_trl_takes_it(row: Row) -> Row:
    """One of LlamaFactory's rows, with an Alpaca input joined as nibble joins it."""
    if "conversations" in row:
        sides = {
            "prompt": row["conversations"],
            "chosen": [row["chosen"]],
            "rejected": [row["rejected"]],
        }
        return {
            side: [{"role": ROLES[m["from"]], "content": m["value"]} for m in messages]
            for side, messages in sides.items()
        }
    question = "\n\n".join(filter(None, (row["instruction"], row["input"])))
    return {
        "prompt": [{"role": "user", "content": question}],
        **{side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")},
    }


def token_sets(scratch: Path) -> Iterator[tuple[str, Path, list[Row]]]:
    """A name, the file for nibble, and the same rows for TRL."""
    for name, row in cases.rows_for("plain").items():
        if "tool" not in name:  # the model's template has no place for them
            yield name, write_rows(scratch / f"{name}.jsonl", [row]), [row]
    if not DATA_SETS.is_dir():
        print(f"Skipping the real data sets, as {DATA_SETS} is absent.")
    for path in sorted(DATA_SETS.glob("preference-*.json")):
        yield path.name, path, [as_trl_takes_it(row) for row in json.loads(path.read_text())]


def compare_tokens(nibble: Nibble, model: Path, scratch: Path) -> Iterator[str]:
    """Yields the names of the sets that differ. nibble refuses equal answers, which TRL trains."""
    for name, path, rows in token_sets(scratch):
        good_rows = [row for row in rows if row["chosen"] != row["rejected"]]
        ours = outcome.examples_of(
            nibble, model=model, data=path, max_length=NO_CUT, skip_bad_rows=True
        )
        is_same = ours == peer.examples_of(model, good_rows, NO_CUT)
        print(f"{name:28}{len(good_rows):4} pairs: {'same' if is_same else 'other'} ids and masks")
        if not is_same:
            yield f"tokens of {name}"


def compare_steps(nibble: Nibble, model: Path, scratch: Path) -> Iterator[str]:
    """Yields what is past its tolerance."""
    pairs = demo_pairs(6)
    data = write_rows(scratch / "data.jsonl", pairs[:4])
    held_out = write_rows(scratch / "held-out.jsonl", pairs[4:])
    print(f"\n{'error':16}", *(f"{kind:>16}" for kind in outcome.REAL_TOLERANCES))
    for name, settings in LOSSES.items():
        job = Job(model, None, data, held_out, settings)
        errors = outcome.errors(Output(outcome.train(nibble, job)).metrics(), peer.run(nibble, job))
        print(f"{name:16}", *(f"{errors[k]:16.1e}" for k in outcome.REAL_TOLERANCES), flush=True)
        yield from (f"{kind} of {name}" for kind in past_tolerance(errors, outcome.REAL_TOLERANCES))
    print(f"{'tolerance':16}", *(f"{most:16.1e}" for most in outcome.REAL_TOLERANCES.values()))


def main() -> None:
    files = ["*.json", "model.safetensors"]
    model = Path(huggingface_hub.snapshot_download(REAL_MODEL, allow_patterns=files))
    with tempfile.TemporaryDirectory() as folder, Nibble(Path(folder), TIME_LIMIT_S) as nibble:
        failures = [
            *compare_tokens(nibble, model, Path(folder)),
            *compare_steps(nibble, model, Path(folder)),
        ]
    if failures:
        sys.exit("Unlike TRL: " + ", ".join(failures))


if __name__ == "__main__":
    main()
