"""Published templates, tokenizers and data sets, through the whole program."""

import csv
import gzip
import hashlib
import json
import re
import shutil

import pytest

from support import chat_judge, chats, tokenizer
from support.data import read_rows, write_rows
from support.program import ROOT

TEXT = ROOT.parent / "shared/text"
if not TEXT.is_dir():
    pytest.skip(f"{TEXT} is absent", allow_module_level=True)

MODELS = TEXT.parent / "models"
TEMPLATES = sorted(path.stem for path in TEXT.glob("templates/*.jinja"))
DATA_SETS = sorted(path.name for path in TEXT.glob("datasets/*"))
CONVERSATIONS = json.loads((TEXT / "templates/conversations.json").read_text())
# These are other ways to write a chat, and must come to the same.
SAME_AS = {
    "content_parts": "single",
    "tool_call_null_content": "tool_call",
    "tool_call_string_arguments": "tool_call",
    "tool_call_openai_export": "tool_call",
}
# These are refused, or leave a turn untrained.
NOT_AS_STORED = {"empty_answer", "special_tokens_in_content", "unknown_role"}
OPEN_THEIR_REASONING = {"deepseek-r1-distill", "qwen3.5", "qwq-32b"}


def examples(nibble, **options):
    lines = nibble.run("data", json=True, max_length=1 << 18, **options).stdout.splitlines()
    return [json.loads(line) for line in lines]


def copy_tokenizer(name, folder):
    for path in (TEXT / "tokenizers" / name).iterdir():
        if path.suffix == ".gz":
            (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        else:
            (folder / path.name).write_bytes(path.read_bytes())


def is_trained_in_place(conversation, case, template):
    """Whether the stored spans are whole answers, each after the prompt that inference gives."""
    if not case.get("spans") or conversation["name"] in NOT_AS_STORED:
        return False
    messages = conversation["messages"]
    answers = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
    variables = {"tools": conversation.get("tools"), **conversation.get("variables", {})}
    prompts = [chats.prompt(template, messages[:i], **variables) for i in answers]
    has_tools = all(t["function"]["description"] in case["text"] for t in variables["tools"] or [])
    return (
        prompts == [case["text"][:start] for start, _ in case["spans"]]
        and not any(p.endswith("<think>\n") for p in prompts)
        and has_tools
        and (conversation["name"] != "reasoning_field" or "Half of that" in case["text"])
    )


def trainable_cases(expected, template):
    """Rows, each with the case that it must come to."""
    cases = {case["name"]: case for case in expected["cases"]}
    for conversation in CONVERSATIONS:
        name = conversation["name"]
        case = cases[SAME_AS.get(name, name)]
        usual = next(c for c in CONVERSATIONS if c["name"] == case["name"])
        if is_trained_in_place(usual, case, template):
            yield {**conversation, "chat_template_kwargs": conversation.get("variables")}, case


@pytest.mark.parametrize("name", sorted(set(TEMPLATES) - OPEN_THEIR_REASONING))
def test_every_template_gives_the_expected_examples(nibble, tmp_path, name):
    expected = json.loads((TEXT / f"templates/expected/{name}.json").read_text())
    template = TEXT / f"templates/{name}.jinja"
    compiled = chats.compile_template(template.read_text(), **expected["variables"])
    rows, cases = zip(*trainable_cases(expected, compiled), strict=True)
    if expected["tokenizer"]:
        copy_tokenizer(expected["tokenizer"], tmp_path)
    else:
        tags = re.findall(r"<[|\uff5c][^<>\s]+>", template.read_text())
        tokenizer.write(tmp_path)
        tokens = {*tags, *expected["variables"].values(), expected["end_of_turn"]}
        chats.add_template(tmp_path, tokens=sorted(tokens))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(expected["variables"]))

    data = write_rows(tmp_path / "chats.jsonl", rows)
    found = examples(nibble, model=tmp_path, data=data, chat_template=template)

    if expected["tokenizer"]:
        for key in ("input_ids", "labels"):
            assert [example[key] for example in found] == [case[key] for case in cases]
    else:
        assert chats.decode(tmp_path, found) == [(case["text"], case["trained"]) for case in cases]


@pytest.mark.parametrize(
    ("model", "template"),
    [("smollm2", "smollm2"), ("tinyllama", "zephyr"), ("mistral-v0.3", "mistral-7b-v0.3")],
)
def test_a_models_own_files_give_its_template_and_special_tokens(nibble, tmp_path, model, template):
    copy_tokenizer(model, tmp_path)
    case = json.loads((TEXT / f"templates/expected/{template}.json").read_text())["cases"][2]

    data = write_rows(tmp_path / "chats.jsonl", [CONVERSATIONS[2]])
    (found,) = examples(nibble, model=tmp_path, data=data)

    assert (found["input_ids"], found["labels"]) == (case["input_ids"], case["labels"])


