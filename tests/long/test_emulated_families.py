"""Qwen3.5, Gemma, Phi and Ministral on emulated GPUs."""

import json

import pytest

from cluster.test_cuda_mathematics import LONG_CASES, check_against_the_python_stack
from cluster.test_families import CONFIGS, ROW_LENGTHS, step_packed_and_apart, write_job
from compare.mathematics.outcome import BF16_TOLERANCES
from support.checkpoints import Checkpoint
from support.data import rows_of_lengths, write_rows
from support.emulator import emulated_gpus
from support.fleet import ONE_THREAD, Trained
from support.program import Nibble, Output

# Every mechanism at the least cost to the emulator. The first three have more layers than a device
# has room for.
NARROW = (
    "qwen3_5-upper",
    "gemma4-upper",
    "gemma4-k-as-v",
    "gemma3-multimodal",
    "phi3",
    "ministral3",
)


@pytest.mark.parametrize("case", LONG_CASES, ids=lambda case: case.name)
def test_train_eval_and_generate_match_the_python_stack(nibble, tmp_path, case):
    check_against_the_python_stack(nibble, tmp_path, case)


@pytest.fixture(scope="module", params=NARROW)
def narrow_job(request, tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"), request.param)


@pytest.fixture(scope="module")
def on_one_gpu(tmp_path_factory, narrow_job):
    with Nibble(tmp_path_factory.mktemp("one-gpu")) as nibble:
        return Trained.read(nibble.train(**narrow_job, **emulated_gpus(1)))


def test_sharded_gpus_that_recompute_leave_the_same_bytes(nibble, narrow_job, on_one_gpu):
    nibble.environment["CUDA_EMULATOR_ORDER"] = "5"
    options = {"placement": "sharded", "activations": "recompute", **emulated_gpus(2)}

    assert Trained.read(nibble.train(**narrow_job, **options)) == on_one_gpu


def test_a_gpu_that_offloads_at_the_middle_level_leaves_the_same_bytes(
    nibble, tmp_path, narrow_job, on_one_gpu
):
    nibble.environment["CUDA_EMULATOR_ORDER"] = "reversed"
    planned = {
        key: narrow_job[key] for key in narrow_job.keys() - {"learning_rate", "warmup_steps"}
    }
    plan = json.loads(nibble.run("plan", json=True, device_memory="1GiB", **planned).stdout)
    too_little = plan["placements"]["offload"]["device_bytes"] + plan["reserve_bytes"] - 1
    options = {"placement": "offload", "device_memory": too_little, **emulated_gpus(1)}
    output = Output(tmp_path / "output")

    log = nibble.run("train", output=output.folder, **narrow_job, **options).stderr

    assert "recomputing gate and up" in log
    assert Trained.read(output) == on_one_gpu


@pytest.mark.parametrize("name", NARROW)
def test_fp8_follows_the_cpu_and_leaves_the_same_bytes(nibble, tmp_path, name):
    job = write_job(tmp_path, name) | {"max_steps": 1}
    if "linear_num_value_heads" in CONFIGS[name]:  # in FP8, a linear's sizes are multiples of 16
        heads = {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
        wider = CONFIGS[name] | heads | {"num_hidden_layers": 2}
        job["model"] = Checkpoint(wider).write(tmp_path / "wider")
    other_node = {"placement": "offload", "activations": "recompute", **emulated_gpus(1)}

    (exact,) = nibble.train(**job, **ONE_THREAD).metrics()
    output = nibble.train(**job, precision="fp8", **emulated_gpus(1))
    other_output = nibble.train(**job, precision="fp8", **other_node)

    assert output.column("loss") == [pytest.approx(exact["loss"], rel=0.02)]
    assert output.column("grad_norm") == [pytest.approx(exact["grad_norm"], rel=0.1)]
    assert Trained.read(other_output) == Trained.read(output)


@pytest.mark.parametrize("name", NARROW)
def test_packed_examples_match_those_alone_within_rounding(nibble, tmp_path, name):
    """An example's place among attention's tiles changes how it is rounded to bf16."""
    packed, apart = step_packed_and_apart(nibble, tmp_path, name, emulated_gpus(1))

    for field in ("loss", "grad_norm"):
        assert packed[field] == pytest.approx(apart[field], rel=BF16_TOLERANCES[field])


@pytest.mark.parametrize("name", [*NARROW, "gpt_oss", "gemma4-moe"])
def test_a_packed_example_sees_nothing_of_its_neighbours(nibble, tmp_path, name):
    """Other tokens in the even rows move the loss by as much, whatever the odd rows hold."""
    model = Checkpoint(CONFIGS[name]).write(tmp_path / "model")
    versions = [rows_of_lengths(ROW_LENGTHS, vocab_size) for vocab_size in (300, 500)]

    def loss(even, odd):
        rows = [versions[odd if i % 2 else even][i] for i in range(len(ROW_LENGTHS))]
        data = write_rows(tmp_path / "data.jsonl", rows)
        return nibble.evaluate(model=model, data=data, **emulated_gpus(1))["loss"]

    assert loss(0, 0) + loss(1, 1) == pytest.approx(loss(0, 1) + loss(1, 0), rel=1e-7)


@pytest.mark.parametrize("name", NARROW)
def test_bench_takes_the_memory_that_plan_names(nibble, tmp_path, name):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(CONFIGS[name]))
    options = {"model": config, "max_length": 16, "batch_size": 1, "json": True}

    plan = json.loads(nibble.run("plan", device_memory="24GiB", **options).stdout)
    bench = nibble.run("bench", placement="offload", max_steps=1, **options, **emulated_gpus(1))

    planned = plan["placements"]["offload"]["device_bytes"]
    assert json.loads(bench.stdout)["device_memory_bytes"] == planned
