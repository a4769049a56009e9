"""A Hugging Face hub of data sets on loopback, with the requests that huggingface_hub makes.

`make compare` has `datasets` itself load from it.
"""

import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

Files = Mapping[str, bytes]

PAGE_SIZE = 3


def _git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _is_in_lfs(path: str) -> bool:
    return path.endswith((".parquet", ".arrow", ".gz"))


def _entries(files: Files, folder: str, recursive: bool) -> list[dict[str, Any]]:
    """Folders first, as the hub lists them."""
    folders = {path[: match.start()] for path in files for match in re.finditer("/", path)}
    entries: list[dict[str, Any]] = [
        {"type": "directory", "path": path, "oid": "0" * 40, "size": 0} for path in sorted(folders)
    ]
    for path, content in files.items():
        size = len(content)
        entries.append({"type": "file", "path": path, "oid": _git_hash(content), "size": size})
        if _is_in_lfs(path):
            oid = hashlib.sha256(content).hexdigest()
            entries[-1]["lfs"] = {"oid": oid, "size": size, "pointerSize": 130}
    prefix = folder and folder + "/"
    below = [entry for entry in entries if entry["path"].startswith(prefix)]
    return [entry for entry in below if recursive or "/" not in entry["path"][len(prefix) :]]


class Hub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.storage = self.endpoint  # where large files are redirected to
        self.revisions: dict[str, dict[str, str]] = {}
        self.commits: dict[str, Files] = {}
        self.tokens: dict[str, str] = {}  # of the gated data sets
        self.failures: dict[str, list[int]] = {}  # statuses for the next URLs that hold the key
        self.requests: list[str] = []
        self.downloads: list[str] = []

    def push(self, name: str, files: Files, branch: str = "main") -> str:
        """Returns the commit."""
        commit = _git_hash(f"{name} {len(self.commits)}".encode())
        self.commits[commit] = files
        self.revisions.setdefault(name, {}).update({branch: commit, commit: commit})
        return commit


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _reply(self, status: int, headers: Mapping[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _send_file(self, commit: str, path: str) -> None:
        content = self.server.commits[commit].get(path)
        headers = {"X-Repo-Commit": commit}
        if content is None:
            return self._reply(404, {**headers, "X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.downloads.append(path)
        if not _is_in_lfs(path):
            return self._reply(200, {**headers, "ETag": f'"{_git_hash(content)}"'}, content)
        storage = f"{self.server.storage}/storage/{commit}/{quote(path)}"
        headers["X-Linked-Etag"] = f'"{hashlib.sha256(content).hexdigest()}"'
        self._reply(302, {**headers, "X-Linked-Size": str(len(content)), "Location": storage})

    def _send_page(self, files: Files, folder: str) -> None:
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        recursive = query.get("recursive", "false").lower() == "true"
        entries, first = _entries(files, folder, recursive), int(query.get("cursor", 0))
        if not entries:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        rest = f"{self.server.endpoint}{url.path}?recursive={recursive}&cursor={first + PAGE_SIZE}"
        link = {"Link": f'<{rest}>; rel="next"'} if first + PAGE_SIZE < len(entries) else {}
        self._reply(200, link, json.dumps(entries[first : first + PAGE_SIZE]).encode())

    def _send_paths_info(self, files: Files) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        paths = (json.loads(body) if body.startswith("{") else parse_qs(body))["paths"]
        found = [entry for entry in _entries(files, "", True) if entry["path"] in paths]
        self._reply(200, {}, json.dumps(found).encode())

    def do_GET(self) -> None:
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(self.path)
        for part, statuses in hub.failures.items():
            if part in self.path and statuses:
                return self._reply(statuses.pop(0), {"Retry-After": "0"})
        if stored := re.fullmatch(r"/storage/(\w+)/(.+)", path):
            is_unsigned = "Authorization" not in self.headers
            content = hub.commits[stored[1]][unquote(stored[2])]
            return self._reply(200, {}, content) if is_unsigned else self._reply(400, {})

        asked = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([^/]+)/([^/]+)/?(.*))?", path)
        if not asked or asked[1] not in hub.revisions:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        name, verb, revision, rest = (unquote(part) for part in asked.groups(""))
        if name in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[name]}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        commit = hub.revisions[name].get(revision or "main")
        if not commit:
            self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif verb == "resolve":
            self._send_file(commit, rest)
        elif verb == "tree":
            self._send_page(hub.commits[commit], rest)
        elif verb == "paths-info":
            self._send_paths_info(hub.commits[commit])
        else:
            siblings = [{"rfilename": file} for file in hub.commits[commit]]
            info = {"id": name, "sha": commit, "siblings": siblings}
            self._reply(200, {}, json.dumps(info).encode())

    do_HEAD = do_POST = do_GET


@contextmanager
def _running() -> Iterator[Hub]:
    with Hub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=[0.005])
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


@contextmanager
def serve() -> Iterator[Hub]:
    """Its storage has another port, and so must not be sent the token."""
    with _running() as hub, _running() as storage:
        hub.storage, storage.commits = storage.endpoint, hub.commits
        yield hub
