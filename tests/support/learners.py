"""The Python client, as `api`, and a server that takes jobs for it to drive."""

import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from support.adapters import WEIGHTS_FILE
from support.fleet import ONE_THREAD
from support.processes import TIME_LIMIT_S, Process, Result
from support.program import Nibble, Output, program_path

PYTHON_PATH = program_path().parent / "python"

if TYPE_CHECKING:
    import nibble as api
else:
    # Under another name, since the stubs of support.client take "nibble" for their package.
    _spec = importlib.util.spec_from_file_location("api", PYTHON_PATH / "nibble/__init__.py")
    api = sys.modules["api"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(api)

__all__ = ["Host", "api", "datum_of"]


def datum_of(tokens: Sequence[int], weight: float = 1) -> api.Datum:
    """Each token but the first is a target."""
    return api.Datum(tokens[:-1], tokens[1:], [weight] * (len(tokens) - 1))


class Host:
    """One folder of jobs, through any number of servers in turn, each on a port of its own."""

    server: Process

    def __init__(self, nibble: Nibble, folder: Path, **options: Any) -> None:
        self.nibble = nibble
        self.output = Output(folder)
        self.workers: list[Process] = []
        self._options = {"output": folder, "listen": "127.0.0.1:0", "threads": 1, **options}
        self._services: list[api.ServiceClient] = []
        self._scripts: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for service in self._services:
            service.close()
        for script in self._scripts:
            script.kill()
        self.kill()

    def serve(self, **changes: Any) -> None:
        self.server = self.nibble.start("server", **{**self._options, **changes})
        found = self.server.wait_until(
            lambda: re.search(r"listening on \S+:(\d+) ", self.server.stderr)
        )
        self.port = int(found[1])
        self.server.wait_until(lambda: all(map(self._names_port, ("join", "admin", "user"))))

    def _names_port(self, role: str) -> bool:
        file = self.output.access_folder / f"{role}.json"
        return file.exists() and f':{self.port}"' in file.read_text()

    def start_worker(self, **changes: Any) -> Process:
        options = {"join": self.output.join_file, **ONE_THREAD, **changes}
        self.workers.append(self.nibble.start("worker", **options))
        return self.workers[-1]

    def start(self, **changes: Any) -> None:
        self.serve(**changes)
        self.start_worker()

    def kill(self) -> None:
        for process in (self.server, *self.workers):
            process.kill()
        self.workers.clear()

    def restart(self) -> None:
        self.kill()
        self.start()

    def connect(self, role: str = "admin", **options: Any) -> api.ServiceClient:
        self._services.append(api.connect(self.output.access_folder / f"{role}.json", **options))
        return self._services[-1]

    def control(self, *words: str, role: str = "admin", **options: Any) -> Result:
        return self.nibble.run(*words, join=self.output.access_folder / f"{role}.json", **options)

    def job(self, name: str) -> Output:
        return Output(self.output.folder / name)

    def own_folder(self, name: str) -> Path:
        """Where a learner's journal and frozen adapters are."""
        return self.output.folder / ".queue" / name

    def state_folder(self, path: str) -> Path:
        job, state = path.split("/")
        return self.job(job).folder / "states" / state

    def saved_bytes(self, client: api.TrainingClient, name: str) -> bytes:
        """The learner's adapter and optimizer, by way of a new state."""
        folder = self.state_folder(client.save_state(name).result(TIME_LIMIT_S).path)
        return b"".join((folder / f).read_bytes() for f in (WEIGHTS_FILE, "optimizer.safetensors"))

    def start_script(
        self, script: Path, *words: str, python: Path = Path(sys.executable), **variables: str
    ) -> Process:
        """A user's script, which gets the admin's access file and then the words."""
        command = [str(python), str(script), str(self.output.admin_file), *words]
        environment = {**self.nibble.environment, "PYTHONPATH": str(PYTHON_PATH), **variables}
        folder = self.output.folder.parent
        log = folder / f"{self.output.folder.name}-script-{len(self._scripts)}"
        self._scripts.append(Process(command, environment, folder, log))
        return self._scripts[-1]
