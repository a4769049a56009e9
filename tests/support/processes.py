"""Child processes under a time limit, which leave nothing behind."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

TIME_LIMIT_S = 120.0  # only a hang reaches it, even under a sanitizer on a busy machine
_POLL_S = 0.01
_SANITIZER_MARKS = ("Sanitizer:", ": runtime error: ")


@dataclass(frozen=True)
class Result:
    status: int  # minus the signal's number, if one ended the process
    stdout: str
    stderr: str


def _read_text(path: Path) -> str:
    # read_text() would rewrite carriage returns.
    return path.read_bytes().decode(errors="backslashreplace")


class Process:
    """A command in a session of its own, by which its descendants are known even once orphaned.

    It runs in `folder`. Its output goes to the files `log`.out and `log`.err, so it never blocks.
    """

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], folder: Path, log: Path
    ) -> None:
        self._command = shlex.join(command)
        self._stdout_path = log.with_suffix(".out")
        self._stderr_path = log.with_suffix(".err")
        with self._stdout_path.open("wb") as stdout, self._stderr_path.open("wb") as stderr:
            self._popen = subprocess.Popen(
                command,
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self._is_over = False

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def stdout(self) -> str:
        return _read_text(self._stdout_path)

    @property
    def stderr(self) -> str:
        return _read_text(self._stderr_path)

    def is_running(self) -> bool:
        return self._popen.poll() is None

    def family(self) -> list[int]:
        """The ids of this process and its descendants, as far as they are alive."""
        members = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it ended meanwhile
                state, _, _, session = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:4]
                if int(session) == self.pid and state != b"Z":
                    members.append(int(entry.name))
        return members

    def send_signal(self, number: signal.Signals) -> None:
        self._popen.send_signal(number)

    def wait_until(self, condition: Callable[[], T | None], limit_s: float = TIME_LIMIT_S) -> T:
        """Returns the first true value of `condition`. Fails if the process ends before that."""
        deadline = time.monotonic() + limit_s
        while True:
            was_running = self.is_running()
            if value := condition():
                return value
            if not was_running:
                raise self._failure(f"ended too soon, with status {self._popen.returncode}")
            if time.monotonic() > deadline:
                raise self._failure(f"was still awaited after {limit_s:g} s")
            time.sleep(_POLL_S)

    def finish(self, status: int | None = 0, limit_s: float = TIME_LIMIT_S) -> Result:
        """Waits for the end, with `status` unless that is None, and for no survivor."""
        self.wait_until(lambda: not self.is_running(), limit_s)
        result = Result(self._popen.returncode, self.stdout, self.stderr)
        self.check_sanitizers()
        if status is not None and result.status != status:
            raise self._failure(f"ended with status {result.status}, not {status}")
        if survivors := self.family():
            raise self._failure(f"left the processes {survivors} behind")
        self._is_over = True
        return result

    def check_sanitizers(self) -> None:
        """A report need not show in the exit status: not a descendant's, nor after a kill."""
        log = self.stderr
        if any(mark in log for mark in _SANITIZER_MARKS):
            raise self._failure("tripped a sanitizer")

    def kill(self) -> None:
        """Ends the whole family, if any of it is left."""
        while not self._is_over and (members := self.family()):
            for pid in members:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(_POLL_S)
        self._popen.wait()
        self._is_over = True

    def _failure(self, what: str) -> AssertionError:
        return AssertionError(f"`{self._command}` {what}:\n{self.stderr}")
