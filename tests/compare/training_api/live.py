"""`make compare`: every case through the Python client and, anew, with PyTorch.

Here the custom loss is a function of tensors, which the client has PyTorch differentiate.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from compare.mathematics.outcome import past_tolerance
from compare.training_api import ours, outcome, peer
from compare.training_api.cases import CASES
from support.learners import Host, api
from support.program import Nibble


def squares(data: list[api.Datum], logprobs: list[Any]) -> tuple[Any, dict[str, float]]:
    sums = [torch.tensor(datum.weights) @ p for datum, p in zip(data, logprobs, strict=True)]
    return torch.stack(sums).square().sum() / 100, {}


def main() -> None:
    ids, weights = torch.tensor([1, 2]), torch.tensor([0.5, 2], requires_grad=True).bfloat16()
    assert api.Datum(ids, ids, weights) == api.Datum([1, 2], [1, 2], [0.5, 2])

    failures: list[str] = []
    with tempfile.TemporaryDirectory() as folder, Nibble(Path(folder)) as nibble:
        model = CASES[0].write_model(Path(folder) / "model")
        print(f"{'error':26}", *(f"{kind:>11}" for kind in outcome.TOLERANCES))
        with Host(nibble, Path(folder) / "jobs", model=model) as host:
            host.start()
            for case in CASES:
                errors = outcome.errors(
                    ours.run(host, case, squares), peer.run(nibble, case, model)
                )
                print(f"{case.name:26}", *(f"{errors[kind]:11.1e}" for kind in outcome.TOLERANCES))
                failures += (
                    f"{k} of {case.name}" for k in past_tolerance(errors, outcome.TOLERANCES)
                )
        print(f"{'tolerance':26}", *(f"{most:11.1e}" for most in outcome.TOLERANCES.values()))
    if failures:
        sys.exit("Unlike PyTorch: " + ", ".join(failures))


if __name__ == "__main__":
    main()