def test_a_token_that_only_the_config_lists_is_not_split(nibble, tmp_path):
    copy_tokenizer("qwen2.5", tmp_path)
    shutil.copy(TEXT / "tokenizers/qwen3/tokenizer_config.json", tmp_path)

    data = write_rows(tmp_path / "chats.jsonl", [chats.chat("Why?", "So.")])
    (found,) = examples(nibble, model=tmp_path, data=data)

    assert 151667 in found["labels"]  # <think>, in transformers


_SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "Any"}}}
_FUNCTION = {"name": "f", "description": "Does", "parameters": _SCHEMA}
_CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
WITH_A_CALL = {
    "tools": [{"type": "function", "function": _FUNCTION}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "Do it"},
        {"role": "assistant", "reasoning_content": "Try f", "tool_calls": [_CALL]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two"},
    ],
    "chat_template_kwargs": {"enable_thinking": True},
}
_GEMMA_4 = [
    "Hello<turn|>",
    "<|channel>thought\nTry f\n<channel|><|tool_call>call:f{x:1}<tool_call|><|tool_response>",
    "Two<turn|>",
]
_QWEN = [
    "\n</think>\n\nHello<|im_end|>",
    "Try f\n</think>\n\n<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n"
    "</tool_call><|im_end|>",
    "\n</think>\n\nTwo<|im_end|>",
]
_HARMONY = [
    "<|channel|>final<|message|>Hello<|return|>",
    "<|channel|>analysis<|message|>Try f<|end|><|start|>assistant to=functions.f<|channel|>"
    'commentary json<|message|>{"x": 1}<|call|>',
    "<|channel|>final<|message|>Two<|return|>",
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma-4-e2b-it", _GEMMA_4),
        ("gemma-4-31b-it", _GEMMA_4),
        ("qwen3.5-0.8b", _QWEN),
        ("qwen3.6-35b-a3b", _QWEN),
        ("gpt-oss-20b", _HARMONY),
    ],
)
def test_a_chat_with_a_call_trains_what_the_model_writes(nibble, tmp_path, name, expected):
    chat_judge.write_tokenizer(tmp_path, (MODELS / name / "chat_template.jinja").read_text())

    trained, _ = chat_judge.encode(nibble, tmp_path, [WITH_A_CALL])

    in_order = sorted(trained[0], key=lambda stretch: len(stretch[0]))
    assert [chat_judge.text_of(tokens) for _, tokens in in_order] == expected


def test_gpt_oss_has_the_ids_of_transformers(nibble, tmp_path):
    own = MODELS / "gpt-oss-20b"
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        shutil.copy(own / name, tmp_path)
    packed = (own / "tokenizer.json.gz").read_bytes()
    (tmp_path / "tokenizer.json").write_bytes(gzip.decompress(packed))

    found = examples(nibble, model=tmp_path, data=TEXT / "datasets/messages.jsonl")

    # A row's last example is its whole chat. The digest is of apply_chat_template's ids.
    ids = list({example["row"]: example["input_ids"] for example in found}.values())
    assert hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16] == "214d655d58a34632"


def read_data_set(path):
    if path.suffix == ".csv":
        with path.open(newline="") as file:
            return list(csv.DictReader(file))
    return json.loads(path.read_text()) if path.suffix == ".json" else read_rows(path)


def answers_of(row):
    """What each trained stretch must hold, as Qwen2.5's template writes it."""
    turns = row.get("messages") or row.get("conversations")
    if not turns:
        return [row.get("output") or row.get("completion") or row["ref"]]
    answers = []
    for turn in turns:
        if turn.get("tool_calls"):
            function = turn["tool_calls"][0]["function"]
            call = {"name": function["name"], "arguments": json.loads(function["arguments"])}
            answers.append(json.dumps(call, ensure_ascii=False))
        elif turn.get("from") == "function_call":
            answers.append(json.dumps(json.loads(turn["value"]), ensure_ascii=False))
        elif turn.get("role", turn.get("from")) in ("assistant", "gpt"):
            answers.append(turn.get("content", turn.get("value")))
    return answers


@pytest.mark.parametrize("name", DATA_SETS)
def test_every_data_set_trains_on_its_answers(nibble, model, name):
    path = TEXT / "datasets" / name
    template = (TEXT / "templates/qwen2.5.jinja").read_text()
    chats.add_template(model, template, ["<|im_start|>", "<|im_end|>"])
    columns = "question=mr,answer=ref" if name == "table.csv" else None
    job = {"model": model, "data": path, "columns": columns}

    found = chats.decode(model, examples(nibble, **job))
    output = nibble.train(**job, max_steps=1, batch_size=1, device="cpu", threads=1)

    assert output.column("grad_norm")[0] > 0
    if path.suffix == ".txt":
        text = " ".join(text for text, _ in found).replace(tokenizer.END_TEXT, "")
        assert text.split() == path.read_text().split()
        return
    for row, (_, trained) in zip(read_data_set(path), found, strict=True):
        for answer, stretch in zip(answers_of(row), trained, strict=True):
            assert answer in stretch
            assert "<|im_start|>" not in stretch
            assert stretch.endswith(("<|im_end|>", tokenizer.END_TEXT))
