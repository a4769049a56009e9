"""`make bench`: runs each job with nibble and the Python stack in turn, and compares them."""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench import answers
from bench.cases import CASES, RANK, THREADS, Case, Options
from support.data import Row
from support.processes import Process
from support.processor import has_fast_bf16
from support.program import ROOT, Nibble, Output, flags

# Otherwise glibc hands each large tensor back to the kernel, and the next step faults it in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
# Each is the one before it and more. The first is TRL's default of gradient checkpointing, which
# takes the least memory and is only for pairs. Then: without that, keeping freed memory, and under
# torch.compile.
PEERS = ("recomputing", "plain", "tuned", "compiled")

ANSWERS_CASE = "generate"

TIME_LIMIT_S = 3600
SAMPLE_S = 0.05
# A trainer is stopped when the machine has less than this left, before Linux picks a victim.
LEAST_FREE_BYTES = 1 << 30

Starter = Callable[[Options], Process]


@dataclass(frozen=True)
class Run:
    steps: list[Row]  # their metrics, after the warm-up
    peak_bytes: int
    first_step_s: float  # from the start of the process to the end of step one

    def total(self, field: str) -> int:
        return sum(step[field] for step in self.steps)


def start_nibble(case: Case, nibble: Nibble, options: Options) -> Process:
    # A fresh shard cache, so that every run pays for packing the base and sending it.
    own: Options = {"device": "cpu", "cache_dir": f"{options['output']}-cache", "no_shuffle": True}
    return nibble.start("train", **own, **case.own_options, **options)


def start_python(
    keep: Path, scratch: Path, peer: str, module: str, words: list[str], log: Path
) -> Process:
    # Nothing else is inherited: variables such as OPENBLAS_CORETYPE would slow it down.
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "PYTHONPATH": str(ROOT / "tests"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": str(THREADS),
        "TORCHINDUCTOR_CACHE_DIR": str(keep / "compiled"),
        **(KEEP_FREED_MEMORY if peer in ("tuned", "compiled") else {}),
    }
    return Process([sys.executable, "-m", module, *words], environment, scratch, log)


def start_peer(case: Case, peer: str, keep: Path, scratch: Path, options: Options) -> Process:
    words = flags({**options, "compile": peer == "compiled", "recompute": peer == "recomputing"})
    module = "bench.preferences_peer" if case.data.has_pairs else "bench.peer"
    return start_python(keep, scratch, peer, module, words, options["output"])


def read_peak_bytes(pids: list[int]) -> dict[int, int]:
    """The peak resident size so far of each process that is still alive."""
    peaks = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            if match := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
                peaks[pid] = int(match[1]) * 1024
    return peaks


def free_bytes() -> int:
    (kilobytes,) = re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    return int(kilobytes) * 1024


def measure(case: Case, start: Starter, job: Options, output: Output) -> Run | None:
    """None if the trainer does not fit in this machine's memory."""
    started_s = time.monotonic()
    process = start({**job, "output": output.folder})
    first_step_s, family = None, []
    peaks: dict[int, int] = {}
    try:
        while process.is_running() and time.monotonic() < started_s + TIME_LIMIT_S:
            if free_bytes() < LEAST_FREE_BYTES:
                return None
            metrics = output.metrics_file
            if first_step_s is None and metrics.exists() and metrics.stat().st_size > 0:
                first_step_s, family = time.monotonic() - started_s, process.family()
            peaks |= read_peak_bytes(family)
            time.sleep(SAMPLE_S)
        process.finish()
    finally:
        process.kill()
    steps = output.metrics()[case.warm_up :]
    assert first_step_s
    assert len(steps) == case.steps
    return Run(steps, sum(peaks.values()), first_step_s)


def processor_name() -> str:
    listing = subprocess.check_output(["lscpu"], env={**os.environ, "LC_ALL": "C"}, text=True)
    fields = dict(re.findall(r"^\s*([^:]+):\s*(.*)$", listing, re.MULTILINE))
    details = [f"{key} {fields[key]}" for key in ("CPU family", "Model") if key in fields]
    return ", ".join([fields.get("Model name", "unknown"), *details])


def report(case: Case, runs: dict[str, list[Run]]) -> bool:
    """Prints the figures, and returns whether nibble meets the case's targets."""
    unit = "pairs/s" if case.data.has_pairs else "examples/s"
    print(f"{'':20}{'tokens/s':>9}{'range':>14}{unit:>12}{'peak MB':>9}{'first step':>12}")
    assert len({run.total("tokens") for own in runs.values() for run in own}) <= 1
    speed, memory, first_step_s = {}, {}, {}
    for name, own in runs.items():
        if not own:
            print(f"{name:20} does not fit in this machine's memory")
            continue
        speeds = [step["tokens"] / step["seconds"] for run in own for step in run.steps]
        speed[name] = statistics.median(speeds)
        memory[name] = statistics.median(run.peak_bytes for run in own) / 1e6
        first_step_s[name] = statistics.median(run.first_step_s for run in own)
        spread = f"{min(speeds):.1f}-{max(speeds):.1f}"
        rate = speed[name] * case.steps * case.batch_size / own[0].total("tokens")
        print(
            f"{name:20}{speed[name]:9.1f} {spread:>13}{rate:12.3f}"
            f"{memory[name]:9.0f}{first_step_s[name]:10.1f} s"
        )
    for run in runs["nibble"][:1]:
        print(f"\nnibble computed {run.total('computed_tokens') / run.total('tokens'):.0%}", end="")
        print(f" of the examples' {run.total('tokens')} tokens.")
    if "nibble" not in speed or len(speed) == 1:
        print("\nThere is nothing to compare.")
        return not case.targets or len(runs) == len(speed)

    speed_ratio = speed.pop("nibble") / max(speed.values())
    memory_ratio = memory.pop("nibble") / min(memory.values())
    start_ratio = first_step_s.pop("nibble") / min(first_step_s.values())
    targets = case.targets
    least = f" (at least {targets.least_speed})" if targets else ""
    most_memory = targets.most_memory if targets else None
    most = f" (at most {most_memory:.3f})" if most_memory else ""
    print(f"\nSpeed:      {speed_ratio:.2f} times the fastest peer's{least}")
    print(f"Memory:     {memory_ratio:.3f} times the smallest peer's{most}")
    print(f"First step: {start_ratio:.2f} times the time of the earliest peer's")
    return not targets or (
        speed_ratio >= targets.least_speed and (not most_memory or memory_ratio <= most_memory)
    )


