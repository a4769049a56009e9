"""The Python stack's side of the benchmark, set for speed.

A bare loop in place of Trainer, fused attention and AdamW, no attention mask, no key-value cache
and no recomputation. In bf16 the adapter and the optimizer are bf16 too, which spares it casts.
Experts take grouped_mm, its fastest way on a CPU, and stay unquantized, as bitsandbytes has no
form for them. It writes `tokens` and `seconds` for each step, as nibble does.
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

from support.data import read_rows

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model", "--data", "--output"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--lora-r", "--batch-size", "--threads"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--precision", choices=DTYPES, required=True)
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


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


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    model = load_model(arguments.model, DTYPES[arguments.precision], arguments.lora_r)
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
