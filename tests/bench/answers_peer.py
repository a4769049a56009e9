"""transformers' side of the `generate` case: all the prompts as one greedy batch, set for speed.

The weights are NF4's values, held in fp32, which spares it bitsandbytes' decoding at every token.
It writes the answers, and the seconds from their prompts' tokens to theirs.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers

from compare.mathematics import nf4
from support.data import read_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model", "--data"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--max-new-tokens", "--threads"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--cache", choices=("dynamic", "static"), required=True)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = nf4.rounded(module.weight.data)
    chats = [row["messages"] for row in read_rows(arguments.data)]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    settings = {
        "do_sample": False,
        "max_new_tokens": arguments.max_new_tokens,
        "cache_implementation": arguments.cache,
    }
    if arguments.compile:
        model.forward = torch.compile(model.forward, dynamic=False)

    with torch.inference_mode():
        # Whatever is compiled or allocated once is not timed.
        model.generate(**inputs, **settings, max_time=None if arguments.compile else 0)
        start = time.monotonic()
        tokens = model.generate(**inputs, **settings)[:, inputs["input_ids"].shape[1] :]
        seconds = time.monotonic() - start
    answers = tokenizer.batch_decode(
        tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    print(json.dumps({"seconds": seconds, "answers": answers}))


if __name__ == "__main__":
    main()
