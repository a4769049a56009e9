"""A beginning that examples share is computed once, and that changes nothing but the rounding."""

import json
import re
from dataclasses import dataclass, field

import numpy as np
import pytest

from compare.mathematics.outcome import BF16_TOLERANCES, past_tolerance, worst_relative_error
from support import draws
from support.adapters import Adapter, read_tensors
from support.checkpoints import GEMMA_EXPERTS, Checkpoint, generate_weights, tiny_config
from support.data import masked_row, write_rows
from support.emulator import emulated_gpus
from support.errors import error_line
from support.program import Nibble
from support.trees import tree_pairs, tree_rows

FP32_TOLERANCES = {"loss": 2e-6, "grad_norm": 2e-5, "adapter": 2e-4}
FOR_CUDA = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
LONG_ROPE = {"type": "longrope", "short_factor": [1] * 8, "long_factor": [3] * 8}
ON_CPU = {"device": "cpu", "threads": 1}
ONE_EXAMPLE_EACH = {"micro_batch_tokens": 1}


@dataclass(frozen=True)
class Model:
    config: dict
    adapter: Adapter = field(default_factory=Adapter)


MODELS = {
    "window": Model(tiny_config("mistral", sliding_window=20), Adapter(dora=True)),
    "sinks-and-experts": Model(tiny_config("gpt_oss", **FOR_CUDA)),
    "delta-rule": Model(tiny_config("qwen3_5")),
    "delta-rule-last": Model(
        tiny_config("qwen3_5_moe", layer_types=["full_attention", "linear_attention"])
    ),
    "layer-inputs-and-borrowed-keys": Model(
        tiny_config(
            "gemma4",
            num_hidden_layers=4,
            layer_types=["sliding_attention", "full_attention"] * 2,
            num_kv_shared_layers=2,
        )
    ),
    "normed-experts": Model(tiny_config("gemma4", **GEMMA_EXPERTS)),
    "long-rope": Model(
        tiny_config("phi3", original_max_position_embeddings=36, rope_scaling=LONG_ROPE)
    ),
    "trained-head-and-tokens": Model(
        tiny_config(tie_word_embeddings=True),
        Adapter(head=True, tokens=tuple(range(0, 256, 3))),
    ),
}


def write_job(folder, model, rows):
    """Two steps, and an evaluation."""
    data = write_rows(folder / "data.jsonl", rows)
    return {
        "model": Checkpoint(model.config).write(folder / "model"),
        "init_adapter": model.adapter.write(folder / "adapter", model.config),
        "data": data,
        "eval_data": data,
        "batch_size": len(rows) // 2,
        "micro_batch_tokens": 160,
        "epochs": 1,
        "learning_rate": 1e-3,
        "lr_scheduler": "constant",
    }


def assert_agree(job, shared, apart, tolerances):
    initial = read_tensors(job["init_adapter"])
    actual, expected = (
        np.concatenate([(tensors[name] - initial[name]).ravel() for name in initial])
        for tensors in (read_tensors(shared.folder), read_tensors(apart.folder))
    )
    losses = (
        [*output.column("loss"), output.metrics()[-1]["eval_loss"]] for output in (shared, apart)
    )
    errors = {
        "loss": worst_relative_error(zip(*losses, strict=True)),
        "grad_norm": worst_relative_error(
            zip(shared.column("grad_norm"), apart.column("grad_norm"), strict=True)
        ),
        "adapter": np.linalg.norm(actual - expected) / np.linalg.norm(expected),
    }
    assert past_tolerance(errors, tolerances) == {}
    assert shared.column("tokens") == apart.column("tokens")
    assert sum(shared.column("computed_tokens")) < 0.85 * sum(apart.column("computed_tokens"))


@pytest.mark.parametrize("name", MODELS)
def test_random_trees_train_as_one_example_a_micro_batch_does(nibble, tmp_path, name):
    job = write_job(tmp_path, MODELS[name], tree_rows(name, 32)) | ON_CPU

    shared, apart = nibble.train(**job), nibble.train(**job | ONE_EXAMPLE_EACH)

    assert_agree(job, shared, apart, FP32_TOLERANCES)


def test_random_trees_do_so_on_emulated_gpus(nibble, tmp_path):
    name = "sinks-and-experts"
    job = write_job(tmp_path, MODELS[name], tree_rows(name, 12)) | emulated_gpus(1)

    shared, apart = nibble.train(**job), nibble.train(**job | ONE_EXAMPLE_EACH)

    assert_agree(job, shared, apart, BF16_TOLERANCES)


