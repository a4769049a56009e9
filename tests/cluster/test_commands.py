"""The command line: help, settings, output streams, the terminal and signals."""

import json
import math
import os
import re
import select
import signal
import socket
import time

import pytest

from support import adapters
from support.checkpoints import tiny_config
from support.data import IGNORED, read_rows, write_rows
from support.errors import error_line
from support.processes import TIME_LIMIT_S
from support.program import Output

# Each command, with an option that its help must list.
COMMANDS = {
    "train": "--workers",
    "server": "--listen",
    "worker": "--stay",
    "submit": "--name",
    "jobs": "--json",
    "status": "--json",
    "pause": "--join",
    "resume": "--join",
    "save": "--join",
    "stop": "--join",
    "drain": "--name",
    "fetch": "--output",
    "credentials": "--tls-cert",
    "import": "--from",
    "data": "--max-length",
    "eval": "--adapter",
    "generate": "--temperature",
    "quantize": "--output",
    "merge": "--adapter",
    "plan": "--device-memory",
    "bench": "--lora-r",
    "selftest": "--device",
}
ENDLESS = 10**9  # steps


@pytest.fixture
def job(model, data):
    return {"model": model, "data": data, "device": "cpu", "threads": 1}


# ---- Help ----


def test_the_overview_lists_every_command(nibble):
    overview = nibble.run("--help")

    assert re.findall(r"^  (\w+)  ", overview.stdout, re.MULTILINE) == list(COMMANDS)
    assert overview.stderr == ""
    assert nibble.run(status=2).stderr == overview.stdout


@pytest.mark.parametrize(("command", "option"), COMMANDS.items())
def test_each_command_has_help(nibble, command, option):
    result = nibble.run(command, "--help")

    assert result.stdout.startswith(f"Usage: nibble {command} ")
    assert f"\n  {option} " in result.stdout
    assert "--prompt" not in result.stdout or command == "generate"
    assert result.stderr == ""


def test_version(nibble):
    assert re.fullmatch(r"nibble \d+\.\d+\.\d+\n", nibble.run("--version").stdout)


# ---- Settings ----


def test_a_flag_beats_a_variable_which_beats_the_file(nibble, model, data, tmp_path):
    def batch_size(**options):
        summary = nibble.run("data", model=model, data=data, **options).stdout
        return int(re.search(r"at (\d+) examples a step", summary)[1])

    config = tmp_path / "job.yaml"
    config.write_text("batch_size: 3\n")

    assert batch_size() == 16
    assert batch_size(config=config) == 3
    nibble.environment["NIBBLE_BATCH_SIZE"] = "5"
    assert batch_size(config=config) == 5
    assert batch_size(config=config, batch_size=7) == 7


def test_a_value_means_the_same_as_flag_variable_or_key(nibble, job, tmp_path):
    settings = {
        "batch_size": "8",
        "learning_rate": "1e-2",
        "lr_scheduler": "constant",
        "target_modules": "q_proj,up_proj",
        "no_shuffle": True,
    }
    config = tmp_path / "job.yaml"
    config.write_text(
        "batch-size: 8\n"
        "learning_rate: 1e-2  # YAML 1.1 would call this a string\n"
        "lr-scheduler: 'constant'\n"
        "target_modules:\n  - q_proj\n  - up_proj\n"
        "no_shuffle: true\n"
        "max_new_tokens: 5  # of another command\n"
    )

    by_flag = nibble.train(**job, **settings)
    by_key = nibble.train(**job, config=config)
    for name, value in settings.items():
        nibble.environment[f"NIBBLE_{name.upper()}"] = str(value).lower()
    by_variable = nibble.train(**job)

    assert by_flag.column("learning_rate") == [0.01, 0.01]
    assert by_flag.adapter_bytes() == by_key.adapter_bytes() == by_variable.adapter_bytes()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("seed: 1\nlerning_rate: 1\n", "job.yaml:2: unknown key lerning_rate; did you mean"),
        ("max_length: 8\nmax-length: 9\n", "job.yaml:2: max-length is set twice"),
        ("max_length: [8, 9]\n", "max_length takes one value"),
        ("max_length: long\n", "job.yaml:1: max_length"),
        ("lora:\n  r: 8\n", '"lora" has nested values'),
        ("data: 'open\n", "not valid YAML"),
    ],
)
def test_a_wrong_file_exits_2_naming_the_key(nibble, model, data, tmp_path, text, complaint):
    config = tmp_path / "job.yaml"
    config.write_text(text)

    result = nibble.run("data", status=2, model=model, data=data, config=config)

    assert complaint in error_line(result)


