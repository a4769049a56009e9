"""The jobs that side_by_side.py times, and their data."""

import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bench.shapes import GEMMA3_270M, GRANITE_1B_A400M, QWEN3_0_6B, QWEN3_5_0_8B, SMOLLM2_135M
from support import draws, tokenizer
from support.checkpoints import Checkpoint, Config
from support.data import IGNORED, Row, masked_row, write_rows
from support.processor import has_fast_bf16
from support.program import ROOT, Nibble

RANK = 16
THREADS = 2
TEXT = ROOT.parent / "shared/text"

Options = dict[str, Any]


@dataclass(frozen=True)
class Targets:
    least_speed: float  # as a multiple of the fastest peer's
    most_memory: float | None = None  # as a share of the smallest peer's


@dataclass(frozen=True)
class Data:
    description: str
    # Endless, given the program and the vocabulary's size.
    rows: Callable[[Nibble, int], Iterator[Row]]
    has_pairs: bool = False
    is_at_hand: bool = True
    random_length: int | None = None  # of the rows, if they are like those of `nibble bench`


def random_tokens(length: int) -> Data:
    def rows(_: Nibble, vocab_size: int) -> Iterator[Row]:
        for index in itertools.count():
            yield masked_row(draws.integers(f"row {index}", length, 0, vocab_size), 1)

    return Data(f"{length} random tokens", rows, random_length=length)


def tool_chats(system_length: int, turn_length: int) -> Data:
    """Ids in a chat's form: a question, a call, its result and an answer. Two of them train."""

    def rows(_: Nibble, vocab_size: int) -> Iterator[Row]:
        system = draws.integers("system prompt and tools", system_length, 0, vocab_size)
        for index in itertools.count():
            turns = draws.integers(f"turns {index}", 4 * turn_length, 0, vocab_size)
            labels = [token if at // turn_length % 2 else IGNORED for at, token in enumerate(turns)]
            yield {"input_ids": system + turns, "labels": [IGNORED] * system_length + labels}

    length = system_length + 4 * turn_length
    return Data(f"chats of {length} tokens, {system_length} of them system prompt and tools", rows)


def pairs(prompt_length: int, answer_length: int) -> Data:
    """Each digit is one token of the tiny tokenizer, and each answer gains the end token."""

    def rows(*_: object) -> Iterator[Row]:
        digits = answer_length - 1
        counts = {"prompt": prompt_length, "chosen": digits, "rejected": digits}
        for index in itertools.count():
            yield {
                part: "".join(map(str, draws.integers(f"{part} {index}", count, 0, 10)))
                for part, count in counts.items()
            }

    lengths = f"a prompt of {prompt_length} and answers of {answer_length} tokens"
    return Data(f"pairs with {lengths}, the reference included", rows, has_pairs=True)


def real_rows(path: Path, **options: Any) -> Data:
    """As nibble reads them with SmolLM2's tokenizer, and shuffled."""

    def rows(nibble: Nibble, _: int) -> Iterator[Row]:
        found = nibble.run(
            "data", model=TEXT / "tokenizers/smollm2", data=path, json=True, **options
        )
        lines = found.stdout.splitlines()
        # By place and not by content, which would put equal rows into one step.
        order = sorted(range(len(lines)), key=lambda at: draws.integers(f"place {at}", 2, 0, 9973))
        for row in itertools.cycle(json.loads(lines[at]) for at in order):
            yield {"input_ids": row["input_ids"], "labels": row["labels"]}

    return Data(f"rows of {path.name}", rows, is_at_hand=TEXT.is_dir())


@dataclass(frozen=True)
class Case:
    shape: str
    config: Config
    data: Data
    batch_size: int
    targets: Targets | None = None
    precision: str = "fp32"
    own_options: Options = field(default_factory=dict)  # which only nibble gets
    # What the command line may change:
    rounds: int = 1
    warm_up: int = 2
    steps: int = 4

    def _kept_model(self, keep: Path) -> Path:
        folder = keep / self.shape
        if not folder.exists():
            unfinished = keep / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            Checkpoint(self.config).write(unfinished).rename(folder)
        return folder

    def write_job(self, nibble: Nibble, keep: Path, scratch: Path) -> Options:
        """The options that both trainers take."""
        model = scratch / "model"
        model.mkdir()
        if self.data.has_pairs:
            tokenizer.write(model)
        for path in self._kept_model(keep).iterdir():
            if not (model / path.name).exists():
                (model / path.name).symlink_to(path)
        rows = self.data.rows(nibble, self.config["vocab_size"])
        count = (self.warm_up + self.steps) * self.batch_size
        return {
            "model": model,
            "data": write_rows(scratch / "data.jsonl", itertools.islice(rows, count)),
            "precision": self.precision,
            "lora_r": RANK,
            "batch_size": self.batch_size,
            "threads": THREADS,
        }


_SMALL = partial(Case, "SmolLM2-135M", SMOLLM2_135M)
_DEFAULT_BATCH = partial(_SMALL, batch_size=16, warm_up=1, steps=2)
_RANDOM = random_tokens(512)
# SmolLM2's own template has no place for tools. This one has the same turn markers.
_WITH_TOOLS: Options = {"chat_template": TEXT / "templates/qwen2.5.jinja"}
_DATA_SETS: dict[str, Options] = {
    "alpaca.json": {},
    "messages.jsonl": {},
    "plain.txt": {},
    "prompt-completion.jsonl": {},
    "sharegpt-tools.json": _WITH_TOOLS,
    "sharegpt.json": {},
    "table.csv": {"columns": "question=mr,answer=ref"},
    "tool-calls.jsonl": _WITH_TOOLS,
}
_BF16_TARGETS = Targets(2.2, 1 / 2) if has_fast_bf16() else None
CASES = {
    "fp32": _SMALL(_RANDOM, 2, Targets(1.7, 1 / 3), rounds=3),
    "bf16": _SMALL(_RANDOM, 2, _BF16_TARGETS, "bf16", rounds=3),
    "long": Case("Qwen3-0.6B", QWEN3_0_6B, random_tokens(2048), 1, warm_up=1, steps=2),
    "qwen3.5": Case("Qwen3.5-0.8B", QWEN3_5_0_8B, _RANDOM, 1, Targets(1.5, 1 / 2)),
    "gemma3": Case("Gemma-3-270M", GEMMA3_270M, _RANDOM, 1, Targets(1.5, 1 / 2)),
    "experts": Case("Granite-3.1-1B-A400M", GRANITE_1B_A400M, _RANDOM, 1, Targets(2, 1 / 3)),
    "dpo": _SMALL(pairs(128, 128), 2, Targets(2, 1 / 3), rounds=3),
    "long-prompts": _SMALL(pairs(256, 128), 2, Targets(3)),
    "tool-chats": _DEFAULT_BATCH(
        tool_chats(384, 32), targets=Targets(5), own_options={"micro_batch_tokens": 4096}
    ),
    "demo": _SMALL(real_rows(ROOT / "examples/demo/train.jsonl"), 8, warm_up=1),
    **{
        name: _DEFAULT_BATCH(real_rows(TEXT / "datasets" / name, **options))
        for name, options in _DATA_SETS.items()
    },
}
