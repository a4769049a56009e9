"""A learner's tokenizer and chat template, which run on the server."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._learner import Learner, check_text
from ._messages import Message, pb
from ._types import Datum, Tokens, token_list

Row = Mapping[str, Any]

_DECODED_TOKENS_A_CALL = 1 << 16  # so that the request and its reply fit a message


class Tokenizer:
    """Gives the very tokens and masks that `nibble train` would. Each call waits for its answer."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        (example,) = self._encode(text=check_text(text, "the text"), is_bare=not add_special_tokens)
        return list(example.tokens)

    def encode_prompt(self, messages: Sequence[Row], tools: Sequence[Row] = ()) -> list[int]:
        """A chat in the template, up to where the assistant's answer begins."""
        if messages and messages[-1].get("role") == "assistant":
            raise ValueError("the chat ends with an answer; leave that out, or use encode_row")
        row = {"messages": list(messages), **({"tools": list(tools)} if tools else {})}
        (example,) = self._encode(prompt_row=json.dumps(row, ensure_ascii=False))
        return list(example.tokens)

    def encode_row(self, row: Row) -> list[Datum]:
        """A row of a data file, with the weight 1 on what is trained and 0 elsewhere.

        Most rows give one datum. A chat may give several, and a pair gives its chosen answer and
        then its rejected one.
        """
        return [
            Datum(example.tokens[:-1], example.tokens[1:], list(example.is_target[1:]))
            for example in self._encode(row=json.dumps(dict(row), ensure_ascii=False))
        ]

    def decode(self, tokens: Tokens, skip_special_tokens: bool = False) -> str:
        return self.batch_decode([tokens], skip_special_tokens)[0]

    def batch_decode(
        self, sequences: Iterable[Tokens], skip_special_tokens: bool = False
    ) -> list[str]:
        batches: list[list[Message]] = []
        room = 0
        for sequence in sequences:
            tokens = token_list(sequence, "a sequence to decode")
            if len(tokens) >= room:
                batches.append([])
                room = _DECODED_TOKENS_A_CALL
            batches[-1].append(pb.Encoding(tokens=tokens))
            room -= len(tokens) + 1
        texts = []
        for batch in batches:
            request = pb.DecodeRequest(
                job=self._learner.name, sequences=batch, skip_special_tokens=skip_special_tokens
            )
            reply = self._learner.connection.ask("Decode", request, pb.DecodeReply, "the sequence")
            texts += [text.decode(errors="replace") for text in reply.texts]
        return texts

    def _encode(self, **fields: object) -> list[Message]:
        request = pb.EncodeRequest(job=self._learner.name, **fields)
        reply = self._learner.connection.ask("Encode", request, pb.EncodeReply, "the text")
        return list(reply.examples)
