"""`generate` with data, with stop strings, from a pipe and on a terminal."""

import json
import os
import pty
import signal

import pytest

from support import chats
from support.chats import chat
from support.checkpoints import generate_weights, save_tensors, tiny_config
from support.data import masked_row, write_rows
from support.errors import error_line
from support.fleet import ONE_THREAD

TEMPLATE = chats.TEMPLATES["moving"]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WARM = {"temperature": 1.5, "seed": 3}


@pytest.fixture
def settings(model):
    return {"model": chats.add_template(model, TEMPLATE), "max_new_tokens": 12, **ONE_THREAD}


@pytest.fixture
def generate(nibble, settings, tmp_path):
    def run(*words, rows=None, **options):
        data = write_rows(tmp_path / "rows.jsonl", rows) if rows else None
        return nibble.run("generate", *words, **settings | {"data": data} | options)

    return run


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def rendered(*contents, **variables):
    return chats.prompt(chats.compile_template(TEMPLATE), chat(*contents)["messages"], **variables)


def test_every_shape_is_asked_without_its_last_answer(generate):
    """Each row is followed by one of text that spells out its prompt, as Jinja renders it."""
    calling = [*chat("Sum?")["messages"], {"role": "assistant", "tool_calls": [CALL]}]
    sharegpt = [{"from": "human", "value": "Up?"}, {"from": "gpt", "value": "Down."}]
    call_text = f"<call>{json.dumps(CALL['function'])}</call>"
    cases = [
        (chat("Who?", "Marta.", "Why?", "So."), rendered("Who?", "Marta.", "Why?"), "So."),
        (chat("Who?", "Marta.", "When?"), rendered("Who?", "Marta.", "When?"), None),
        ({"messages": calling, "tools": TOOLS}, rendered("Sum?", tools=TOOLS), call_text),
        ({"conversations": sharegpt}, rendered("Up?"), "Down."),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, rendered("Add.\n\n1 2"), "3"),
        ({"question": "Two?", "answer": 2}, rendered("Two?"), "2"),
        ({"question": "Open?"}, rendered("Open?"), None),
        ({"prompt": "Alone?"}, rendered("Alone?"), None),
        ({"prompt": chat("List?")["messages"]}, rendered("List?"), None),
        ({"question": "Which?", "chosen": "A", "rejected": "B"}, rendered("Which?"), "A"),
        ({"prompt": "one and", "completion": " two<|end|>"}, "one and", " two"),
        ({"chosen": "it is red", "rejected": "it is blue"}, "it is", " red"),
        (masked_row(list(b"1+2=3"), 4), "1+2=", "3"),
    ]
    rows = [row for shaped, text, _ in cases for row in (shaped, {"text": text})]

    answers = lines(generate(rows=rows, json=True))

    assert [answer["row"] for answer in answers] == list(range(1, len(rows) + 1))
    for (row, _, expected), asked, spelled in zip(cases, answers[::2], answers[1::2], strict=True):
        assert asked["text"].replace(chats.TURN_START, "") == spelled["text"], row
        assert asked.get("expected") == expected
        assert "expected" not in spelled
    assert len({answer["text"] for answer in answers}) > len(cases) / 2


def test_answers_are_those_of_single_runs_and_are_scored(generate):
    prompts = ["Who?", "Why not?", "Where is the lighthouse?"]
    singles = [generate(prompt=prompt, system="Be odd.").stdout for prompt in prompts]
    given = [f" <think>So.</think>{singles[0]}", singles[1] + "x", singles[2]]
    rows = [chat(*pair) for pair in zip(prompts, given, strict=True)]

    plain = generate(rows=rows, system="Be odd.")
    answers = lines(generate(rows=rows, system="Be odd.", json=True))

    assert plain.stdout == "".join(singles)
    assert "exact match: 2 of 3 (66.7%)" in plain.stderr
    assert [answer["matches"] for answer in answers] == [True, False, True]
    assert {answer["stop_reason"] for answer in answers} == {"length"}


