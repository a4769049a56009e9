"""`make bench-recovery`: what the death or the freeze of a worker costs a job on four workers."""

import argparse
import itertools
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from support import draws
from support.checkpoints import Checkpoint, tiny_config
from support.data import masked_row, write_rows
from support.fleet import Fleet, Options
from support.program import Nibble

CONFIG = tiny_config(vocab_size=2048, hidden_size=256, intermediate_size=704, num_hidden_layers=4)
WORKER_COUNT = 4
BATCH_SIZE = 32  # rows of one length, each a micro-batch, so that all steps are the same work
ROW_TOKENS = 128
KILL_PERIOD_S = 30
HIT_STEPS = 2  # a worker that is idle at the signal is missed only in the step after
BASELINE_STEPS = 3

MOST_EXTRA_S = {signal.SIGKILL: 2, signal.SIGSTOP: 10}
LEAST_SPEED_RATIO = 0.95
MOST_MEMORY_GROWTH = 0.05


def write_job(folder: Path) -> Options:
    rows = (
        masked_row(draws.integers(f"row {index}", ROW_TOKENS, 0, CONFIG["vocab_size"]), 1)
        for index in range(4 * BATCH_SIZE)
    )
    return {
        "model": Checkpoint(CONFIG).write(folder / "model"),
        "data": write_rows(folder / "data.jsonl", rows),
        "batch_size": BATCH_SIZE,
        "micro_batch_tokens": ROW_TOKENS,
        "max_steps": 10**7,
    }


@dataclass(frozen=True)
class Window:
    tokens_per_second: float
    server_bytes: int  # resident at its end
    replacement_s: float | None  # from the kill until the new worker had its base


