"""A server that takes jobs, as the source of learners."""

import atexit
import contextlib
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from types import TracebackType

from ._access import read_access
from ._connection import Connection
from ._learner import Learner, check_text
from ._messages import Message, pb
from ._sampling import SamplingClient, sampler_of_state
from ._training import TrainingClient


def _target_modules(attention: bool, mlp: bool, head: bool) -> list[str]:
    if not (attention or mlp or head):
        raise ValueError("nothing would be trained; turn on train_attn, train_mlp or train_unembed")
    names = []
    if attention and mlp:
        names.append("all-linear")
    elif attention or mlp:
        names.append("all-attention" if attention else "all-mlp")
    return [*names, "lm_head"] if head else names


def _setting(keyword: str, value: object) -> Message:
    """In the words of the command line."""
    if keyword in ("add_tokens", "train_tokens", "template_vars") and isinstance(value, str):
        raise TypeError(f"{keyword} is a str; give tokens as a list, and variables as a dict")
    if isinstance(value, Mapping):
        values = [f"{key}={json.dumps(item, ensure_ascii=False)}" for key, item in value.items()]
    elif isinstance(value, Iterable) and not isinstance(value, str):
        values = [str(item) for item in value]
    else:
        values = [str(value).lower() if isinstance(value, bool) else str(value)]
    return pb.Setting(
        name=keyword.replace("_", "-"), values=[check_text(v, keyword) for v in values]
    )


class ServiceClient:
    """As a `with` block ends, it waits for all calls, and raises any failure that went unseen."""

    def __init__(self, access_file: Path | None, server: str | None, insecure: bool) -> None:
        self._read_access = partial(read_access, access_file, server, insecure)
        self._access = self._read_access()
        self._learners: dict[str, Learner] = {}
        atexit.register(self.close)

    def __enter__(self) -> "ServiceClient":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        with contextlib.closing(self):
            for learner in self._learners.values() if kind is None else ():
                learner.training.drain()
                learner.sampling.drain()

    def close(self) -> None:
        """Gives up any open calls, with a warning. The learners stay on the server."""
        atexit.unregister(self.close)
        for learner in self._learners.values():
            learner.training.abandon(learner.name)
            learner.connection.close()
        self._learners.clear()

    def create_lora_training_client(
        self,
        name: str,
        rank: int = 16,
        seed: int = 0,
        *,
        train_attn: bool = True,
        train_mlp: bool = True,
        train_unembed: bool = False,
        **settings: object,
    ) -> TrainingClient:
        """Makes a learner: a job of this name, by default with the adapter of `nibble train`.

        The settings are that command's options: lora_alpha, lora_dropout, target_modules, dora,
        add_tokens, train_tokens, max_length, micro_batch_tokens, train_on, template_vars,
        save_steps, save_seconds and audit. model, quant and precision must be the server's.
        """
        stated = {key: value for key, value in settings.items() if value is not None}
        if "target_modules" in stated and (not (train_attn and train_mlp) or train_unembed):
            raise ValueError("target_modules takes the place of the train_ switches; give one")
        switched = _target_modules(train_attn, train_mlp, train_unembed)
        targets = stated.pop("target_modules", switched)
        modules = targets.split(",") if isinstance(targets, str) else targets
        own = [("lora_r", rank), ("seed", seed), ("target_modules", modules)]
        return self._create(name, settings=[_setting(*item) for item in [*own, *stated.items()]])

    def create_training_client_from_state(self, state: str, name: str) -> TrainingClient:
        """Makes a learner with the settings and the adapter of "JOB/STATE"."""
        client = self._create(name, like_state=_check_full_name(state))
        client.load_state(state).result()
        return client

    def create_training_client_from_state_with_optimizer(
        self, state: str, name: str
    ) -> TrainingClient:
        client = self._create(name, like_state=_check_full_name(state))
        client.load_state_with_optimizer(state).result()
        return client

    def get_training_client(self, name: str) -> TrainingClient:
        """Goes on with a learner where it stands, with any gradient that it has not applied."""
        learner = self._learner(name)
        learner.open()
        return TrainingClient(learner)

    def create_sampling_client(self, state: str) -> SamplingClient:
        """Samples from "JOB/STATE" through that job, which must not have ended."""
        learner = self._learner(_check_full_name(state).partition("/")[0])
        learner.training.drain()
        return sampler_of_state(learner, state)

    def _create(self, name: str, **request: object) -> TrainingClient:
        learner = self._learner(name)
        learner.open(nonce=secrets.randbits(64) | 1, **request)
        return TrainingClient(learner)

    def _learner(self, name: str) -> Learner:
        if check_text(name, "the learner's name") not in self._learners:
            with contextlib.suppress(OSError, ValueError):  # as while the server restarts
                self._access = self._read_access()
            self._learners[name] = Learner(Connection(self._read_access, self._access, name), name)
        return self._learners[name]


def _check_full_name(state: str) -> str:
    if "/" not in check_text(state, "the state's name"):
        raise ValueError(f"name the state as JOB/STATE, not {state!r}")
    return state


def connect(
    access_file: str | os.PathLike[str] | None = None,
    *,
    server: str | None = None,
    insecure: bool = False,
) -> ServiceClient:
    """Takes the admin.json or a user.json of a server that was started without --data.

    `server` is HOST:PORT, in place of the file's. `insecure` is for a server without TLS.
    """
    path = None if access_file is None else Path(access_file).absolute()
    return ServiceClient(path, server, insecure)
