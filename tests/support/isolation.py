"""Networks and disks of a test's own, in namespaces that leave the machine's as they are.

Each namespace lives as long as one sleeping process. None needs root, where users may have any.
"""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.processes import TIME_LIMIT_S

_AS_OWN_ROOT = ("unshare", "--user", "--map-root-user")


def require(what: str, *command: str) -> None:
    """Skips the test unless the command, which it needs for `what`, works here."""
    if not shutil.which(command[0]):
        pytest.skip(f"{what} needs {command[0]}; run scripts/install-packages.sh cluster")
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIME_LIMIT_S)
    if result.returncode != 0:
        pytest.skip(f"{what} is not possible here: {result.stderr.strip()}")


def without_privileges() -> tuple[str, ...]:
    """The words that make a command heed the modes of files, even if the test runs as root."""
    if os.geteuid() != 0:
        return ()
    launcher = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    require("giving up root's privileges", *launcher, "true")
    return launcher


def with_memory(file: Path, size_bytes: int) -> tuple[str, ...]:
    """The words that make a command find so much memory available. It writes `file` for that."""
    file.write_text(f"MemAvailable: {size_bytes // 1024} kB\n")
    script = 'mount --bind "$0" /proc/meminfo && exec "$@"'
    launcher = (*_AS_OWN_ROOT, "--mount", "sh", "-c", script, str(file))
    require("a mount namespace", *launcher, "true")
    return launcher


@contextlib.contextmanager
def mode(path: Path, bits: int) -> Iterator[None]:
    before = path.stat().st_mode
    path.chmod(bits)
    try:
        yield
    finally:
        path.chmod(before)


@contextlib.contextmanager
def _held(what: str, unshare: Sequence[str]) -> Iterator[int]:
    """Yields the id of a process that is inside the new namespaces."""
    require(what, *unshare, "true")
    command = [*unshare, "sh", "-c", "echo inside && read -r _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        assert holder.stdout.readline()
        yield holder.pid


def _enter(pid: int, kind: str) -> tuple[str, ...]:
    return ("nsenter", f"--target={pid}", "--user", "--preserve-credentials", f"--{kind}")


@contextlib.contextmanager
def small_disk(mount_point: Path, size_bytes: int) -> Iterator[Path]:
    """Yields a path to an empty file system of this size."""
    mount_point.mkdir()
    with _held("a mount namespace", [*_AS_OWN_ROOT, "--mount"]) as pid:
        mount = ("mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "tmpfs", str(mount_point))
        require("a tmpfs", *_enter(pid, "mount"), *mount)
        yield Path(f"/proc/{pid}/root{mount_point}")


@dataclass(frozen=True)
class Host:
    """A network namespace, which has at first nothing but its own loopback."""

    pid: int

    @property
    def launcher(self) -> tuple[str, ...]:
        """The words that make a command run on this host."""
        return _enter(self.pid, "net")

    def ip(self, words: str) -> None:
        subprocess.run([*self.launcher, "ip", *words.split()], check=True, timeout=TIME_LIMIT_S)


@contextlib.contextmanager
def host(neighbour: Host | None = None) -> Iterator[Host]:
    """With a neighbour, the two are joined by a cable whose ends are both called `cable`."""
    unshare = [*neighbour.launcher, "unshare"] if neighbour else _AS_OWN_ROOT
    with _held("a network namespace", [*unshare, "--net"]) as pid:
        new = Host(pid)
        require("a network namespace", *new.launcher, "ip", "link", "set", "lo", "up")
        if neighbour:
            cable = f"ip link add cable type veth peer name cable netns {pid}"
            require("a veth pair", *neighbour.launcher, *cable.split())
        yield new
