"""The training API on the CUDA emulator."""

import numpy as np
import pytest

from compare.mathematics.outcome import past_tolerance
from compare.training_api import ours, outcome
from compare.training_api.cases import CUDA_CASES
from support import draws
from support.emulator import emulated_gpus
from support.learners import Host, api, datum_of


@pytest.fixture
def host(nibble, tmp_path):
    with Host(nibble, tmp_path / "jobs", model=CUDA_CASES[0].write_model(tmp_path / "m")) as made:
        made.serve()
        made.start_worker(**emulated_gpus(1), threads=None)
        yield made


@pytest.mark.parametrize("case", CUDA_CASES, ids=lambda case: case.name)
def test_losses_gradients_and_steps_match_peft_and_pytorch(host, tmp_path, case):
    expected = outcome.load(case, case.write_model(tmp_path / "model"))

    errors = outcome.errors(ours.run(host, case), expected)

    print(errors)
    assert past_tolerance(errors, outcome.bf16_tolerances(case)) == {}


def test_the_samplers_logprobs_are_near_the_trainers_and_repeat(host):
    client = host.connect().create_lora_training_client(
        "learner", 4, max_length=64, micro_batch_tokens=64
    )
    prompt = draws.integers("prompt", 20, 0, 500)
    client.forward_backward([datum_of(prompt)])
    client.optim_step(api.AdamParams(learning_rate=1e-2))
    sampler = client.save_weights_and_get_sampling_client()

    samples, again = (sampler.sample(prompt, 8, max_tokens=16, seed=0).result() for _ in range(2))

    rows = client.forward_backward([datum_of(prompt + s.tokens) for s in samples]).result().logprobs
    drawn = np.concatenate([sample.logprobs for sample in samples])
    distances = np.abs(drawn - np.concatenate([row[len(prompt) - 1 :] for row in rows]))
    print(f"{len(distances)} tokens: mean {distances.mean():.2g}, at most {distances.max():.2g}")
    assert again == samples
    most = outcome.bf16_tolerances(CUDA_CASES[0])["logprobs"]
    assert np.linalg.norm(distances) < most * np.linalg.norm(drawn)