class Bench:
    """One endless job, whose times are those that its server logs."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._numbers = itertools.count(1)
        self._random = random.Random(0)
        fleet.serve()
        for _ in range(WORKER_COUNT):
            self._add_worker()
        self._settle()

    def _add_worker(self) -> str:
        """It has an empty cache, as a new machine would."""
        name = f"worker-{next(self._numbers)}"
        self._fleet.start_worker(name, direct=True, cache_dir=self._fleet.worker_cache / name)
        return name

    def _await_base(self, name: str) -> None:
        worker = self._fleet.workers[name]
        worker.wait_until(lambda: "fetched" in worker.stderr)

    def _settle(self) -> None:
        for name in self._fleet.workers:
            self._await_base(name)
        self._await_steps(2)

    def _await_steps(self, count: int) -> int:
        """Returns the number of the last."""
        step = self._fleet.steps_logged() + count
        self._fleet.wait_until(lambda: self._fleet.steps_logged() >= step)
        return step

    def _seconds(self, after: int, last: int) -> list[float]:
        return self._fleet.output.column("seconds")[after:last]

    def _sleep_into_step(self) -> None:
        step = self._fleet.steps_logged()
        time.sleep(self._random.random() * self._seconds(step - 1, step)[0])

    def _oldest_worker(self) -> str:
        return next(iter(self._fleet.workers))

    def _server_bytes(self) -> int:
        status = Path(f"/proc/{self._fleet.server.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s*(\d+) kB", status)[0]) * 1024

    def extra_seconds(self, number: signal.Signals) -> float:
        """What this signal to one worker adds to a step, over what the survivors need alone."""
        victim = self._fleet.workers.pop(self._oldest_worker())
        self._sleep_into_step()
        before = self._fleet.steps_logged()
        victim.send_signal(number)
        hit = self._await_steps(HIT_STEPS)
        victim.kill()
        gone = self._await_steps(1)
        alone = self._seconds(gone, self._await_steps(BASELINE_STEPS))
        self._add_worker()
        self._settle()
        return max(self._seconds(before, hit)) - statistics.median(alone)

    def window(self, length_s: float, disturbed: bool) -> Window:
        """Whole steps for about this long. A disturbance comes in the first."""
        first, end_s = self._fleet.steps_logged(), time.monotonic() + length_s
        replacement_s = None
        if disturbed:
            self._sleep_into_step()
            killed_s = time.monotonic()
            victim = self._fleet.workers.pop(self._oldest_worker())
            victim.send_signal(signal.SIGKILL)
            self._await_base(self._add_worker())
            replacement_s = time.monotonic() - killed_s
        time.sleep(max(end_s - time.monotonic(), 0))
        seconds = self._seconds(first, self._await_steps(1))
        speed = len(seconds) * BATCH_SIZE * ROW_TOKENS / sum(seconds)
        return Window(speed, self._server_bytes(), replacement_s)


def measure_steps(bench: Bench, trial_count: int) -> bool:
    """Prints the figures, and returns whether they meet the targets."""
    print(
        "\nExtra time of a step. One worker gets the signal at a random moment. The longer of the\n"
        f"next {HIT_STEPS} steps is set against the median of {BASELINE_STEPS} that the survivors "
        "run alone right after."
    )
    met = True
    for number, most_s in MOST_EXTRA_S.items():
        extra = [bench.extra_seconds(number) for _ in range(trial_count)]
        print(
            f"  {number.name}: median {statistics.median(extra):+.2f} s, "
            f"worst of {trial_count} {max(extra):+.2f} s (at most {most_s} s)"
        )
        met &= max(extra) <= most_s
    return met


def measure_churn(bench: Bench, seconds: float) -> bool:
    """Prints the figures, and returns whether they meet the targets."""
    pair_count = max(round(seconds / KILL_PERIOD_S), 2)
    length_s = seconds / pair_count
    print(
        f"\nSpeed under churn. The job runs {pair_count} undisturbed and {pair_count} disturbed "
        f"windows of {length_s:.0f} s, in the\norder UD DU UD ..., so that a drift in the "
        "machine's speed falls on both alike. At the start of\na disturbed one, a worker is "
        "killed and another starts with an empty cache.\n"
    )
    print(f"  {'window':14}{'tokens/s':>9}{'server MB':>11}")
    windows: dict[bool, list[Window]] = {False: [], True: []}
    memory = []
    for pair in range(pair_count):
        for disturbed in (False, True) if pair % 2 == 0 else (True, False):
            window = bench.window(length_s, disturbed)
            windows[disturbed].append(window)
            memory.append(window.server_bytes)
            name = "disturbed" if disturbed else "undisturbed"
            print(f"  {name:14}{window.tokens_per_second:9.0f}{window.server_bytes / 1e6:11.1f}")
    return report_speed(windows[False], windows[True], length_s) & report_memory(memory)


def report_speed(calm: list[Window], disturbed: list[Window], length_s: float) -> bool:
    speeds = [[window.tokens_per_second for window in kind] for kind in (disturbed, calm)]
    ratio = sum(speeds[0]) / sum(speeds[1])
    ratios = [ours / theirs for ours, theirs in zip(*speeds, strict=True)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    absent_s = statistics.mean(window.replacement_s or 0 for window in disturbed)
    print(
        f"\n  Speed:  {ratio:.1%} of undisturbed, standard error {error:.1%} "
        f"(at least {LEAST_SPEED_RATIO:.0%})\n"
        f"          A replacement had its base after {absent_s:.2f} s. Survivors that share its "
        "cores use them\n          meanwhile; with a machine each, the gap would cost up to "
        f"{absent_s / length_s / WORKER_COUNT:.1%} more."
    )
    return ratio >= LEAST_SPEED_RATIO


def report_memory(sizes: list[int]) -> bool:
    half = len(sizes) // 2
    growth = statistics.median(sizes[half:]) / statistics.median(sizes[:half]) - 1
    print(
        f"  Memory: {growth:+.1%} from the first half's median to the second's "
        f"(at most {MOST_MEMORY_GROWTH:+.0%})"
    )
    return growth <= MOST_MEMORY_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=300, help="under churn, and as many again without"
    )
    parser.add_argument("--trials", type=int, default=5, help="single deaths, and single freezes")
    arguments = parser.parse_args()

    print(
        f"{WORKER_COUNT} workers of one thread on {len(os.sched_getaffinity(0))} cores, over "
        f"loopback with TLS; a step is {BATCH_SIZE} micro-batches of {ROW_TOKENS} tokens."
    )
    with tempfile.TemporaryDirectory() as folder, Nibble(Path(folder)) as nibble:
        bench = Bench(Fleet(nibble, write_job(Path(folder)), Path(folder)))
        met = measure_steps(bench, arguments.trials) & measure_churn(bench, arguments.seconds)
    if not met:
        sys.exit("nibble misses a target.")


if __name__ == "__main__":
    main()
