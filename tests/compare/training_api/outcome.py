"""What a trainer made of a case, how that is stored, and how far two such outcomes are apart."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from compare.mathematics import outcome
from compare.training_api.cases import Case
from support.draws import Floats

EXPECTED = Path(__file__).parent / "expected"

# A job's, with a gradient held to what its norm is there.
TOLERANCES = {
    "losses": outcome.TOLERANCES["loss"],
    "logprobs": outcome.TOLERANCES["loss"],
    "grad_norms": outcome.TOLERANCES["grad_norm"],
    "change": outcome.TOLERANCES["adapter"],
    "gradient": outcome.TOLERANCES["grad_norm"],
}


@dataclass(frozen=True)
class Outcome:
    losses: Floats  # of each call
    logprobs: Floats  # of all calls, joined
    grad_norms: Floats  # of each step
    change: Floats  # of the adapter, before the last step
    gradient: Floats  # of the last step


def joined(tensors: dict[str, Floats]) -> Floats:
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def errors(actual: Outcome, expected: Outcome) -> dict[str, float]:
    """The L2 distance of each kind, over the expected L2 norm."""
    return {
        kind: float(np.linalg.norm(getattr(actual, kind) - wanted) / np.linalg.norm(wanted))
        for kind, wanted in vars(expected).items()
    }


def store(case: Case, model: Path, found: Outcome, bf16_errors: dict[str, float]) -> None:
    arrays = {kind: values.astype(np.float32) for kind, values in vars(found).items()}
    save_file(arrays, EXPECTED / f"{case.name}.safetensors", {"case": case.fingerprint(model)})
    if any(bf16_errors.values()):
        (EXPECTED / f"{case.name}-bf16.json").write_text(json.dumps(bf16_errors, indent=2) + "\n")


def load(case: Case, model: Path) -> Outcome:
    path = EXPECTED / f"{case.name}.safetensors"
    with safe_open(path, "np") as file:
        assert file.metadata()["case"] == case.fingerprint(model), (
            f"the stored outcome of {case.name} is another's; see {EXPECTED.parent}/record.py"
        )
    return Outcome(**load_file(path))


def bf16_tolerances(case: Case) -> dict[str, float]:
    """A job's for single numbers, and for vectors twice what autocast costs PyTorch itself."""
    own = json.loads((EXPECTED / f"{case.name}-bf16.json").read_text())
    return {
        "losses": outcome.BF16_TOLERANCES["loss"],
        "grad_norms": outcome.BF16_TOLERANCES["grad_norm"],
        **{kind: 2 * own[kind] for kind in ("logprobs", "change", "gradient")},
    }
