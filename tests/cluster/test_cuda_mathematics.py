"""The CUDA back end, on the emulator, against the Python stack."""

import os

import pytest

from compare.mathematics import ours, outcome
from compare.mathematics.cases import CUDA_CASES
from support.checkpoints import FAMILIES
from support.emulator import emulated_gpus
from support.layers import family_of

# What these add does not repay the emulator's time on every run, so tests/long has them.
LONG_NAMES = {
    *("qwen3_5-upper", "gemma3", "phi3-partial", "mistral3-fp8"),
    *("gemma4", "gemma4-multimodal", "gemma4-lenders", "gemma4-k-as-v"),
    *("qwen3_moe-fused", "qwen3_5_moe", "gpt_oss-16-bit", "mixtral"),
    *("gemma4-moe", "gemma4-moe-nf4"),
    *("dora-gemma4", "tokens-gemma4", "tokens-and-head"),
    *("trees-mistral", "trees-qwen3_5"),
}
LONG_CASES = [case for case in CUDA_CASES if case.name in LONG_NAMES]
SHORT_CASES = [case for case in CUDA_CASES if case.name not in LONG_NAMES]


def test_every_family_has_a_case():
    every, short = (
        {family_of(case.checkpoint.config) for case in cases} for cases in (CUDA_CASES, SHORT_CASES)
    )
    assert every == set(FAMILIES)
    assert every - short == {"qwen3_5_moe", "mixtral"}  # which add little to other families


def check_against_the_python_stack(nibble, tmp_path, case):
    job = case.write(tmp_path)
    expected = outcome.load(case.name, job)

    actual = ours.run(nibble, job, tmp_path / "output", emulated_gpus(2))

    assert outcome.past_tolerance(outcome.errors(actual, expected), outcome.BF16_TOLERANCES) == {}
    # A text parts from the expected one at the first near tie, but a wrong one does so at once.
    texts = [(actual.base.text, expected.base.text), (actual.adapted.text, expected.adapted.text)]
    shared_length = sum(len(os.path.commonprefix(pair)) for pair in texts)  # noqa: RUF071 (texts)
    assert shared_length > sum(len(text) for _, text in texts) / 3


@pytest.mark.parametrize("case", SHORT_CASES, ids=lambda case: case.name)
def test_train_eval_and_generate_match_the_python_stack(nibble, tmp_path, case):
    check_against_the_python_stack(nibble, tmp_path, case)
