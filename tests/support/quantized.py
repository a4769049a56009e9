"""Linear weights in the layouts of prequantized checkpoints.

These are not the quantizers that anything is checked against. They only make files, the same on
every machine, which the Python stack and nibble then both read.
"""

import json
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from support.draws import Floats

Dtype = Literal["bfloat16", "float16", "float32"]


@dataclass(frozen=True)
class Stored:
    """A tensor's bits, and the type that its file gives them."""

    dtype: str
    bits: NDArray[Any]

    @staticmethod
    def of(values: Floats, dtype: Dtype = "float32") -> "Stored":
        values = np.asarray(values, order="C")
        if dtype == "bfloat16":  # numpy has no such type; it is the upper half of a float32
            return Stored(dtype, np.asarray(values.view(np.uint32) >> 16, np.uint16))
        return Stored(dtype, values.astype(dtype))


def _nearest(levels: Floats, values: Floats) -> NDArray[np.uint8]:
    return np.searchsorted((levels[:-1] + levels[1:]) / 2, values).astype(np.uint8)


def _largest_in_runs(values: Floats, length: int, axis: int = 0) -> Floats:
    starts = range(0, values.shape[axis], length)
    largest: Floats = np.maximum.reduceat(np.abs(values), starts, axis=axis)
    return largest


NF4_LEVELS = np.frombuffer(
    bytes.fromhex(
        "bf800000 bf3239b1 bf066b30 beca32a0 be91a24d be3d353f bdba7871 00000000"
        "3da2faff 3e24cae3 3e7c04dd 3ead033a 3ee1a4b8 3f1007ab 3f3913b3 3f800000"
    ),
    ">f4",
).astype(np.float32)
# Not the map of bitsandbytes, so that a reader must use the file's.
SCALE_LEVELS = np.arange(-255, 256, 2, dtype=np.float32) / np.float32(255)
GROUP_BLOCKS = 256


@dataclass(frozen=True)
class Nf4:
    storage: Dtype | Literal["uint8"] = "uint8"
    double: bool = True
    block_size: int = 64
    skipped: tuple[str, ...] = ("lm_head",)

    def config(self) -> dict[str, Any]:
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": self.double,
            "bnb_4bit_quant_storage": self.storage,
            "bnb_4bit_compute_dtype": "float32",
            "llm_int8_skip_modules": list(self.skipped),
        }

    def quantize(self, module: str, weight: Floats) -> dict[str, Stored]:
        values = weight.ravel()
        scales = _largest_in_runs(values, self.block_size)
        codes = _nearest(NF4_LEVELS, values / scales.repeat(self.block_size)[: values.size])
        pairs = (codes[::2] << 4 | codes[1::2]).astype(np.uint8)
        return self.tensors(module, weight.shape, pairs, scales)

    def tensors(
        self, module: str, shape: tuple[int, ...], pairs: NDArray[np.uint8], scales: Floats
    ) -> dict[str, Stored]:
        """From two codes a byte, and a scale for each block."""
        width = {"uint8": "u1", "float32": "u4"}.get(self.storage, "u2")
        state = {"quant_type": "nf4", "blocksize": self.block_size, "dtype": "float32"}
        state["shape"] = list(shape)
        parts = {
            "": Stored(self.storage, pairs.view(width).reshape(-1, 1)),
            ".quant_map": Stored.of(NF4_LEVELS),
            ".absmax": Stored.of(scales),
        }
        if self.double:
            offset = np.float32(math.fsum(scales) / scales.size)
            groups = _largest_in_runs(scales - offset, GROUP_BLOCKS)
            scaled = (scales - offset) / groups.repeat(GROUP_BLOCKS)[: scales.size]
            parts[".absmax"] = Stored("uint8", _nearest(SCALE_LEVELS, scaled))
            parts[".nested_absmax"] = Stored.of(groups)
            parts[".nested_quant_map"] = Stored.of(SCALE_LEVELS)
            state |= {
                "nested_blocksize": GROUP_BLOCKS,
                "nested_dtype": "float32",
                "nested_offset": float(offset),
            }
        text = np.frombuffer(json.dumps(state).encode(), np.uint8)
        parts[".quant_state.bitsandbytes__nf4"] = Stored("uint8", text)
        return {f"{module}.weight{suffix}": part for suffix, part in parts.items()}


