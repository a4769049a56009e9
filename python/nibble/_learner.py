"""The calls to one learner, which its training and sampling clients share."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from ._connection import Connection, pack
from ._futures import Future, Lane
from ._messages import Message, pb
from ._types import LearnerInfo

T = TypeVar("T")

# The server gives the fleet all the samples that wait together.
_SAMPLING_CALLS_AT_ONCE = 12


def check_text(text: str, what: str) -> str:
    """The server's strings end at a zero byte."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not a {type(text).__name__}")
    if "\0" in text:
        raise ValueError(f"{what} has a zero character; leave it out")
    return text


def pack_data(data: Sequence[Message], what: str) -> list[bytes]:
    return [pack(pb.LearnPart(datum=datum), f"{what} {i}") for i, datum in enumerate(data)]


class Learner:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.name = name
        self.training = Lane(1)
        self.sampling = Lane(_SAMPLING_CALLS_AT_ONCE)
        self.seeds = itertools.count()  # for samples that are given none
        self.call_count = 0  # only for the training lane

    def open(self, **request: object) -> None:
        """Makes or finds the learner, and numbers later calls from where it stands."""

        def work() -> None:
            self.call_count = self._describe(**request).call_count

        self.training.submit("opening the learner", work).result()

    def info(self) -> LearnerInfo:
        own = self._describe()
        return LearnerInfo(self.name, own.model, own.rank, own.vocab_size, own.max_length, own.step)

    def _describe(self, **fields: object) -> Message:
        request = pb.OpenLearnerRequest(name=self.name, **fields)
        return self.connection.ask("OpenLearner", request, pb.Learner, "the learner's settings")

    def call(self, header: Message, data: Sequence[bytes]) -> tuple[list[Message], Message]:
        """Returns the sequences and the result."""
        header.job = self.name
        first = pack(pb.LearnPart(header=header), "the call")
        last = pb.LearnPart(end=pb.Empty()).SerializeToString()
        *sequences, end = self.connection.call("Learn", [first, *data, last], pb.LearnReply)
        return [reply.sequence for reply in sequences], end.result

    def change(
        self,
        name: str,
        header: Message,
        read: Callable[[list[Message], Message], T],
        data: Sequence[bytes] = (),
    ) -> Future[T]:
        """Its number is given when its turn comes, as a call that fails uses none up."""

        def work() -> T:
            header.number = self.call_count + 1
            answer = self.call(header, data)
            self.call_count += 1
            return read(*answer)

        return self.training.submit(name, work, changes=True)
