"""What a trainer made of a job of DPO, and how far two such outcomes are apart."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from compare.mathematics import outcome
from compare.preferences.cases import EXPECTED, Job
from support.data import Row
from support.program import Nibble

# The lines of metrics.jsonl with these keys. The last also has those of the evaluation.
Steps = list[dict[str, float]]
STEP_KEYS = ("loss", "grad_norm", "reward_accuracy", "reward_margin")
EVAL_KEYS = ("eval_loss", "eval_reward_accuracy", "eval_reward_margin")


def _tolerances(supervised: Mapping[str, float], margin: float) -> dict[str, float]:
    relative = {kind: supervised[kind] for kind in ("loss", "grad_norm")}
    return {**relative, "reward_accuracy": 1e-6, "reward_margin": margin}


# A margin may be near 0, so its error is absolute, as an accuracy's is. A margin's error moves the
# sigmoid loss by about as much, relatively, so the two have one tolerance.
TOLERANCES = _tolerances(outcome.TOLERANCES, outcome.TOLERANCES["loss"])
REAL_TOLERANCES = _tolerances({"loss": 1e-3, "grad_norm": 5e-3}, 1e-3)
# In bf16 a target's loss is off by about 0.02, and a margin is beta times a signed sum of some 30
# of them. That may tip a pair whose rewards nearly tie, so no accuracy is held to.
BF16_TOLERANCES = {
    "loss": 1e-2,
    "grad_norm": outcome.BF16_TOLERANCES["grad_norm"],
    "reward_accuracy": 1.0,
    "reward_margin": 3e-2,
}


def train(nibble: Nibble, job: Job, output: Path | None = None, **changes: Any) -> Path:
    options = {
        "model": job.model,
        "init_adapter": job.adapter,
        "data": job.data,
        "eval_data": job.held_out,
        "no_shuffle": True,
        "device": "cpu",
        **asdict(job.settings),
    }
    return nibble.train(output, **{**options, **changes}).folder


def examples_of(nibble: Nibble, **options: Any) -> list[Row]:
    lines = nibble.run("data", json=True, **options).stdout.splitlines()
    return [json.loads(line)[side] for line in lines for side in ("chosen", "rejected")]


def errors(actual: Steps, expected: Steps) -> dict[str, float]:
    """The worst of each kind, over the steps and the evaluation."""
    pairs: dict[str, list[tuple[float, float]]] = {kind: [] for kind in STEP_KEYS}
    for ours, theirs in zip(actual, expected, strict=True):
        for key, value in theirs.items():
            pairs[key.removeprefix("eval_")].append((ours[key], value))
    return {
        kind: max(abs(a - e) for a, e in found)
        if kind.startswith("reward")
        else outcome.worst_relative_error(found)
        for kind, found in pairs.items()
    }


def store(name: str, job: Job, steps: Steps) -> None:
    fields = {"job_sha256": job.fingerprint(), "steps": steps}
    (EXPECTED / f"{name}.json").write_text(json.dumps(fields, indent=2) + "\n")


def load(name: str, job: Job) -> Steps:
    fields = json.loads((EXPECTED / f"{name}.json").read_text())
    assert fields["job_sha256"] == job.fingerprint(), (
        f"the stored outcome of {name} is that of another job; see {EXPECTED.parent}/record.py"
    )
    steps: Steps = fields["steps"]
    return steps
