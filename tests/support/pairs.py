"""Preference pairs of made-up words, for the tiny tokenizer."""

from support import draws
from support.data import Row

_WORDS = ("the", "moon", "is", "not", "at", "home", "sun", "and", "rain", "come", "to", "us")


def words(name: str, fewest: int, most: int) -> str:
    (count,) = draws.integers(f"{name} count", 1, fewest, most + 1)
    return "".join(f" {_WORDS[i]}" for i in draws.integers(name, count, 0, len(_WORDS)))


def text_pairs(count: int) -> list[Row]:
    """Of uneven lengths. There is something to learn: chosen answers end in a full stop."""
    return [
        {
            "prompt": f"{index}{words(f'prompt {index}', 1, 4)}?",
            "chosen": words(f"chosen {index}", 1, 5) + ".",
            "rejected": words(f"rejected {index}", 1, 5) + "!",
        }
        for index in range(count)
    ]
