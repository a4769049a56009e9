"""What a trainer made of a job, how that is stored, and how far two such outcomes are apart."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from compare.mathematics.cases import Job
from support.adapters import Tensors, read_tensors

EXPECTED = Path(__file__).parent / "expected"

# Relative errors. A count or a text is right (0) or wrong (1).
TOLERANCES = {
    "loss": 1e-4,
    "grad_norm": 5e-4,
    "learning_rate": 1e-14,  # equal, but for the last bits of a double
    "adapter": 4e-3,
    "eval_loss": 1e-4,
    "perplexity": 1e-4,  # of its logarithm
    "target_tokens": 0.0,
    "text": 0.0,
}
# Of a device that computes in bf16. Rounding may tip a greedy choice, so no text is held to.
BF16_TOLERANCES = {
    **TOLERANCES,
    "loss": 3e-3,
    "grad_norm": 2e-2,
    "adapter": 0.12,
    "eval_loss": 3e-3,
    "perplexity": 3e-3,
    "text": 1.0,
}


@dataclass(frozen=True)
class Step:
    loss: float
    grad_norm: float
    learning_rate: float


@dataclass(frozen=True)
class Reading:
    """An evaluation of the job's data, and the greedy continuation of its prompt."""

    loss: float
    perplexity: float
    target_tokens: int
    text: str


@dataclass(frozen=True)
class Outcome:
    base: Reading  # without an adapter
    adapted: Reading  # with the initial adapter
    steps: list[Step]
    change: Tensors  # the trained adapter minus the initial one


def adapter_change(job: Job, trained_folder: Path) -> Tensors:
    initial, trained = read_tensors(job.adapter), read_tensors(trained_folder)
    assert trained.keys() == initial.keys(), trained.keys() ^ initial.keys()
    return {name: trained[name] - initial[name] for name in initial}


def _fingerprint(job: Job) -> str:
    digest = hashlib.sha256(repr((job.settings, job.prompt, job.new_token_count)).encode())
    for path in [*sorted(job.model.iterdir()), *sorted(job.adapter.iterdir()), job.data]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def store(name: str, job: Job, outcome: Outcome) -> None:
    fields = {"job_sha256": _fingerprint(job), **asdict(outcome)}
    save_file(fields.pop("change"), EXPECTED / f"{name}.safetensors")
    (EXPECTED / f"{name}.json").write_text(json.dumps(fields, indent=2) + "\n")


def load(name: str, job: Job) -> Outcome:
    fields = json.loads((EXPECTED / f"{name}.json").read_text())
    assert fields["job_sha256"] == _fingerprint(job), (
        f"the stored outcome of {name} is that of another job; see {EXPECTED.parent}/record.py"
    )
    return Outcome(
        base=Reading(**fields["base"]),
        adapted=Reading(**fields["adapted"]),
        steps=[Step(**step) for step in fields["steps"]],
        change=load_file(EXPECTED / f"{name}.safetensors"),
    )


def worst_relative_error(pairs: Iterable[tuple[float, float]]) -> float:
    """Of (actual, expected) pairs. A NaN in any of them gives NaN."""
    return float(np.max([abs(a - e) / abs(e) if e else float(a != 0) for a, e in pairs]))


def _change_error(actual: Tensors, expected: Tensors) -> float:
    """The L2 distance between the changes, over the L2 norm of the expected one."""
    a, e = (np.concatenate([t[name].ravel() for name in expected]) for t in (actual, expected))
    return float(np.linalg.norm(a - e) / np.linalg.norm(e))


def errors(actual: Outcome, expected: Outcome) -> dict[str, float]:
    """The worst error of each kind in TOLERANCES."""
    steps = list(zip(actual.steps, expected.steps, strict=True))
    readings = [(actual.base, expected.base), (actual.adapted, expected.adapted)]
    worst = worst_relative_error
    return {
        "loss": worst((a.loss, e.loss) for a, e in steps),
        "grad_norm": worst((a.grad_norm, e.grad_norm) for a, e in steps),
        "learning_rate": worst((a.learning_rate, e.learning_rate) for a, e in steps),
        "adapter": _change_error(actual.change, expected.change),
        "eval_loss": worst((a.loss, e.loss) for a, e in readings),
        "perplexity": worst((math.log(a.perplexity), math.log(e.perplexity)) for a, e in readings),
        "target_tokens": float(any(a.target_tokens != e.target_tokens for a, e in readings)),
        "text": float(any(a.text != e.text for a, e in readings)),
    }


def past_tolerance(
    measured: dict[str, float], tolerances: dict[str, float] = TOLERANCES
) -> dict[str, float]:
    # Written so that a NaN is past any tolerance.
    return {kind: error for kind, error in measured.items() if not error <= tolerances[kind]}
