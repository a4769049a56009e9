"""The reference for an FP8 base: its dequantized weights, since transformers cannot train it."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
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


def round_layers(model: Any) -> None:
    """Leaves the text model's linear weights as `--quant fp8` does."""
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = dequantize(*quantize(module.weight.data), OWN_BLOCK)


def load_dequantized(model_class: Any, folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    stated = config.quantization_config
    del config.quantization_config
    block = stated.get("weight_block_size")
    for group in stated.get("config_groups", {}).values():
        block = group["weights"].get("block_structure")

    tensors: dict[str, Any] = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    for name, codes in tensors.items():
        if codes.dtype == torch.float8_e4m3fn:
            scales = tensors.get(f"{name}_scale_inv", tensors.get(f"{name}_scale"))
            tensors[name] = dequantize(codes, scales, block)
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model
