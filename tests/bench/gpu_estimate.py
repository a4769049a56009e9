"""`make gpu-estimate`: a roofline estimate of one micro-batch of each of a few models on an H100.

The emulator counts the launches, bytes and FLOPs. The rates are assumptions, so no time here is a
measurement. docs/guides/gpu.md has the method.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path

from bench.gpu_shapes import SHAPES, Shape
from support.program import ROOT

Variant = tuple[str, str]  # the precision, and whether weights are kept decoded
VARIANTS = [
    (precision, weights) for precision in ("bf16", "fp8") for weights in ("kept", "decoded")
]
# An operation belongs to the first group that has a part of its name.
GROUPS = {
    "products in FP8": ("cublasLtMatmul in FP8",),
    "products": ("cublasLtMatmul",),
    "attention": ("attention",),
    "experts": ("grouped_",),
    "delta rule": ("delta",),
    "convolution": ("convolve",),
    "decoding weights": ("decode_kernel", "transpose_kernel"),
    "norm, GLU and u": ("input_kernel",),
    "addends": ("addends",),
    "GLU, norms, RoPE": ("glu", "rms_norm", "rope"),
    "du, dB and dA": ("du_and_db",),
    "rounding dy to FP8": ("encode_rows",),
    "cross-entropy": ("cross_entropy",),
    "the rest": ("",),
}


@dataclass(frozen=True)
class Operation:
    name: str
    read_bytes: int
    written_bytes: int
    flops: int
    times: int = 1  # that a micro-batch has it; negative where it is taken away again

    @property
    def size_bytes(self) -> int:
        return self.read_bytes + self.written_bytes


@dataclass(frozen=True)
class Rates:
    bf16_flops: float
    fp8_flops: float
    mma_flops: float  # of nibble's own kernels
    experts_flops: float  # of those that decode as they multiply
    bytes_per_second: float
    launch_seconds: float

    def memory_seconds(self, operation: Operation) -> float:
        return operation.size_bytes / self.bytes_per_second

    def arithmetic_seconds(self, operation: Operation) -> float:
        of_cublas = {"cublasLtMatmul": self.bf16_flops, "cublasLtMatmul in FP8": self.fp8_flops}
        own_flops = self.experts_flops if "grouped_" in operation.name else self.mma_flops
        return operation.flops / of_cublas.get(operation.name, own_flops)

    def seconds(self, operations: Iterable[Operation]) -> float:
        """One after the other: nothing is taken to hide behind anything else."""
        return sum(
            each.times
            * (self.launch_seconds + max(self.memory_seconds(each), self.arithmetic_seconds(each)))
            for each in operations
        )


# Of an H100 SXM's 989 and 1,979 TFLOP/s and 3.35 TB/s. docs/guides/gpu.md gives the reasons.
EXPECTED = Rates(650e12, 1300e12, 300e12, 200e12, 2.6e12, 2e-6)
RATES = {
    "expected": EXPECTED,
    "slower attention": replace(EXPECTED, mma_flops=220e12),
    "poor": Rates(600e12, 1100e12, 150e12, 130e12, 2.0e12, 4e-6),
    "datasheet": Rates(989e12, 1979e12, 989e12, 989e12, 3.35e12, 0),
}


def count_layers(build: Path, *arguments: str) -> list[Operation]:
    with tempfile.TemporaryDirectory() as folder:
        counts = Path(folder) / "counts.jsonl"
        variables = {"CUDA_EMULATOR_COUNTS": str(counts), "CUDA_EMULATOR_CARD": "h100"}
        command = [str(build / "tests/cuda/dry-step"), *arguments]
        if subprocess.run(command, env=os.environ | variables).returncode != 0:
            sys.exit("the dry run failed")
        operations = [Operation(**json.loads(line)) for line in counts.read_text().splitlines()]
    # What comes before the upload of the tokens is done once in a job.
    return list(dropwhile(lambda each: each.name != "cudaMemcpyAsync", operations))


def count(
    build: Path, shape: Shape, token_count: int, precision: str, weights: str
) -> list[Operation]:
    """All periods but the lowest are alike, so each adds what a second one adds to the first."""
    one, two = (
        count_layers(build, str(token_count), json.dumps(shape.with_periods(n)), precision, weights)
        for n in (1, 2)
    )
    return [replace(each, times=shape.period_count - 1) for each in two] + [
        replace(each, times=2 - shape.period_count) for each in one
    ]


def group_of(operation: Operation) -> str:
    is_narrow = EXPECTED.memory_seconds(operation) > EXPECTED.arithmetic_seconds(operation)
    if operation.name == "cublasLtMatmul" and is_narrow:
        return "du, dB and dA"
    return next(name for name, parts in GROUPS.items() if any(p in operation.name for p in parts))


def print_row(name: str, operations: list[Operation]) -> None:
    print(
        f"{name:22}{sum(each.times for each in operations):9}"
        f"{sum(each.times * each.size_bytes for each in operations) / 1e9:9.1f}"
        f"{sum(each.times * each.flops for each in operations) / 1e12:9.2f}"
        f"{EXPECTED.seconds(operations) * 1e3:9.1f}"
    )


def print_shares(title: str, operations: list[Operation]) -> None:
    print(f"\n{title:22}{'launches':>9}{'GB':>9}{'TFLOP':>9}{'ms':>9}")
    groups: dict[str, list[Operation]] = {}
    for operation in operations:
        groups.setdefault(group_of(operation), []).append(operation)
    for name in sorted(groups, key=lambda name: -EXPECTED.seconds(groups[name])):
        print_row(name, groups[name])
    print_row("all", operations)


def estimate(build: Path, shape: Shape, token_count: int, variants: Sequence[Variant]) -> None:
    print(f"\n== {shape.title} ==")
    counts = {}
    for precision, weights in variants:
        title = f"{precision}, {weights}"
        counts[title] = count(build, shape, token_count, precision, weights)
        print_shares(title, counts[title])

    print(f"\n{'tokens/s':18}" + "".join(f"{title:>15}" for title in counts))
    for name, rates in RATES.items():
        speeds = [token_count / rates.seconds(each) for each in counts.values()]
        print(f"{name:18}" + "".join(f"{speed:15.0f}" for speed in speeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="by default, all")
    parser.add_argument("--every-variant", action="store_true", help="also for the other shapes")
    arguments = parser.parse_args()
    print(f"In NF4, at rank 16, one example of {arguments.tokens} tokens, on an H100 SXM.")
    print("An ESTIMATE: the counts are the emulator's, and the rates are assumed.")
    for name in arguments.shape or SHAPES:
        # Counting takes minutes for a model with several kinds of layer.
        variants = VARIANTS if name == "qwen3-8b" or arguments.every_variant else VARIANTS[:1]
        estimate(arguments.build, SHAPES[name], arguments.tokens, variants)


if __name__ == "__main__":
    main()
