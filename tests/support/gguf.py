"""Reads GGUF files, and lists the tiny models from which they are made."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from support import draws
from support.checkpoints import Config, tiny_config
from support.multimodal import multimodal

# What llama.cpp's converter makes of the tiny models.
CONVERTED = Path(__file__).with_name("gguf_converted.jsonl")

_STRING, _ARRAY = 8, 9
_SCALARS = {4: "I", 5: "i", 6: "f", 7: "?"}
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", 32)])
_TYPES = {0: "f32", 1: "f16", 8: "q8_0", 30: "bf16"}
_ALIGNMENT = 32


@dataclass(frozen=True)
class Tensor:
    type: str
    values: draws.Floats

    def summary(self) -> list[Any]:
        """Its type, its shape, and a sum that changes with any value or its place."""
        weights = draws.bell("checksum", self.values.shape, 1.0).astype(np.float64)
        return [self.type, list(self.values.shape), float(np.sum(weights * self.values))]


class File:
    def __init__(self, path: Path) -> None:
        self._data, self._at = path.read_bytes(), 0
        assert (self._number("4s"), self._number("I")) == (b"GGUF", 3)
        tensor_count, key_count = self._number("Q"), self._number("Q")
        self.keys = {self._value(_STRING): self._value(self._number("I")) for _ in range(key_count)}
        table = [self._entry() for _ in range(tensor_count)]
        start = self._at + -self._at % _ALIGNMENT
        self.tensors = {
            name: Tensor(type_, self._decode(type_, start + at, math.prod(shape)).reshape(shape))
            for name, shape, type_, at in table
        }

    def _number(self, code: str) -> Any:
        (value,) = struct.unpack_from("<" + code, self._data, self._at)
        self._at += struct.calcsize(code)
        return value

    def _value(self, type_: int) -> Any:
        if type_ == _STRING:
            return self._number(f"{self._number('Q')}s").decode()
        if type_ == _ARRAY:
            item_type = self._number("I")
            return [self._value(item_type) for _ in range(self._number("Q"))]
        return self._number(_SCALARS[type_])

    def _entry(self) -> tuple[str, list[int], str, int]:
        name = self._value(_STRING)
        shape = [self._number("Q") for _ in range(self._number("I"))][::-1]
        return name, shape, _TYPES[self._number("I")], self._number("Q")

    def _decode(self, type_: str, at: int, count: int) -> draws.Floats:
        if type_ == "q8_0":
            blocks = np.frombuffer(self._data, _Q8_0_BLOCK, count // 32, at)
            values: draws.Floats = blocks["codes"] * blocks["scale"][:, None].astype(np.float32)
            return values.ravel()
        if type_ == "bf16":
            halves = np.frombuffer(self._data, np.uint16, count, at)
            return (halves.astype(np.uint32) << 16).view(np.float32)
        stored = np.float32 if type_ == "f32" else np.float16
        return np.frombuffer(self._data, stored, count, at).astype(np.float32)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0}
# With several key heads, each with several value heads, the two orders of those differ.
_DELTA = {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_QWEN3_5_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_GEMMA = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "sliding_window": 128,  # beyond the chats, since Ollama 0.24's is one token too wide
    "rope_scaling": LINEAR_ROPE,
}


def tiny_models(**sizes: Any) -> dict[str, Config]:
    """A model of each family that GGUF is offered for, with what sets that family apart."""

    def tiny(family: str, **changes: Any) -> Config:
        return tiny_config(family, **{"rms_norm_eps": 1e-5, **changes, **sizes})

    return {
        "llama": tiny(
            "llama",
            rope_scaling=LLAMA3_ROPE,
            original_max_position_embeddings=64,  # where llama.cpp's converter looks
            attention_bias=True,
            tie_word_embeddings=True,
        ),
        "mistral": tiny("mistral", head_dim=32, sliding_window=None, rope_theta=1e6),
        "mixtral": tiny("mixtral"),
        "qwen2": tiny("qwen2", rope_scaling=YARN),
        "qwen3": tiny("qwen3", head_dim=32, rope_theta=1e6, tie_word_embeddings=True),
        "qwen3_moe": tiny("qwen3_moe", norm_topk_prob=True),
        "qwen3_5": multimodal(tiny("qwen3_5", **_DELTA, rope_parameters=_QWEN3_5_ROPE)),
        "qwen3_5_moe": tiny("qwen3_5_moe", **_DELTA, rope_parameters=_QWEN3_5_ROPE),
        "gemma3": multimodal(tiny("gemma3", **_GEMMA, query_pre_attn_scalar=16)),
    }
