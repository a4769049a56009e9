"""The Python stack's side of the benchmark, set for speed.

A bare loop in place of Trainer, fused attention and AdamW, no attention mask, no key-value cache
and no recomputation. It writes `tokens` and `seconds` for each step, as nibble does.
"""

import argparse
import json
import time
from pathlib import Path

import peft
import torch

from compare.mathematics.peer import load_base
from support.data import read_rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model", "--data", "--output"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--lora-r", "--batch-size", "--threads"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    lora = peft.LoraConfig(r=arguments.lora_r, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(load_base(arguments.model, "nf4"), lora).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=2e-4, weight_decay=0, fused=True)
    if arguments.compile:
        model = torch.compile(model)
    rows = torch.tensor([row["input_ids"] for row in read_rows(arguments.data)])

    arguments.output.mkdir()
    with (arguments.output / "metrics.jsonl").open("w") as metrics:
        for batch in rows.split(arguments.batch_size):
            start = time.monotonic()
            model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            line = {"tokens": batch.numel(), "seconds": time.monotonic() - start}
            print(json.dumps(line), file=metrics, flush=True)


if __name__ == "__main__":
    main()
