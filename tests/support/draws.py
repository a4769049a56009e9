"""Random numbers that are the same on every machine and with every version of numpy.

Each array is a function of a name alone: SHAKE-128 of the name, then exact arithmetic.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def _words(name: str, count: int) -> NDArray[np.uint16]:
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * count), dtype="<u2")


def integers(name: str, count: int, low: int, high: int) -> list[int]:
    """Nearly uniform in [low, high), a range of at most 65,536."""
    return [low + int(word) % (high - low) for word in _words(name, count)]


def bell(name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> Floats:
    """Nearly normal: a sum of three uniform numbers, which needs no mathematical library."""
    sums = _words(name, 3 * math.prod(shape)).reshape(3, *shape).sum(axis=0, dtype=np.float32)
    standard = (sums - np.float32(1.5 * 65535)) / np.float32(32768)
    values: Floats = standard * np.float32(deviation) + np.float32(mean)
    return values
