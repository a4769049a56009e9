"""The servers of llama.cpp and Ollama, on loopback and on the processor."""

import http.client
import json
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.data import Row
from support.processes import TIME_LIMIT_S, Process

HOST = "127.0.0.1"


class RefusalError(Exception):
    """A server's answer that is an error."""


@dataclass(frozen=True)
class Api:
    port: int

    def ask(self, path: str, **request: Any) -> Any:
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=TIME_LIMIT_S)) as link:
            body = json.dumps(request) if request else None
            link.request("POST" if request else "GET", path, body)
            response = link.getresponse()
            if response.status != http.client.OK:
                raise RefusalError(response.read().decode(errors="replace"))
            return json.load(response)

    def answers(self, path: str) -> bool:
        try:
            self.ask(path)
        except (ConnectionError, RefusalError):
            return False
        return True


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


@contextmanager
def _running(
    command: Sequence[object], environment: Mapping[str, str], api: Api, ready_path: str
) -> Iterator[None]:
    home = Path(environment["HOME"])
    process = Process([str(word) for word in command], environment, home, home / f"{api.port}")
    try:
        process.wait_until(lambda: api.answers(ready_path))
        yield
    finally:
        process.kill()


class LlamaServer(Api):
    def render(self, messages: list[Row]) -> str:
        """Without a start token that `tokenize` adds."""
        return str(self.ask("/apply-template", messages=messages)["prompt"])

    def tokenize(self, text: str) -> list[int]:
        return list(self.ask("/tokenize", content=text, add_special=True)["tokens"])

    def complete(self, text: str, count: int) -> Any:
        """With the file's own settings for sampling, and the two likeliest tokens of each step."""
        return self.ask("/completion", prompt=text, n_predict=count, n_probs=2, return_tokens=True)


@contextmanager
def llama_server(programs: Path, folder: Path) -> Iterator[LlamaServer]:
    """For the model.gguf in `folder`. Attention is in fp32, so that comparisons can be close."""
    server = LlamaServer(_free_port())
    command = [programs / "llama-server", "--model", folder / "model.gguf", "--offline"]
    options = f"""--host {HOST} --port {server.port} --device none --threads 1 --parallel 1
        --ctx-size 1024 --flash-attn off --cache-type-k f32 --cache-type-v f32 --no-warmup
        --fit off --special"""
    with _running([*command, *options.split()], {"HOME": str(folder.parent)}, server, "/health"):
        yield server


@dataclass(frozen=True)
class Ollama(Api):
    program: Path
    environment: Mapping[str, str]

    def create(self, name: str, folder: Path) -> None:
        command = [str(self.program), "create", name, "--file", str(folder / "Modelfile")]
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=TIME_LIMIT_S
        )
        assert done.returncode == 0, done.stderr

    def chat(self, name: str, messages: list[Row], count: int = 1, **request: Any) -> Any:
        options = {"num_predict": count, "num_thread": 1}
        request |= {"model": name, "messages": messages, "stream": False, "options": options}
        return self.ask("/api/chat", **request)

    def render(self, name: str, messages: list[Row]) -> str:
        answer = self.chat(name, messages, _debug_render_only=True)
        return str(answer["_debug_info"]["rendered_template"])


@contextmanager
def ollama_server(programs: Path, home: Path) -> Iterator[Ollama]:
    port = _free_port()
    environment = {
        "HOME": str(home),
        "OLLAMA_HOST": f"{HOST}:{port}",
        "OLLAMA_NO_CLOUD": "1",  # or it would call its makers' servers as it starts
        "OLLAMA_MAX_LOADED_MODELS": "1",
    }
    server = Ollama(port, programs / "ollama", environment)
    with _running([server.program, "serve"], environment, server, "/api/version"):
        yield server