def test_a_slice_has_only_its_rows_answered(generate, tmp_path):
    data = write_rows(tmp_path / "all.jsonl", [chat("Why?", answer) for answer in "abcd"])

    answers = lines(generate(data=f"{data}[1:3]", json=True))

    assert [answer["expected"] for answer in answers] == ["b", "c"]


def test_a_rows_draws_follow_from_the_seed_and_its_number_alone(generate):
    """They are more than a round has, and the stop string ends them at different times."""
    rows = [{"text": f"row {n % 7}"} for n in range(1100)]
    options = {**WARM, "top_k": 40, "top_p": 0.9, "stop": "e", "max_new_tokens": 3, "json": True}

    answers = lines(generate(rows=rows, **options))

    assert [answer["row"] for answer in answers] == list(range(1, 1101))
    assert {answer["stop_reason"] for answer in answers} == {"end", "length"}
    assert len({answer["text"] for answer in answers}) > 100
    assert lines(generate(rows=rows, **options, devices=3, device_memory="6MiB")) == answers
    assert lines(generate(prompt="row 0", raw=True, **options)) == answers[:1]
    assert lines(generate(rows=rows[:9], **options | {"seed": 4})) != answers[:9]


def test_top_k_and_top_p_can_leave_only_the_likeliest(generate):
    greedy, warm = (generate(prompt="Who?", **options).stdout for options in ({}, WARM))

    assert warm != greedy
    assert generate(prompt="Who?", **WARM, top_k=1).stdout == greedy
    assert generate(prompt="Who?", **WARM, top_p=1e-6).stdout == greedy


def test_the_earliest_stop_string_ends_the_text_across_tokens(generate):
    options = {"prompt": "hello", "raw": True, "max_new_tokens": 40, **WARM}
    whole = generate(**options).stdout
    # No token has more than two characters.
    stop = next(
        part
        for at in range(4, len(whole))
        if (part := whole[at : at + 4]).isascii() and part.isprintable()
    )
    before = whole[: whole.index(stop)]

    assert generate("--stop", "never, ever", **options, stop=stop).stdout == before + "\n"
    assert lines(generate(**options, stop=stop, json=True)) == [
        {"row": 1, "text": before, "stop_reason": "end"}
    ]
    assert generate(**options, stop=stop + "never").stdout == whole


def test_bad_rows_are_refused_before_any_answer_or_skipped(generate):
    rows = [chat("Who?"), {"messages": [{"role": "assistant", "content": "Hi."}]}, chat("Why?")]

    refusal = error_line(generate(rows=rows, status=1))
    answers = lines(generate(rows=rows, skip_bad_rows=True, json=True))

    assert "rows.jsonl, line 2" in refusal
    assert "nothing before its answer" in refusal
    assert [answer["row"] for answer in answers] == [1, 3]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": "a", "top_p": 0.5}, "--top-p needs a --temperature"),
        ({"prompt": "a", "top_k": 5}, "--top-k needs a --temperature"),
        ({"prompt": "a", "rows": [chat("a")]}, "--data cannot go with --prompt"),
        ({"prompt": "a", "skip_bad_rows": True}, "--skip-bad-rows needs --data"),
        ({"rows": [chat("a")], "raw": True}, "--raw cannot go with --data"),
        ({"rows": [{"text": "a"}], "system": "b"}, "cannot take --system"),
        ({"rows": [chat("a")], "columns": "answer=sql"}, "sql"),
        ({"rows": [{"input_ids": [5, 9999]}]}, "the token 9999"),
        ({}, "there is nothing to answer"),
    ],
)
def test_what_would_have_no_effect_is_refused(generate, options, words):
    assert words in error_line(generate(**options, status=None))


