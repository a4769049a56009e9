"""Training a learner, call by call."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ._futures import Future
from ._learner import Learner, check_text, pack_data
from ._losses import (
    LossName,
    LossWithDerivatives,
    TorchLoss,
    datum_message,
    differentiate,
    loss_message,
)
from ._messages import Message, pb
from ._sampling import SamplingClient, sampler_of_state
from ._tokenizer import Tokenizer
from ._types import (
    AdamParams,
    Datum,
    LearnerInfo,
    LossResult,
    SavedState,
    StepResult,
    number_list,
)


def _pack(data: Iterable[Datum], loss_name: str) -> list[bytes]:
    return pack_data([datum_message(datum, i, loss_name) for i, datum in enumerate(data)], "datum")


def _read_loss(sequences: Sequence[Message], result: Message) -> LossResult:
    return LossResult(result.loss, [list(sequence.logprobs) for sequence in sequences])


class TrainingClient:
    """Its calls are applied in the order in which they are made, each exactly once. Use it from
    one thread.

    One that fails has changed nothing. Later ones are then skipped, until a result() has raised.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def get_info(self) -> LearnerInfo:
        """Waits for the calls before it."""
        return self._learner.training.submit("get_info", self._learner.info).result()

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._learner)

    def forward(
        self,
        data: Iterable[Datum],
        loss_fn: LossName = "cross_entropy",
        loss_fn_config: Mapping[str, float] | None = None,
    ) -> Future[LossResult]:
        """The loss and the log-probabilities, without a gradient and without dropout."""
        header = pb.LearnHeader(forward=pb.Forward(loss=loss_message(loss_fn, loss_fn_config)))
        packed = _pack(data, loss_fn)
        return self._learner.training.submit(
            "forward", lambda: _read_loss(*self._learner.call(header, packed))
        )

    def forward_backward(
        self,
        data: Iterable[Datum],
        loss_fn: LossName = "cross_entropy",
        loss_fn_config: Mapping[str, float] | None = None,
    ) -> Future[LossResult]:
        """Adds the gradient of the summed loss to those since the last optim_step."""
        header = pb.LearnHeader(forward_backward=loss_message(loss_fn, loss_fn_config))
        return self._learner.change("forward_backward", header, _read_loss, _pack(data, loss_fn))

    def forward_backward_custom(
        self,
        data: Iterable[Datum],
        loss_fn: TorchLoss | None = None,
        *,
        with_derivatives: LossWithDerivatives | None = None,
    ) -> Future[LossResult]:
        """The same for any loss of the targets' log-probabilities. Give one of two functions:

        loss_fn(data, logprobs) gets torch tensors, and returns a tensor and a dict of metrics.
        with_derivatives(data, logprobs) gets lists, and returns the loss and its derivative by
        each log-probability, in lists of the same shape.

        It waits for a forward pass and runs the function before it returns.
        """
        if (loss_fn is None) == (with_derivatives is None):
            raise TypeError("give either loss_fn, which needs PyTorch, or with_derivatives")
        given = list(data)
        plain = [Datum(datum.tokens, datum.target_tokens) for datum in given]
        logprobs = self.forward(plain).result().logprobs
        metrics: Mapping[str, float] = {}
        if loss_fn:
            loss, derivatives, metrics = differentiate(loss_fn, given, logprobs)
        elif with_derivatives:
            loss, derivatives = with_derivatives(given, logprobs)

        rows = [number_list(row, "each datum's derivatives") for row in derivatives]
        if [len(row) for row in rows] != [len(datum.tokens) for datum in plain]:
            raise ValueError("the derivatives must have the shape of the log-probabilities")
        if not all(math.isfinite(derivative) for row in rows for derivative in row):
            raise ValueError("a derivative of the custom loss is not finite; check its function")
        # Cross-entropy is -weight * logprob, so with these weights it has the same gradient.
        for datum, row in zip(plain, rows, strict=True):
            datum.weights = [-derivative for derivative in row]
        header = pb.LearnHeader(forward_backward=pb.Loss(custom=pb.CustomLoss(value=float(loss))))
        return self._learner.change(
            "forward_backward_custom",
            header,
            lambda *answer: replace(_read_loss(*answer), metrics=metrics),
            _pack(plain, "cross_entropy"),
        )

    def optim_step(self, adam_params: AdamParams) -> Future[StepResult]:
        """Applies the gradients since the last step."""
        adam = pb.AdamParams(
            learning_rate=float(adam_params.learning_rate),
            beta1=float(adam_params.beta1),
            beta2=float(adam_params.beta2),
            epsilon=float(adam_params.eps),
            weight_decay=float(adam_params.weight_decay),
            max_gradient_norm=float(adam_params.grad_clip_norm),
        )
        return self._learner.change(
            "optim_step",
            pb.LearnHeader(optim_step=adam),
            lambda _, result: StepResult(result.step, result.gradient_norm),
        )

    def save_state(self, name: str) -> Future[SavedState]:
        """Stores the adapter and the optimizer in the job's folder, as states/NAME."""
        header = pb.LearnHeader(save_state=check_text(name, "the state's name"))
        saved = SavedState(f"{self._learner.name}/{name}")
        return self._learner.change("save_state", header, lambda *_: saved)

    def load_state(self, state: str) -> Future[None]:
        """Takes the adapter of "STATE" or "JOB/STATE", and starts the optimizer afresh."""
        return self._load(state, with_optimizer=False)

    def load_state_with_optimizer(self, state: str) -> Future[None]:
        return self._load(state, with_optimizer=True)

    def _load(self, state: str, with_optimizer: bool) -> Future[None]:
        check_text(state, "the state's name")
        header = pb.LearnHeader(load_state=pb.LoadState(state=state, with_optimizer=with_optimizer))
        return self._learner.change("load_state", header, _ignore)

    def save_weights_and_get_sampling_client(self) -> SamplingClient:
        """Waits for the calls before it, and freezes the adapter. The server keeps the last 8."""
        header = pb.LearnHeader(freeze=pb.Empty())
        self._learner.change("save_weights_and_get_sampling_client", header, _ignore).result()
        return SamplingClient(self._learner, pb.Weights(frozen=header.number))

    def create_sampling_client(self, state: str) -> SamplingClient:
        """For "STATE" or "JOB/STATE". Waits for the calls before it, which may save that state."""
        self._learner.training.drain()
        return sampler_of_state(self._learner, state)

    def finish(self) -> None:
        """Waits for all calls, writes the adapter into the job's folder, and ends the job."""
        self._learner.sampling.drain()
        self._learner.change("finish", pb.LearnHeader(finish=pb.Empty()), _ignore).result()


def _ignore(*_: object) -> None:
    pass
