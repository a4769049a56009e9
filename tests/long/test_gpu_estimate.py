"""The estimate's counts against the arithmetic of Qwen3-8B."""

import pytest

from bench import gpu_estimate
from bench.gpu_shapes import SHAPES
from support.emulator import emulated_gpus
from support.program import ROOT

TOKENS = 2048
LAYER_VALUES = 36 * 4096 * (6144 + 4096 + 3 * 12288)
HEAD_VALUES = 151936 * 4096


@pytest.mark.parametrize(("precision", "weights"), [("bf16", "decoded"), ("fp8", "kept")])
def test_counts_agree_with_the_models_sizes(precision, weights):
    emulated_gpus(1)  # skips where there is no emulator
    operations = gpu_estimate.count(ROOT / "build", SHAPES["qwen3-8b"], TOKENS, precision, weights)

    def total(group, figure):
        members = [each for each in operations if gpu_estimate.group_of(each) == group]
        return sum(each.times * getattr(each, figure) for each in members)

    in_fp8 = LAYER_VALUES if precision == "fp8" else 0
    in_bf16 = LAYER_VALUES + HEAD_VALUES - in_fp8
    assert total("products", "flops") == pytest.approx(4 * TOKENS * in_bf16, rel=0.01)
    assert total("products in FP8", "flops") == pytest.approx(4 * TOKENS * in_fp8, rel=0.01)
    # Nine products over half the square, with whole tiles of 128 on its diagonal.
    assert total("attention", "flops") == pytest.approx(
        36 * 9 * TOKENS * (TOKENS + 128) * 4096, rel=0.02
    )
    # The embedding's rows are decoded in any case.
    decoded = 2 * TOKENS * 4096 + (2 * 2 * LAYER_VALUES if weights == "decoded" else 0)
    assert total("decoding weights", "written_bytes") == pytest.approx(decoded, rel=0.01)
