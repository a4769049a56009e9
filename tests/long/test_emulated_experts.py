"""Mixtures of experts on emulated GPUs, in all that needs no reference."""

import json

import pytest

from cluster.test_expert_families import (
    CHECKPOINTS,
    JOBS,
    TARGETS,
    check_resuming,
    step_packed_and_apart,
    write_job,
)
from compare.mathematics.outcome import BF16_TOLERANCES
from support.checkpoints import Checkpoint
from support.emulator import emulated_gpus
from support.fleet import ONE_THREAD, Trained
from support.layers import text_config
from support.program import Nibble, Output


@pytest.fixture(scope="module", params=JOBS, ids="-".join)
def job(request, tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"), *request.param)


@pytest.fixture(scope="module")
def on_one_gpu(tmp_path_factory, job):
    with Nibble(tmp_path_factory.mktemp("one-gpu")) as nibble:
        return Trained.read(nibble.train(**job, **emulated_gpus(1)))


def test_sharded_gpus_that_recompute_leave_the_same_bytes(nibble, job, on_one_gpu):
    nibble.environment["CUDA_EMULATOR_ORDER"] = "5"
    options = {"placement": "sharded", "activations": "recompute", **emulated_gpus(2)}

    assert Trained.read(nibble.train(**job, **options)) == on_one_gpu


def test_a_gpu_that_offloads_at_the_middle_level_leaves_the_same_bytes(
    nibble, tmp_path, job, on_one_gpu
):
    nibble.environment["CUDA_EMULATOR_ORDER"] = "reversed"
    planned = {key: value for key, value in job.items() if key != "warmup_steps"}
    plan = json.loads(nibble.run("plan", json=True, device_memory="1GiB", **planned).stdout)
    too_little = plan["placements"]["offload"]["device_bytes"] + plan["reserve_bytes"] - 1
    options = {"placement": "offload", "device_memory": too_little, **emulated_gpus(1)}
    output = Output(tmp_path / "output")

    log = nibble.run("train", output=output.folder, **job, **options).stderr

    assert "recomputing gate and up" in log
    assert Trained.read(output) == on_one_gpu


@pytest.mark.parametrize(("name", "targets"), JOBS)
def test_fp8_follows_the_cpu(nibble, tmp_path, name, targets):
    job = write_job(tmp_path, name, targets)
    if name == "qwen3_5_moe":  # in FP8, a linear's sizes are multiples of 16
        heads = {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
        wider = text_config(CHECKPOINTS[name].config) | heads
        job["model"] = Checkpoint(wider).write(tmp_path / "wider")
    (exact,) = nibble.train(**job, max_steps=1, **ONE_THREAD).metrics()

    (rounded,) = nibble.train(**job, max_steps=1, precision="fp8", **emulated_gpus(1)).metrics()

    assert rounded["loss"] == pytest.approx(exact["loss"], rel=0.02)
    assert rounded["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.1)


def test_a_killed_job_resumes_to_the_same_bytes(nibble, tmp_path):
    check_resuming(nibble, tmp_path, write_job(tmp_path, "gpt_oss", "adapted"), emulated_gpus(1))


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4-moe"])
def test_packed_examples_match_those_alone_within_rounding(nibble, tmp_path, name):
    """An example's place among attention's tiles changes how it is rounded to bf16."""
    packed, apart = step_packed_and_apart(nibble, tmp_path, name, emulated_gpus(1))

    for field in ("loss", "grad_norm"):
        assert packed[field] == pytest.approx(apart[field], rel=BF16_TOLERANCES[field])


@pytest.mark.parametrize(("name", "targets"), JOBS)
def test_bench_takes_the_memory_that_plan_names(nibble, tmp_path, name, targets):
    CHECKPOINTS[name].write_all_but_weights(tmp_path / "model")
    options = {"model": tmp_path / "model/config.json", "max_length": 16, "batch_size": 1}
    options |= {"json": True, **TARGETS[targets]}

    plan = json.loads(nibble.run("plan", device_memory="24GiB", **options).stdout)
    bench = nibble.run("bench", placement="offload", max_steps=1, **options, **emulated_gpus(1))

    planned = plan["placements"]["offload"]["device_bytes"]
    assert json.loads(bench.stdout)["device_memory_bytes"] == planned
