"""The units, as the package installs them, under a systemd that has booted a minimal Debian."""

import json
import os
import re

import pytest

from support import debian, deployed
from support.fleet import Trained
from support.program import Output

WORKER = "nibble-worker@a"
CREDENTIALS = "/etc/nibble/credentials"


@pytest.fixture(scope="module")
def machine(clean_root, packages, tmp_path_factory):
    clean_root.install("systemd", "dbus", packages["nibble"])
    with debian.boot(clean_root, tmp_path_factory.mktemp("boot") / "console") as booted:
        booted.run(f"nibble credentials {CREDENTIALS} --advertise 127.0.0.1:7070")
        (clean_root / "etc/nibble/worker.env").write_text("NIBBLE_THREADS=1\n")
        for name in ("a", "watched"):
            (clean_root / f"etc/nibble/worker-{name}.env").write_text("NIBBLE_DEVICE=cpu\n")
        yield booted


@pytest.fixture(scope="module")
def job(machine, long_job):
    return deployed.carry(long_job, machine.root / "srv/job", "/srv/job")


class Service:
    """An instance of the server's unit."""

    def __init__(self, machine, name, job):
        self.machine = machine
        self.unit = f"nibble-server@{name}"
        self.output = Output(machine.root / f"var/lib/private/nibble/{name}")
        (machine.root / f"etc/nibble/{name}.yaml").write_text(json.dumps(job))

    def steps_logged(self):
        file = self.output.metrics_file
        return file.read_bytes().count(b"\n") if file.exists() else 0

    def advance(self):
        step = self.steps_logged() + 25
        self.machine.wait_until(lambda: self.steps_logged() >= step)


@pytest.fixture(autouse=True)
def stop_all(machine):
    yield
    machine.run("systemctl stop 'nibble-*'; systemctl reset-failed")


def await_state(machine, unit, state):
    machine.wait_until(lambda: machine.show(unit, "SubState") == state)


def await_restart(machine, unit):
    machine.wait_until(lambda: machine.show(unit, "NRestarts") == "1")
    await_state(machine, unit, "running")


def override(machine, unit, *settings):
    folder = machine.root / f"etc/systemd/system/{unit}.service.d"
    folder.mkdir()
    (folder / "test.conf").write_text("\n".join(["[Service]", *settings, ""]))
    machine.run("systemctl daemon-reload")


@pytest.mark.parametrize("unit", ["nibble-server@x.service", "nibble-worker@x.service"])
def test_systemd_finds_the_unit_valid_and_hardened(machine, unit):
    verify = f"systemd-analyze verify --man=no --recursive-errors=no {unit} 2>&1"
    assert machine.run(verify) == ""

    report = machine.run(f"systemd-analyze security {unit}")
    assert float(re.search(r"exposure level for \S+: ([\d.]+)", report)[1]) <= 2.5


def test_a_killed_worker_and_a_killed_server_come_back_and_finish(
    machine, job, long_job_undisturbed
):
    server = Service(machine, "killed", job)
    machine.run(f"systemctl start {WORKER} {server.unit}")

    for unit in (WORKER, server.unit):
        server.advance()
        machine.run(f"systemctl kill --signal=KILL {unit}")
        await_restart(machine, unit)
    for unit in (WORKER, server.unit):
        await_state(machine, unit, "dead")  # and not "auto-restart"
        assert machine.show(unit, "Result") == "success"

    assert "resuming after step" in machine.run(f"journalctl --unit={server.unit}")
    assert Trained.read(server.output) == long_job_undisturbed
    machine.run("test -f /var/lib/nibble/killed/adapter_config.json")
    for role in ("server", "worker"):
        assert machine.run(f"find /var/cache/nibble-{role}/ -type f")


