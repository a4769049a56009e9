"""Chats through the commands: what `data` shows, what `generate` asks, and what resumes."""

import contextlib
import gzip
import json
import os
import pty
import re
import shutil
import subprocess

import numpy as np
import pytest

from support import chats
from support.chats import TURN_END_TOKEN, chat
from support.checkpoints import Checkpoint, generate_weights, tiny_config
from support.data import write_rows
from support.errors import error_line
from support.processes import TIME_LIMIT_S
from support.program import program_path
from support.tokenizer import END_TOKEN

ON_CPU = {"device": "cpu", "threads": 1}


@pytest.fixture
def job(model, tmp_path):
    rows = [chat("1+1?", "2", "2+2?", "4"), {"question": "Q", "answer": "A" * 40}, chat("?")]
    return {"model": chats.add_template(model), "data": write_rows(tmp_path / "chats.jsonl", rows)}


def write_model(folder, change):
    weights = generate_weights(tiny_config())
    change(weights)
    return chats.add_template(Checkpoint(tiny_config()).write(folder, weights))


# ---- data ----


def test_data_shows_examples_lengths_and_counts(nibble, job):
    view = nibble.run("data", **job, max_length=43, batch_size=1, epochs=2.5, show=1).stdout

    assert [line.rstrip() for line in view.splitlines()] == [
        "What is ⟦in brackets⟧ is trained.",
        "",
        f"{job['data']}, line 1: 40 tokens, 4 trained",
        "  <|turn|>user",
        "  1+1?<|over|>",
        "  <|turn|>assistant",
        "  ⟦2<|over|>⟧",
        "  <|turn|>user",
        "  2+2?<|over|>",
        "  <|turn|>assistant",
        "  ⟦4<|over|>⟧",
        "",
        "",
        "         tokens   examples",
        "             40          1  " + "█" * 40,
        "             41          0",
        "             42          0",
        "             43          1  " + "█" * 40,
        "",
        "shape            messages (1), question and answer (1)",
        "rows             3",
        "dropped          1 (nothing to train on)",
        "examples         2",
        "cut              1 (at 43 tokens)",
        "tokens           83",
        "trained tokens   33 (40%)",
        "saved tokens     4% (shared, or after the last trained one)",
        "longest example  43 tokens",
        "steps an epoch   2 (at 1 example a step)",
        "steps            5 (in 2.5 epochs)",
    ]


def test_data_counts_steps_as_training_does(nibble, model, data):
    options = {"model": model, "data": data, "batch_size": 3, "epochs": 1.1, "eval_fraction": 0.25}

    view = nibble.run("data", **options, show=0).stdout

    assert "⟦" not in view
    assert "held out         4 " in view
    assert f"steps            {len(nibble.train(**options, **ON_CPU).metrics())} " in view
    assert "steps            9 " in nibble.run("data", **options, max_steps=9).stdout
    assert len(nibble.run("data", **options, json=True).stdout.splitlines()) == 12


def test_a_missing_template_is_no_bad_row_to_skip(nibble, job):
    (job["model"] / "chat_template.jinja").unlink()
    write_rows(job["data"], [{"text": "fine"}, chat("q", "a")])

    result = nibble.run("data", status=1, **job, skip_bad_rows=True)

    assert "no chat template" in error_line(result)


def test_a_spreadsheet_of_questions_gives_the_examples_of_messages(nibble, job, tmp_path):
    table = tmp_path / "sheet.csv"
    table.write_text('Id;Question;Answer;System\r\n7;"a;b";4;\r\n')
    write_rows(job["data"], [chat("a;b", "4")])

    from_table = nibble.run("data", model=job["model"], data=table, json=True).stdout

    assert from_table == nibble.run("data", **job, json=True).stdout


def test_data_shows_ids_without_a_tokenizer(nibble, tmp_path):
    row = {"input_ids": [5, 6, 7, 8], "labels": [-100, 6, 7, -100]}

    view = nibble.run("data", model=tmp_path, data=write_rows(tmp_path / "ids.jsonl", [row])).stdout

    assert "\n  5 ⟦6 7⟧ 8\n" in view


def test_data_keeps_control_characters_from_the_terminal(nibble, job):
    write_rows(job["data"], [chat("\x1b[2J\r\0", "\x9b é")])

    view = nibble.run("data", **job).stdout

    assert "\\x1b[2J\\r\\x00<|over|>" in view
    assert "⟦\\u009b é<|over|>⟧" in view


