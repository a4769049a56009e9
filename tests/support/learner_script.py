"""A learner's life with every kind of call, to be run beside mishaps."""

from collections.abc import Callable
from typing import Any

from support import draws
from support.learners import Host, api, datum_of
from support.processes import TIME_LIMIT_S

NAME = "learner"
_ADAM = api.AdamParams(learning_rate=1e-2)


def _data(name: str) -> list[api.Datum]:
    """Three micro-batches."""
    return [datum_of(draws.integers(f"{name} {i}", 20, 0, 500)) for i in range(3)]


def live(
    host: Host, before_call: Callable[[int], object] = lambda _: None, **connecting: Any
) -> list[object]:
    """Returns all that the client and the job's folder show. Its numbered calls are 1 to 14."""
    client = host.connect(**connecting).create_lora_training_client(
        NAME, 2, max_length=24, micro_batch_tokens=24, lora_dropout=0.1
    )
    samplers: list[api.SamplingClient] = []
    calls: list[Callable[[], Any]] = [
        lambda: client.forward_backward(_data("a")),
        lambda: client.forward_backward(_data("b")),
        lambda: client.optim_step(_ADAM),
        lambda: client.save_state("first"),
        lambda: samplers.append(client.save_weights_and_get_sampling_client()),
        lambda: client.forward_backward(_data("c")),
        lambda: client.optim_step(_ADAM),
        lambda: client.load_state_with_optimizer("first"),
        lambda: client.forward_backward(_data("d")),
        lambda: client.optim_step(_ADAM),
        lambda: client.forward_backward(_data("e")),
        lambda: client.optim_step(_ADAM),
        lambda: client.save_state("last"),
    ]
    seen: list[object] = []
    for number, call in enumerate(calls, 1):
        before_call(number)
        future = call()
        seen.append(future and future.result(TIME_LIMIT_S))
    before_call(len(calls) + 1)
    seen.append(samplers[0].sample([1, 2, 3], 4, max_tokens=5).result(TIME_LIMIT_S))
    client.finish()
    job = host.job(NAME)
    optimizer = (job.folder / "states/last/optimizer.safetensors").read_bytes()
    return [*seen, job.column("loss"), job.column("grad_norm"), job.adapter_bytes(), optimizer]
