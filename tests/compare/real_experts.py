"""`make compare-experts`: a published mixture of experts, from its loss to its merged model.

PYTHONPATH=tests .venv/peer/bin/python -m compare.real_experts
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from compare.mathematics import live, outcome, peer
from support.data import read_rows, write_rows
from support.program import ROOT, Nibble

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Without one, the template writes its own, which is long and has today's date.
SYSTEM = {"role": "system", "content": "Answer briefly."}
QUESTIONS = ("What do rabbits eat?", "What is a lighthouse?")
NEW_TOKEN_COUNT = 24
TRAINING: dict[str, Any] = {
    "epochs": 1,
    "batch_size": 4,
    "micro_batch_tokens": 128,  # two or more in a step, so that both workers have a share
    "learning_rate": 1e-3,
    "warmup_steps": 1,
    "workers": 2,
}


def write_chats(name: str, folder: Path) -> Path:
    rows = read_rows(ROOT / "examples/demo" / name)
    return write_rows(folder / name, ({"messages": [SYSTEM, *row["messages"]]} for row in rows))


def loss_in_transformers(nibble: Nibble, base: Path, data: Path) -> float:
    lines = nibble.run("data", model=base, data=data, json=True).stdout.splitlines()
    loss, _ = peer.evaluate_rows(peer.load_base(base, "none"), [json.loads(x) for x in lines])
    return loss


def answers_in_transformers(folder: Path) -> list[str]:
    model = peer.load_base(folder, "none")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    answers = []
    for question in QUESTIONS:
        chat = [SYSTEM, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        (ids,) = model.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKEN_COUNT)
        answers.append(
            tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        )
    return answers


def answers_in_nibble(nibble: Nibble, **options: Any) -> list[str]:
    options |= {"system": SYSTEM["content"], "max_new_tokens": NEW_TOKEN_COUNT, "device": "cpu"}
    results = [nibble.run("generate", prompt=each, **options) for each in QUESTIONS]
    return [result.stdout.removesuffix("\n") for result in results]


def compare(nibble: Nibble, base: Path, folder: Path) -> dict[str, bool]:
    """Whether each claim holds."""
    held_out = write_chats("held-out.jsonl", folder)

    def held_out_loss(**options: Any) -> float:
        return float(nibble.evaluate(model=base, data=held_out, device="cpu", **options)["loss"])

    ours, theirs = held_out_loss(quant="none"), loss_in_transformers(nibble, base, held_out)
    error = outcome.worst_relative_error([(ours, theirs)])
    print(f"unquantized loss: {ours:.7f}, in transformers {theirs:.7f}, error {live.show(error)}")

    data = write_chats("train.jsonl", folder)
    output = nibble.train(model=base, data=data, device="cpu", **TRAINING)
    before, after = held_out_loss(), held_out_loss(adapter=output.folder)
    print(f"held-out loss in NF4: {before:.3f}, after {len(output.metrics())} steps {after:.3f}")

    merged = folder / "merged"
    nibble.run("merge", adapter=output.folder, output=merged)
    answers = {
        "transformers": answers_in_transformers(merged),
        "merged": answers_in_nibble(nibble, model=merged, quant="none"),
        "adapter": answers_in_nibble(nibble, adapter=output.folder),
    }
    print(json.dumps(answers, indent=2))
    return {
        "the unquantized loss is that of transformers": error <= outcome.TOLERANCES["eval_loss"],
        "both workers had a share": max(output.column("workers")) == TRAINING["workers"],
        "the held-out loss fell by over a fifth": after < 0.8 * before,
        "the merged model answers alike in both": answers["merged"] == answers["transformers"],
        "it answers as the base with the adapter": answers["adapter"] == answers["transformers"],
    }


def main() -> None:
    files = ["*.json", "model.safetensors"]
    base = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=files))
    with tempfile.TemporaryDirectory() as path, Nibble(Path(path), live.TIME_LIMIT_S) as nibble:
        claims = compare(nibble, base, Path(path))
    if failures := [claim for claim, holds in claims.items() if not holds]:
        sys.exit("Not so: " + "; ".join(failures))


if __name__ == "__main__":
    main()
