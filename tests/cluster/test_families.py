"""Qwen3.5, Gemma, Phi and Ministral on the CPU, in all that needs no reference.

tests/long has the same on emulated GPUs.
"""

import json

import pytest

from compare.mathematics.cases import CASES
from support.adapters import Adapter, read_tensors
from support.checkpoints import Checkpoint
from support.data import rows_of_lengths, write_rows
from support.fleet import ONE_THREAD, Trained
from support.layers import text_config

CONFIGS = {case.name: case.checkpoint.config for case in CASES}
# With the real head sizes, which give threads something to split.
WIDE = ("qwen3_5", "gemma3", "gemma4-multimodal", "gemma4_unified", "phi3", "ministral3")
MULTIMODAL = tuple(name for name, config in CONFIGS.items() if "text_config" in config)
# On either side of a chunk, a window and LongRoPE's original length.
ROW_LENGTHS = (70, 3, 12, 33, 2, 20, 32, 9)


def write_job(folder, name):
    """Two steps of two or three micro-batches."""
    return {
        "model": Checkpoint(CONFIGS[name]).write(folder / "model"),
        "data": write_rows(folder / "data.jsonl", rows_of_lengths(ROW_LENGTHS)),
        "batch_size": 4,
        "micro_batch_tokens": 40,
        "learning_rate": 1e-3,
        "warmup_steps": 0,
        "lora_r": 5,
        "lora_dropout": 0.1,
    }


def shapes(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


# -- The same bytes --


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", WIDE)
def test_any_fleet_of_processors_leaves_the_same_bytes(nibble, tmp_path, name, precision):
    job = write_job(tmp_path, name) | {"device": "cpu", "precision": precision}
    fleets = [
        {"workers": 2, "threads": 3, "placement": "offload"},
        {"devices": 3, "threads": 6, "placement": "sharded", "activations": "recompute"},
    ]
    alone = Trained.read(nibble.train(**job, threads=1))

    for fleet in fleets:
        assert Trained.read(nibble.train(**job, **fleet)) == alone, fleet


# -- Packing --


def step_packed_and_apart(nibble, folder, name, device):
    """One step on all the rows: in one micro-batch, and in one each."""
    job = {key: value for key, value in write_job(folder, name).items() if key in ("model", "data")}
    job |= {"init_adapter": Adapter().write(folder / "adapter", CONFIGS[name]), **device}
    return [
        nibble.train(**job, batch_size=len(ROW_LENGTHS), micro_batch_tokens=tokens).metrics()[0]
        for tokens in (sum(ROW_LENGTHS), min(ROW_LENGTHS))
    ]


@pytest.mark.parametrize("name", WIDE)
def test_packed_examples_have_the_loss_and_gradient_that_they_have_alone(nibble, tmp_path, name):
    packed, apart = step_packed_and_apart(nibble, tmp_path, name, ONE_THREAD)

    assert packed["loss"] == pytest.approx(apart["loss"], rel=1e-6)
    assert packed["grad_norm"] == pytest.approx(apart["grad_norm"], rel=1e-6)


# -- Adapters --


@pytest.mark.parametrize("name", WIDE)
def test_all_linear_is_every_linear_module_of_the_text_model(nibble, tmp_path, name):
    output = nibble.train(**write_job(tmp_path, name), max_steps=1, **ONE_THREAD)

    expected = Adapter(rank=5).generate_tensors(CONFIGS[name])
    assert shapes(read_tensors(output.folder)) == shapes(expected)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_an_adapter_made_on_the_text_class_loads_on_the_multimodal_one(nibble, tmp_path, name):
    job = write_job(tmp_path, name)
    adapters = [
        Adapter().write(tmp_path / "multimodal", CONFIGS[name]),
        Adapter().write(tmp_path / "text", text_config(CONFIGS[name])),
        None,
    ]

    own, other, without = (
        nibble.evaluate(model=job["model"], data=job["data"], adapter=adapter, **ONE_THREAD)["loss"]
        for adapter in adapters
    )

    assert own == other != without


# -- The other commands --


@pytest.mark.parametrize("name", WIDE)
def test_bench_and_plan_need_only_the_config(nibble, tmp_path, name):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(CONFIGS[name]))
    options = {"model": config, "batch_size": 1, "max_length": 80, "lora_r": 4, "json": True}

    report = json.loads(nibble.run("bench", max_steps=1, **options, **ONE_THREAD).stdout)
    plan = json.loads(nibble.run("plan", device_memory="24GiB", **options).stdout)

    assert min(report[field] for field in ("tokens_per_second", "flops", "peak_memory_bytes")) > 0
    tensors = Adapter(rank=4).generate_tensors(CONFIGS[name])
    assert plan["adapter_values"] == sum(tensor.size for tensor in tensors.values())
