"""A gRPC client and a scriptable worker, which follow nibble.proto and share no code with nibble.

The worker computes nothing: it hands in the sums that a test gives it.
"""

import json
import secrets
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import grpc  # type: ignore[import-untyped]
import numpy as np
import xxhash

from support.draws import Floats
from support.processes import TIME_LIMIT_S
from support.program import ROOT

sys.path.append(str(ROOT / "proto"))  # where gRPC looks for the file that it makes stubs from
pb, services = grpc.protos_and_services("nibble/v1/nibble.proto")

Message = Any  # the classes exist only at run time
Code = grpc.StatusCode

PROTOCOL_VERSION = 5
GRADIENT_SCALE = 2**36
LOSS_SCALE = 2**24
_BLOCK_VALUES = 128
_CHUNK_VALUES = 500  # so that even a tiny adapter has several chunks, with short last blocks


def hash_of(data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)


def pack(values: Sequence[int]) -> bytes:
    """GradientChunk.packed."""
    packed = bytearray()
    for start in range(0, len(values), _BLOCK_VALUES):
        codes = [(value << 1) ^ (value >> 63) for value in values[start : start + _BLOCK_VALUES]]
        width = max(codes).bit_length()
        bits = sum(code << (index * width) for index, code in enumerate(codes))
        packed.append(width)
        packed += bits.to_bytes((len(codes) * width + 7) // 8, "little")
    return bytes(packed)


def refusal(call: Callable[..., object], *arguments: Any, **options: Any) -> tuple[Any, str]:
    """The code and the text with which the call fails."""
    try:
        reply = call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code(), error.details()
    raise AssertionError(f"the call was not refused: {reply}")


class Client:
    """One connection, as an access file describes it. `changes` replace the file's fields."""

    def __init__(self, access_file: Path, **changes: str | None) -> None:
        access = {**json.loads(access_file.read_text()), **changes}
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),  # or all clients would share one connection
            ("grpc.ssl_target_name_override", access.get("server_name", "nibble")),
        ]
        if certificate := access.get("certificate"):
            trusted = grpc.ssl_channel_credentials(certificate.encode())
            self._channel = grpc.secure_channel(access["address"], trusted, options)
        else:
            self._channel = grpc.insecure_channel(access["address"], options)
        token = access.get("token")
        self._metadata = [("authorization", f"Bearer {token}")] if token else []
        self._stub = services.ParameterServerStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def call(self, method: str, request: Message) -> Message:
        return getattr(self._stub, method)(request, metadata=self._metadata, timeout=TIME_LIMIT_S)

    def status(self) -> Message:
        return self.call("GetStatus", pb.StatusRequest())

    def shard(self, shard_hash: bytes) -> bytes:
        return self._download("GetShard", pb.ShardRequest(hash=shard_hash))

    def adapter(self, adapter_hash: bytes) -> Floats:
        data = self._download("GetAdapter", pb.AdapterRequest(hash=adapter_hash))
        assert hash_of(data) == adapter_hash
        return np.frombuffer(data, dtype="<f4")

    def _download(self, method: str, request: Message) -> bytes:
        return b"".join(chunk.data for chunk in self.call(method, request))


class Contribution:
    """The parts of a contribution, which a test may spoil before it sends them."""

    def __init__(self, header: Message, micro_batches: Iterable[int], sums: Sequence[int]) -> None:
        self.header = header
        spans = {at: sums[at : at + _CHUNK_VALUES] for at in range(0, len(sums), _CHUNK_VALUES)}
        self.chunks = [
            pb.GradientChunk(first_value=at, value_count=len(span), packed=pack(span))
            for at, span in spans.items()
        ]
        self.trailer = pb.ContributionTrailer(micro_batches=micro_batches)
        self.seal()

    def seal(self) -> None:
        """Makes the trailer's length and checksum those of the chunks as they are now."""
        packed = b"".join(chunk.packed for chunk in self.chunks)
        self.trailer.packed_bytes = len(packed)
        self.trailer.checksum = hash_of(packed)

    def parts(self) -> list[Message]:
        """Leaves out a header or a trailer that has been set to None."""
        parts = [
            pb.ContributionPart(header=self.header),
            *(pb.ContributionPart(chunk=chunk) for chunk in self.chunks),
            pb.ContributionPart(trailer=self.trailer),
        ]
        return [part for part in parts if part.WhichOneof("part")]


class Worker:
    """Joins as it is made. `changes` replace fields of its JoinRequest."""

    def __init__(self, client: Client, name: str, wants_bf16: bool = False, **changes: Any) -> None:
        self.client = client
        self.wants_bf16 = wants_bf16
        self.name = name
        self.process_id = secrets.randbits(64)
        request = {
            "protocol_version": PROTOCOL_VERSION,
            "name": name,
            "process_id": self.process_id,
            "device_kind": "script",
            "device_count": 1,
            **changes,
        }
        self.events = client.call("Join", pb.JoinRequest(**request))
        self.welcome = next(e for e in self.events if not e.HasField("packed_shard")).welcome
        self.id = self.welcome.worker_id
        self.value_count = 0  # known from the first lease on

    def lease(self) -> Message:
        lease = self.client.call(
            "Lease", pb.LeaseRequest(worker_id=self.id, wants_bf16=self.wants_bf16)
        )
        if not self.value_count:
            self.value_count = len(self.client.adapter(lease.step.adapter_hash))
        return lease

    def extend(self, lease: Message) -> Message:
        request = pb.ExtendLeaseRequest(worker_id=self.id, lease_id=lease.lease_id)
        return self.client.call("ExtendLease", request)

    def header(self, lease: Message) -> Message:
        return pb.ContributionHeader(
            job_id=lease.step.job_id,
            worker_id=self.id,
            lease_id=lease.lease_id,
            step=lease.step.number,
            adapter_hash=lease.step.adapter_hash,
        )

    def contribution(self, lease: Message, gradient: float | Floats = 0) -> Contribution:
        """For the lease's first micro-batch. A single number stands for every value."""
        values = np.broadcast_to(gradient, self.value_count).tolist()
        sums = [round(value * GRADIENT_SCALE) for value in values]
        return Contribution(self.header(lease), [lease.micro_batch.index], sums)

    def send(self, contribution: Contribution) -> bool:
        """Whether it counted."""
        return bool(self.client.call("Contribute", iter(contribution.parts())).counted)

    def contribute(self, lease: Message, gradient: float | Floats = 0) -> bool:
        return self.send(self.contribution(lease, gradient))

    def do_step(self, gradient: float | Floats = 0) -> None:
        """Hands in the same gradient for each micro-batch of a step that nobody else works on."""
        lease = self.lease()
        for _ in range(lease.step.micro_batch_count - 1):
            assert self.contribute(lease, gradient)
            lease = self.lease()
        assert self.contribute(lease, gradient)

    def report_failure(self, lease: Message, reason: str) -> None:
        report = pb.FailureReport(
            worker_id=self.id,
            lease_id=lease.lease_id,
            micro_batch=lease.micro_batch.index,
            reason=reason,
        )
        self.client.call("ReportFailure", report)

    def last_word(self) -> Message:
        """Waits for the end of the Join stream, and returns its last event."""
        return list(self.events)[-1]
