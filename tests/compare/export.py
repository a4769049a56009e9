"""`make compare`: loads what `quantize` and `merge` write in transformers."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from compare import layouts
from compare.mathematics import live, nf4, outcome, peer
from compare.mathematics.cases import Job
from support.checkpoints import linear_shapes
from support.program import Nibble

# Relative errors between the losses that transformers and `nibble eval` find. The plain kinds
# compare the two on the written folder; the others give nibble what that was made from.
TOLERANCES = {
    "codes": 0.0,  # not of a loss: the share of the NF4 bytes that differ from the reference's
    "quantized": outcome.TOLERANCES["eval_loss"],
    "quantized_source": outcome.TOLERANCES["eval_loss"],
    "merged": outcome.TOLERANCES["eval_loss"],
    "merged_source": outcome.BF16_TOLERANCES["eval_loss"],  # the sums are rounded to 16 bits
}


def load(folder: Path) -> Any:
    transformers.AutoTokenizer.from_pretrained(folder)
    return layouts.load(folder)


def read_weights(folder: Path) -> dict[str, Any]:
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def share_of_other_codes(source: Path, quantized: Path) -> float:
    """Among the bytes that hold the codes of the weights and of their scales."""
    original, written = read_weights(source), read_weights(quantized)
    differences = []
    for module in linear_shapes(json.loads((source / "config.json").read_text())):
        name = f"{module}.weight"
        codes, state = nf4.quantize(original[name])
        differences += [written[name] != codes, written[f"{name}.absmax"] != state.absmax]
    return float(sum(part.sum() for part in differences) / sum(map(torch.numel, differences)))


def compare(nibble: Nibble, job: Job, folder: Path) -> dict[str, float]:
    """The error of each kind that applies to the job's model."""

    def error(theirs: float, **options: Any) -> float:
        ours = nibble.evaluate(data=job.data, device="cpu", **options)["loss"]
        return outcome.worst_relative_error([(ours, theirs)])

    def export(command: str, **options: Any) -> float:
        nibble.run(command, output=folder / command, **options)
        return peer.evaluate(load(folder / command), job)[0]

    errors = {}
    stated = json.loads((job.model / "config.json").read_text()).get("quantization_config", {})
    if stated.get("quant_method") != "bitsandbytes":
        loss = export("quantize", model=job.model)
        errors["quantized"] = error(loss, model=folder / "quantize")
        if not stated:
            errors["codes"] = share_of_other_codes(job.model, folder / "quantize")
            errors["quantized_source"] = error(loss, model=job.model)

    source: dict[str, Any] = {
        "model": job.model,
        "adapter": job.adapter,
        "quant": job.settings.quant,
    }
    loss = export("merge", **source)
    errors["merged"] = error(loss, model=folder / "merge", quant="none")
    errors["merged_source"] = error(loss, **source)
    return errors


def print_row(name: str, cells: list[str]) -> None:
    print(name.ljust(20), *(cell.rjust(16) for cell in cells), flush=True)


def main() -> None:
    failures = []
    print_row("relative error", list(TOLERANCES))
    with tempfile.TemporaryDirectory() as path, Nibble(Path(path), live.TIME_LIMIT_S) as nibble:
        for name, job in live.jobs(Path(path)):
            errors = compare(nibble, job, Path(path) / f"{name}-output")
            print_row(name, [live.show(errors[k]) if k in errors else "-" for k in TOLERANCES])
            failures += [f"{kind} of {name}" for kind in outcome.past_tolerance(errors, TOLERANCES)]
    print_row("tolerance", [live.show(tolerance) for tolerance in TOLERANCES.values()])
    if failures:
        sys.exit("Past the tolerance: " + ", ".join(failures))
    layouts.main()


if __name__ == "__main__":
    main()
