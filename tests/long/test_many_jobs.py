"""Servers that take jobs: on emulated GPUs, and under kills at random moments."""

import json
import random
import signal
import threading
import time

import pytest

from cluster.test_cuda_node import RESERVED_MIB
from cluster.test_placement import CONFIG
from support.checkpoints import Checkpoint
from support.emulator import emulated_gpus
from support.fleet import ONE_THREAD, Trained
from support.jobs import JobServer, write_unlike_jobs
from support.program import Nibble


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Checkpoint(CONFIG).write(tmp_path_factory.mktemp("base") / "model")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return write_unlike_jobs(tmp_path_factory.mktemp("jobs"), step_count=4)


@pytest.fixture(scope="module")
def alone_on_a_gpu(tmp_path_factory, base, jobs):
    with Nibble(tmp_path_factory.mktemp("alone")) as nibble:
        return {
            name: Trained.read(nibble.train(model=base, **job, **emulated_gpus(1)))
            for name, job in jobs.items()
        }


@pytest.mark.parametrize(
    ("placement", "devices"), [("replicated", 2), ("sharded", 3), ("offload", 1)]
)
def test_jobs_share_gpus_under_each_placement(
    nibble, tmp_path, base, jobs, alone_on_a_gpu, placement, devices
):
    gpus = {"placement": placement, **emulated_gpus(devices), "threads": None}
    with JobServer(nibble, base, tmp_path) as server:
        server.serve(save_steps=1)
        for name, job in jobs.items():
            server.submit(name, **job)
        worker = server.start_worker(**gpus)
        server.advance(8)
        assert worker.stderr.count(f": {placement}, ") == devices, "the base is placed once"
        server.restart()

        assert {name: server.finish(name) for name in jobs} == alone_on_a_gpu


def test_a_job_too_large_for_one_gpu_runs_once_a_larger_one_joins(nibble, tmp_path, base, jobs):
    small = {"model": base, **jobs["head"], "max_steps": 2, "lora_r": 1}
    large = {**small, "lora_r": 256}
    planned = {k: small[k] for k in ("model", "lora_r", "target_modules", "micro_batch_tokens")}
    plan = nibble.run("plan", json=True, device_memory="1GiB", max_length=32, **planned).stdout
    needed = json.loads(plan)["placements"]["replicated"]["device_bytes"]
    gpu = {**emulated_gpus(1), "threads": None}
    with JobServer(nibble, base, tmp_path) as server:
        server.serve()
        server.submit("large", **large)
        server.submit("small", **small)
        server.start_worker("small", device_memory=needed + (RESERVED_MIB + 1 << 20), **gpu)

        assert server.finish("small") == Trained.read(nibble.train(**small, **gpu))
        assert server.status("large").state == "waiting"
        assert "worker small gave up" in server.status("large").limit_text
        server.start_worker("large", **gpu)
        assert server.finish("large") == Trained.read(nibble.train(**large, **gpu))


@pytest.mark.parametrize("seed", range(5))
def test_no_job_is_lost_or_changed_by_kills_at_any_moment(nibble, tmp_path, small_job, seed):
    chance = random.Random(seed)
    kinds = write_unlike_jobs(tmp_path, step_count=10)
    model = small_job["model"]
    alone = {k: Trained.read(nibble.train(model=model, **kinds[k], **ONE_THREAD)) for k in kinds}
    waiting = [f"{kind}-{index}" for index in range(4) for kind in kinds]
    options = {"max_jobs": 3, "save_steps": 1}
    with JobServer(nibble, model, tmp_path) as server:
        server.serve(**options)
        for name in "ab":
            server.start_worker(name)
        names = list(waiting)
        for kill_count in range(100):
            listed = list(server.states())
            assert listed == names[: len(listed)]
            assert len(listed) >= len(names) - len(waiting), "an accepted job is lost"
            kept = {path.name for path in server.root.folder.iterdir()} - {".queue"}
            assert kept == set(listed)
            waiting = names[len(listed) :]
            if not waiting and set(server.states().values()) == {"finished"}:
                break
            life_s = chance.uniform(0, 0.1 + 0.02 * kill_count)
            killer = threading.Timer(life_s, server.process.send_signal, [signal.SIGKILL])
            killer.start()
            while waiting:
                job = kinds[waiting[0].partition("-")[0]]
                if server.submit(waiting[0], **job, status=None).status != 0:
                    break
                waiting.pop(0)
            time.sleep(chance.uniform(0, life_s))
            name = chance.choice("ab")
            server.workers[name].kill()
            server.start_worker(name)
            killer.join()
            server.restart(**options)

        for name in names:
            assert server.finish(name) == alone[name.partition("-")[0]], name
