"""Under any template, a chat is refused or trained as it was meant.

Jinja writes the prompts as transformers does. TEST_SEED picks other conversations.
"""

import os

import pytest

from support import chat_judge, chats, conversations
from support.program import ROOT

SEED = os.environ.get("TEST_SEED", "1")
PLAIN_COUNT, VARIED_COUNT = 5, 90

SHARED = ROOT.parent / "shared"
PUBLISHED = sorted([*SHARED.glob("text/templates/*.jinja"), *SHARED.glob("models/*/*.jinja")])
SOURCES = [
    *(pytest.param(source, id=name) for name, source in chats.TEMPLATES.items()),
    *(pytest.param(path.read_text(), id=f"{path.parent.name}/{path.stem}") for path in PUBLISHED),
]
if not PUBLISHED:
    SOURCES.append(pytest.param("", id="published", marks=pytest.mark.skip(f"{SHARED} is absent")))


@pytest.mark.parametrize("source", SOURCES)
def test_a_chat_is_refused_or_trained_as_meant(nibble, tmp_path, request, source):
    chat_judge.write_tokenizer(tmp_path, source)
    template = chats.compile_template(source, **chat_judge.SPECIAL_TOKENS)
    written = [conversations.plain(f"{SEED} {i}") for i in range(PLAIN_COUNT)]
    written += [conversations.varied(f"{SEED} {i}") for i in range(VARIED_COUNT)]

    trained, refused = chat_judge.encode(nibble, tmp_path, [chat.row() for chat in written])

    for row in sorted(set(range(len(written))) - set(refused)):
        print(f"seed {SEED}, row {row}: {written[row].row()}")
        chat_judge.judge(
            written[row],
            trained[row],
            lambda messages, variables: chats.prompt(template, messages, **variables),
        )
    # Refusing everything would pass too. Hermes' template for tools takes no chat without them.
    assert "tool-use" in request.node.name or not set(refused) & set(range(PLAIN_COUNT))
    assert len(written) - len(refused) >= 8
