"""`make bench`: DPO with nibble and with TRL's DPOTrainer in turn, over a first epoch."""

import argparse
import os
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import side_by_side
from bench.shapes import SMOLLM2_135M
from bench.side_by_side import KEEP_FREED_MEMORY, RANK, THREADS, Case, Options, Run, Targets
from support import draws, tokenizer
from support.data import Row, write_rows
from support.processes import Process
from support.program import ROOT, Nibble, Output, flags

PROMPT_TOKENS = 128
ANSWER_TOKENS = 128  # with the end token
TARGETS = Targets(least_speed=2, most_memory=1 / 3)
# The first has TRL's default of gradient checkpointing, and the least memory. The others are as in
# side_by_side.py.
PEERS = ("recomputing", *side_by_side.PEERS)
# A row is a pair.
CASE = Case(
    "SmolLM2-135M",
    SMOLLM2_135M,
    "fp32",
    batch_size=2,
    row_tokens=2 * (PROMPT_TOKENS + ANSWER_TOKENS),
    targets=TARGETS,
)


def make_pair(index: int) -> Row:
    """Each digit is one token of the tiny tokenizer."""
    counts = {"prompt": PROMPT_TOKENS, "chosen": ANSWER_TOKENS - 1, "rejected": ANSWER_TOKENS - 1}
    return {
        part: "".join(map(str, draws.integers(f"{part} {index}", count, 0, 10)))
        for part, count in counts.items()
    }


def write_job(case: Case, keep: Path, scratch: Path) -> Options:
    """The options that both trainers take."""
    model = scratch / "model"
    model.mkdir()
    tokenizer.write(model)
    for path in side_by_side.kept_model(case, keep).iterdir():
        if not (model / path.name).exists():
            (model / path.name).symlink_to(path)
    pairs = map(make_pair, range((case.warm_up + case.steps) * case.batch_size))
    return {
        "model": model,
        "data": write_rows(scratch / "data.jsonl", pairs),
        "precision": case.precision,
        "lora_r": RANK,
        "batch_size": case.batch_size,
        "threads": THREADS,
    }


def start_trl(peer: str, keep: Path, scratch: Path, options: Options) -> Process:
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "PYTHONPATH": str(ROOT / "tests"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": str(THREADS),
        "TORCHINDUCTOR_CACHE_DIR": str(keep / "compiled"),
        **({} if peer in ("recomputing", "plain") else KEEP_FREED_MEMORY),
    }
    words = flags({**options, "compile": peer == "compiled", "recompute": peer == "recomputing"})
    command = [sys.executable, "-m", "bench.preferences_peer", *words]
    return Process(command, environment, scratch, options["output"])


def report(case: Case, runs: dict[str, list[Run]]) -> bool:
    """Prints the figures, and returns whether nibble meets the targets."""
    lengths = f"a prompt of {PROMPT_TOKENS} and answers of {ANSWER_TOKENS} tokens"
    print(f"\nDPO: {case.shape} shape, NF4, rank {RANK} all-linear, {case.precision},")
    print(f"{case.batch_size} pairs a step with {lengths}, the reference included,")
    print(f"{THREADS} threads on {side_by_side.processor_name()}\n")
    print(f"{'':18}{'pairs/s':>9}{'range':>14}{'peak MB':>9}")
    speed, memory = {}, {}
    for name, own in runs.items():
        if not own:
            print(f"{name:18} does not fit in this machine's memory")
            continue
        speeds = [step / case.row_tokens for run in own for step in run.tokens_per_second]
        speed[name] = statistics.median(speeds)
        memory[name] = statistics.median(run.peak_bytes for run in own) / 1e6
        spread = f"{min(speeds):.3f}-{max(speeds):.3f}"
        print(f"{name:18}{speed[name]:9.3f} {spread:>13}{memory[name]:9.0f}")
    if "nibble" not in speed or len(speed) == 1:
        print("\nThere is nothing to compare.")
        return len(runs) == len(speed)

    speed_ratio = speed.pop("nibble") / max(speed.values())
    memory_ratio = memory.pop("nibble") / min(memory.values())
    print(f"\nSpeed:  {speed_ratio:.2f} times the fastest TRL's (at least {TARGETS.least_speed})")
    print(
        f"Memory: {memory_ratio:.3f} times the smallest TRL's (at most {TARGETS.most_memory:.3f})"
    )
    return speed_ratio >= TARGETS.least_speed and memory_ratio <= TARGETS.most_memory


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(parser.add_argument, type=side_by_side.positive)
    add("--rounds", default=CASE.rounds, help="runs of each trainer")
    add("--warm-up", default=CASE.warm_up, help="steps at the start of each run that are not timed")
    add("--steps", default=CASE.steps, help="timed steps in each run")
    add("--peers", type=str, nargs="*", choices=PEERS, default=PEERS, help="TRL's settings")
    add(
        "--keep",
        type=Path,
        default=ROOT / "build/bench",
        help="a folder for the generated model and for torch.compile's cache",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    case = replace(CASE, rounds=arguments.rounds, warm_up=arguments.warm_up, steps=arguments.steps)
    keep = arguments.keep.resolve()
    with (
        tempfile.TemporaryDirectory() as folder,
        Nibble(Path(folder), side_by_side.TIME_LIMIT_S) as nibble,
    ):
        scratch = Path(folder)
        job = write_job(case, keep, scratch)
        starters = {"nibble": partial(side_by_side.start_nibble, nibble)}
        starters |= {
            f"TRL, {peer}": partial(start_trl, peer, keep, scratch) for peer in arguments.peers
        }
        runs: dict[str, list[Run]] = {name: [] for name in starters}
        for turn in range(1, case.rounds + 1):
            for index, (name, start) in enumerate(starters.items()):
                print(f"Round {turn} of {case.rounds}: {name}", file=sys.stderr)
                output = Output(scratch / f"run-{turn}-{index}")
                if run := side_by_side.measure(case, start, job, output):
                    runs[name].append(run)
    if not report(case, runs):
        sys.exit("nibble misses a target in DPO")


if __name__ == "__main__":
    main()