def report_kernels(length: int, nibble: Nibble, job: Options) -> None:
    options = {name: value for name, value in job.items() if name != "data"}
    run = nibble.run("bench", device="cpu", max_length=length, max_steps=1, json=True, **options)
    result = json.loads(run.stdout)
    speed, share = result["tokens_per_second"], result["share_of_peak"]
    print(f"\nPasses alone, on {result['device_kind']}: {speed:.1f} tokens/s,")
    print(f"{share:.0%} of the measured peak of {result['peak_flops'] / 1e9:.0f} GFLOP/s")
    times_s = {kernel["name"]: kernel["seconds"] for kernel in result["kernels"]}
    for name, time_s in times_s.items():
        print(f"  {name:20}{1000 * time_s:9.1f} ms{time_s / sum(times_s.values()):7.1%}")


def run_case(case: Case, peers: list[str], keep: Path, with_kernels: bool) -> bool:
    with tempfile.TemporaryDirectory() as folder, Nibble(Path(folder), TIME_LIMIT_S) as nibble:
        scratch = Path(folder)
        job = case.write_job(nibble, keep, scratch)
        starters: dict[str, Starter] = {"nibble": partial(start_nibble, case, nibble)}
        starters |= {
            f"Python, {peer}": partial(start_peer, case, peer, keep, scratch)
            for peer in peers
            if case.data.has_pairs or peer != "recomputing"
        }
        runs: dict[str, list[Run]] = {name: [] for name in starters}
        for turn in range(1, case.rounds + 1):
            for index, (name, start) in enumerate(starters.items()):
                print(f"Round {turn} of {case.rounds}: {name}", file=sys.stderr)
                if run := measure(case, start, job, Output(scratch / f"run-{turn}-{index}")):
                    runs[name].append(run)

        print(f"\n{case.shape} shape, NF4, rank {RANK} all-linear, {case.precision},")
        print(f"{case.batch_size} a step: {case.data.description}", *flags(case.own_options))
        print(f"{THREADS} threads on {processor_name()}\n")
        meets_targets = report(case, runs)
        if case.precision == "bf16" and not has_fast_bf16():
            print("This processor has no fast bf16 instruction, so no target applies.")
        if with_kernels and case.data.random_length:
            report_kernels(case.data.random_length, nibble, job)
        print(flush=True)
    return meets_targets


def run_answers(peers: list[str], keep: Path, rounds: int) -> bool:
    with tempfile.TemporaryDirectory() as folder, Nibble(Path(folder), TIME_LIMIT_S) as nibble:
        print(f"On {processor_name()}:")
        start = partial(start_python, keep, Path(folder))
        return answers.run_case(nibble, start, peers, Path(folder), rounds)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    # Without the instruction, no target applies in bf16, and PyTorch is very slow in it.
    usual = [
        name
        for name, case in CASES.items()
        if case.data.is_at_hand and (case.precision != "bf16" or has_fast_bf16())
    ]
    usual.append(ANSWERS_CASE)
    names = [*CASES, ANSWERS_CASE]
    add("--cases", nargs="+", choices=names, default=usual, help=f"default: {' '.join(usual)}")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="the Python stack's settings")
    add("--rounds", type=positive, help="runs of each trainer")
    add("--warm-up", type=positive, help="steps at the start of each run that are not timed")
    add("--steps", type=positive, help="timed steps in each run")
    add(
        "--no-kernels",
        action="store_true",
        help="skip the share of the peak and each kernel's time",
    )
    add(
        "--keep",
        type=Path,
        default=ROOT / "build/bench",
        help="a folder for the generated models and for torch.compile's cache",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    changes = {
        name: value
        for name in ("rounds", "warm_up", "steps")
        if (value := getattr(arguments, name))
    }
    keep = arguments.keep.resolve()

    def passes(name: str) -> bool:
        if name == ANSWERS_CASE:
            return run_answers(arguments.peers, keep, arguments.rounds or 1)
        case = replace(CASES[name], **changes)
        return run_case(case, arguments.peers, keep, not arguments.no_kernels)

    missed = [name for name in arguments.cases if not passes(name)]
    if missed:
        sys.exit(f"nibble misses a target in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
