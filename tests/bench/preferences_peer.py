"""TRL's side of the benchmark of DPO: DPOTrainer, set for speed.

It has a fused AdamW, no recomputation unless asked, and no padding. It computes the reference in
each step, as nibble does in a first epoch. It writes `tokens` and `seconds` for each step.
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.peer import DTYPES, load_model, make_parser
from compare.preferences.peer import make_trainer
from support.data import read_rows


class StepTimer(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, path: Path, step_tokens: int) -> None:
        self._path = path
        self._step_tokens = step_tokens
        self._start_s = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start_s = time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        line = {"tokens": self._step_tokens, "seconds": time.monotonic() - self._start_s}
        with self._path.open("a") as metrics:
            print(json.dumps(line), file=metrics)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--recompute", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    model = load_model(arguments.model, DTYPES[arguments.precision], arguments.lora_r)
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(
            model,
            arguments.model,
            read_rows(arguments.data),
            scratch,
            per_device_train_batch_size=arguments.batch_size,
            num_train_epochs=1,
            learning_rate=1e-5,
            optim="adamw_torch_fused",
            torch_compile=arguments.compile,
            gradient_checkpointing=arguments.recompute,
        )
        batch = trainer.data_collator(list(trainer.train_dataset.take(arguments.batch_size)))
        assert batch["attention_mask"].all()
        arguments.output.mkdir()
        trainer.add_callback(
            StepTimer(arguments.output / "metrics.jsonl", batch["input_ids"].numel())
        )
        trainer.train()


if __name__ == "__main__":
    main()