def test_a_system_message_that_the_template_drops_is_refused(generate, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(chats.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))

    result = generate(rows=[chat("Who?")], system="Be odd.", chat_template=template, status=1)

    assert "drops the system message" in error_line(result)


@pytest.mark.parametrize("saved", [r"Who?\n", r"\357\273\277Who?\r\n"])
def test_a_piped_prompt_is_answered(generate, saved):
    piped = generate(launcher=["sh", "-c", 'printf "$0" | "$@"', saved])

    assert piped.stdout == generate(prompt="Who?").stdout


@pytest.mark.parametrize("asked", [{"prompt": "a"}, {"rows": [chat("a", "b")]}])
def test_a_failed_write_ends_the_run(generate, asked):
    result = generate(launcher=["sh", "-c", '"$@" >/dev/full', "sh"], **asked, status=1)

    assert "cannot write to standard output" in error_line(result)


@pytest.mark.parametrize(
    ("keys", "columns", "words"),
    [
        (("question", "answer"), "prompt=question,completion=answer", "asked as chats"),
        (("prompt", "completion"), "question=prompt,answer=completion", "as plain text"),
    ],
)
def test_rows_of_another_shape_than_in_training_are_pointed_out(
    nibble, generate, settings, tmp_path, keys, columns, words
):
    rows = [dict(zip(keys, ("One?", " Two."), strict=True))]
    job = {"data": write_rows(tmp_path / "train.jsonl", rows), "columns": columns, **ONE_THREAD}
    adapter = nibble.train(model=settings["model"], batch_size=1, **job).folder

    assert f"{words}, but the finetune" in generate(rows=rows, adapter=adapter).stderr
    assert "but the finetune" not in generate(rows=rows, adapter=adapter, columns=columns).stderr


def test_the_log_says_what_could_make_a_score_mislead(generate, tmp_path):
    data = write_rows(tmp_path / "train.jsonl", [chat("a", "b"), chat("c")])
    (tmp_path / "job.yaml").write_text(f"data: {data}")

    log = generate(config=tmp_path / "job.yaml", stop=r"\n").stderr

    assert f"answering the rows of {data}" in log
    assert "1 of them had no answer" in log
    assert "a backslash and an n" in log


@pytest.fixture
def terminal():
    """The end to type into, and a launcher that makes the other the standard input."""
    keyboard, device = pty.openpty()
    yield keyboard, ["sh", "-c", 'exec "$@" <"$0"', os.ttyname(device)]
    os.close(keyboard)
    os.close(device)


def test_a_chat_keeps_its_history_until_ctrl_d(nibble, generate, settings, terminal):
    keyboard, launcher = terminal
    first = generate(prompt="Who?", system="Be odd.").stdout
    second = generate(rows=[chat("Who?", first.strip(), "Why?")], system="Be odd.").stdout

    os.write(keyboard, b"Who?\n\nWhy?\n\x04")
    result = nibble.run("generate", launcher=launcher, system="Be odd.", **settings)

    assert result.stdout == first + second
    assert second != generate(prompt="Why?", system="Be odd.").stdout


def test_ctrl_c_ends_an_answer_and_not_the_chat(nibble, settings, terminal):
    keyboard, launcher = terminal
    weights = generate_weights(tiny_config())
    weights["lm_head.weight"] *= 0  # so the first token is always the likeliest, and never an end
    save_tensors(settings["model"] / "model.safetensors", weights)
    process = nibble.start("generate", launcher=launcher, **settings | {"max_new_tokens": 100_000})

    os.write(keyboard, b"Why not?\n")
    process.wait_until(lambda: process.stdout)
    process.send_signal(signal.SIGINT)
    process.wait_until(lambda: process.stderr.count("> ") == 2)
    process.send_signal(signal.SIGINT)
    process.wait_until(lambda: "(Ctrl-D ends the chat)" in process.stderr)
    os.write(keyboard, b"\x04")

    assert "cut short" not in process.finish().stderr
