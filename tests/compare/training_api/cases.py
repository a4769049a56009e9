"""The calls that both trainers are given. After a change here, run record.py."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support import draws
from support.checkpoints import TINY_VOCAB_SIZE, Checkpoint, tiny_config

RANK = 2
MICRO_BATCH_TOKENS = 64  # so that a call has several micro-batches
# On both sides of every threshold below, and so far from each that bf16 does not cross it.
RATIOS = (0.3, 0.7, 1.0, 1.05, 1.4, 2.5, 6.0)


@dataclass(frozen=True)
class Sequence:
    tokens: list[int]
    targets: list[int]
    weights: list[float]  # or advantages

    def sampler_logprobs(self, logprobs: list[float]) -> list[float]:
        """Those that give the learner's the ratios above."""
        return [p - math.log(RATIOS[i % len(RATIOS)]) for i, p in enumerate(logprobs)]


@dataclass(frozen=True)
class Adam:
    """Named as AdamParams is. Its epsilon keeps a gradient near 0 from becoming a whole step."""

    learning_rate: float
    beta1: float = 0.8
    beta2: float = 0.9
    eps: float = 1e-2
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


@dataclass(frozen=True)
class Step:
    calls: list[list[Sequence]]
    adam: Adam
    loss: str = "cross_entropy"  # or "custom": the sum over the data of (sum of w p)^2 / 100
    config: dict[str, float] = field(default_factory=dict)


# A step is -rate g / (|g| + eps), from which the gradient can be had again.
REVEALING = Adam(100, beta1=0, beta2=0, eps=1e4)


def sequences(name: str) -> list[Sequence]:
    """Three that share a long beginning, one of them with other targets, and two short ones."""

    def tokens(part: str, count: int) -> list[int]:
        return draws.integers(f"{name} {part}", count, 0, TINY_VOCAB_SIZE - 1)

    start = tokens("start", 20)
    texts = [start + tokens(f"end {i}", 5 + 3 * i) for i in range(3)]
    texts += [tokens("short", 9), tokens("shortest", 2)]
    made = []
    for i, text in enumerate(texts):
        targets = tokens("targets", len(text) - 1) if i == 2 else text[1:]
        weights = draws.bell(f"{name} weights {i}", (len(targets),), 1, 0.5).tolist()
        weights = [0 if place % 5 == 3 else weight for place, weight in enumerate(weights)]
        made.append(Sequence(text[:-1], targets, weights))
    return made


@dataclass(frozen=True)
class Case:
    """The last step is REVEALING. The first makes B other than 0, so that A has a gradient."""

    name: str
    steps: list[Step]
    head: bool = False
    config: dict[str, Any] = field(default_factory=tiny_config)

    def write_model(self, folder: Path) -> Path:
        return Checkpoint(self.config).write(folder)

    def fingerprint(self, model: Path) -> str:
        digest = hashlib.sha256(repr((self, RANK, RATIOS)).encode())
        for path in sorted(model.iterdir()):
            digest.update(path.read_bytes())
        return digest.hexdigest()


def _of_loss(loss: str, low: float | None = None, high: float | None = None) -> list[Step]:
    config = (
        {}
        if low is None or high is None
        else {"clip_low_threshold": low, "clip_high_threshold": high}
    )
    first = Step([sequences("first")], Adam(3e-3))
    return [first, Step([sequences("a"), sequences("b")[1:4]], REVEALING, loss, config)]


_SUPERVISED = [
    Step([sequences("0"), sequences("1")[:3], sequences("2")[3:]], Adam(3e-3, weight_decay=2)),
    Step([sequences("3")], Adam(2e-3, weight_decay=0.5, grad_clip_norm=5)),
    Step([sequences("4"), sequences("4")], Adam(1e-3, 0.5, 0.99, 0.1, grad_clip_norm=1e4)),
    Step([sequences("5")], REVEALING),
]

CASES = (
    Case("supervised", _SUPERVISED),
    Case("supervised-head", _SUPERVISED, head=True),
    Case("importance-sampling", _of_loss("importance_sampling")),
    Case("importance-sampling-head", _of_loss("importance_sampling"), head=True),
    Case("ppo", _of_loss("ppo")),
    Case("ppo-head", _of_loss("ppo", 0.5, 2), head=True),
    Case("cispo", _of_loss("cispo")),
    Case("cispo-head", _of_loss("cispo", 0.5, 2), head=True),
    Case("custom", _of_loss("custom")),
)
# The emulator's attention needs heads of 64.
_FOR_CUDA = tiny_config(num_attention_heads=2, num_key_value_heads=1, head_dim=64)
CUDA_CASES = (
    Case("cuda-supervised", _SUPERVISED, config=_FOR_CUDA),
    Case("cuda-importance-sampling", _of_loss("importance_sampling"), config=_FOR_CUDA),
    Case("cuda-ppo-head", _of_loss("ppo"), head=True, config=_FOR_CUDA),
    Case("cuda-cispo", _of_loss("cispo", 0.5, 2), config=_FOR_CUDA),
)