def test_a_wrong_variable_exits_2_naming_it(nibble, model, data):
    nibble.environment["NIBBLE_MAX_LENGTH"] = "long"

    assert "NIBBLE_MAX_LENGTH" in error_line(nibble.run("data", status=2, model=model, data=data))


def test_unknown_variables_are_harmless(nibble, job):
    nibble.environment |= {"NIBBLE_SERVER_PORT": "tcp://", "NIBBLE_SERVER_SERVICE_HOST": "none"}
    server = nibble.serve(model=job["model"], data=job["data"])

    nibble.run("worker", join=server.output.join_file, device="cpu")

    assert server.output.column("step") == [1]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("trian", 'unknown command "trian"'),
        ("data --model m --data d --max-lenght 8", "did you mean --max-length?"),
        ("data --model m --data d --prompt p", "does not take --prompt"),
        ("data --model m --data d stray", 'unexpected "stray"'),
        ("plan --model m --device-memory 24", "as in 24GiB"),
        ("data --model m --data", "--data needs a value"),
        ("data --data d", "--model MODEL is required"),
        ("train --model m --data d", "--output DIR is required"),
        ("train --model m --data d --output o --lora-r 0", "--lora-r"),
        ("train --model m --data d --output o --batch-size 1.5", "--batch-size"),
        ("train --model m --data d --output o --learning-rate nan", "--learning-rate"),
        ("train --model m --data d --output o --lora-dropout 1", "--lora-dropout"),
        ("train --model m --data d --output o --quant int8", "nf4"),
        ("worker", "--join FILE"),
        (f"worker --join j --name {'n' * 65}", "--name has more than 64 bytes"),
    ],
)
def test_a_wrong_command_line_exits_2(nibble, line, complaint):
    result = nibble.run(*line.split(), status=2)

    assert complaint in error_line(result)
    assert result.stderr.count("\n") == 1


# ---- Results ----


def test_data_as_json_trains_to_the_same_adapter(nibble, job, tmp_path):
    rows = [{"prompt": f"what is {n} and {n}? ", "completion": "é" * n} for n in range(1, 9)]
    text = {**job, "data": write_rows(tmp_path / "text.jsonl", rows)}
    tokens = {**job, "data": tmp_path / "tokens.jsonl"}
    settings = {"batch_size": 3, "lora_dropout": 0.1}

    tokens["data"].write_text(
        nibble.run("data", model=job["model"], data=text["data"], json=True).stdout
    )

    assert len(read_rows(tokens["data"])) == len(rows)
    from_text, from_tokens = nibble.train(**text, **settings), nibble.train(**tokens, **settings)
    assert from_text.adapter_bytes() == from_tokens.adapter_bytes()


def test_metrics_have_a_line_for_each_step(nibble, job):
    lengths = [len(row["input_ids"]) for row in read_rows(job["data"])]

    output = nibble.train(
        **job, batch_size=4, no_shuffle=True, lr_scheduler="linear", warmup_steps=0, learning_rate=1
    )

    fields = {
        "step",
        "loss",
        "grad_norm",
        "learning_rate",
        "tokens",
        "computed_tokens",
        "seconds",
        "workers",
    }
    assert all(set(line) == fields for line in output.metrics())
    assert output.column("step") == [1, 2, 3, 4]
    assert output.column("learning_rate") == [1, 0.75, 0.5, 0.25]
    assert output.column("tokens") == [sum(lengths[at : at + 4]) for at in range(0, 16, 4)]
    assert output.column("workers") == [1] * 4
    assert all(min(output.column(field)) > 0 for field in ("loss", "grad_norm", "seconds"))


