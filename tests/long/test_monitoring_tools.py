"""nibble through the tools that people watch jobs with, each as its makers ship it."""

import json
import os
import shlex
import shutil
import struct
import subprocess

import pytest

from support.client import Client, Worker, pb
from support.fleet import STEP_COUNT
from support.processes import TIME_LIMIT_S
from support.program import ROOT, program_path

# Prints all that it has read whenever it is sent a line, as a running TensorBoard would reload.
TENSORBOARD_READER = """
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
run = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0})
for _ in sys.stdin:
    tags = run.Reload().Tags()["scalars"]
    print(json.dumps({t: [[e.step, e.value] for e in run.Scalars(t)] for t in tags}), flush=True)
"""


def run(*command, check=True, **options):
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, timeout=TIME_LIMIT_S, **options)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


@pytest.fixture(scope="session")
def promtool(tmp_path_factory):
    """Unpacked from the system's package, since installing that would start a Prometheus."""
    unpacked = ROOT / ".venv/prometheus/usr/bin/promtool"
    if shutil.which("promtool") or unpacked.exists():
        return shutil.which("promtool") or unpacked
    if not shutil.which("apt-get"):
        pytest.skip("promtool is not installed")
    folder = tmp_path_factory.mktemp("prometheus")
    run("apt-get", "download", "prometheus", cwd=folder)
    run("dpkg-deb", "--extract", *folder.glob("*.deb"), ROOT / ".venv/prometheus")
    return unpacked


