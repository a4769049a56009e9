"""The reference for an FP8 base: its dequantized weights, since transformers cannot train it."""

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize

OWN_BLOCK = (128, 128)


def quantize(weight: Any) -> tuple[Any, Any]:
    """transformers' codes and scales. It takes whole blocks only, and zeros change no scale."""
    rows, cols = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -cols % OWN_BLOCK[1], 0, -rows % OWN_BLOCK[0]))
    config = transformers.FineGrainedFP8Config(weight_block_size=OWN_BLOCK)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    parts = quantizer.convert({"module.weight": padded})
    return parts["module.weight"][:rows, :cols].contiguous(), parts["module.weight_scale_inv"]


def dequantize(codes: Any, scales: Any, block: tuple[int, int] | None) -> Any:
    """Not by transformers, which derives the block from the shapes and so misplaces short edges."""
    if block:
        scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        scales = scales[: codes.shape[0], : codes.shape[1]]
    return codes.float() * scales.float()


def rounded(weight: Any) -> Any:
    return dequantize(*quantize(weight), OWN_BLOCK)


def dequantize_stored(tensors: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's tensors, with floats in the place of each weight's codes and scales."""
    block = stated.get("weight_block_size")
    for group in stated.get("config_groups", {}).values():
        block = group["weights"].get("block_structure")
    floats = {}
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float8_e4m3fn:
            scales = tensors.get(f"{name}_scale_inv", tensors.get(f"{name}_scale"))
            floats[name] = dequantize(tensor, scales, block)
        elif not name.endswith(
            ("_scale_inv", ".weight_scale", ".input_scale", ".activation_scale")
        ):
            floats[name] = tensor
    return floats
