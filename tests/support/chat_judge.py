"""Judges what `nibble data` makes of seeded conversations under some template.

It knows nothing of how nibble finds turns. It reads the trained tokens, and is given the prompts.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from support import chats, tokenizer
from support.conversations import Conversation
from support.data import IGNORED, Row, write_rows
from support.program import Nibble

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_END_TOKENS = {
    *("</s>", "<|over|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|EOT|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|end_of_text|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
_REASONING_TAGS = {"<think>": "</think>", "<|channel>thought": "<channel|>"}

Stretch = tuple[str, list[str]]  # a run of trained tokens, after the text that comes before it
Prompter = Callable[[list[Row], Row], str]  # of messages and variables


def write_tokenizer(folder: Path, source: str) -> None:
    """Every tag of the template is a token."""
    tags = re.findall(r"</?[|\uff5c]?[\w\u2581]+[|\uff5c]?>", source)
    tokenizer.write(folder)
    chats.add_template(folder, source, sorted({*tags, *SPECIAL_TOKENS.values()}))
    (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS))


def _stretches(spellings: dict[int, bytes], example: Row) -> Iterator[Stretch]:
    tokens = [spellings[id_] for id_ in example["input_ids"]]
    flags = "".join("-" if label == IGNORED else "T" for label in example["labels"])
    for run in re.finditer("T+", flags):
        own = [token.decode("latin-1") for token in tokens[run.start() : run.end()]]
        yield b"".join(tokens[: run.start()]).decode(), own


def text_of(tokens: list[str]) -> str:
    """A token may be part of a character, so each holds its bytes as Latin-1."""
    return "".join(tokens).encode("latin-1").decode()


def encode(
    nibble: Nibble, folder: Path, rows: list[Row]
) -> tuple[dict[int, list[Stretch]], dict[int, str]]:
    """What each row trains, and why the others are refused. The log explains only a hundred."""
    data = write_rows(folder / "chats.jsonl", rows)
    result = nibble.run(
        "data", model=folder, data=data, json=True, skip_bad_rows=True, max_length=1 << 16
    )
    refusals = re.findall(r"jsonl, line (\d+): (.*)", result.stderr)
    refused = {int(line) - 1: reason for line, reason in refusals}
    spellings = chats.spellings(folder)
    trained: dict[int, list[Stretch]] = defaultdict(list)
    for example in map(json.loads, result.stdout.splitlines()):
        trained[example["row"]] += _stretches(spellings, example)
    assert not set(refused) & set(trained)
    return trained, refused


def judge(chat: Conversation, trained: list[Stretch], prompt: Prompter) -> None:
    """Each wanted answer is trained once, after its prompt, with its own words and no others."""
    variables = {"tools": chat.tools, **chat.variables}
    wanted = {
        prompt(chat.messages[: answer.index], variables): answer
        for answer in chat.answers
        if answer.is_wanted and (answer.text or answer.reasoning)
    }
    assert sorted(before for before, _ in trained) == sorted(wanted)
    for before, tokens in trained:
        answer, text = wanted[before], text_of(tokens)
        words, whole = sorted(re.findall(r"w\d+[éx]", text)), answer.text + answer.reasoning
        is_earlier = answer.index < len(chat.messages) - 1
        assert words == sorted(whole) or (is_earlier and words == sorted(answer.text))
        assert text_of(tokens[-1:]) in _END_TOKENS
        assert tokens.count(tokens[-1]) == 1
        assert SPECIAL_TOKENS["bos_token"] not in tokens
        # In gpt-oss's format this token ends a message, and the model goes on.
        assert tokens[-1] != "<|end|>" or "<|channel|>" not in text
        for opens, closes in _REASONING_TAGS.items():
            if before.rstrip().endswith(opens):
                assert (text.count(opens), text.count(closes)) == (0, 1)
