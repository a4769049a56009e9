"""Losses and their data, as the server takes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from ._messages import Message, pb
from ._types import Datum, Numbers

LossName = Literal["cross_entropy", "importance_sampling", "ppo", "cispo"]
# Gives the loss, and for each datum the loss's derivative by each of its log-probabilities.
LossWithDerivatives = Callable[[list[Datum], list[list[float]]], tuple[float, Sequence[Numbers]]]
# Takes a tensor for each datum, and gives a tensor of one value and any metrics.
TorchLoss = Callable[[list[Datum], list[Any]], tuple[Any, Mapping[str, float]]]

_LOW, _HIGH = "clip_low_threshold", "clip_high_threshold"
_DEFAULT_CONFIGS: dict[str, dict[str, float]] = {
    "cross_entropy": {},
    "importance_sampling": {},
    "ppo": {_LOW: 0.8, _HIGH: 1.2},
    "cispo": {_LOW: 0.0, _HIGH: 4.0},
}


def loss_message(name: str, config: Mapping[str, float] | None) -> Message:
    if name not in _DEFAULT_CONFIGS:
        raise ValueError(
            f"{name!r} is no loss; choose one of {', '.join(_DEFAULT_CONFIGS)}, or write your own "
            "for forward_backward_custom"
        )
    defaults = _DEFAULT_CONFIGS[name]
    settings = {**defaults, **(config or {})}
    if unknown := [key for key in settings if key not in defaults]:
        raise ValueError(
            f"{name} has no setting {unknown[0]!r}; it takes {' and '.join(defaults) or 'none'}"
        )
    if name == "cross_entropy":
        return pb.Loss()
    policy = pb.PolicyLoss(
        kind=f"POLICY_LOSS_KIND_{name.upper()}",
        clip_low=float(settings.get(_LOW, 0)),
        clip_high=float(settings.get(_HIGH, 0)),
    )
    return pb.Loss(policy=policy)


def datum_message(datum: Datum, index: int, loss_name: str) -> Message:
    """Refuses a list that the loss would not read, since its user must have meant another."""
    if loss_name == "cross_entropy":
        if datum.logprobs is not None or datum.advantages is not None:
            raise ValueError(
                f"datum {index} has logprobs or advantages, which cross_entropy does not read; "
                "leave them out, or choose another loss_fn"
            )
        weights = [1.0] * len(datum.tokens) if datum.weights is None else datum.weights
    elif datum.logprobs is None or datum.advantages is None or datum.weights is not None:
        raise ValueError(
            f"for {loss_name}, datum {index} needs logprobs and advantages, and no weights; "
            "to leave a target out, give it the advantage 0"
        )
    else:
        weights = datum.advantages
    return pb.Datum(
        tokens=datum.tokens,
        target_tokens=datum.target_tokens,
        weights=weights,
        logprobs=datum.logprobs,
    )


def differentiate(
    loss_fn: TorchLoss, data: list[Datum], logprobs: list[list[float]]
) -> tuple[float, Sequence[Numbers], Mapping[str, float]]:
    """The loss, its derivatives and its metrics."""
    import torch

    leaves = [torch.tensor(row, dtype=torch.float32, requires_grad=True) for row in logprobs]
    with torch.enable_grad():
        loss, metrics = loss_fn(data, list(leaves))
    derivatives = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return loss.item(), derivatives, dict(metrics)
