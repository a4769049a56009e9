"""`make compare`: runs every case and a real model with both trainers, and prints the errors."""

import json
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import tokenizers

from compare.mathematics import ours, outcome, peer
from compare.mathematics.cases import CASES, DENSE_CASES, Case, Job, Settings
from support.adapters import Adapter
from support.checkpoints import Checkpoint, tiny_config
from support.data import masked_row, read_rows, write_rows
from support.program import ROOT, Nibble
from support.tokenizer import write as write_tokenizer

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIME_LIMIT_S = 900
TOLERANCES = {**outcome.TOLERANCES, "in_peft": outcome.TOLERANCES["eval_loss"]}


def real_job(folder: Path) -> Job:
    """The start of the demo's data, at nibble's default rank and learning rate."""
    files = ["*.json", "model.safetensors"]
    model = Path(huggingface_hub.snapshot_download(REAL_MODEL, allow_patterns=files))
    config = json.loads((model / "config.json").read_text())
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))

    rows = []
    for row in read_rows(ROOT / "examples/demo/train.jsonl")[:18]:
        question, answer = (message["content"] for message in row["messages"])
        texts = (f"Question: {question}\nAnswer:", f" {answer}")
        prompt, completion = (tokenizer.encode(text).ids for text in texts)
        rows.append(masked_row([*prompt, *completion, config["eos_token_id"]], len(prompt)))
    return Job(
        model=model,
        adapter=Adapter(rank=16, alpha=32, b_deviation=0.005).write(folder / "adapter", config),
        data=write_rows(folder / "data.jsonl", rows),
        settings=Settings(epochs=1, micro_batch_tokens=96, learning_rate=2e-4, warmup_steps=1),
        prompt="Question: Why is the sky blue?\nAnswer:",
        new_token_count=24,
    )


def resaved_job(folder: Path) -> Job:
    """On a checkpoint that transformers and bitsandbytes wrote, in bf16 storage and many files."""
    job = Case("resaved", Checkpoint(tiny_config(intermediate_size=320))).write(folder)
    peer.save_as_nf4(job.model, folder / "nf4")
    write_tokenizer(folder / "nf4")
    return replace(job, model=folder / "nf4")


def jobs(scratch: Path, cases: Iterable[Case] = DENSE_CASES) -> Iterator[tuple[str, Job]]:
    for case in cases:
        yield case.name, case.write(scratch / case.name)
    yield "saved-by-bnb", resaved_job(scratch / "resaved")
    yield "SmolLM2-135M", real_job(scratch / "real")


def error_in_peft(nibble: Nibble, job: Job, adapter: Path) -> float:
    """Between the losses that nibble and PEFT find for an adapter that nibble wrote."""
    report = nibble.evaluate(
        model=job.model, quant=job.settings.quant, adapter=adapter, data=job.data, device="cpu"
    )
    loss, _ = peer.evaluate(peer.load_model(job, adapter), job)
    return outcome.worst_relative_error([(report["loss"], loss)])


def print_row(name: str, cells: list[str]) -> None:
    columns = [cell.rjust(max(len(kind), 8)) for kind, cell in zip(TOLERANCES, cells, strict=True)]
    print(name.ljust(20), *columns, flush=True)


def show(error: float) -> str:
    return f"{error:.1e}" if error else "0"


def main() -> None:
    failures = []
    print_row("relative error", list(TOLERANCES))
    with tempfile.TemporaryDirectory() as folder, Nibble(Path(folder), TIME_LIMIT_S) as nibble:
        for name, job in jobs(Path(folder), CASES):
            output = Path(folder) / f"{name}-output"
            errors = outcome.errors(ours.run(nibble, job, output), peer.run(job))
            errors["in_peft"] = error_in_peft(nibble, job, output)
            print_row(name, [show(errors[kind]) for kind in TOLERANCES])
            failures += [f"{kind} of {name}" for kind in outcome.past_tolerance(errors, TOLERANCES)]
    print_row("tolerance", [show(tolerance) for tolerance in TOLERANCES.values()])
    if failures:
        sys.exit("Past the tolerance: " + ", ".join(failures))


if __name__ == "__main__":
    main()
