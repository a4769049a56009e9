"""Jobs share a base and a fleet, and none has a bearing on another."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest

from support.checkpoints import Checkpoint, tiny_config
from support.client import Worker
from support.data import token_rows, write_rows
from support.fleet import ONE_THREAD, Trained
from support.jobs import JobServer, write_unlike_jobs
from support.program import Nibble

STEP_COUNT = 16


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return write_unlike_jobs(tmp_path_factory.mktemp("jobs"), STEP_COUNT)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, small_job, jobs):
    with Nibble(tmp_path_factory.mktemp("alone")) as nibble:
        return {
            name: nibble.train(model=small_job["model"], **job, **ONE_THREAD)
            for name, job in jobs.items()
        }


@pytest.fixture
def server(nibble, small_job, tmp_path):
    with JobServer(nibble, small_job["model"], tmp_path) as made:
        yield made


def assert_as_alone(server, alone, *names):
    for name in names or alone:
        assert server.finish(name) == Trained.read(alone[name]), name
        evaluations = [
            [line.get("eval_loss") for line in output.metrics()]
            for output in (server.output(name), alone[name])
        ]
        assert evaluations[0] == evaluations[1], name


def test_three_jobs_keep_their_bytes_through_every_mishap(server, jobs, alone):
    server.serve(save_steps=2)
    for name, job in jobs.items():
        server.submit(name, **job)
    server.start_worker("killed", devices=2, threads=2)
    server.advance(12)
    assert all(0 < job.step < STEP_COUNT for job in server.status().jobs), "they take turns"

    server.workers["killed"].kill()
    server.start_worker("drained", devices=3, threads=3, placement="sharded")
    server.advance(6)
    server.start_worker("frozen")
    server.run("drain", "drained")
    server.advance(6)
    server.restart(save_steps=2)
    server.advance(6)
    server.workers["frozen"].send_signal(signal.SIGSTOP)
    assert "finished" not in server.states().values()
    server.start_worker("last", placement="offload")

    assert_as_alone(server, alone)
    assert "resuming after step" in server.process.stderr


def test_a_hung_worker_starves_no_job_while_the_others_have_work(server, jobs, alone):
    server.serve()
    server.submit("dora", **jobs["dora"])
    hung = Worker(server.client(server.root.join_file), "hung")
    hung.lease()
    for name in ("busy", "busier"):
        server.submit(name, data=jobs["dora"]["data"], max_steps=10**6, batch_size=15)
    server.start_worker()

    assert_as_alone(server, alone, "dora")


def test_a_job_that_fails_harms_no_other(server, jobs, alone):
    server.serve()
    server.submit("wild", **{**jobs["head"], "learning_rate": 1e30})
    server.submit("dpo", **jobs["dpo"])
    worker = server.start_worker()

    assert_as_alone(server, alone, "dpo")
    server.await_states(wild="failed")
    error = server.status("wild").error
    assert "--learning-rate" in error
    assert ".queue" not in error
    assert f"wild: {error[:20]}" in server.run("jobs").stdout
    assert "the job failed" in server.run("status", job="wild", watch=True, status=1).stderr
    assert worker.stderr.count("joined ") == 1


def test_a_job_whose_folder_is_removed_keeps_no_other_waiting(server, jobs, alone, tmp_path):
    server.serve(max_jobs=1)
    server.submit("lost", **jobs["dora"])
    server.submit("head", **jobs["head"])
    server.start_worker()
    server.advance(2)
    shutil.rmtree(server.output("lost").folder)

    assert_as_alone(server, alone, "head")
    assert "--job lost --output DIR" in server.status("lost").error
    assert "nibble fetch" in server.refusal("resume", job="lost")
    server.run("fetch", job="lost", output=tmp_path / "rescued")
    assert (tmp_path / "rescued/adapter_model.safetensors").read_bytes() == (
        alone["dora"].adapter_bytes()
    )
    server.run("stop", job="lost")
    server.wait_until(lambda: "lost" not in server.states())


def test_a_job_that_fits_no_worker_waits_for_a_larger_one(nibble, tmp_path):
    longest = 2**18  # with this model and 8 devices, over 1 TiB
    config = tiny_config(hidden_size=16, num_hidden_layers=1, intermediate_size=2**16)
    model = Checkpoint(config).write(tmp_path / "wide")
    adapter = {"lora_r": 1, "target_modules": "q_proj", "max_length": longest}
    with JobServer(nibble, model, tmp_path) as server:
        server.serve()
        for name, length in (("long", longest), ("short", 8)):
            data = write_rows(tmp_path / f"{name}.jsonl", [{"input_ids": [1] * length}])
            server.submit(name, data=data, **adapter)
        server.start_worker("small", devices=8)

        server.finish("short")
        server.wait_until(lambda: "gave up" in server.status("long").limit_text)
        status = server.status("long")
        assert status.state == "waiting"
        assert re.search(
            rf"worker small gave up: .*would need.*the longest row, long.jsonl:1, has {longest}",
            status.limit_text,
        )
        large = Worker(server.client(server.root.join_file), "large")
        assert len(large.lease().micro_batch.tokens) == longest
        assert server.status("long").state == "training"
        assert server.worker_states() == {"small": "idle", "large": "computing"}


def test_a_faulty_worker_is_named_in_every_job_that_it_may_have_spoilt(server, jobs):
    job = {"data": jobs["dora"]["data"], "batch_size": 1, "lora_r": 1}
    server.serve()
    faulty, b, c = (Worker(server.client(server.root.join_file), name) for name in "fbc")
    server.submit("trusting", **job)
    lease = faulty.lease()
    server.run("pause", job="trusting")
    faulty.contribute(lease, 2)
    server.submit("audited", **job, audit=1)
    with ThreadPoolExecutor() as pool:
        lease = faulty.lease()
        asking = {pool.submit(worker.lease): worker for worker in (b, c)}
        server.wait_until(lambda: "loading" not in server.worker_states().values())
        faulty.contribute(lease, 2)
        for granted in as_completed(asking):
            asking[granted].contribute(granted.result(), 1)

    assert "an audit" in faulty.last_word().dismissal.error
    for name in ("audited", "trusting"):
        assert any("worker f" in e.text and "faulty" in e.text for e in server.status(name).events)


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="sanitizers keep what is freed")
def test_a_worker_holds_the_base_once(nibble, tmp_path):
    config = tiny_config(hidden_size=512, intermediate_size=4096, num_hidden_layers=4)
    model = Checkpoint(config).write(tmp_path / "model")
    base_bytes = 2 * 4 * 3 * 512 * 4096  # the feed-forward weights, in 16 bits
    data = write_rows(tmp_path / "rows.jsonl", token_rows(2, shortest=4, longest=4))
    job = {"data": data, "batch_size": 1, "target_modules": "q_proj"}
    with JobServer(nibble, model, tmp_path) as server:
        server.serve(quant="none")
        worker = server.start_worker(server=None)
        server.submit("first", **job)
        server.finish("first")
        with_one = peak_bytes(worker)
        worker.send_signal(signal.SIGSTOP)
        for rank in (1, 2, 3):
            server.submit(f"rank-{rank}", **job, lora_r=rank)
        worker.send_signal(signal.SIGCONT)
        for rank in (1, 2, 3):
            server.finish(f"rank-{rank}")

        assert with_one > base_bytes
        assert peak_bytes(worker) - with_one < base_bytes / 4
