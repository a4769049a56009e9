"""The Python stack's side of the benchmark, set for speed.

A bare loop in place of Trainer, fused attention and AdamW, no padding, logits only for targets, no
key-value cache and no recomputation. In bf16 the adapter and the optimizer are bf16 too, which
spares it casts. Experts take grouped_mm, its fastest way on a CPU, and stay unquantized, as
bitsandbytes has no form for them. It writes `tokens` and `seconds` for each step, as nibble does.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import bitsandbytes
import peft
import torch
import transformers

from support.data import IGNORED, Row, read_rows

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Enough to make up for dequantizing the weights. Packed examples go through a mask of this many
# squared, which attention computes in full.
STACKED_TOKENS, PACKED_TOKENS = 1024, 512

Inputs = dict[str, torch.Tensor]


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    for name in ("--model", "--data", "--output"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--lora-r", "--batch-size", "--threads"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--precision", choices=DTYPES, required=True)
    parser.add_argument("--compile", action="store_true")
    return parser


def load_model(folder: Path, dtype: torch.dtype, rank: int) -> Any:
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map="cpu", quantization_config=nf4
    )
    if any(name.endswith(".experts") for name, _ in base.named_modules()):
        base.set_experts_implementation("grouped_mm")
    # nibble's all-linear. In some families, PEFT's would take in routers and experts.
    targets = {
        name.rpartition(".")[2]
        for name, module in base.named_modules()
        if isinstance(module, bitsandbytes.nn.Linear4bit)
    }
    lora = peft.LoraConfig(r=rank, lora_alpha=32, target_modules=sorted(targets))
    return peft.get_peft_model(base, lora, autocast_adapter_dtype=False).train()


def inputs_of(lines: list[list[Row]]) -> Inputs:
    """For one pass, over lines of one length. A line's examples lie end to end."""
    ids = torch.tensor([[token for row in line for token in row["input_ids"]] for line in lines])
    next_labels = torch.tensor(
        [[label for row in line for label in (*row["labels"][1:], IGNORED)] for line in lines]
    )
    kept = (next_labels != IGNORED).any(dim=0).nonzero().flatten()
    labels = next_labels[:, kept].contiguous()
    inputs = {"input_ids": ids, "logits_to_keep": kept, "labels": labels, "shift_labels": labels}
    if len(lines[0]) > 1:
        inputs["position_ids"] = torch.cat([torch.arange(len(r["labels"])) for r in lines[0]])[None]
    return inputs


def passes_of(rows: list[Row]) -> list[Inputs]:
    """Examples of one length are stacked, which needs no mask. Others are packed, longest first."""
    lengths = {len(row["labels"]) for row in rows}
    if len(lengths) == 1:
        count = max(STACKED_TOKENS // lengths.pop(), 1)
        starts = range(0, len(rows), count)
        return [inputs_of([[row] for row in rows[at : at + count]]) for at in starts]
    lines: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: -len(row["labels"])):
        for line in lines:
            if sum(len(other["labels"]) for other in (*line, row)) <= PACKED_TOKENS:
                line.append(row)
                break
        else:
            lines.append([row])
    return [inputs_of([line]) for line in lines]


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    torch.set_num_threads(arguments.threads)
    model = load_model(arguments.model, DTYPES[arguments.precision], arguments.lora_r)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=2e-4, weight_decay=0, fused=True)
    rows, size = read_rows(arguments.data), arguments.batch_size
    steps = [passes_of(rows[at : at + size]) for at in range(0, len(rows), size)]

    def run(passes: list[Inputs]) -> None:
        count = torch.stack([(inputs["labels"] != IGNORED).sum() for inputs in passes]).sum()
        for inputs in passes:
            model(**inputs, num_items_in_batch=count, use_cache=False).loss.backward()

    if arguments.compile:
        every_pass = [inputs for passes in steps for inputs in passes]
        is_uneven = len({inputs["input_ids"].shape for inputs in every_pass}) > 1
        model = torch.compile(model, dynamic=is_uneven or None)
        # A packed pass and a plain one each have a graph, and neither may be made in a timed step.
        by_kind = {len(inputs): inputs for inputs in every_pass}
        if len(by_kind) > 1:
            run(list(by_kind.values()))
            optimizer.zero_grad()

    arguments.output.mkdir()
    with (arguments.output / "metrics.jsonl").open("w") as metrics:
        for passes in steps:
            start = time.monotonic()
            run(passes)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            token_count = sum(inputs["input_ids"].numel() for inputs in passes)
            line = {"tokens": token_count, "seconds": time.monotonic() - start}
            print(json.dumps(line), file=metrics, flush=True)


if __name__ == "__main__":
    main()
