"""Sampling on the fleet, from weights that do not change."""

import hashlib
from collections.abc import Callable, Iterable

from ._futures import Future
from ._learner import Learner, check_text, pack_data
from ._messages import Message, pb
from ._stops import Stop, cut_at_stops, split_stops, tokens_that_stop
from ._tokenizer import Tokenizer
from ._types import Sample, Tokens, token_list, whole_number

_MAX_COUNT = 2**31 - 1  # that a message holds; the server has lower limits
_MAX_SEED = 2**64 - 1


class SamplingClient:
    """Its calls run side by side, and beside those of the training client."""

    def __init__(self, learner: Learner, weights: Message) -> None:
        self._learner = learner
        self._weights = weights

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._learner)

    def sample(
        self,
        prompt: Tokens,
        num_samples: int = 1,
        *,
        max_tokens: int,
        temperature: float = 1.0,
        top_k: int = -1,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Stop = None,
    ) -> Future[list[Sample]]:
        """Continues a prompt, up to one of the model's end tokens or of `stop`: strings and ids."""
        sampling = _sampling_message(max_tokens, temperature, top_k, top_p)
        draw = self._prepare([prompt], num_samples, sampling, seed, stop)
        return self._learner.sampling.submit("sample", lambda: draw()[0])

    def sample_many(
        self,
        prompts: Iterable[Tokens],
        num_samples: int = 1,
        *,
        max_tokens: int,
        temperature: float = 1.0,
        top_k: int = -1,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Stop = None,
    ) -> Future[list[list[Sample]]]:
        """Gives a list for each prompt. They are decoded together, which is much faster."""
        sampling = _sampling_message(max_tokens, temperature, top_k, top_p)
        draw = self._prepare(prompts, num_samples, sampling, seed, stop)
        return self._learner.sampling.submit("sample_many", draw)

    def compute_logprobs(self, tokens: Tokens) -> Future[list[float | None]]:
        """Of each token, given those before it. The first has None."""
        ids = token_list(tokens, "tokens")
        if len(ids) < 2:
            raise ValueError("the first token has no log-probability; give two or more")
        datum = pb.Datum(tokens=ids[:-1], target_tokens=ids[1:], weights=[0] * len(ids[1:]))
        data = pack_data([datum], "datum")
        header = pb.LearnHeader(forward=pb.Forward(weights=self._weights))

        def work() -> list[float | None]:
            (sequence,), _ = self._learner.call(header, data)
            return [None, *sequence.logprobs]

        return self._learner.sampling.submit("compute_logprobs", work)

    def _next_seed(self) -> int:
        """A resumed script counts from 0 again, so the freeze's number is in the seed too."""
        key = f"{self._weights.frozen} {next(self._learner.seeds)}"
        return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")

    def _prepare(
        self, prompts: Iterable[Tokens], count: int, sampling: Message, seed: int | None, stop: Stop
    ) -> Callable[[], list[list[Sample]]]:
        """Checks and copies the arguments now, and returns the call."""
        messages = [pb.Datum(tokens=token_list(prompt, "a prompt")) for prompt in prompts]
        data = pack_data(messages, "prompt")
        count = whole_number(count, "num_samples", 1, _MAX_COUNT)
        strings, end_tokens = split_stops(stop)
        sampling.end_tokens.extend(end_tokens)
        request = pb.Sample(
            weights=self._weights,
            sampling=sampling,
            samples_per_prompt=count,
            seed=self._next_seed() if seed is None else whole_number(seed, "seed", 0, _MAX_SEED),
            mixes_learner_seed=seed is None,
        )
        tokenizer = self.get_tokenizer()

        def draw() -> list[list[Sample]]:
            request.sampling.end_tokens.extend(tokens_that_stop(tokenizer, strings))
            sequences, _ = self._learner.call(pb.LearnHeader(sample=request), data)
            samples = [
                Sample(list(s.tokens), list(s.logprobs), "stop" if s.has_ended else "length")
                for s in sequences
            ]
            if strings:
                leads = [prompt.tokens[-1] for prompt in messages for _ in range(count)]
                samples = cut_at_stops(tokenizer, samples, leads, strings)
            return [samples[first : first + count] for first in range(0, len(samples), count)]

        return draw


def sampler_of_state(learner: Learner, state: str) -> SamplingClient:
    if not state:  # which to the server would mean the weights that are being trained
        raise ValueError("the state's name is empty; give one")
    return SamplingClient(learner, pb.Weights(state=check_text(state, "the state's name")))


def _sampling_message(max_tokens: int, temperature: float, top_k: int, top_p: float) -> Message:
    return pb.Sampling(
        max_new_tokens=whole_number(max_tokens, "max_tokens", 1, _MAX_COUNT),
        temperature=float(temperature),
        top_k=max(whole_number(top_k, "top_k", -1, _MAX_COUNT), 0),
        top_p=float(top_p),
    )
