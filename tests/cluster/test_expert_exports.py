"""`quantize` and `merge` on mixtures of experts.

tests/compare/expert_layouts.py loads what they write in transformers.
"""

import json

import pytest
import safetensors

from compare.mathematics import outcome
from support.adapters import Adapter
from support.checkpoints import GEMMA_EXPERTS, Checkpoint, tiny_config
from support.data import token_rows, write_rows
from support.errors import error_line
from support.experts import STACKS
from support.quantized import Fp8, Mxfp4, Nf4

QWEN, GPT_OSS = tiny_config("qwen3_moe"), tiny_config("gpt_oss")
GEMMA = tiny_config("gemma4", **GEMMA_EXPERTS)
# Each base, and the layout that its merge has.
BASES = {
    "separate": (Checkpoint(QWEN), "separate"),
    "fused": (Checkpoint(QWEN, expert_layout="fused"), "fused"),
    "mixtral": (Checkpoint(tiny_config("mixtral")), "separate"),
    "granite": (Checkpoint(tiny_config("granitemoe")), "fused"),
    "transposed": (Checkpoint(GPT_OSS), "fused"),
    "mxfp4": (Checkpoint(GPT_OSS, quantization=Mxfp4()), "fused"),
    "fp8": (Checkpoint(tiny_config("qwen3_5_moe"), quantization=Fp8(scaling=(48, 32))), "separate"),
    "nf4": (Checkpoint(QWEN, quantization=Nf4()), "separate"),
    "separate, which transformers cannot load": (
        Checkpoint(GEMMA, expert_layout="separate"),
        "fused",
    ),
}


def tensors_of(folder):
    return dict(safetensors.deserialize((folder / "model.safetensors").read_bytes()))


def shapes_of(folder):
    return {name: tensor["shape"] for name, tensor in tensors_of(folder).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", token_rows(4))


@pytest.mark.parametrize("name", BASES)
def test_merge_adds_an_adapter_on_experts_and_keeps_their_layout(nibble, tmp_path, data, name):
    checkpoint, layout = BASES[name]
    base, merged = checkpoint.write(tmp_path / "base"), tmp_path / "merged"
    adapter = Adapter(targets=(), stacks=STACKS, b_deviation=0.2).write(
        tmp_path / "adapter", checkpoint.config
    )

    nibble.run("merge", model=base, adapter=adapter, output=merged)

    plain = Checkpoint(checkpoint.config, expert_layout=layout).write(tmp_path / "plain")
    assert shapes_of(merged) == shapes_of(plain)
    assert "quantization_config" not in config_of(merged)
    together = nibble.evaluate(model=merged, quant="none", data=data)["loss"]
    apart = nibble.evaluate(model=base, adapter=adapter, data=data)["loss"]
    without = nibble.evaluate(model=base, data=data)["loss"]
    assert together == pytest.approx(apart, rel=outcome.BF16_TOLERANCES["eval_loss"])
    assert abs(together - apart) < abs(without - apart) / 4


def test_merge_leaves_experts_in_mxfp4_if_the_adapter_does(nibble, tmp_path):
    base, merged = BASES["mxfp4"][0].write(tmp_path / "base"), tmp_path / "merged"
    adapter = Adapter().write(tmp_path / "adapter", GPT_OSS)

    nibble.run("merge", model=base, adapter=adapter, output=merged, quant="none")

    before, after = tensors_of(base), tensors_of(merged)
    assert before.keys() == after.keys()
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {name for name in before if name.endswith("_proj.weight")}
    assert config_of(merged)["quantization_config"] == config_of(base)["quantization_config"]


@pytest.mark.parametrize("name", ["separate", "transposed"])
def test_quantized_model_trains_to_the_adapter_of_its_source(nibble, tmp_path, data, name):
    base, quantized = BASES[name][0].write(tmp_path / "base"), tmp_path / "quantized"

    result = nibble.run("quantize", model=base, output=quantized)

    assert "transformers loads no routed experts in NF4" in result.stderr
    first, second = (
        nibble.train(model=model, data=data, max_steps=2).adapter_bytes()
        for model in (base, quantized)
    )
    assert first == second


@pytest.mark.parametrize("name", ["mxfp4", "fp8"])
def test_quantize_refuses_experts_that_it_would_make_larger(nibble, tmp_path, name):
    base = BASES[name][0].write(tmp_path / "base")

    result = nibble.run("quantize", status=1, model=base, output=tmp_path / "out")

    assert f"has its experts in {name.upper()}" in error_line(result)