@pytest.mark.parametrize("name", ["window", "trained-head-and-tokens"])
def test_random_trees_of_pairs_train_as_one_pair_a_micro_batch_does(nibble, tmp_path, name):
    job = write_job(tmp_path, MODELS[name], tree_pairs(name, 16)) | ON_CPU | {"sft_weight": 0.3}

    shared, apart = nibble.train(**job), nibble.train(**job | ONE_EXAMPLE_EACH)

    assert_agree(job, shared, apart, FP32_TOLERANCES | {"loss": 2e-5})
    assert shared.column("reward_margin")[0] == 0


# -- The same bytes --


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Wide enough for threads to split the kernels' work."""
    model = Model(tiny_config("qwen3_5", hidden_size=256))
    rows = tree_rows("fleet", 32, trunk=70, longest_branch=70)
    return write_job(tmp_path_factory.mktemp("job"), model, rows) | {"micro_batch_tokens": 256}


@pytest.fixture(scope="module")
def reference(tmp_path_factory, job):
    with Nibble(tmp_path_factory.mktemp("reference")) as nibble:
        return nibble.train(**job, **ON_CPU).adapter_bytes()


@pytest.mark.parametrize(
    "fleet",
    [
        {"workers": 3, "threads": 1},
        {"threads": 3, "activations": "recompute"},
        {"devices": 2, "threads": 2, "placement": "offload"},
    ],
    ids=str,
)
def test_any_fleet_gives_the_same_bytes(nibble, job, reference, fleet):
    assert nibble.train(**job, device="cpu", **fleet).adapter_bytes() == reference


# -- What is computed, and what is said of it --


def write_chats(path, beginning=60, own=20, untrained=0):
    """Eight, whose own tokens are trained but for the last few."""
    start = draws.integers("beginning", beginning, 10, 100)
    rows = [masked_row([*start, *[100 + i] * own], beginning) for i in range(8)]
    for row in rows:
        row["labels"][len(row["labels"]) - untrained :] = [-100] * untrained
    return write_rows(path, rows)


@pytest.mark.parametrize(
    ("options", "computed"),
    [({}, 60 + 8 * 15), ({"lora_dropout": 0.1}, 8 * 75), ({"micro_batch_tokens": 124}, 2 * 120)],
    ids=str,
)
def test_data_and_plan_foretell_what_the_metrics_count(nibble, model, tmp_path, options, computed):
    job = {"model": model, "data": write_chats(tmp_path / "data.jsonl", untrained=4), **options}

    output = nibble.train(**job, max_steps=1, **ON_CPU)
    shown = nibble.run("data", **job).stdout
    plan = json.loads(nibble.run("plan", **job, device_memory="8GiB", json=True).stdout)

    assert (output.column("tokens"), output.column("computed_tokens")) == ([640], [computed])
    assert re.search(rf"^saved tokens +{1 - computed / 640:.0%}", shown, re.MULTILINE)
    assert plan["step"]["saved_share"] == pytest.approx(1 - computed / 640)


def test_a_long_beginning_takes_no_more_memory_than_was_asked_for(nibble, model, tmp_path):
    job = {"model": model, "data": write_chats(tmp_path / "data.jsonl", beginning=200)}
    once = {"max_steps": 1, **ON_CPU}
    advice = "--micro-batch-tokens 500 would compute"

    plan = nibble.run("plan", **job, micro_batch_tokens=300, device_memory="8GiB").stdout
    tight = nibble.run("train", **job, micro_batch_tokens=300, output=tmp_path / "tight", **once)
    advised = nibble.train(**job, micro_batch_tokens=500, **once)

    assert "up to 300 tokens, 2 in a step" in plan
    assert advice in plan
    assert advice in tight.stderr
    assert advised.column("computed_tokens") == [200 + 8 * 19]


def test_a_bad_row_is_told_from_those_that_share_its_beginning(nibble, tmp_path):
    weights = generate_weights(tiny_config())
    weights["model.embed_tokens.weight"][105] = 3e38
    model = Checkpoint(tiny_config()).write(tmp_path / "model", weights)
    job = {"model": model, "data": write_chats(tmp_path / "data.jsonl"), "max_steps": 1, **ON_CPU}

    failed = nibble.run("train", **job, output=tmp_path / "output", status=1)
    skipped = re.search(r"--skip-lines (\S+:6)$", error_line(failed))
    assert skipped, failed.stderr
    output = nibble.train(tmp_path / "output", **job, skip_lines=skipped[1])

    assert output.column("computed_tokens") == [60 + 7 * 19]
