"""Strings at which a sample stops. Workers know only tokens, so the client cuts what they drew."""

from collections.abc import Iterable

from ._learner import check_text
from ._tokenizer import Tokenizer
from ._types import Sample, token_list

Stop = str | int | Iterable[str | int] | None


def split_stops(stop: Stop) -> tuple[list[str], list[int]]:
    """Its strings and its token ids."""
    if stop is None:
        return [], []
    if isinstance(stop, bytes):  # whose items would pass for ids
        raise TypeError("stop is bytes; give a str")
    stops = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
    strings = [check_text(item, "a stop") for item in stops if isinstance(item, str)]
    if "" in strings:
        raise ValueError("a stop is empty; leave it out")
    return strings, token_list([item for item in stops if not isinstance(item, str)], "stop")


def tokens_that_stop(tokenizer: Tokenizer, stops: list[str]) -> list[int]:
    """Those that are a whole stop by themselves, after which a worker need draw no more."""
    encoded = [tokenizer.encode(stop, add_special_tokens=False) for stop in stops]
    texts = tokenizer.batch_decode(encoded)
    return [
        tokens[0]
        for stop, tokens, text in zip(stops, encoded, texts, strict=True)
        if len(tokens) == 1 and text == stop
    ]


def cut_at_stops(
    tokenizer: Tokenizer, samples: list[Sample], leads: list[int], stops: list[str]
) -> list[Sample]:
    """Ends each sample with the token that completes its first stop, found by bisection.

    `leads` has the token before each sample, as some tokenizers drop the space that starts a text.
    """
    starts = [len(text) for text in tokenizer.batch_decode([lead] for lead in leads)]
    # The first lows[i] tokens hold no stop. The first highs[i] do, unless there are not so many.
    lows = [0] * len(samples)
    highs = [len(sample.tokens) + 1 for sample in samples]
    probes = {i: len(sample.tokens) for i, sample in enumerate(samples)}
    while probes:
        texts = tokenizer.batch_decode(
            [leads[i], *samples[i].tokens[:count]] for i, count in probes.items()
        )
        for (i, count), text in zip(probes.items(), texts, strict=True):
            if any(stop in text[starts[i] :] for stop in stops):
                highs[i] = count
            else:
                lows[i] = count
        probes = {i: (lows[i] + highs[i]) // 2 for i in probes if highs[i] - lows[i] > 1}
    return [
        Sample(sample.tokens[:end], sample.logprobs[:end], "stop")
        if end <= len(sample.tokens)
        else sample
        for sample, end in zip(samples, highs, strict=True)
    ]
