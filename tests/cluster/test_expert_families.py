"""Mixtures of experts, in all that needs no reference. tests/long has more on emulated GPUs."""

import json
import re

import pytest

from cluster.test_families import ROW_LENGTHS, shapes
from compare.mathematics.cases import EXPERT_CASES
from support import experts
from support.adapters import Adapter, read_tensors
from support.checkpoints import Checkpoint, tiny_config
from support.data import masked_row, rows_of_lengths, write_rows
from support.experts import STACKS
from support.fleet import ONE_THREAD, Fleet, Trained
from support.program import Output

CHECKPOINTS = {case.name: case.checkpoint for case in EXPERT_CASES}
# Every family and every format of experts, in sizes that a GPU takes.
NAMES = ("qwen3_moe-fp8", "qwen3_5_moe", "gpt_oss", "mixtral", "granitemoe", "gemma4-moe")
# PEFT has no dropout on experts.
TARGETS = {"frozen": {"lora_dropout": 0.1}, "adapted": {"target_modules": "all-linear,experts"}}
# Both of those, for tests that need not take each family twice.
JOBS = [
    *((name, "adapted") for name in ("qwen3_moe-fp8", "gpt_oss", "gemma4-moe")),
    *((name, "frozen") for name in ("qwen3_5_moe", "gpt_oss", "granitemoe")),
]


def write_inputs(folder, name):
    return {
        "model": CHECKPOINTS[name].write(folder / "model"),
        "data": write_rows(folder / "data.jsonl", rows_of_lengths(ROW_LENGTHS)),
    }


def write_job(folder, name, targets):
    """Two steps of two or three micro-batches."""
    sizes = {"batch_size": 4, "micro_batch_tokens": 40, "lora_r": 5}
    return write_inputs(folder, name) | sizes | TARGETS[targets] | {"warmup_steps": 0}


# -- The same bytes --


@pytest.mark.parametrize(
    ("targets", "precision"), [("frozen", "fp32"), ("adapted", "fp32"), ("adapted", "bf16")]
)
@pytest.mark.parametrize("name", NAMES)
def test_any_fleet_of_processors_leaves_the_same_bytes(nibble, tmp_path, name, targets, precision):
    job = write_job(tmp_path, name, targets) | {"device": "cpu", "precision": precision}
    fleets = [
        {"workers": 2, "threads": 3, "placement": "offload"},
        {"devices": 3, "threads": 6, "placement": "sharded", "activations": "recompute"},
    ]
    alone = Trained.read(nibble.train(**job, threads=1))

    for fleet in fleets:
        assert Trained.read(nibble.train(**job, **fleet)) == alone, fleet


@pytest.mark.parametrize(("name", "targets"), JOBS)
def test_the_middle_memory_level_leaves_the_same_bytes(nibble, tmp_path, name, targets):
    job = write_job(tmp_path, name, targets) | ONE_THREAD | {"placement": "replicated"}
    job |= {"batch_size": len(ROW_LENGTHS), "micro_batch_tokens": sum(ROW_LENGTHS), "epochs": 2}
    refused = {"activations": "keep", "device_memory": "1MiB", "output": tmp_path / "refused"}
    refusal = nibble.run("train", status=1, **job, **refused).stderr
    # The figure is rounded to a tenth.
    too_little_kib = int(1024 * (float(re.search(r"would need (\S+) MiB", refusal)[1]) - 0.05)) - 1
    output = Output(tmp_path / "output")

    result = nibble.run("train", output=output.folder, **job, device_memory=f"{too_little_kib}KiB")

    assert "recomputing gate and up" in result.stderr
    assert Trained.read(output) == Trained.read(nibble.train(**job, activations="keep"))


def check_resuming(nibble, folder, job, device):
    job = job | {"epochs": 2}
    expected = Trained.read(nibble.train(**job, **device))

    with Fleet(nibble, job, folder) as fleet:
        fleet.serve()
        fleet.gather("a", **device | {"placement": "offload"})
        fleet.save_at(3)
        fleet.kill()
        trained, log = fleet.finish_alone(**device | {"placement": "sharded", "devices": 2})

    assert "resuming after step 3," in log
    assert trained == expected


@pytest.mark.parametrize(
    ("name", "targets"),
    [("gpt_oss", "adapted"), ("qwen3_5_moe", "adapted"), ("granitemoe", "frozen")],
)
def test_a_killed_job_resumes_to_the_same_bytes(nibble, tmp_path, name, targets):
    check_resuming(nibble, tmp_path, write_job(tmp_path, name, targets), ONE_THREAD)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "mixtral"])
def test_the_layout_of_the_experts_changes_no_byte(nibble, tmp_path, family):
    job = write_job(tmp_path, "mixtral", "adapted") | ONE_THREAD
    models = [
        Checkpoint(tiny_config(family), expert_layout=layout).write(tmp_path / layout)
        for layout in ("fused", "separate")
    ]

    fused, separate = (Trained.read(nibble.train(**job | {"model": model})) for model in models)

    assert fused == separate


