"""Where a server is and how to be let in, as its access files say."""

import json
from dataclasses import dataclass, field
from pathlib import Path

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Access:
    address: str
    certificate: str | None = None
    server_name: str = "nibble"
    token: str | None = field(default=None, repr=False)


def read_access(file: Path | None, server: str | None, insecure: bool) -> Access:
    if file is None:
        if not (server and insecure):
            raise ValueError("give an access file, or else both server= and insecure=True")
        return Access(server)
    try:
        fields = json.loads(file.read_bytes())
        is_newer = fields["version"] > _FORMAT_VERSION
        certificate = fields.get("certificate")
        access = Access(
            server or fields["address"],
            certificate,
            fields.get("server_name", Access.server_name),
            fields["token"] if certificate else None,
        )
    except (ValueError, LookupError, TypeError):
        raise ValueError(
            f"{file} is not an access file; use the admin.json or user.json that the server wrote"
        ) from None
    if is_newer:
        raise ValueError(f"{file} has a format that is newer than this client's; upgrade nibble")
    if not certificate and not insecure:
        raise ValueError(f"{file} is for a server without TLS; pass insecure=True to accept that")
    if certificate and insecure:
        raise ValueError(f"{file} is for a server with TLS; leave out insecure=True")
    return access
