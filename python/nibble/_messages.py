"""The messages of nibble.proto, as `pb.NAME`.

The build compiles that file to a descriptor and not to Python, since generated code ties its user
to certain versions of protobuf.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, message_factory  # type: ignore[import-untyped]

Message = Any  # the classes exist only at run time

_files = descriptor_pb2.FileDescriptorSet.FromString(
    Path(__file__).with_name("nibble.binpb").read_bytes()
)
pb = SimpleNamespace(
    **{kind.DESCRIPTOR.name: kind for kind in message_factory.GetMessages(_files.file).values()}
)
