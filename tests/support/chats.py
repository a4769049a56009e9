"""Chats, and templates for the tiny tokenizer."""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import jinja2.sandbox

from support import tokenizer
from support.data import IGNORED, Row

TURN_START, TURN_END = "<|turn|>", "<|over|>"
TURN_START_TOKEN = tokenizer.TOKEN_COUNT
TURN_END_TOKEN = tokenizer.TOKEN_COUNT + 1  # it is not the end token, as in Phi-3
TEMPLATE = (
    "{{ greeting }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|over|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# The next ones have the habits of published templates.
_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|over|>\n{% endif %}"
_CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_ASKING = "{% if add_generation_prompt %}<|turn|>assistant\n"
TEMPLATES = {
    "plain": TEMPLATE,
    # Only the answers to the last question keep their reasoning, which may be turned off.
    "reasoning": (
        _TOOLS + "{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% set parts = m.content.split('</think>') %}"
        "{% set own = parts[0].split('<think>')[-1] if parts[1:] else '' %}"
        "{% set later = messages[loop.index:] | map(attribute='role') %}"
        "{% if m.role == 'assistant' and 'user' not in later %}"
        "<think>\n{{ (m.reasoning_content or own) | trim }}\n</think>\n\n{% endif %}"
        "{{ parts[-1] | trim }}" + _CALLS + "<|over|>\n{% endfor %}" + _ASKING + "{% if "
        "enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
    ),
    # Its prompt opens the reasoning, which no finished turn has.
    "opening": (
        "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{{ m.content.split('</think>')[-1] }}<|over|>{% endfor %}"
        + _ASKING
        + "<think>\n{% endif %}"
    ),
    # The tools come before the last question, and a call may have an end token of its own.
    "moving": (
        "{% for m in messages %}"
        "{% if m.role == 'user' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
        + _TOOLS
        + "{% endif %}<|turn|>{{ m.role }}\n{{ m.content }}"
        + _CALLS
        + "{{ '<|call|>' if m.tool_calls and builtin_tools else '<|over|>' }}\n{% endfor %}"
        + _ASKING
        + "{% endif %}"
    ),
}


def chat(*contents: str) -> Row:
    """The user and the assistant take turns."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": c} for i, c in enumerate(contents)]}


def add_template(
    folder: Path, template: str = TEMPLATE, tokens: Iterable[str] = (TURN_START, TURN_END)
) -> Path:
    """Gives the tiny tokenizer in `folder` a template, and special tokens after its last id."""
    path = folder / "tokenizer.json"
    description = json.loads(path.read_text())
    end = description["added_tokens"][0]
    new_tokens = [token for token in tokens if token != tokenizer.END_TEXT]
    for index, token in enumerate(new_tokens, tokenizer.TOKEN_COUNT):
        description["added_tokens"].append({**end, "id": index, "content": token})
    path.write_text(json.dumps(description))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def compile_template(source: str, **variables: object) -> jinja2.Template:
    """With the settings of transformers, and nibble's date."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, ensure_ascii=False, **options
    )
    source = re.sub(r"({%-? *)generation\b", r"\1if true", source)
    source = re.sub(r"({%-? *)endgeneration\b", r"\1endif", source)
    date = datetime.fromisoformat("2024-07-26")
    return environment.from_string(source, {"strftime_now": date.strftime, **variables})


def prompt(template: jinja2.Template, messages: list[Row], **variables: object) -> str:
    """What inference gives the model, to have it answer these messages."""
    # transformers gives the reasoning under this key too.
    given = [
        {"thinking": m["reasoning_content"], **m} if "reasoning_content" in m else m
        for m in messages
    ]
    return template.render(messages=given, documents=None, add_generation_prompt=True, **variables)


def spellings(folder: Path) -> dict[int, bytes]:
    """What each id of the tiny tokenizer stands for."""
    description = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    found = {id_: bytes(vocabulary[c] for c in token) for token, id_ in vocabulary.items()}
    return found | {token["id"]: token["content"].encode() for token in description["added_tokens"]}


def decode(folder: Path, examples: list[Row]) -> list[tuple[str, list[str]]]:
    """The text of each example of the tiny tokenizer, and its trained stretches."""
    spelled = spellings(folder)
    decoded = []
    for example in examples:
        stretches = [b""]
        for label in example["labels"]:
            if label != IGNORED:
                stretches[-1] += spelled[label]
            elif stretches[-1]:
                stretches.append(b"")
        text = b"".join(spelled[id_] for id_ in example["input_ids"]).decode()
        decoded.append((text, [stretch.decode() for stretch in stretches if stretch]))
    return decoded