def test_a_killed_server_that_takes_jobs_comes_back_with_its_queue(
    machine, job, long_job_undisturbed
):
    server = Service(machine, "pool", {"model": job["model"]})
    first = Output(server.output.folder / "first")
    admin = f"--join {CREDENTIALS}/admin.json"
    (machine.root / "srv/first.yaml").write_text(json.dumps(job))
    machine.run(
        f"systemctl start {server.unit}; nibble submit {admin} --name first /srv/first.yaml"
    )
    line = "serving, 1 job running, 0 queued, 0 workers"
    machine.wait_until(lambda: machine.show(server.unit, "StatusText") == line)

    machine.run(f"systemctl kill --signal=KILL {server.unit}")
    await_restart(machine, server.unit)
    machine.run(f"systemctl start {WORKER}; nibble status {admin} --watch --job first")

    assert Trained.read(first) == long_job_undisturbed
    machine.run(f"nibble stop {admin}")
    for unit in (WORKER, server.unit):
        await_state(machine, unit, "dead")
        assert machine.show(unit, "Result") == "success"


def test_a_started_server_answers_and_a_stopped_one_has_saved(machine, job):
    server = Service(machine, "stopped", {**job, "save_steps": 0})
    machine.run(f"systemctl start {server.unit}; nibble status --join {CREDENTIALS}/admin.json")
    machine.run(f"systemctl start {WORKER}")
    server.advance()
    machine.run(f"nibble pause --join {CREDENTIALS}/admin.json")

    line = rf"paused, step (\d+) of {deployed.STEP_COUNT}, loss \d\.\d+, 1 worker"
    machine.wait_until(lambda: re.fullmatch(line, machine.show(server.unit, "StatusText")))
    for unit in (WORKER, server.unit):
        process = machine.run(f"cat /proc/{machine.show(unit, 'MainPID')}/status")
        assert int(re.search(r"Uid:\s+(\d+)", process)[1]) != 0
        assert re.search(r"Seccomp:\s+2", process)
        machine.run(f"systemctl stop {unit}")
        assert machine.show(unit, "Result") == "success"
    saved = [folder.name for folder in server.output.folder.glob("checkpoints/step-*")]
    assert [int(name.removeprefix("step-")) for name in saved] == [server.steps_logged()]


@pytest.mark.parametrize(
    ("mistake", "status", "cause"),
    [({"lora_rnak": 8}, 2, "unknown key lora_rnak"), ({"data": "absent.csv"}, 1, "absent.csv")],
)
def test_a_wrong_configuration_is_not_restarted(machine, job, mistake, status, cause):
    server = Service(machine, f"wrong{status}", {**job, **mistake})

    machine.run(f"systemctl start {server.unit} || true")

    await_state(machine, server.unit, "failed")
    assert machine.show(server.unit, "ExecMainStatus") == str(status)
    assert cause in machine.show(server.unit, "StatusText")


def test_a_worker_without_its_gpu_fails_rather_than_use_the_cpu(machine):
    machine.run("systemctl start nibble-worker@gpu || true")

    await_state(machine, "nibble-worker@gpu", "failed")
    assert "install the package nibble-cuda" in machine.show("nibble-worker@gpu", "StatusText")


def test_a_server_whose_port_is_taken_tries_again(machine, job):
    first, second = Service(machine, "first", job), Service(machine, "second", job)
    machine.run(f"systemctl start {first.unit}; systemctl start --no-block {second.unit}")

    await_state(machine, second.unit, "auto-restart")
    assert machine.show(second.unit, "ExecMainStatus") == str(os.EX_TEMPFAIL)
    machine.run(f"systemctl stop {first.unit}")
    await_state(machine, second.unit, "running")


def test_the_watchdog_restarts_a_frozen_server_and_spares_a_waiting_worker(machine, job):
    server, worker = Service(machine, "frozen", job), "nibble-worker@watched"
    for unit in (server.unit, worker):
        override(machine, unit, "WatchdogSec=3s")
    machine.run(f"systemctl start {server.unit}; systemctl kill --signal=STOP {server.unit}")
    machine.run(f"systemctl start {worker}")

    await_restart(machine, server.unit)

    server.advance()
    assert "Watchdog timeout" in machine.run(f"journalctl --unit={server.unit}")
    assert "Watchdog timeout" not in machine.run(f"journalctl --unit={worker}")
