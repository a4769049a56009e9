"""Calls to a server that may be restarted or out of reach. Every call is safe to repeat."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ._access import Access
from ._errors import Error, log
from ._messages import Message, pb

# Or gRPC would print a line whenever a connection closes. It reads this as it is imported.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

import grpc  # type: ignore[import-untyped]

MAX_MESSAGE_BYTES = 1 << 20
PATIENCE_S = 10.0  # until the user is told what a call is waiting for

# A connection that breaks gives any of the first three, and a busy server the last.
_PASSING = ("UNAVAILABLE", "CANCELLED", "UNKNOWN", "RESOURCE_EXHAUSTED")
_WAITING_STATES = {
    "waiting": "has no worker; start one with nibble worker",
    "queued": "waits for another job to end",
    "paused": "is paused; nibble resume lets it go on",
}


def _open_channel(access: Access) -> Any:
    options = {
        # https_proxy is meant for the hub, and would divert even 127.0.0.1.
        "grpc.enable_http_proxy": 0,
        # A server takes 16 calls on a connection, and a paused learner must not hold up another.
        "grpc.use_local_subchannel_pool": 1,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 1000,
        "grpc.dns_min_time_between_resolutions_ms": 1000,
        "grpc.service_config_disable_resolution": 1,
        "grpc.enable_retries": 0,
        # Together these notice a frozen or vanished server.
        "grpc.keepalive_time_ms": 10000,
        "grpc.keepalive_timeout_ms": 20000,
        "grpc.http2.ping_timeout_ms": 20000,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.ssl_target_name_override": access.server_name,
    }
    target = f"dns:///{access.address}"
    if not access.certificate:
        return grpc.insecure_channel(target, list(options.items()))
    trusted = grpc.ssl_channel_credentials(access.certificate.encode())
    return grpc.secure_channel(target, trusted, list(options.items()))


def pack(message: Message, what: str) -> bytes:
    packed: bytes = message.SerializeToString()
    if len(packed) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"{what} takes {len(packed):,} bytes, but a message holds {MAX_MESSAGE_BYTES:,}; "
            "cut or split it"
        )
    return packed


class Connection:
    """For the calls of one job. Thread-safe."""

    def __init__(self, read_access: Callable[[], Access], access: Access, job: str) -> None:
        self._read_access = read_access
        self._job = job
        self._lock = threading.Lock()
        self._access = access
        self._channel = _open_channel(access)
        self._closed = threading.Event()
        self._has_warned = False

    def close(self) -> None:
        """Fails the calls that are open, and any later ones."""
        with self._lock:
            self._closed.set()
            self._channel.close()

    def ask(self, method: str, request: Message, reply_type: Any, what: str) -> Message:
        (reply,) = self.call(method, [pack(request, what)], reply_type)
        return reply

    def call(self, method: str, requests: Sequence[bytes], reply_type: Any) -> list[Message]:
        """Repeats the call until the server has answered or refused it."""
        is_over = threading.Event()
        threading.Thread(target=self._explain_wait, args=(is_over,), daemon=True).start()
        pause_s = 0.05
        try:
            while True:
                try:
                    replies = self._attempt(method, requests, reply_type)
                    self._has_warned = False
                    return replies
                except grpc.RpcError as error:
                    if error.code().name not in _PASSING:
                        raise Error(error.details(), error.code().name) from None
                self._closed.wait(pause_s)
                pause_s = min(2 * pause_s, 1)
                self._follow_server()
        finally:
            is_over.set()

    def _attempt(
        self, method: str, requests: Sequence[bytes], reply_type: Any, limit_s: float | None = None
    ) -> list[Message]:
        """On the wire, a single message is a stream of one."""
        with self._lock:
            if self._closed.is_set():
                raise Error("the connection was closed before the call was answered", "CANCELLED")
            token = self._access.token
            start = self._channel.stream_stream(
                f"/nibble.v1.ParameterServer/{method}", response_deserializer=reply_type.FromString
            )
            metadata = [("authorization", f"Bearer {token}")] if token else []
            replies = start(iter(requests), timeout=limit_s, metadata=metadata)
        try:
            return list(replies)
        finally:
            replies.cancel()  # after Ctrl-C

    def _follow_server(self) -> None:
        """A restarted server may have another port. Until it is up, its file may be missing."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            access = self._read_access()
            if access != self._access and not self._closed.is_set():
                self._channel.close()
                self._access, self._channel = access, _open_channel(access)

    def _explain_wait(self, is_over: threading.Event) -> None:
        """A call may well take long, so it speaks only if something is in the way."""
        while not is_over.wait(PATIENCE_S):
            obstacle = self._find_obstacle()
            with self._lock:
                if not obstacle or self._has_warned or is_over.is_set():
                    continue
                self._has_warned = True
            log.warning("nibble: still waiting, as %s", obstacle)

    def _find_obstacle(self) -> str | None:
        request = pb.StatusRequest(job=self._job).SerializeToString()
        try:
            (status,) = self._attempt("GetStatus", [request], pb.Status, PATIENCE_S)
        except grpc.RpcError as error:
            if error.code().name == "NOT_FOUND":
                return "the server is still loading"
            return f"the server at {self._access.address} does not answer: {error.details()}"
        except Error:
            return None
        reason = _WAITING_STATES.get(status.state)
        return reason and f"the learner {self._job} {reason}"
