"""A server and its workers, which a test moves from one exact step to another.

A tiny step takes milliseconds, so a signal sent on seeing one could land anywhere. Instead each
worker comes through a link that lets nothing more down once metrics.jsonl has the wanted line.
The server writes that line before it starts the next step, so the job stands still right there.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from support.checkpoints import Checkpoint, tiny_config
from support.data import Row, token_rows, write_rows
from support.errors import error_line
from support.link import Link
from support.processes import Process, Result
from support.program import Nibble, Output, files_in

T = TypeVar("T")
Options = dict[str, Any]

ONE_THREAD: Options = {"device": "cpu", "threads": 1}
EPOCH_STEPS = 3
WARMUP_STEPS = 4
STEP_COUNT = 24
STOPPED_STEP = 7  # of the fixture `stopped`


def write_small_job(folder: Path) -> Options:
    """A job with all that a resume could lose: shuffling, dropout, a schedule and short steps.

    Each row is a micro-batch, so a step has eight, and the last of an epoch four.
    """
    return {
        "model": Checkpoint(tiny_config()).write(folder / "model"),
        "data": write_rows(folder / "data.jsonl", token_rows(20, shortest=13, longest=24)),
        "batch_size": 8,
        "micro_batch_tokens": 24,
        "epochs": STEP_COUNT // EPOCH_STEPS,
        "warmup_steps": WARMUP_STEPS,
        "learning_rate": 1e-3,
        "lora_dropout": 0.1,
    }


@dataclass(frozen=True)
class Trained:
    """All that a job leaves on which the fleet must have no bearing."""

    adapter: bytes = field(repr=False)
    log: list[tuple[float, ...]]

    @classmethod
    def read(cls, output: Output) -> Self:
        fields = ("step", "loss", "grad_norm", "learning_rate", "tokens")
        log = [tuple(line[name] for name in fields) for line in output.metrics()]
        return cls(output.adapter_bytes(), log)


class Fleet:
    """One job in one output folder, through any number of servers in turn."""

    server: Process
    port: int

    def __init__(self, nibble: Nibble, job: Options, folder: Path) -> None:
        self.launcher: Sequence[str] = ()  # of every command that is given no other
        self.nibble = nibble
        self.job = job
        self.output = Output(folder / "output")
        self.worker_cache = folder / "worker-cache"  # not the server's, or nothing is downloaded
        self.workers: dict[str, Process] = {}
        self.links: dict[str, Link] = {}
        self._last_step = math.inf
        self._is_paused = False
        self._admin: Options = {"join": self.output.admin_file}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for link in self.links.values():
            link.close()

    # -- Processes --

    def _start(self, *words: str, **options: Any) -> Process:
        return self.nibble.start(*words, **{"launcher": self.launcher, **options})

    def serve(self, **changes: Any) -> Process:
        """Starts a server, which lingers rather than wait for workers that were killed."""
        defaults = {"output": self.output.folder, "listen": "127.0.0.1:0", "linger": True}
        self.server = self._start("server", **{**defaults, **self.job, **changes}, threads=1)
        listening = self.wait_until(lambda: re.search(r"listening on \S+:(\d+) ", self.log))
        self.port = int(listening[1])
        self._admin = {"join": self.output.admin_file}
        if shared := changes.get("credentials"):
            self._admin = {"join": shared / "admin.json", "server": f"127.0.0.1:{self.port}"}
        self._is_paused = False
        # Until then, metrics.jsonl may have lines from beyond the checkpoint.
        self.wait_until(lambda: self.status()["state"] not in ("loading", "quantizing"))
        return self.server

    def link(self, name: str) -> Link:
        if name not in self.links:
            self.links[name] = Link(lambda: self.port)
            self.links[name].down.is_open = self._may_go_on
        return self.links[name]

    def _may_go_on(self) -> bool:
        try:
            return self._last_step == math.inf or self.steps_logged() < self._last_step
        except FileNotFoundError:  # removed since _last_step was read; the link asks again
            return False

    def start_worker(self, name: str, direct: bool = False, **changes: Any) -> Process:
        """A `direct` worker has no link, so only pause() holds it back."""
        defaults = {
            "join": self.output.join_file,
            "server": None if direct else self.link(name).address,
            "cache_dir": self.worker_cache,
        }
        options: Options = {**defaults, **ONE_THREAD, **changes}
        self.workers[name] = self._start("worker", name=name, **options)
        return self.workers[name]

    def start(self, **changes: Any) -> None:
        """A server and the worker "a", which take no step until they are told to."""
        self.serve(**changes)
        self.hold_after(0)
        self.start_worker("a")

    def gather(self, *names: str, **changes: Any) -> None:
        """Pauses the job until run_to() or finish(), and returns once these workers are ready."""
        self.pause()
        for name in names:
            self.start_worker(name, **changes)
        self.await_idle(*names)

    # -- What the job says --

    @property
    def log(self) -> str:
        return self.server.stderr

    def control(self, *words: str, status: int = 0, **options: Any) -> Result:
        return self._start(*words, **{**self._admin, **options}).finish(status)

    def status(self) -> Row:
        status: Row = json.loads(self.control("status", json=True).stdout)
        return status

    def states(self) -> dict[str, str]:
        return {worker["name"]: worker["state"] for worker in self.status()["workers"]}

    def micro_batches(self) -> dict[str, int]:
        """How many of each worker's have been counted."""
        return {worker["name"]: worker["micro_batches"] for worker in self.status()["workers"]}

    def steps_logged(self) -> int:
        return self.output.metrics_file.read_bytes().count(b"\n")

    def checkpoints(self) -> dict[int, Path]:
        folders = sorted(self.output.folder.glob("checkpoints/step-*"))
        return {int(folder.name.removeprefix("step-")): folder for folder in folders}

    def wait_until(self, condition: Callable[[], T | None]) -> T:
        return self.server.wait_until(condition)

    def await_idle(self, *names: str) -> None:
        self.wait_until(lambda: dict.fromkeys(names, "idle").items() <= self.states().items())

    # -- Moving the job --

    def pause(self) -> None:
        """Holds the job at the server, so that the links are free to carry a new worker's base."""
        self.control("pause")
        self._is_paused = True
        self._last_step = math.inf

    def hold_after(self, step: float) -> None:
        self._last_step = step
        if self._is_paused:
            self.control("resume")
            self._is_paused = False

    def release(self) -> None:
        self.hold_after(math.inf)

    def run_to(self, step: int) -> None:
        """Returns with the job standing still after this step."""
        self.hold_after(step)
        self.wait_until(lambda: self.steps_logged() >= step)
        assert self.steps_logged() == step

    def advance(self, step_count: int) -> int:
        step = self.steps_logged() + step_count
        self.run_to(step)
        return step

    def save_at(self, *steps: int) -> None:
        for step in steps:
            self.run_to(step)
            self.control("save")

    def kill(self) -> None:
        for process in (self.server, *self.workers.values()):
            process.kill()

    def catch_at_work(self, *names: str) -> int:
        """Goes on to a step after which the job stands still with a lease on each of these."""
        while True:
            self.pause()
            self.await_idle(*names)
            step = self.advance(1)
            if dict.fromkeys(names, "computing").items() <= self.states().items():
                return step

    def finish(self) -> Trained:
        self.release()
        self.wait_until(lambda: "wrote the adapter" in self.log)
        return Trained.read(self.output)

    def refusal(self, **changes: Any) -> str:
        """The error of `nibble train`, which must change nothing in the output."""
        before = files_in(self.output.folder)
        options = {"output": self.output.folder, **self.job, **ONE_THREAD, **changes}
        result = self._start("train", **options).finish(1)
        assert files_in(self.output.folder) == before
        return error_line(result)

    def finish_alone(self, **changes: Any) -> tuple[Trained, str]:
        """Runs the job with `nibble train`, and returns the log too."""
        options = {"output": self.output.folder, **self.job, **ONE_THREAD, **changes}
        log = self.nibble.run("train", **options).stderr
        return Trained.read(self.output), log
