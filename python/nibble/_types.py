"""What the calls take and give."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeVar

T = TypeVar("T")

# Lists, or numpy arrays or torch tensors of one dimension.
Tokens = Iterable[SupportsIndex]
Numbers = Iterable[SupportsFloat]


def _list_of(convert: Callable[[Any], T], values: Any, complaint: str) -> list[T]:
    if isinstance(values, str | bytes | Mapping):
        raise TypeError(f"{complaint}, not a {type(values).__name__}")
    try:
        return list(map(convert, values.tolist() if hasattr(values, "tolist") else values))
    except TypeError as error:
        raise TypeError(f"{complaint}: {error}") from None


def token_list(values: Tokens, name: str) -> list[int]:
    """The server checks them against the vocabulary; here they need only fit a message."""
    tokens = _list_of(operator.index, values, f"{name} must be a flat list of token ids")
    if (largest := max(tokens, key=abs, default=0)).bit_length() > 31:
        raise ValueError(f"{name} has {largest}, which is no token id")
    return tokens


def whole_number(value: SupportsIndex, name: str, low: int, high: int) -> int:
    complaint = f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}"
    if not isinstance(value, SupportsIndex):
        raise TypeError(complaint)
    if not low <= operator.index(value) <= high:
        raise ValueError(complaint)
    return operator.index(value)


def number_list(values: Numbers, name: str) -> list[float]:
    return _list_of(float, values, f"{name} must be a flat list of numbers")


@dataclass(init=False)
class Datum:
    """One sequence, as lists of one length: target_tokens[i] is what follows tokens[: i + 1].

    Cross-entropy reads `weights`, and without them takes 1 for each target. The other losses read
    `advantages` and the sampler's `logprobs`.
    """

    tokens: list[int]
    target_tokens: list[int]
    weights: list[float] | None
    logprobs: list[float] | None
    advantages: list[float] | None

    def __init__(
        self,
        tokens: Tokens,
        target_tokens: Tokens,
        weights: Numbers | None = None,
        *,
        logprobs: Numbers | None = None,
        advantages: Numbers | None = None,
    ) -> None:
        self.tokens = token_list(tokens, "tokens")
        self.target_tokens = token_list(target_tokens, "target_tokens")
        self.weights = None if weights is None else number_list(weights, "weights")
        self.logprobs = None if logprobs is None else number_list(logprobs, "logprobs")
        self.advantages = None if advantages is None else number_list(advantages, "advantages")


@dataclass(frozen=True)
class AdamParams:
    """Of one step of AdamW."""

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0  # 0 turns clipping off


@dataclass(frozen=True)
class LossResult:
    loss: float  # a sum over all targets
    logprobs: list[list[float]]  # for each datum, one for each target
    metrics: Mapping[str, float] = field(default_factory=dict)  # those of a custom loss


@dataclass(frozen=True)
class StepResult:
    step: int  # from 1
    grad_norm: float  # before clipping


@dataclass(frozen=True)
class SavedState:
    path: str  # "JOB/STATE"


@dataclass(frozen=True)
class Sample:
    tokens: list[int]  # with whatever stopped it
    logprobs: list[float]  # under the model itself, whatever the temperature, top_k and top_p
    stop_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class LearnerInfo:
    name: str
    model: str
    rank: int
    vocab_size: int
    max_length: int  # of a datum, and of a prompt with its sample
    step: int  # the optimizer's steps so far