@pytest.mark.parametrize("insecure", [False, True])
def test_grpcurl_needs_no_proto_file(nibble, small_job, conda_forge, tmp_path, insecure):
    server = nibble.serve(**small_job, insecure=insecure, linger=True)
    access = json.loads(server.output.view_file.read_text())
    security = ["-plaintext"]
    if not insecure:
        (tmp_path / "cert.pem").write_text(access["certificate"])
        header = "authorization: Bearer ${TOKEN}"
        security = ["-cacert", "cert.pem", "-authority", "nibble", "-expand-headers", "-H", header]

    def grpcurl(*words, **options):
        command = [conda_forge("grpcurl") / "grpcurl", *security, server.address, *words]
        return run(*command, cwd=tmp_path, env={"TOKEN": access.get("token", "")}, **options)

    nibble.run("worker", join=server.output.join_file, insecure=insecure, device="cpu", threads=1)

    assert {"nibble.v1.ParameterServer", "grpc.health.v1.Health"} <= {
        *grpcurl("list").stdout.split()
    }
    assert "Hands in the gradient sum of a lease" in grpcurl("describe").stdout
    assert "double loss = 4;" in grpcurl("describe", "nibble.v1.Status").stdout
    assert "not found" in grpcurl("describe", "nibble.v1.Nothing", check=False).stderr
    assert json.loads(grpcurl("grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}
    for method in ("GetStatus", "WatchStatus"):
        status = json.loads(grpcurl(f"nibble.v1.ParameterServer/{method}").stdout)
        assert (status["state"], status["step"]) == ("finished", STEP_COUNT)
        assert status["loss"] == server.output.column("loss")[-1]
    if not insecure:
        assert "PermissionDenied" in grpcurl("nibble.v1.ParameterServer/Stop", check=False).stderr


def test_promtool_accepts_the_textfile_whatever_the_names(nibble, small_job, promtool, tmp_path):
    textfile = tmp_path / "job.prom"
    evaluated = {**small_job, "eval_data": small_job["data"], "prometheus": textfile}
    server = nibble.serve(tmp_path / 'an "odd"\noutput\\', **evaluated, linger=True)
    names = ['say "cheese"', "two\nlines", "ends in \\", "Zoë", "twin", "twin"]

    with Client(server.output.join_file) as client:
        workers = [Worker(client, name, device_kind=name) for name in names]
        odd = pb.WorkerFigures(placement='"\n', wait_seconds=float("nan"))
        client.call("ReportProgress", pb.ProgressReport(worker_id=workers[0].id, figures=odd))
        server.process.wait_until(lambda: 'placement="\\"' in textfile.read_text())
        with_workers = textfile.read_text()
    nibble.run("worker", join=server.output.join_file, device="cpu", threads=1)
    server.process.wait_until(lambda: "nibble_eval_loss" in textfile.read_text())

    assert with_workers.count("\nnibble_worker_info{") == len(names)
    for text in (with_workers, textfile.read_text()):
        run(promtool, "check", "metrics", input=text)
        series = [line.rpartition(" ")[0] for line in text.splitlines() if line[0] != "#"]
        assert len(set(series)) == len(series)  # promtool lets twins pass; node_exporter does not


class TensorBoard:
    def __init__(self, python, folder):
        command = [python, "-c", TENSORBOARD_READER, folder]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=TIME_LIMIT_S)

    def assert_shows(self, output):
        os.write(self.process.stdin.fileno(), b"\n")
        scalars = json.loads(self.process.stdout.readline())
        tags = {f"train/{name}": name for name in ("loss", "grad_norm", "learning_rate")}
        for tag, field in {**tags, "eval/loss": "eval_loss"}.items():
            lines = [line for line in output.metrics() if field in line]
            assert lines
            points = [[line["step"], as_float32(line[field])] for line in lines]
            if field == "eval_loss":
                points.insert(0, [0, as_float32(output.metrics()[0]["initial_eval_loss"])])
            assert scalars[tag] == points


def as_float32(number):
    return struct.unpack("f", struct.pack("f", number))[0]


def test_tensorboard_shows_each_step_once_through_a_kill(fleet, conda_forge):
    python, output = conda_forge("tensorboard") / "python", fleet.output
    fleet.job = {**fleet.job, "eval_data": fleet.job["data"], "eval_steps": 4, "save_steps": 5}
    fleet.serve()
    fleet.gather("a")
    fleet.run_to(7)
    fleet.wait_until(lambda: 5 in fleet.checkpoints() and fleet.status()["step"] == 7)

    with TensorBoard(python, output.folder) as left_open:
        left_open.assert_shows(output)
        fleet.server.kill()
        fleet.workers["a"].kill()
        fleet.serve()
        assert fleet.steps_logged() == 5
        with TensorBoard(python, output.folder) as after_the_resume:
            after_the_resume.assert_shows(output)
        fleet.start_worker("b")
        fleet.finish()
        fleet.wait_until(lambda: fleet.status()["state"] == "finished")
        left_open.assert_shows(output)

    fleet.server.kill()
    (events,) = output.folder.glob("events.out.tfevents.*")
    events.write_bytes(events.read_bytes()[:300] + b"damage")
    fleet.serve()
    with TensorBoard(python, output.folder) as after_damage:
        after_damage.assert_shows(output)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_watch_in_tmux_through_a_restart_and_a_resize(fleet, conda_forge, tmp_path, no_color):
    program = conda_forge("tmux") / "tmux"

    def tmux(*words):
        return run(program, "-u", "-f", os.devnull, "-S", "tmux", *words, cwd=tmp_path).stdout

    def await_screen(*texts, process=None):
        def screen():
            shown = tmux("capture-pane", "-p")
            return shown if all(text in shown for text in texts) else None

        return (process or fleet.server).wait_until(screen)

    fleet.serve(save_steps=6)
    fleet.gather("first")
    fleet.run_to(12)
    watch = [program_path(), "status", "--watch", "--join", fleet.output.view_file]
    shell = (
        f"LC_ALL=C.UTF-8 NO_COLOR={no_color} {shlex.join(map(str, watch))}; echo exit $?; read _"
    )
    tmux("new-session", "-d", "-x", "120", "-y", "30", shell)
    try:
        wide = await_screen(
            "12 of 24 steps done", "█░", " 50%", "saved at step 12", "MICRO-BATCHES"
        )
        assert sum("\u2800" < character <= "\u28ff" for character in wide) > 80  # the curve
        assert ("\x1b[" in tmux("capture-pane", "-p", "-e")) == (not no_color)

        tmux("resize-window", "-x", "36", "-y", "20")
        narrow = await_screen("█░", " 50%\n", "TOKENS/S\nfirst ")
        assert narrow.count("steps done") == 1

        fleet.server.kill()
        await_screen("waiting: the server at", "12 of 24", process=fleet.workers["first"])
        fleet.serve()
        fleet.finish()
        assert "waiting:" not in await_screen("finished", "100%", "exit 0")
    finally:
        tmux("kill-server")