@pytest.mark.parametrize(
    ("variables", "has_colour"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_data_is_in_colour_on_a_terminal_that_wants_it(nibble, job, variables, has_colour):
    ours, theirs = pty.openpty()
    command = [program_path(), "data", "--model", job["model"], "--data", job["data"]]
    environment = {**nibble.environment, "TERM": "xterm", **variables}
    view = b""
    with subprocess.Popen(command, stdout=theirs, env=environment) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # how a terminal tells of its end
            while piece := os.read(ours, 4096):
                view += piece
        assert process.wait(TIME_LIMIT_S) == 0
    os.close(ours)

    assert ("\x1b[32m⟦2<|over|>⟧\x1b[0m" if has_colour else "⟦2<|over|>⟧") in view.decode()
    assert (b"\x1b" in view) == has_colour


def test_a_printed_conversion_runs_whatever_the_files_name(nibble, job, tmp_path):
    packed = tmp_path / 'Bob\'s "$chats".gz'
    packed.write_bytes(gzip.compress(gzip.compress(job["data"].read_bytes())))
    refusal = error_line(nibble.run("data", status=1, model=job["model"], data=packed))

    subprocess.run(["sh", "-c", refusal.split("unpack it once: ")[1]], cwd=tmp_path, check=True)

    assert gzip.decompress((tmp_path / "unpacked.gz").read_bytes()) == job["data"].read_bytes()


def test_rows_that_are_read_whole_get_no_warning(nibble, job):
    alpaca = {"system": "s", "instruction": "q", "input": "i", "output": "a", "context": ""}
    write_rows(job["data"], [{**alpaca, "label": True}, {"text": "ab", "label": False}])

    assert "warning" not in nibble.run("data", **job).stderr


@pytest.mark.parametrize("value", ["1.10", "false", "Hi, you=1"])
def test_a_quoted_variable_of_a_job_file_stays_text(nibble, job, tmp_path, value):
    config = tmp_path / "job.yaml"
    config.write_text(f"template_vars:\n  greeting: '{value}'\n  other: 1\n")

    assert f"\n  {value}<|turn|>user" in nibble.run("data", **job, config=config).stdout


def test_a_variable_of_a_job_file_keeps_its_commas(nibble, job, tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("template_vars:\n  greeting: Hi, you=1,\n  other: 1\n")

    assert "\n  Hi, you=1,<|turn|>user" in nibble.run("data", **job, config=config).stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_may_be_saved_by_a_windows_editor(nibble, job, tmp_path, encoding):
    text = "Grüß dich\n" + (job["model"] / "chat_template.jinja").read_text()
    clean, saved = tmp_path / "clean.jinja", tmp_path / "saved.jinja"
    clean.write_text(text, encoding="utf-8")
    saved.write_text(text, encoding=encoding, newline="\r\n")

    view = nibble.run("data", **job, chat_template=saved).stdout

    assert "Grüß dich" in view
    assert view == nibble.run("data", **job, chat_template=clean).stdout


def test_a_recorded_template_is_known_again_in_a_windows_file(nibble, job):
    template = job["model"] / "chat_template.jinja"
    template.write_text("Hi\n" + template.read_text(), encoding="utf-8-sig", newline="\r\n")
    adapter = nibble.train(**job, **ON_CPU, max_steps=1).folder

    log = nibble.run("eval", **job, **ON_CPU, adapter=adapter, chat_template=template).stderr

    assert "another chat template" not in log


def test_a_job_file_can_name_a_column_with_a_comma(nibble, job, tmp_path):
    data, config = tmp_path / "rows.csv", tmp_path / "job.yaml"
    data.write_text('"Who, then?",answer\nThe keeper?,Marta.\n')
    config.write_text("columns:\n  question: Who, then?\n")

    assert "The keeper?" in nibble.run("data", model=job["model"], data=data, config=config).stdout


def test_options_that_have_no_effect_are_warned_of(nibble, job, data):
    template = job["model"] / "chat_template.jinja"

    misspelt = nibble.run("data", **job, template_vars="greeting=a,greting=b").stderr
    unused = nibble.run("data", model=job["model"], data=data, chat_template=template).stderr

    assert "reads greting" in misspelt
    assert "reads greeting" not in misspelt
    assert "holds no chats" in unused


@pytest.mark.parametrize(("word", "meant"), [("no", "False"), ("OFF", "False"), ('"no"', "no")])
def test_a_word_for_false_turns_a_variable_off(nibble, job, word, meant):
    view = nibble.run("data", **job, template_vars=f"greeting={word}").stdout

    assert f"\n  {meant}<|turn|>user" in view


# ---- train ----


@pytest.mark.parametrize("option", ["train_on", "template_vars", "chat_template"])
def test_an_option_that_changes_the_examples_is_refused_on_resuming(nibble, job, tmp_path, option):
    other = tmp_path / "other.jinja"
    other.write_text(chats.TEMPLATE.replace("\n", ":"))
    value = {"train_on": "all", "template_vars": "greeting=Hi", "chat_template": other}[option]
    job = {**job, **ON_CPU, "output": tmp_path / "output"}
    nibble.run("train", **job)

    result = nibble.run("train", status=1, **job, **{option: value})

    assert "content of --data" in error_line(result)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (chat("q", "a"), [TURN_END_TOKEN]),
        ({"text": "ab"}, [END_TOKEN]),
        ({"text": "<|turn|>ab<|over|>\n"}, [TURN_END_TOKEN]),
        ({"text": "<|turn|>ab<|over|>\n<|end|>"}, [END_TOKEN, TURN_END_TOKEN]),
        ({"input_ids": [1, chats.TURN_START_TOKEN, 97, TURN_END_TOKEN, 10]}, [TURN_END_TOKEN]),
    ],
)
def test_the_tokens_that_end_trained_turns_are_recorded(nibble, job, row, expected):
    write_rows(job["data"], [row])

    output = nibble.train(**job, **ON_CPU)

    assert json.loads((output.folder / "nibble.json").read_text())["end_tokens"] == expected


def fade(rows):
    rows[TURN_END_TOKEN] = 1e-21


def resize(rows):
    """As resize_token_embeddings does, for one new token."""
    noise = 1e-9**0.5 * rows[TURN_END_TOKEN]
    rows[TURN_END_TOKEN] = np.delete(rows, TURN_END_TOKEN, axis=0).mean(axis=0) + noise


def reserve(rows):
    rows[TURN_END_TOKEN] = rows[chats.TURN_START_TOKEN] * 1.001


@pytest.mark.parametrize("spoil", [fade, resize, reserve])
@pytest.mark.parametrize("tensor", ["model.embed_tokens.weight", "lm_head.weight"])
def test_a_token_that_the_base_never_learned_is_refused(nibble, job, tmp_path, tensor, spoil):
    job["model"] = write_model(tmp_path / "base", lambda weights: spoil(weights[tensor]))

    refusal = error_line(nibble.run("train", status=1, **job, **ON_CPU, output=tmp_path / "out"))

    assert f"never learned, first id {TURN_END_TOKEN}, {chats.TURN_END}" in refusal
    assert "instruct" in refusal
    assert not list(tmp_path.glob("out/**/*.safetensors"))
    (tokens,) = re.findall(r"--train-tokens '(.*?)'", refusal)
    assert chats.TURN_END in tokens.split(",")
    assert nibble.train(**job, **ON_CPU, train_tokens=tokens).column("grad_norm")[0] > 0


def test_rows_that_are_only_short_or_never_trained_are_no_obstacle(nibble, job, tmp_path):
    def change(weights):
        weights["model.embed_tokens.weight"][TURN_END_TOKEN] *= 0.01
        weights["lm_head.weight"][chats.TURN_START_TOKEN] = 0

    job["model"] = write_model(tmp_path / "base", change)

    assert nibble.train(**job, **ON_CPU).column("grad_norm")[0] > 0


# ---- generate ----


def test_generate_asks_through_the_template(nibble, job):
    def answer(prompt, **options):
        options |= {"model": job["model"], "max_new_tokens": 12, **ON_CPU}
        return nibble.run("generate", prompt=prompt, **options).stdout

    asking = "<|turn|>user\nWhy?<|over|>\n<|turn|>assistant\n"
    plain, told = answer("Why?"), answer("Why?", system="Be odd.", template_vars="greeting=Hi")

    assert plain == answer(asking, raw=True)
    assert told == answer(f"Hi<|turn|>system\nBe odd.<|over|>\n{asking}", raw=True)
    assert len({plain, told, answer("Why?", raw=True)}) == 3


@pytest.mark.parametrize("command", ["generate", "eval"])
def test_an_adapter_brings_the_settings_of_its_job(nibble, job, tmp_path, command):
    own, moved = tmp_path / "own.jinja", tmp_path / "moved.jinja"
    own.write_text("{{ motto }}" + chats.TEMPLATE.replace("\n", ":"))
    trained = {"quant": "none", "template_vars": "greeting=Hi,motto=Onwards\nall"}
    adapter = nibble.train(**job, **ON_CPU, **trained, chat_template=own, max_steps=1).folder
    trained["chat_template"] = own.rename(moved)
    cardless = shutil.copytree(adapter, tmp_path / "cardless")
    (cardless / "nibble.json").unlink()
    asked = {"prompt": "Why?", "max_new_tokens": 48} if command == "generate" else job

    def run(folder, **options):
        options |= {"model": job["model"], **asked, **ON_CPU}
        return nibble.run(command, adapter=folder, **options)

    by_card, unaided = run(adapter), run(cardless)
    others = {"quant": "nf4", "chat_template": job["model"] / "chat_template.jinja"}
    overruled = run(adapter, **others, template_vars="greeting=Ho")

    assert by_card.stdout == run(cardless, **trained).stdout != unaided.stdout
    assert "using --quant none" in by_card.stderr
    assert "trained with" not in run(adapter, **trained).stderr
    assert "does not record how it was trained" in unaided.stderr
    assert overruled.stdout == run(cardless, **others, template_vars="greeting=Ho").stdout
    assert "trained with --quant none" in overruled.stderr
    assert "trained with another chat template" in overruled.stderr


def test_eval_counts_the_tokens_that_the_job_trained_on(nibble, job):
    output = nibble.train(**job, **ON_CPU, train_on="all", eval_data=job["data"], max_steps=1)

    def evaluate(**options):
        run = nibble.run("eval", adapter=output.folder, json=True, **job, **ON_CPU, **options)
        return json.loads(run.stdout)["loss"]

    assert evaluate() == output.metrics()[-1]["eval_loss"] != evaluate(train_on="assistant")


def test_generate_stops_at_the_end_of_the_turn(nibble, tmp_path):
    def end_then_stutter(weights):
        """Each token alone decides the next: <|over|> is followed by x, all others by <|over|>."""
        for name, values in weights.items():
            values[:] = name.endswith("norm.weight")
        embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        ordinary, ending = np.eye(2, embedding.shape[1])
        embedding[:], head[TURN_END_TOKEN] = ordinary, ordinary
        embedding[TURN_END_TOKEN], head[ord("x")] = ending, ending

    model = write_model(tmp_path / "model", end_then_stutter)
    options = {"model": model, "prompt": "Why?", "max_new_tokens": 4, **ON_CPU}

    assert nibble.run("generate", **options).stdout == "\n"
    assert nibble.run("generate", **options, raw=True).stdout == "xx\n"


def test_generate_shows_the_tokens_within_a_turn_and_stops_at_the_end_of_a_call(nibble, tmp_path):
    call_token = TURN_END_TOKEN + 1

    def open_then_call(weights):
        """<|turn|> is followed by <|call|>, and all others by <|turn|>."""
        for name, values in weights.items():
            values[:] = name.endswith("norm.weight")
        embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        ordinary, opening = np.eye(2, embedding.shape[1])
        embedding[:], head[chats.TURN_START_TOKEN] = ordinary, ordinary
        embedding[chats.TURN_START_TOKEN], head[call_token] = opening, opening

    weights = generate_weights(tiny_config())
    open_then_call(weights)
    model = Checkpoint(tiny_config()).write(tmp_path / "model", weights)
    tokens = (chats.TURN_START, chats.TURN_END, "<|call|>")
    chats.add_template(model, chats.TEMPLATES["moving"], tokens)
    options = {"prompt": "Why?", "template_vars": "builtin_tools=true", "max_new_tokens": 4}

    assert nibble.run("generate", model=model, **options, **ON_CPU).stdout == "<|turn|>\n"


def test_a_system_message_needs_a_template(nibble, model):
    options = {"model": model, "prompt": "Why?", "system": "Be odd.", **ON_CPU}

    assert "no chat template" in error_line(nibble.run("generate", status=1, **options))
    assert "--raw" in error_line(nibble.run("generate", status=1, raw=True, **options))


# ---- merge ----


def test_a_merged_model_has_the_template_and_the_pattern_where_every_reader_looks(
    nibble, job, tmp_path
):
    def change(name, members):
        path = job["model"] / name
        path.write_text(json.dumps(json.loads(path.read_text()) | members))

    def read(name):
        return json.loads((tmp_path / "merged" / name).read_text())

    split = {"type": "Split", "pattern": {"Regex": "a"}, "behavior": "Isolated", "invert": False}
    steps = [split, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}]
    change("tokenizer.json", {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}})
    change("tokenizer_config.json", {"pretokenize_regex": "b", "tokenizer_class": "GemmaTokenizer"})
    (job["model"] / "chat_template.jinja").unlink()
    (job["model"] / "chat_template.json").write_text(json.dumps({"chat_template": chats.TEMPLATE}))
    adapter = nibble.train(**job, **ON_CPU, max_steps=1).folder

    nibble.run("merge", adapter=adapter, output=tmp_path / "merged")

    assert (tmp_path / "merged/chat_template.jinja").read_text() == chats.TEMPLATE
    assert read("tokenizer.json")["pre_tokenizer"]["pretokenizers"][0]["pattern"] == {"Regex": "b"}
    assert read("tokenizer_config.json")["padding_side"] == "left"
