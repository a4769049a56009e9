"""The CUDA back end, on the emulator, against the Python stack."""

import os

import pytest

from compare.mathematics import ours, outcome
from compare.mathematics.cases import CUDA_CASES
from support.checkpoints import FAMILIES
from support.emulator import emulated_gpus


def test_every_family_has_a_case():
    assert {case.checkpoint.config["model_type"] for case in CUDA_CASES} == set(FAMILIES)


@pytest.mark.parametrize("case", CUDA_CASES, ids=lambda case: case.name)
def test_train_eval_and_generate_match_the_python_stack(nibble, tmp_path, case):
    job = case.write(tmp_path)
    expected = outcome.load(case.name, job)

    actual = ours.run(nibble, job, tmp_path / "output", emulated_gpus(2))

    assert outcome.past_tolerance(outcome.errors(actual, expected), outcome.BF16_TOLERANCES) == {}
    # A text parts from the expected one at the first near tie, but a wrong one does so at once.
    texts = [(actual.base.text, expected.base.text), (actual.adapted.text, expected.adapted.text)]
    shared_length = sum(len(os.path.commonprefix(pair)) for pair in texts)  # noqa: RUF071 (texts)
    assert shared_length > sum(len(text) for _, text in texts) / 3
