"""Rows that begin alike, in every way that the packing tells apart."""

from support import draws
from support.checkpoints import TINY_VOCAB_SIZE
from support.data import IGNORED, Row


def _draw(name: str, low: int, high: int) -> int:
    """From low to high, both included."""
    return draws.integers(name, 1, low, high + 1)[0]


def _tokens(name: str, count: int) -> list[int]:
    return draws.integers(name, count, 0, TINY_VOCAB_SIZE)


def _grow(name: str, earlier: list[int], trunk: int, longest_branch: int) -> list[int]:
    """A copy of the earlier tokens, a part or a sequel of them, or a branch."""
    new = _tokens(name, _draw(f"{name} count", 1, longest_branch))
    anywhere = _draw(f"{name} cut", min(len(earlier), trunk // 2), len(earlier))
    kinds = (
        earlier,
        earlier[:anywhere],
        earlier + new,
        earlier[:trunk] + new,
        earlier[:trunk] + new,
        earlier[:anywhere] + new,
        earlier[:-1] + new,
        new + new,
    )
    return kinds[_draw(f"{name} kind", 0, len(kinds) - 1)]


def _label(name: str, ids: list[int]) -> Row:
    """Half train from the start, so that shared rows have targets. A third stop before the end."""
    first = _draw(f"{name} first", 1, len(ids) - 1) if _draw(f"{name} masks", 0, 1) else 1
    last = len(ids) if _draw(f"{name} stops", 0, 2) else _draw(f"{name} last", first, len(ids))
    labels = [token if first <= at <= last else IGNORED for at, token in enumerate(ids)]
    return {"input_ids": ids, "labels": labels}


def tree_rows(seed: str, count: int, trunk: int = 24, longest_branch: int = 24) -> list[Row]:
    """Each grows from an earlier one. Most begin with the same `trunk` tokens."""
    texts = [_tokens(f"{seed} root", trunk + 1)]
    for index in range(1, count):
        earlier = texts[_draw(f"{seed} {index} parent", 0, index - 1)]
        texts.append(_grow(f"{seed} {index}", earlier, trunk, longest_branch))
    return [_label(f"{seed} {index}", ids) for index, ids in enumerate(texts)]


def tree_pairs(seed: str, count: int) -> list[Row]:
    """Their prompts begin alike, and so do the two answers of some."""
    pairs = []
    for index, row in enumerate(tree_rows(seed, count)):
        prompt, name = row["input_ids"], f"{seed} pair {index}"
        chosen = _tokens(f"{name} chosen", _draw(f"{name} count", 2, 24))
        common = chosen[: _draw(f"{name} common", 0, len(chosen) - 1) * (index % 2)]
        answers = {"chosen": chosen, "rejected": common + _tokens(f"{name} rejected", 5)}
        pairs.append(
            {
                side: {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}
                for side, answer in answers.items()
            }
        )
    return pairs
