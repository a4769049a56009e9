"""How busy four jobs keep a device, on a link where one job leaves it idle 40% of the time.

Busy is the rate of micro-batches, as a share of the rate of one job on a free link whose steps are
long. So turning the device from one job to another counts as idle.
"""

import argparse
import math
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

from bench.shapes import SMOLLM2_135M
from support import draws
from support.checkpoints import Checkpoint
from support.data import masked_row, write_rows
from support.jobs import JobServer
from support.link import Direction, Link
from support.program import Nibble

CONFIG = {**SMOLLM2_135M, "num_hidden_layers": 8, "vocab_size": 4096}
RANK = 16
RANKS = (13, 15, 17, 19)  # unlike, so that the device's memory is laid out anew at every turn
LONG_STEP = 8  # micro-batches
IDLE_ALONE = (0.40, 0.44)
LEAST_BUSY = 0.90
TIME_LIMIT_S = 600


class Clock:
    """Seconds. Given a process, it stands still while that one's main thread waits for a core."""

    pid: int | None = None

    def __call__(self) -> float:
        waited_ns = Path(f"/proc/{self.pid}/schedstat").read_text().split()[1] if self.pid else 0
        return time.monotonic() - 1e-9 * int(waited_ns)


clock = Clock()


class Wire(Link):
    """All connections share each direction's rate."""

    def __init__(self, server: JobServer) -> None:
        self._lock = threading.Lock()
        self._free_at: dict[int, float] = {}
        super().__init__(lambda: server.port)

    def limit(self, bytes_per_second: float) -> None:
        self.up.bytes_per_second = self.down.bytes_per_second = bytes_per_second

    def _await_turn(self, direction: Direction, size_bytes: int) -> bool:
        burst_s = 0.02  # makes up for a sleep that ends late
        with self._lock:
            start = max(self._free_at.get(id(direction), 0), clock() - burst_s)
            self._free_at[id(direction)] = end = start + size_bytes / direction.bytes_per_second
        while (left_s := end - clock()) > 0:
            time.sleep(left_s)
        return True


class Bench:
    def __init__(self, server: JobServer, data: Path, tokens: int) -> None:
        self._server = server
        self._job = {"data": data, "micro_batch_tokens": tokens, "max_steps": 10**6}
        self._job["warmup_steps"] = 0  # or the first gradients are partly zero, and pack small
        self._run_count = 0

    def seconds_a_step(self, ranks: tuple[int, ...], step_count: int, batch_size: int = 1) -> float:
        """Of these jobs together, once each has taken two steps."""
        server = self._server
        self._run_count += 1
        names = [f"run-{self._run_count}-rank-{rank}" for rank in ranks]
        for name, rank in zip(names, ranks, strict=True):
            server.submit(name, **self._job, lora_r=rank, batch_size=batch_size)

        def steps() -> list[int]:
            return [server.output(n).metrics_file.read_bytes().count(b"\n") for n in names]

        def time_of(step: int) -> float:
            server.process.wait_until(lambda: sum(steps()) >= step, TIME_LIMIT_S)
            return clock()

        server.process.wait_until(lambda: min(steps()) >= 2 / batch_size, TIME_LIMIT_S)
        first = sum(steps()) + (len(ranks) > 1)
        start = time_of(first)
        seconds = (time_of(first + step_count) - start) / step_count
        for name in names:
            server.run("stop", job=name)
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512, help="of a step")
    parser.add_argument("--steps", type=int, default=32, help="timed of the four jobs together")
    parser.add_argument(
        "--busy-machine",
        action="store_true",
        help="stop the clock and the link while other programs keep the worker from a core",
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Nibble(Path(scratch, "nibble")) as nibble:
        folder = Path(scratch)
        rows = (draws.integers(f"row {i}", arguments.tokens, 0, 4096) for i in range(64))
        data = write_rows(folder / "data.jsonl", (masked_row(row, 1) for row in rows))
        with JobServer(nibble, Checkpoint(CONFIG).write(folder / "model"), folder) as server:
            server.serve(save_seconds=0)
            wire = Wire(server)
            worker = server.start_worker(server=wire.address)
            clock.pid = worker.pid if arguments.busy_machine else None
            bench = Bench(server, data, arguments.tokens)

            def arithmetic_s() -> float:
                wire.limit(math.inf)
                return bench.seconds_a_step((RANK,), 1, LONG_STEP) / LONG_STEP

            free_s = arithmetic_s()
            before = wire.up.passed_bytes
            bench.seconds_a_step((RANK,), 2)
            # A third of the arithmetic hides the download, and the rest the upload.
            rate = (wire.up.passed_bytes - before) / 4 / (0.85 * free_s)
            for _ in range(6):
                wire.limit(rate)
                alone_s = bench.seconds_a_step((RANK,), 4)
                if IDLE_ALONE[0] <= 1 - free_s / alone_s <= IDLE_ALONE[1]:
                    break
                rate *= alone_s / (free_s / (1 - statistics.mean(IDLE_ALONE)))
            else:
                sys.exit("No rate leaves one job steadily idle; is the machine busy?")
            together_s = bench.seconds_a_step(RANKS, arguments.steps)
            free_again_s = arithmetic_s()
            clock.pid = None
            wire.close()

    free_s = min(free_s, free_again_s)
    print(
        f"8 layers of SmolLM2-135M, a micro-batch of {arguments.tokens} tokens a step, one thread."
    )
    print(f"The link has {8e-6 * rate:.0f} Mbit/s each way, with TLS.\n")
    print(f"{'':28}{'s a micro-batch':>16}{'busy':>7}")
    for label, seconds in [
        ("one job, free link", free_s),
        ("one job", alone_s),
        ("four jobs", together_s),
    ]:
        print(f"{label:28}{seconds:16.3f}{free_s / seconds:7.1%}")
    if free_s / together_s < LEAST_BUSY:
        sys.exit("nibble misses a target.")


if __name__ == "__main__":
    main()
