"""Runs nibble as a user would, but apart from the user's settings, caches and the hub.

Keyword arguments become options: `max_steps=3` is `--max-steps 3`, `no_shuffle=True` is
`--no-shuffle`, and None or False is left out.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from support import adapters
from support.data import Row, read_rows
from support.processes import TIME_LIMIT_S, Process, Result

ROOT = Path(__file__).resolve().parents[2]
_INHERITED = (
    "PATH",
    "LD_LIBRARY_PATH",
    "ASAN_OPTIONS",
    "LSAN_OPTIONS",
    "TSAN_OPTIONS",
    "UBSAN_OPTIONS",
)


def program_path() -> Path:
    path = Path(os.environ.get("TEST_NIBBLE", ROOT / "build/nibble")).resolve()
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist; run make, or set TEST_NIBBLE")
    return path


def flags(options: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return words


def files_in(folder: Path) -> dict[Path, tuple[bytes, int]]:
    """Each file's bytes and time, so that rewriting one counts as a change."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@dataclass(frozen=True)
class Output:
    """A job's --output folder."""

    folder: Path

    @property
    def access_folder(self) -> Path:
        return self.folder.with_name(self.folder.name + ".access")

    @property
    def join_file(self) -> Path:
        return self.access_folder / "join.json"

    @property
    def admin_file(self) -> Path:
        return self.access_folder / "admin.json"

    @property
    def view_file(self) -> Path:
        return self.access_folder / "view.json"

    @property
    def metrics_file(self) -> Path:
        return self.folder / "metrics.jsonl"

    def metrics(self) -> list[Row]:
        return read_rows(self.metrics_file)

    def column(self, field: str) -> list[Any]:
        """One field of the metrics, step by step."""
        return [line[field] for line in self.metrics()]

    def adapter_bytes(self) -> bytes:
        return (self.folder / adapters.WEIGHTS_FILE).read_bytes()


@dataclass(frozen=True)
class Server:
    process: Process
    output: Output
    address: str


class Nibble:
    """Keeps all its files in `scratch`, and ends all its processes as its `with` block ends."""

    def __init__(self, scratch: Path, limit_s: float = TIME_LIMIT_S) -> None:
        self._program = program_path()
        self._scratch = scratch
        self._limit_s = limit_s
        self._processes: list[Process] = []
        self.environment = {
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            "HOME": str(scratch),
            "TMPDIR": str(scratch),
            "XDG_CACHE_HOME": str(scratch / "cache"),
            "HF_HUB_OFFLINE": "1",
        }
        scratch.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.check_sanitizers()

    def start(self, *words: str, launcher: Sequence[str] = (), **options: Any) -> Process:
        """`launcher` is a command that becomes nibble in the end, such as nsenter."""
        command = [*launcher, str(self._program), *words, *flags(options)]
        log = self._scratch / f"process-{len(self._processes)}"
        self._processes.append(Process(command, self.environment, self._scratch, log))
        return self._processes[-1]

    def run(self, *words: str, status: int | None = 0, **options: Any) -> Result:
        """Runs a command to its end, which must have `status` unless that is None."""
        return self.start(*words, **options).finish(status, self._limit_s)

    def train(self, output: Path | None = None, **options: Any) -> Output:
        folder = output or self._fresh_output()
        self.run("train", output=folder, **options)
        return Output(folder)

    def serve(self, output: Path | None = None, **options: Any) -> Server:
        """Starts a server on a free port, and returns once it listens."""
        out = Output(output or self._fresh_output())
        process = self.start("server", **{"output": out.folder, "listen": "127.0.0.1:0", **options})
        if options.get("credentials"):
            named = process.wait_until(
                lambda: re.search(r" --server (\S+:\d+)", process.stderr), self._limit_s
            )
            return Server(process, out, named[1])
        process.wait_until(out.join_file.exists, self._limit_s)
        return Server(process, out, json.loads(out.join_file.read_text())["address"])

    def evaluate(self, **options: Any) -> Row:
        report: Row = json.loads(self.run("eval", json=True, **options).stdout)
        return report

    def _fresh_output(self) -> Path:
        return self._scratch / f"output-{len(self._processes)}"
