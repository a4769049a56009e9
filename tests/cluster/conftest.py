"""Fixtures for the tests that run the real program. TEST_NIBBLE names it, or it is build/nibble."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from support.checkpoints import Checkpoint, tiny_config
from support.data import token_rows, write_rows
from support.program import Nibble


@pytest.fixture
def nibble(tmp_path: Path) -> Iterator[Nibble]:
    with Nibble(tmp_path / "nibble") as program:
        yield program


@pytest.fixture
def model(tmp_path: Path) -> Path:
    """A tiny llama with a tokenizer, which the test may change."""
    return Checkpoint(tiny_config()).write(tmp_path / "model")


@pytest.fixture
def data(tmp_path: Path) -> Path:
    """Sixteen rows of input_ids and labels that suit `model`."""
    return write_rows(tmp_path / "data.jsonl", token_rows(16))
