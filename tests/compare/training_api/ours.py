"""Runs a case through the Python client."""

from dataclasses import asdict
from typing import Any

import numpy as np

from compare.training_api.cases import MICRO_BATCH_TOKENS, RANK, REVEALING, Case, Sequence, Step
from compare.training_api.outcome import Outcome, joined
from support.adapters import read_tensors
from support.draws import Floats
from support.learners import Host, api


def _squares(data: list[api.Datum], logprobs: list[list[float]]) -> tuple[float, list[Any]]:
    weights = [np.array(datum.weights) for datum in data]
    sums = [w @ p for w, p in zip(weights, logprobs, strict=True)]
    return sum(s * s for s in sums) / 100, [s * w / 50 for s, w in zip(sums, weights, strict=True)]


def _call(
    client: api.TrainingClient, step: Step, call: list[Sequence], torch_loss: Any
) -> api.Future[api.LossResult]:
    data = [api.Datum(s.tokens, s.targets, s.weights) for s in call]
    if step.loss == "cross_entropy":
        return client.forward_backward(data)
    if step.loss == "custom" and torch_loss:
        return client.forward_backward_custom(data, torch_loss)
    if step.loss == "custom":
        return client.forward_backward_custom(data, with_derivatives=_squares)
    data = [
        api.Datum(s.tokens, s.targets, logprobs=s.sampler_logprobs(own), advantages=s.weights)
        for s, own in zip(call, client.forward(data).result().logprobs, strict=True)
    ]
    loss: Any = step.loss
    return client.forward_backward(data, loss, step.config)


def run(host: Host, case: Case, torch_loss: Any = None) -> Outcome:
    """`torch_loss` stands in for the custom loss whose derivative is written out here."""
    client = host.connect().create_lora_training_client(
        case.name,
        RANK,
        train_unembed=case.head,
        max_length=MICRO_BATCH_TOKENS,
        micro_batch_tokens=MICRO_BATCH_TOKENS,
    )

    def values(name: str) -> Floats:
        return joined(read_tensors(host.state_folder(client.save_state(name).result().path)))

    start = values("start")
    calls, steps = [], []
    for step in case.steps:
        if step.adam is REVEALING:
            before = values("before")
        calls += [_call(client, step, call, torch_loss) for call in step.calls]
        steps.append(client.optim_step(api.AdamParams(**asdict(step.adam))))
    moved = before - values("after")
    client.finish()
    return Outcome(
        losses=np.array([call.result().loss for call in calls]),
        logprobs=np.concatenate([row for call in calls for row in call.result().logprobs]),
        grad_norms=np.array([step.result().grad_norm for step in steps]),
        change=before - start,
        gradient=REVEALING.eps * moved / (REVEALING.learning_rate - np.abs(moved)),
    )