# -- Packing --


def step_packed_and_apart(nibble, folder, name, device):
    """One step on all the rows: in one micro-batch, and in one each."""
    adapter = Adapter(stacks=STACKS).write(folder / "adapter", CHECKPOINTS[name].config)
    job = write_inputs(folder, name) | {"init_adapter": adapter, **device}
    return [
        nibble.train(**job, batch_size=len(ROW_LENGTHS), micro_batch_tokens=tokens).metrics()[0]
        for tokens in (sum(ROW_LENGTHS), min(ROW_LENGTHS))
    ]


@pytest.mark.parametrize("name", NAMES)
def test_packed_examples_have_the_loss_and_gradient_that_they_have_alone(nibble, tmp_path, name):
    packed, apart = step_packed_and_apart(nibble, tmp_path, name, ONE_THREAD)

    assert packed["loss"] == pytest.approx(apart["loss"], rel=1e-6)
    assert packed["grad_norm"] == pytest.approx(apart["grad_norm"], rel=1e-6)


# -- Adapters --


@pytest.mark.parametrize(("name", "targets"), JOBS)
def test_all_linear_has_no_router_and_the_experts_only_if_named(nibble, tmp_path, name, targets):
    output = nibble.train(**write_job(tmp_path, name, targets), max_steps=1, **ONE_THREAD)

    adapter = Adapter(rank=5, stacks=STACKS if targets == "adapted" else ())
    expected = adapter.generate_tensors(CHECKPOINTS[name].config)
    assert shapes(read_tensors(output.folder)) == shapes(expected)


def test_only_the_idle_expert_of_each_layer_learns_nothing(nibble, tmp_path):
    output = nibble.train(**write_job(tmp_path, "mixtral", "adapted"), **ONE_THREAD)

    count = experts.expert_count(CHECKPOINTS["mixtral"].config)
    idle = {}
    for name, b in read_tensors(output.folder).items():
        if found := re.search(r"layers\.(\d)\.mlp\.experts.*lora_B", name):
            is_zero = ~b.reshape(-1, count).any(axis=0)  # its columns go round the experts
            idle.setdefault(int(found[1]), []).append(is_zero.nonzero()[0].tolist())
    assert idle == {layer: [[layer + experts.UNMARKED]] * len(STACKS) for layer in (0, 1)}


def uploaded_bytes(nibble, folder, model, ids):
    """By a worker, in one step on those tokens."""
    config = json.loads((model / "config.json").read_text())
    adapter = Adapter(rank=8, targets=(), stacks=STACKS).write(folder / "adapter", config)
    data = write_rows(folder / "data.jsonl", [masked_row(ids, 1)])
    job = {"model": model, "data": data, "init_adapter": adapter, "epochs": 3}
    with Fleet(nibble, job, folder) as fleet:
        fleet.start()
        fleet.run_to(1)
        before = fleet.links["a"].up.passed_bytes
        fleet.run_to(2)
        return fleet.links["a"].up.passed_bytes - before


def test_the_gradients_of_idle_experts_travel_almost_free(nibble, tmp_path):
    """A row that repeats one token has two experts in each layer, however many there are."""
    counts, sizes = (4, 64), []
    for count in counts:
        config = tiny_config("mixtral", hidden_size=128, num_local_experts=count)
        folder = tmp_path / f"{count} experts"
        model = Checkpoint(config).write(folder / "model")
        sizes.append(uploaded_bytes(nibble, folder, model, [7] * 12))

    values_per_expert = 2 * 8 * (3 * 128 + 2 * 128)  # layers, rank, and both stacks' sides
    idle_bytes_per_value = (sizes[1] - sizes[0]) / (counts[1] - counts[0]) / values_per_expert
    assert sizes[0] / (2 * values_per_expert) > 3  # for each value of the two that work
    assert idle_bytes_per_value < 0.01  # a block of 128 zeros is one byte


# -- The other commands --


@pytest.mark.parametrize("name", NAMES)
def test_bench_and_plan_need_only_the_config(nibble, tmp_path, name):
    CHECKPOINTS[name].write_all_but_weights(tmp_path / "model")
    options = {"model": tmp_path / "model/config.json", "batch_size": 1, "max_length": 80}
    options |= {"lora_r": 4, "json": True, **TARGETS["adapted"]}

    report = json.loads(nibble.run("bench", max_steps=1, **options, **ONE_THREAD).stdout)
    plan = json.loads(nibble.run("plan", device_memory="24GiB", **options).stdout)

    assert min(report[field] for field in ("tokens_per_second", "flops", "peak_memory_bytes")) > 0
    tensors = Adapter(rank=4, stacks=STACKS).generate_tensors(CHECKPOINTS[name].config)
    assert plan["adapter_values"] == sum(tensor.size for tensor in tensors.values())