FP8_MAGNITUDES = np.array(
    [math.ldexp(code % 8 + 8 * (code >= 8), max(code // 8, 1) - 10) for code in range(127)],
    np.float32,
)


@dataclass(frozen=True)
class Fp8:
    method: Literal["fp8", "compressed-tensors", "fbgemm_fp8"] = "fp8"
    scaling: tuple[int, int] | Literal["channel", "tensor"] = (128, 128)
    scale_dtype: Dtype = "float32"
    skipped: tuple[str, ...] = ("lm_head",)

    def config(self) -> dict[str, Any]:
        block = None if isinstance(self.scaling, str) else list(self.scaling)
        if self.method != "compressed-tensors":
            return {
                "quant_method": self.method,
                "modules_to_not_convert": list(self.skipped),
                **({"weight_block_size": block} if self.method == "fp8" else {}),
            }
        weights = {
            "type": "float",
            "num_bits": 8,
            "symmetric": True,
            "strategy": "block" if block else self.scaling,
            "block_structure": block,
        }
        return {
            "quant_method": self.method,
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": list(self.skipped),
        }

    def quantize(self, module: str, weight: Floats) -> dict[str, Stored]:
        rows, cols = weight.shape
        spans = {"channel": (1, cols), "tensor": (rows, cols)}
        height, width = spans[self.scaling] if isinstance(self.scaling, str) else self.scaling
        scales = _largest_in_runs(_largest_in_runs(weight, height), width, 1) / np.float32(448)
        scaled = weight / scales.repeat(height, 0).repeat(width, 1)[:rows, :cols]
        codes = _nearest(FP8_MAGNITUDES, np.abs(scaled)) | np.signbit(scaled).view(np.uint8) << 7
        parts = {"weight": Stored("float8_e4m3fn", codes)}
        if self.scaling == "tensor":  # such checkpoints scale their activations too
            scales = scales.reshape(() if self.method == "fp8" else 1)
            name = "activation_scale" if self.method == "fp8" else "input_scale"
            parts[name] = Stored.of(np.full_like(scales, 0.125))
        name = "weight_scale_inv" if self.method == "fp8" else "weight_scale"
        parts[name] = Stored.of(scales, self.scale_dtype)
        return {f"{module}.{name}": part for name, part in parts.items()}


FP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
MXFP4_BLOCK_VALUES = 32


@dataclass(frozen=True)
class Mxfp4:
    """Of gpt-oss's experts. All else stays as it is."""

    skipped: tuple[str, ...] = ("model.layers.*.self_attn", "model.embed_tokens", "lm_head")

    def config(self) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": list(self.skipped)}

    def quantize(self, name: str, stack: Floats) -> dict[str, Stored]:
        """From (experts, inputs, outputs). A block runs along the inputs."""
        count, _, outputs = stack.shape
        blocks = stack.swapaxes(1, 2).reshape(count, outputs, -1, MXFP4_BLOCK_VALUES)
        exponents = np.frexp(np.abs(blocks).max(axis=-1))[1] - 3  # brings the largest to [4, 8)
        scaled = np.ldexp(blocks, -exponents[..., None])
        codes = _nearest(FP4_MAGNITUDES, np.abs(scaled)) | np.signbit(scaled).view(np.uint8) << 3
        parts = {"blocks": codes[..., ::2] | codes[..., 1::2] << 4, "scales": exponents + 127}
        return {
            f"{name}_{suffix}": Stored("uint8", np.ascontiguousarray(part, np.uint8))
            for suffix, part in parts.items()
        }
