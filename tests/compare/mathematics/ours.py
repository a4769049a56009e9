"""Runs a job with nibble."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from compare.mathematics.cases import Job
from compare.mathematics.outcome import Outcome, Reading, Step, adapter_change
from support.program import Nibble

ON_CPU = {"device": "cpu"}


def _read(nibble: Nibble, job: Job, adapter: Path | None, device: Mapping[str, Any]) -> Reading:
    model: dict[str, Any] = {
        "model": job.model,
        "quant": job.settings.quant,
        "adapter": adapter,
        **device,
    }
    report = nibble.evaluate(data=job.data, **model)
    sample = nibble.run(
        "generate",
        prompt=job.prompt,
        raw=True,
        temperature=0,
        max_new_tokens=job.new_token_count,
        **model,
    )
    text = sample.stdout.removesuffix("\n")
    return Reading(report["loss"], report["perplexity"], report["target_tokens"], text)


def run(nibble: Nibble, job: Job, output: Path, device: Mapping[str, Any] = ON_CPU) -> Outcome:
    """Leaves the trained adapter in `output`."""
    metrics = nibble.train(
        output,
        model=job.model,
        data=job.data,
        init_adapter=job.adapter,
        no_shuffle=True,
        **device,
        **asdict(job.settings),
    ).metrics()
    return Outcome(
        base=_read(nibble, job.without_new_tokens(), None, device),
        adapted=_read(nibble, job, job.adapter, device),
        steps=[Step(line["loss"], line["grad_norm"], line["learning_rate"]) for line in metrics],
        change=adapter_change(job, output),
    )
