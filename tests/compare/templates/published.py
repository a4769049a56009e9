"""The published templates that TRL carries: prompts must be transformers', and masks TRL's."""

import re
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import trl
from transformers.utils import chat_template_utils

from compare.templates.peer import DATE
from support import chat_judge, conversations
from support.data import Row
from support.program import Nibble

FOLDER = Path(trl.__file__).parent / "chat_templates"
FAMILIES = re.compile(r"(gemma[34]|gptoss|mistral|phi[34]|qwen3_[568])(?!.*_training)")
VARIED_COUNT = 60

_PLACE = {"type": "object", "properties": {"place": {"type": "string", "description": "Where"}}}
_TOOL = {"name": "weather", "description": "Looks", "parameters": _PLACE}
_FUNCTION = {"name": "weather", "arguments": {"place": "Tromsø"}}
_CALLS = [{"id": "call00001", "type": "function", "function": _FUNCTION}]
_QUESTION = {"role": "user", "content": "Snow?"}
_ANSWER = {"role": "assistant", "content": "Plenty."}
_CALL = {"role": "assistant", "content": "", "tool_calls": _CALLS}
_RESULT = {"role": "tool", "content": "-3", "tool_call_id": "call00001"}
_REASONING = {"reasoning_content": "It is winter."}
_CHATS: list[list[Row]] = [
    [_QUESTION, _ANSWER],
    [{"role": "system", "content": "Be brief."}, _QUESTION, _ANSWER, _QUESTION, _ANSWER],
    [_QUESTION, _ANSWER | _REASONING],
    [_QUESTION, _CALL],
    [_QUESTION, _CALL | _REASONING],
    [_QUESTION, _CALL, _RESULT, _ANSWER],
    [_QUESTION, _CALL | _REASONING, _RESULT, _ANSWER | _REASONING],
]


def render(source: str, messages: list[Row], **options: Any) -> tuple[str, Any]:
    """The text, and any spans between `generation` tags."""
    with patch.object(chat_template_utils, "datetime") as clock:
        clock.now.return_value = DATE
        texts, spans = chat_template_utils.render_jinja_template(
            [messages], chat_template=source, **chat_judge.SPECIAL_TOKENS, **options
        )
    return texts[0], spans[0] if spans else []


def check_prompts(nibble: Nibble, folder: Path, name: str, source: str) -> int:
    """Gives the number of chats that are not refused."""
    written = [conversations.plain("plain")]
    written += [conversations.varied(str(i)) for i in range(VARIED_COUNT)]
    if name.startswith("qwen3_8"):  # nibble moves a content's reasoning to the key for it
        written = [chat for chat in written if "</think>" not in str(chat.messages)]

    def prompt(messages: list[Row], variables: Row) -> str:
        return render(source, messages, add_generation_prompt=True, **variables)[0]

    trained, refused = chat_judge.encode(nibble, folder, [chat.row() for chat in written])
    assert 0 not in refused, (name, refused[0])
    for row in set(range(len(written))) - set(refused):
        chat_judge.judge(written[row], trained[row], prompt)
    return len(written) - len(refused)


def check_masks(nibble: Nibble, folder: Path, name: str, source: str, tagged: str) -> int:
    """Compares last answers, as TRL's templates rewrite earlier ones. Gives their number."""
    rows: list[Row] = [
        {
            "prompt": messages[:-1],
            "completion": messages[-1:],
            "tools": [{"type": "function", "function": _TOOL}] if "call" in str(messages) else None,
            "chat_template_kwargs": variables,
        }
        for messages in _CHATS
        for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False})
    ]
    trained, refused = chat_judge.encode(nibble, folder, rows)
    compared_count = 0
    for index in set(range(len(rows))) - set(refused):
        row = rows[index]
        variables = {"tools": row["tools"], **row["chat_template_kwargs"]}
        prompt, _ = render(source, row["prompt"], add_generation_prompt=True, **variables)
        messages = row["prompt"] + row["completion"]
        text, spans = render(tagged, messages, return_assistant_tokens_mask=True, **variables)
        if not text.startswith(prompt):  # TRL then trains after a text that inference never gives
            continue
        theirs = "".join(text[max(start, len(prompt)) : end] for start, end in spans)
        ((before, tokens),) = trained[index]
        ours = chat_judge.text_of(tokens)
        # TRL goes on past the token at which the model stops: a line end, and Phi's last token.
        # It leaves out the line end within Qwen's empty reasoning, which joins the prompt's.
        pattern = re.escape(re.sub("^\n(?=</think>)", "", ours)) + "\n?(</s>)?"
        assert before == prompt, name
        assert re.fullmatch(pattern, theirs), (name, ours, theirs)
        compared_count += 1
    assert compared_count > 0, name
    return compared_count


def main() -> None:
    paths = [path for path in sorted(FOLDER.glob("*.jinja")) if FAMILIES.match(path.stem)]
    chat_count = answer_count = 0
    with tempfile.TemporaryDirectory() as scratch, Nibble(Path(scratch)) as nibble:
        for path in paths:
            folder, source = Path(scratch) / path.stem, path.read_text()
            folder.mkdir()
            chat_judge.write_tokenizer(folder, source)
            chat_count += check_prompts(nibble, folder, path.stem, source)
            tagged = path.with_stem(f"{path.stem}_training")
            if tagged.exists():
                answer_count += check_masks(nibble, folder, path.stem, source, tagged.read_text())
    print(
        f"{len(paths)} published templates: {chat_count} chats have the prompts of transformers, "
        f"and {answer_count} answers the masks of TRL"
    )


if __name__ == "__main__":
    main()
