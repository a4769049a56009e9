"""The real SmolLM2-135M-Instruct learns a published set's preferences, by DPO's defaults."""

import os

import pytest

from support.program import ROOT, Nibble

DATA = ROOT.parent / "shared/models/datasets/preference-alpaca.json"
TIME_LIMIT_S = 3600


@pytest.mark.skipif(not DATA.is_file(), reason=f"{DATA} is absent")
def test_held_out_reward_accuracy_ends_above_70_percent(tmp_path):
    with Nibble(tmp_path, TIME_LIMIT_S) as nibble:
        # It reaches the hub as the user would, and keeps the model in the user's cache.
        nibble.environment = {**os.environ, "NIBBLE_CACHE_DIR": str(tmp_path)}
        output = nibble.train(
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            data=DATA,
            skip_bad_rows=True,  # two of its pairs have equal answers
            eval_fraction=0.2,
            device="cpu",
        )

    last = output.metrics()[-1]
    print(last)
    assert last["eval_reward_accuracy"] > 0.7
    assert last["eval_loss"] < output.column("loss")[0]
