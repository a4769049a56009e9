"""`make compare`: DoRA, a LoRA on the head and new tokens, with PEFT and transformers as judges.

Adapters that either side has made from scratch go to the other, and merged models to transformers.
Then the real SmolLM2 learns a template whose two tokens are brand-new.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import peft
import torch
import transformers

from compare import layouts
from compare.mathematics import live, outcome, peer
from compare.mathematics.cases import KIND_CASES
from support import chats, token_files, tokenizer
from support.checkpoints import Checkpoint, tiny_config
from support.data import read_rows, token_rows, write_rows
from support.multimodal import multimodal
from support.program import ROOT, Nibble

LOSS, ROUNDED_LOSS = outcome.TOLERANCES["eval_loss"], outcome.BF16_TOLERANCES["eval_loss"]
NEW_TOKENS = [f"<new {index}>" for index in range(5)]  # two more than there are spare rows
GROWN_SIZE = tokenizer.TOKEN_COUNT + len(NEW_TOKENS)
CONFIGS = {
    "untied": tiny_config(),
    "tied": tiny_config(tie_word_embeddings=True),
    "multimodal": multimodal(tiny_config("gemma3")),
    "multimodal, untied": multimodal(tiny_config("ministral3"), tie_word_embeddings=False),
}
# Each with the option of nibble's, and that of PEFT's.
KINDS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "dora, head": (
        {"dora": True, "target_modules": "all-linear,lm_head"},
        {"use_dora": True, "target_modules": r"(?!.*vision).*(v_proj|down_proj|lm_head)"},
    ),
    "dora, new tokens": (
        {"dora": True, "add_tokens": ",".join(NEW_TOKENS), "train_tokens": "he"},
        {"use_dora": True, "target_modules": r"(?!.*vision).*v_proj"},
    ),
}

failures: list[str] = []


def judge(name: str, actual: float, expected: float, tolerance: float) -> None:
    error = outcome.worst_relative_error([(actual, expected)])
    print(f"{name:58} {live.show(error):>8} of {tolerance:.0e}", flush=True)
    if not error <= tolerance:
        failures.append(name)


def loss_in(model: Any, data: Path) -> float:
    return peer.evaluate_rows(model, read_rows(data))[0]


def check_merged_cases(nibble: Nibble, folder: Path) -> None:
    for case in KIND_CASES:
        job = case.write(folder / case.name)
        merged = folder / case.name / "merged"
        nibble.run(
            "merge", model=job.model, adapter=job.adapter, quant=job.settings.quant, output=merged
        )
        expected = outcome.load(case.name, job).adapted.loss
        judge(
            f"{case.name}: merged", loss_in(layouts.load(merged), job.data), expected, ROUNDED_LOSS
        )


def check_ours_in_peft(
    nibble: Nibble, name: str, job: dict[str, Any], options: dict[str, Any]
) -> None:
    output = nibble.train(**job, **options, learning_rate=1e-2, batch_size=4).folder
    base = peer.load_base(job["model"], "none")
    if "add_tokens" in options:
        saved = transformers.AutoTokenizer.from_pretrained(output)
        assert saved.convert_tokens_to_ids(NEW_TOKENS) == list(
            range(tokenizer.TOKEN_COUNT, GROWN_SIZE)
        )
        base.resize_token_embeddings(len(saved))
    ours = nibble.evaluate(adapter=output, data=job["data"])["loss"]
    judge(
        f"{name}: ours in PEFT",
        loss_in(peft.PeftModel.from_pretrained(base, output), job["data"]),
        ours,
        LOSS,
    )


def check_pefts_here(
    nibble: Nibble, name: str, job: dict[str, Any], options: dict[str, Any], grows: bool
) -> None:
    """PEFT saves whole copies of the tables that it has adapted or resized."""
    base = peer.load_base(job["model"], "none")
    if grows:
        base.resize_token_embeddings(GROWN_SIZE)
        ids = [3, *range(tokenizer.TOKEN_COUNT, GROWN_SIZE)]
        options = options | {"trainable_token_indices": {"embed_tokens": ids, "lm_head": ids}}
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    with tempfile.TemporaryDirectory() as adapter:
        model.save_pretrained(adapter)
        ours = nibble.evaluate(**job, adapter=adapter)["loss"]
    judge(f"{name}: PEFT's in nibble", ours, loss_in(model, job["data"]), LOSS)


def check_both_ways(nibble: Nibble, folder: Path) -> None:
    torch.manual_seed(0)
    for config_name, config in CONFIGS.items():
        model = Checkpoint(config).write(folder / config_name)
        for kind, (ours, theirs) in KINDS.items():
            grows = "add_tokens" in ours
            rows = token_rows(16, vocab_size=GROWN_SIZE if grows else tokenizer.TOKEN_COUNT)
            job = {"model": model, "data": write_rows(folder / "data.jsonl", rows), "quant": "none"}
            check_ours_in_peft(nibble, f"{config_name}, {kind}", job, ours)
            check_pefts_here(nibble, f"{config_name}, {kind}", job, theirs, grows)


def check_special_tokens(nibble: Nibble, folder: Path) -> None:
    """Adding tokens gives the config a decoder, beside which the older map is not read."""
    model, merged = Checkpoint(CONFIGS["tied"]).write(folder / "map"), folder / "map-merged"
    token_files.write(model, token_files.OVERRULED_CONFIG)
    data = write_rows(folder / "data.jsonl", token_rows(4))
    output = nibble.train(model=model, data=data, add_tokens="<a>", max_steps=1).folder
    nibble.run("merge", adapter=output, output=merged)
    for name, saved in {"base": model, "adapter": output, "merged model": merged}.items():
        reader = transformers.AutoTokenizer.from_pretrained(saved)
        found = {key: getattr(reader, key) for key in token_files.AS_OVERRULED}
        if found != token_files.AS_OVERRULED:
            failures.append(f"the special tokens of the {name}")


def check_real_model_ends_its_turns(nibble: Nibble, folder: Path) -> None:
    model = huggingface_hub.snapshot_download(
        live.REAL_MODEL, allow_patterns=["*.json", "model.safetensors"]
    )
    template, merged, demo = folder / "template.jinja", folder / "merged", ROOT / "examples/demo"
    template.write_text(chats.TEMPLATE)
    output = nibble.train(
        model=model,
        data=demo / "train.jsonl",
        chat_template=template,
        add_tokens=f"{chats.TURN_START},{chats.TURN_END}",
        batch_size=4,
        epochs=4,
        learning_rate=1e-3,
    ).folder
    nibble.run("merge", adapter=output, output=merged)

    reader = transformers.AutoTokenizer.from_pretrained(merged)
    writer = transformers.AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32)
    end = reader.convert_tokens_to_ids(chats.TURN_END)
    assert end == json.loads(Path(model, "config.json").read_text())["vocab_size"] + 1
    for row in read_rows(demo / "held-out.jsonl"):
        question = row["messages"][0]
        prompt = reader.apply_chat_template(
            [question], add_generation_prompt=True, return_tensors="pt"
        )
        answer = writer.generate(**prompt, do_sample=False, max_new_tokens=64)[
            0, prompt["input_ids"].shape[1] :
        ]
        ours = nibble.run(
            "generate", adapter=output, prompt=question["content"], temperature=0, max_new_tokens=64
        )
        print(f"SmolLM2-135M: {reader.decode(answer)!r}", flush=True)
        if answer[-1] != end or len(answer) < 5 or "cut short" in ours.stderr:
            failures.append(f"the end of the answer to {question['content']!r}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Nibble(Path(folder), live.TIME_LIMIT_S) as nibble:
        check_merged_cases(nibble, Path(folder))
        check_both_ways(nibble, Path(folder))
        check_special_tokens(nibble, Path(folder))
        check_real_model_ends_its_turns(nibble, Path(folder))
    if failures:
        sys.exit("Failed: " + ", ".join(failures))


if __name__ == "__main__":
    main()
