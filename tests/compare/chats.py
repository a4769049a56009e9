"""`make compare`: chats on a real model. Ids, masks, loss and an answer must be transformers'.

The ids and masks of each shape of row must also be those that TRL's SFTTrainer trains on.
The tokenizers and templates of other families are compared first, without their models.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import transformers
import trl

from compare.mathematics import outcome, peer
from compare.mathematics.live import REAL_MODEL, TIME_LIMIT_S
from compare.templates import pipelines, published
from support import message_keys, token_files
from support.data import IGNORED, Row, read_rows, write_rows
from support.program import ROOT, Nibble

NEW_TOKEN_COUNT = 24
SYSTEM, QUESTION = "Answer in one sentence.", "Why is the sky blue?"

datasets.disable_progress_bars()


def sample_chats() -> list[Row]:
    """The demo's, and some of them joined, with a system message and with awkward edges."""
    rows = read_rows(ROOT / "examples/demo/train.jsonl")
    joined = [message for row in rows[:3] for message in row["messages"]]
    awkward = [
        {"role": "user", "content": " assistant\n你好 👋🏽 "},
        {"role": "assistant", "content": "Größe:\n\tx = 1\n"},
        {"role": "user", "content": "Say nothing."},
        {"role": "assistant", "content": ""},
    ]
    chats = [joined, [{"role": "system", "content": SYSTEM}, *joined], awkward]
    return [*rows[:12], *({"messages": messages} for messages in chats)]


def with_generation_tags(template: str) -> str:
    """transformers finds answers only between these tags, which the model's template lacks."""
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    answer = (
        "{{ '<|im_start|>assistant\n' }}"
        "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}{{ '\n' }}"
    )
    assert template.count(turn) == 1
    is_trained = "message['role'] == 'assistant' and message['content']"
    tagged = "{% if " + is_trained + " %}" + answer + "{% else %}" + turn + "{% endif %}"
    return template.replace(turn, tagged)


def example_of(tokenizer: Any, row: Row) -> Row:
    ids = tokenizer.apply_chat_template(row["messages"])["input_ids"]
    tagged = tokenizer.apply_chat_template(
        row["messages"],
        chat_template=with_generation_tags(tokenizer.chat_template),
        return_assistant_tokens_mask=True,
    )
    assert tagged["input_ids"] == ids
    pairs = zip(ids, tagged["assistant_masks"], strict=True)
    return {"input_ids": ids, "labels": [id_ if is_answer else IGNORED for id_, is_answer in pairs]}


def our_examples(nibble: Nibble, folder: Path, data: Path) -> list[Row]:
    lines = nibble.run("data", model=folder, data=data, json=True).stdout.splitlines()
    return [{key: row[key] for key in ("input_ids", "labels")} for row in map(json.loads, lines)]


def rows_by_shape(chats: list[Row]) -> dict[str, list[Row]]:
    # TRL trains the end of an empty answer, which nibble leaves out.
    talks = [row["messages"] for row in chats if all(turn["content"] for turn in row["messages"])]
    pairs = [(talk[-2]["content"], talk[-1]["content"]) for talk in talks]
    return {
        "messages": [{"messages": talk} for talk in talks],
        "completion messages": [{"prompt": talk[:-1], "completion": talk[-1:]} for talk in talks],
        "completion": [
            *({"prompt": f"{question}\n", "completion": answer} for question, answer in pairs),
            {"prompt": "A game of foot", "completion": "ball"},  # one token spans the seam
        ],
        "text": [{"text": answer} for _, answer in pairs],
    }


def trl_examples(model: Any, tokenizer: Any, rows: list[Row]) -> list[Row]:
    with tempfile.TemporaryDirectory() as output:
        config = trl.SFTConfig(output, assistant_only_loss="messages" in rows[0], use_cpu=True)
        trainer = trl.SFTTrainer(
            model,
            config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
        )
    examples = []
    for row in trainer.train_dataset:
        ids, labels = row["input_ids"], row["labels"]
        # Nothing predicts the first token. TRL also trains the newline after an answer's end
        # token, which a model never generates, and nibble does not.
        for position in range(len(ids)):
            if position == 0 or ids[position - 1] == tokenizer.eos_token_id:
                labels[position] = IGNORED
        examples.append({"input_ids": ids, "labels": labels})
    return examples


def answer_of(model: Any, tokenizer: Any) -> str:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKEN_COUNT)
    return str(tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


def stored_token_files_agree() -> bool:
    for files, expected in token_files.CASES.values():
        with tempfile.TemporaryDirectory() as folder:
            token_files.write(Path(folder), files)
            if (
                transformers.AutoTokenizer.from_pretrained(folder).encode(token_files.TEXT)
                != expected
            ):
                return False
    return True


def stored_message_keys_agree(tokenizer: Any) -> bool:
    return all(
        tokenizer.apply_chat_template(
            message_keys.chat(keys), chat_template=message_keys.TEMPLATE, tokenize=False
        )
        == message_keys.text(turn)
        for keys, turn in message_keys.CASES.values()
    )


def main() -> None:
    pipelines.main()
    published.main()
    files = ["*.json", "model.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(REAL_MODEL, allow_patterns=files))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = sample_chats()
    expected = [example_of(tokenizer, row) for row in rows]

    with tempfile.TemporaryDirectory() as scratch, Nibble(Path(scratch), TIME_LIMIT_S) as nibble:
        data = write_rows(Path(scratch) / "chats.jsonl", rows)
        found = our_examples(nibble, folder, data)
        shapes = rows_by_shape(rows)
        found_by_shape = {
            shape: our_examples(nibble, folder, write_rows(Path(scratch) / f"{shape}.jsonl", own))
            for shape, own in shapes.items()
        }
        loss = nibble.evaluate(model=folder, data=data, device="cpu")["loss"]
        answer = nibble.run(
            "generate",
            model=folder,
            system=SYSTEM,
            prompt=QUESTION,
            max_new_tokens=NEW_TOKEN_COUNT,
            device="cpu",
        ).stdout.removesuffix("\n")

    model = peer.load_base(folder, "nf4").eval()
    expected_loss, _ = peer.evaluate_rows(model, expected)
    error = outcome.worst_relative_error([(loss, expected_loss)])
    agreements = {
        **{
            key: [example[key] for example in found] == [example[key] for example in expected]
            for key in ("input_ids", "labels")
        },
        "loss": error <= outcome.TOLERANCES["eval_loss"],
        "answer": answer == answer_of(model, tokenizer),
        "added tokens": stored_token_files_agree(),
        "keys of messages": stored_message_keys_agree(tokenizer),
        **{
            f"TRL's {shape}": found_by_shape[shape] == trl_examples(model, tokenizer, own)
            for shape, own in shapes.items()
        },
    }
    token_count = sum(len(example["input_ids"]) for example in expected)
    print(f"{REAL_MODEL}, {len(rows)} chats, {token_count} tokens")
    print(f"loss {loss:.6f}, in transformers {expected_loss:.6f}: relative error {error:.1e}")
    print(
        *(f"{kind} {'same' if same else 'DIFFERENT'}" for kind, same in agreements.items()),
        sep=", ",
    )
    if not all(agreements.values()):
        sys.exit("Chats differ from those of transformers or TRL.")


if __name__ == "__main__":
    main()