def test_eval_prints_its_result_and_logs_apart_from_it(nibble, job):
    as_text, as_json = nibble.run("eval", **job), nibble.run("eval", **job, json=True)

    report = json.loads(as_json.stdout)
    labels = [label for row in read_rows(job["data"]) for label in row["labels"]]
    assert report["target_tokens"] == len(labels) - labels.count(IGNORED)
    assert report["perplexity"] == pytest.approx(math.exp(report["loss"]))
    assert as_text.stdout.split()[:2] == ["loss", f"{report['loss']:.6f}"]
    assert "16 examples" in as_json.stderr


def test_generate_follows_the_seed_only_when_it_samples(nibble, model):
    def text(**options):
        return nibble.run(
            "generate", model=model, prompt="hello", max_new_tokens=20, device="cpu", **options
        ).stdout

    greedy, sampled = text(), text(temperature=1, seed=1)

    assert text(seed=1) == greedy
    assert text(temperature=1e-6, seed=1) == greedy
    assert text(temperature=1, seed=1) == sampled
    assert len({greedy, sampled, text(temperature=1, seed=2)}) == 3


def test_generate_applies_the_adapter(nibble, model, tmp_path):
    adapter = adapters.Adapter(b_deviation=1).write(tmp_path / "adapter", tiny_config())
    options = {"model": model, "prompt": "hello", "max_new_tokens": 20, "device": "cpu"}

    base, adapted = (nibble.run("generate", **options, adapter=a).stdout for a in (None, adapter))

    assert base != adapted


def test_bench_needs_only_a_config(nibble, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(tiny_config()))

    result = nibble.run(
        "bench", model=config, max_steps=1, batch_size=2, max_length=32, device="cpu", json=True
    )

    report = json.loads(result.stdout)
    assert min(report[field] for field in ("tokens_per_second", "flops", "peak_memory_bytes")) > 0
    assert report["kernels"]


def test_status_without_a_server_exits_1(nibble):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"

        result = nibble.run("status", status=1, server=address, insecure=True)

    assert error_line(result).startswith(f"the server at {address}: nothing listens there")


# ---- The terminal and signals ----


def test_without_a_terminal_progress_is_plain_lines(nibble, job, tmp_path):
    result = nibble.run("train", **job, max_steps=3, output=tmp_path / "output")

    steps = re.findall(r"^step (\d)/3  loss \d.* tokens/s  \w+ left$", result.stderr, re.MULTILINE)
    assert steps == ["1", "2", "3"]
    assert result.stderr.replace("\n", "").isprintable()
    assert result.stdout == ""


@pytest.fixture
def pseudo_terminal():
    """Our end, and a launcher that makes the other a command's log and controlling terminal."""
    ours, theirs = os.openpty()
    yield ours, ["sh", "-c", 'exec "$@" 2<>"$0"', os.ttyname(theirs)]
    os.close(ours)
    os.close(theirs)


def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_no_process(nibble, pseudo_terminal, job, tmp_path):
    bar = rb"\r\x1b\[Ktraining \[[#-]+\] \d+/\d+  loss \d+\.\d+  \d+ tokens/s  \w+ left"
    terminal, launcher = pseudo_terminal
    process = nibble.start(
        "train", launcher=launcher, **job, workers=2, max_steps=10**6, output=tmp_path / "output"
    )
    screen = bytearray()

    def shows(pattern):
        while select.select([terminal], [], [], 0)[0]:
            screen.extend(os.read(terminal, 4096))
        return re.search(pattern, screen)

    process.wait_until(lambda: shows(bar))
    assert len(process.family()) == 3
    os.write(terminal, b"\x03")
    process.finish(-signal.SIGINT)

    assert not shows(rb"step \d+/")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_to_train_leaves_no_process(nibble, job, tmp_path, number):
    process = nibble.start("train", **job, workers=2, max_steps=ENDLESS, output=tmp_path / "output")
    metrics_file = Output(tmp_path / "output").metrics_file
    process.wait_until(lambda: metrics_file.exists() and metrics_file.stat().st_size)
    assert len(process.family()) == 3

    process.send_signal(number)

    # A killed parent cannot wait for its workers, so they follow a moment later.
    deadline = time.monotonic() + TIME_LIMIT_S
    while number == signal.SIGKILL and process.family() and time.monotonic() < deadline:
        time.sleep(0.01)
    process.finish(-number)
