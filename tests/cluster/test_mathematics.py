"""nibble against stored outcomes of transformers + PEFT + bitsandbytes."""

import pytest

from compare.mathematics import ours, outcome
from compare.mathematics.cases import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_train_eval_and_generate_match_the_python_stack(nibble, tmp_path, case):
    job = case.write(tmp_path)
    expected = outcome.load(case.name, job)

    actual = ours.run(nibble, job, tmp_path / "output")

    assert actual.base.text == expected.base.text
    assert actual.adapted.text == expected.adapted.text
    assert outcome.past_tolerance(outcome.errors(actual, expected)) == {}
