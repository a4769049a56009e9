"""Training data and JSON Lines files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from support import draws
from support.checkpoints import TINY_VOCAB_SIZE

Row = dict[str, Any]

IGNORED = -100  # the label of a token that is not trained


def masked_row(ids: list[int], prompt_length: int) -> Row:
    return {"input_ids": ids, "labels": [IGNORED] * prompt_length + ids[prompt_length:]}


def rows_of_lengths(
    lengths: Iterable[int], vocab_size: int = TINY_VOCAB_SIZE, longest_prompt: int | None = None
) -> list[Row]:
    """Each has a masked prompt and at least one target."""
    rows = []
    for index, length in enumerate(lengths):
        limit = min(length, longest_prompt + 1) if longest_prompt else length
        (prompt_length,) = draws.integers(f"prompt {index}", 1, 1, limit)
        rows.append(
            masked_row(draws.integers(f"row {index}", length, 0, vocab_size), prompt_length)
        )
    return rows


def token_rows(
    count: int, shortest: int = 5, longest: int = 40, vocab_size: int = TINY_VOCAB_SIZE
) -> list[Row]:
    """Rows of uneven lengths."""
    return rows_of_lengths(draws.integers("lengths", count, shortest, longest + 1), vocab_size)


def write_rows(path: Path, rows: Iterable[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
