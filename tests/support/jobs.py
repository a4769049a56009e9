"""A server that takes jobs, and its workers.

Tiny jobs end in milliseconds. So workers come through links that let nothing more down once the
jobs have logged a given number of steps in all, and a test acts while they stand still.
"""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from support.client import Client, Message, pb
from support.data import Row, token_rows, write_rows
from support.errors import error_line
from support.fleet import ONE_THREAD, Options, Trained
from support.link import Link
from support.pairs import text_pairs
from support.processes import Process, Result
from support.program import Nibble, Output

T = TypeVar("T")


def write_unlike_jobs(folder: Path, step_count: int) -> dict[str, Options]:
    """Three jobs that have only their base in common. All are evaluated."""
    shared = {
        "max_steps": step_count,
        "batch_size": 4,
        "micro_batch_tokens": 32,
        "learning_rate": 1e-3,
        "warmup_steps": 1,
        "eval_fraction": 0.2,
        "eval_steps": 2,
    }
    rows = write_rows(folder / "rows.jsonl", token_rows(15, shortest=9, longest=24))
    supervised = {**shared, "data": rows, "lora_dropout": 0.1}
    pairs = write_rows(folder / "pairs.jsonl", text_pairs(15))
    return {
        "dora": {**supervised, "lora_r": 3, "dora": True},
        "head": {**supervised, "lora_r": 8, "target_modules": "v_proj,lm_head"},
        "dpo": {**shared, "data": pairs, "lora_r": 5, "seed": 7},
    }


class JobServer:
    """One folder of jobs, through any number of servers in turn."""

    process: Process
    port: int

    def __init__(self, nibble: Nibble, model: Path, folder: Path) -> None:
        self.nibble = nibble
        self.model = model
        self.root = Output(folder / "jobs")
        self.queue = self.root.folder / ".queue"
        self.workers: dict[str, Process] = {}
        self.link = Link(lambda: self.port)
        self.link.down.is_open = lambda: self._limit == math.inf or self.steps() < self._limit
        self._limit = math.inf
        self._clients: list[Client] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.link.close()
        for client in self._clients:
            client.close()

    # -- Processes --

    def serve(self, **changes: Any) -> Self:
        defaults = {"model": self.model, "output": self.root.folder, "listen": "127.0.0.1:0"}
        self.process = self.nibble.start("server", **{**defaults, "threads": 1, **changes})
        self.wait_until(lambda: "taking jobs" in self.process.stderr)
        self.port = int(re.findall(r"listening on \S+:(\d+) ", self.process.stderr)[0])
        self.admin = self.client(self.root.admin_file)
        return self

    def restart(self, **changes: Any) -> None:
        self.process.kill()
        self.serve(**changes)

    def start_worker(self, name: str = "a", **changes: Any) -> Process:
        options = {"join": self.root.join_file, "server": self.link.address, **ONE_THREAD}
        self.workers[name] = self.nibble.start("worker", name=name, **{**options, **changes})
        return self.workers[name]

    def client(self, access_file: Path) -> Client:
        self._clients.append(Client(access_file))
        return self._clients[-1]

    # -- Commands --

    def run(self, *words: str, **options: Any) -> Result:
        return self.nibble.run(*words, **{"join": self.root.admin_file, **options})

    def submit(self, name: str, **job: Any) -> Result:
        return self.run("submit", name=name, **job)

    def refusal(self, *words: str, **options: Any) -> str:
        return error_line(self.run(*words, status=1, **options))

    def jobs(self) -> list[Row]:
        listed: list[Row] = json.loads(self.run("jobs", json=True).stdout)
        return listed

    # -- What the jobs say --

    def output(self, name: str) -> Output:
        return Output(self.root.folder / name)

    def status(self, name: str = "") -> Message:
        return self.admin.call("GetStatus", pb.StatusRequest(job=name))

    def states(self) -> dict[str, str]:
        return {job.name: job.state for job in self.status().jobs}

    def worker_states(self) -> dict[str, str]:
        return {worker.name: worker.state for worker in self.status().workers}

    def steps(self) -> int:
        """The lines of all the jobs' metrics."""
        files = self.root.folder.glob("*/metrics.jsonl")
        return sum(file.read_bytes().count(b"\n") for file in files)

    def wait_until(self, condition: Callable[[], T | None]) -> T:
        return self.process.wait_until(condition)

    def await_states(self, **states: str) -> None:
        self.wait_until(lambda: states.items() <= self.states().items())

    # -- Moving the jobs --

    def advance(self, step_count: int) -> None:
        """Returns with the jobs standing still, once they have logged at least so many more."""
        self._limit = self.steps() + step_count
        self.wait_until(lambda: self.steps() >= self._limit)

    def release(self) -> None:
        self._limit = math.inf

    def finish(self, name: str) -> Trained:
        self.release()
        self.wait_until(lambda: self.status(name).state in ("finished", "failed"))
        assert self.status(name).error == ""
        return Trained.read(self.output(name))
