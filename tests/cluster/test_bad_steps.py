"""A step that goes wrong is tried again or stops the job. It never reaches the adapter."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import adapters
from support.checkpoints import Checkpoint, generate_weights, tiny_config
from support.client import Code, refusal
from support.data import write_rows
from support.errors import error_line
from support.program import Nibble, Output
from support.scripted import MICRO_BATCH_COUNT, data_line, scripted_servers, write_job

MOST_DEATHS = 20  # more than it takes to convict a row


@dataclass(frozen=True)
class Undisturbed:
    adapter: bytes = field(repr=False)
    device_kind: str


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, job):
    folder = tmp_path_factory.mktemp("undisturbed")
    with Nibble(folder / "nibble") as nibble:
        log = nibble.run("train", **job, device="cpu", output=folder / "output").stderr
    device_kind = re.search(r"joined with 1 device \((.+)\)", log)[1]
    return Undisturbed(Output(folder / "output").adapter_bytes(), device_kind)


@pytest.fixture
def serve(nibble, job):
    with scripted_servers(nibble, job) as start:
        yield start


def assert_stopped_after(output, step):
    """The finished steps are saved, and nothing looks like the result of a whole job."""
    assert output.column("step") == list(range(1, step + 1))
    saved = [path.name for path in sorted(output.folder.glob("checkpoints/step-*"))]
    assert saved[-1:] == ([f"step-{step:08}"] if step else [])
    assert not (output.folder / adapters.WEIGHTS_FILE).exists()


# ---- Numbers that are not finite ----


def test_a_diverging_job_stops_with_finite_checkpoints(nibble, job, tmp_path):
    output = Output(tmp_path / "output")
    wild = {"learning_rate": 1e6, "max_steps": 20, "target_modules": "all-linear"}

    result = nibble.run(
        "train", status=1, **{**job, **wild}, device="cpu", save_steps=1, output=output.folder
    )

    error = re.search(r"^error: step (\d+)\b.*lower --learning-rate", result.stderr, re.MULTILINE)
    assert error, result.stderr
    assert_stopped_after(output, int(error[1]) - 1)
    assert all(0 < loss < np.inf for loss in output.column("loss"))
    files = list(output.folder.glob("checkpoints/*/*.safetensors"))
    assert files
    for path in files:
        assert all(np.isfinite(tensor).all() for tensor in load_file(path).values()), path


def test_weights_that_overflow_stop_the_first_step(nibble, job, tmp_path):
    weights = generate_weights(tiny_config())
    weights["model.norm.weight"][:] = 3e38
    model = Checkpoint(tiny_config()).write(tmp_path / "model", weights)
    output = Output(tmp_path / "output")

    result = nibble.run(
        "train", status=1, **{**job, "model": model}, device="cpu", output=output.folder
    )

    assert re.search(r"^error: step 1, data line \d+: .*not finite", result.stderr, re.MULTILINE)
    assert_stopped_after(output, 0)


@pytest.mark.parametrize("held_out", [False, True])
def test_the_one_row_that_is_not_finite_is_named(nibble, job, tmp_path, held_out):
    poison = 7
    weights = generate_weights(tiny_config())
    weights["model.embed_tokens.weight"][poison] = 3e38
    model = Checkpoint(tiny_config()).write(tmp_path / "model", weights)
    rows = [{"input_ids": [10 + row, 20, 30, 40]} for row in range(4)]
    sound = write_rows(tmp_path / "sound.jsonl", rows)
    rows[2]["input_ids"][1] = poison
    spoilt = write_rows(tmp_path / "spoilt.jsonl", rows)
    files = {"data": sound, "eval_data": spoilt} if held_out else {"data": spoilt}
    options = {**job, **files, "model": model, "micro_batch_tokens": 64}

    result = nibble.run("train", status=1, **options, device="cpu", output=tmp_path / "output")

    error = re.search(r"^error: (.*)", result.stderr, re.MULTILINE)[1]
    place = "step 1, data line 3"
    if held_out:
        place = f"the evaluation before {place} of {spoilt}"
    assert error.startswith(f"{place}: the ")
    assert error.endswith(f"without that row, run again with --skip-lines {spoilt}:3")


@pytest.mark.parametrize("sign", [1, -1])
def test_sums_that_overflow_on_the_server_stop_the_job(serve, sign):
    server = serve()
    worker = server.join("huge")
    worker.do_step()

    for _ in range(2):
        assert worker.contribute(worker.lease(), sign * 1e8)

    assert "too large" in worker.last_word().ended.error
    assert error_line(server.finish(status=1)).startswith("step 2: the gradient is too large")
    assert_stopped_after(server.output, 1)


# ---- Micro-batches that fail, and workers that die ----


def test_a_micro_batch_that_fails_once_leaves_the_same_bytes(serve, undisturbed):
    server = serve()
    worker = server.join("unlucky")
    lease = worker.lease()

    worker.report_failure(lease, "a cosmic ray")

    assert server.finish_with_real_worker() == undisturbed.adapter
    warning = f"step 1, data line {data_line(lease)}: a cosmic ray on worker unlucky; trying again"
    assert warning in server.process.stderr


def test_a_micro_batch_that_fails_on_two_workers_stops_the_job(serve):
    server = serve()
    first, second = server.join("first"), server.join("second")
    first.do_step()
    bad, good = first.lease(), second.lease()

    first.report_failure(bad, "it is cursed")
    assert first.lease().micro_batch != bad.micro_batch
    assert second.contribute(good)
    retry = second.lease()
    assert retry.micro_batch == bad.micro_batch
    second.report_failure(retry, "it is cursed")

    told = first.last_word().ended.error
    assert told.startswith(f"step 2, data line {data_line(bad)}: it is cursed")
    assert server.await_end().state == "failed"
    assert error_line(server.finish(status=1)) == told
    assert_stopped_after(server.output, 1)


def die_on_line(server, name, line):
    """A new worker does all that it is given, until that is this line."""
    worker = server.join(name)
    while data_line(lease := worker.lease()) != line:
        assert worker.contribute(lease)
    server.kill(worker)


def test_a_micro_batch_that_kills_every_taker_stops_the_job(serve):
    lethal_line = 7
    server = serve()

    for number in range(MOST_DEATHS):
        die_on_line(server, f"taker-{number}", lethal_line)
        if server.admin.status().state == "failed":
            break

    assert 5 <= number < MOST_DEATHS - 1
    error = error_line(server.finish(status=1))
    assert error.startswith(f"step 2, data line {lethal_line}: every worker that takes these rows")
    assert re.search(rf"--skip-lines \S+data.jsonl:{lethal_line}$", error)
    assert_stopped_after(server.output, 1)


def test_a_row_that_kills_every_small_worker_waits_for_a_large_one_that_is_loading(serve):
    long_line = 7
    server = serve()
    large = server.join("large")

    for number in range(MOST_DEATHS):
        die_on_line(server, f"small-{number}", long_line)

    lease = large.lease()
    assert data_line(lease) == long_line
    assert large.contribute(lease)
    server.finish()


def test_short_lives_are_not_blamed_on_the_row_that_outlasts_them(serve):
    long_line = 7
    server = serve()
    while "workers keep dying on these rows" not in server.process.stderr:
        die_on_line(server, "mayfly", long_line)

    # They die whether or not they are given the row.
    with ThreadPoolExecutor() as threads:
        for _ in range(MOST_DEATHS):
            worker = server.join("mayfly")
            threads.submit(worker.lease)
            server.process.wait_until(lambda: server.workers()["mayfly"].state != "loading")
            server.kill(worker)

    assert server.admin.status().state == "waiting"
    survivor = server.join("survivor")
    assert survivor.contribute(survivor.lease())
    server.finish()


def test_workers_that_die_young_make_the_job_wait(serve, undisturbed):
    server = serve()

    for number in range(5 * MICRO_BATCH_COUNT):
        worker = server.join(f"mayfly-{number}")
        worker.lease()
        server.kill(worker)

    assert server.admin.status().state == "waiting"
    assert "waiting for a worker that lives long enough" in server.process.stderr
    assert server.finish_with_real_worker() == undisturbed.adapter


# ---- Audits ----


def test_an_audit_names_and_drops_the_worker_with_wrong_sums(serve, undisturbed):
    server = serve(audit=1)
    faulty = server.join("faulty", device_kind=undisturbed.device_kind)
    # While it is there, the server waits for further opinions, however late the others come.
    bystander = server.join("bystander", device_kind=undisturbed.device_kind)
    lease = faulty.lease()
    bystander.lease()

    assert not faulty.contribute(lease, 1.0)
    sound = [server.start_real_worker() for _ in range(2)]

    assert "audit" in faulty.last_word().dismissal.error
    code, _ = refusal(server.join, "faulty again", process_id=faulty.process_id)
    assert code == Code.PERMISSION_DENIED
    server.kill(bystander)
    for worker in sound:
        worker.finish()
    log = server.finish().stderr
    assert re.findall(r"dropping worker (\S+),", log) == ["faulty"]
    assert server.output.adapter_bytes() == undisturbed.adapter


def test_an_audit_that_nobody_can_settle_stops_the_job(serve):
    server = serve(audit=1)
    first, second = server.join("first"), server.join("second")
    lease = first.lease()
    second.lease()

    assert not first.contribute(lease, 1.0)
    repeated = second.lease()
    assert repeated.micro_batch == lease.micro_batch
    assert not second.contribute(repeated, 2.0)

    error = error_line(server.finish(status=1))
    assert error.startswith(f"step 1, data line {data_line(lease)}: the audit found sums that")
    assert_stopped_after(server.output, 0)


def test_a_lone_worker_goes_unaudited_and_the_log_says_so(serve, undisturbed):
    server = serve(audit=1)

    assert server.finish_with_real_worker(name="lone") == undisturbed.adapter
    assert server.process.stderr.count("without its audit while lone is the only worker") == 1
