"""The reference for `--quant nf4`: the weights that bitsandbytes' portable kernels round to.

Those round as its CUDA kernels do. Its CPU kernel for the scales does not: it looks them up in a
table of 65,536 steps, which is coarser than the levels near zero.
"""

from typing import Any

import bitsandbytes.functional as bnb
import torch

BLOCK_VALUES = 64
GROUP_BLOCKS = 256

# A device for which bitsandbytes has no kernels, so that PyTorch falls back on the portable ones.
PORTABLE = torch.DispatchKeySet(torch.DispatchKey.PrivateUse1)


def quantize(weight: Any) -> tuple[Any, Any]:
    """The codes and the state, as from `quantize_4bit` with double quantization."""
    codes, state = bnb.quantize_4bit(weight, blocksize=BLOCK_VALUES, quant_type="nf4")
    levels = bnb.create_dynamic_map()
    levels[0] = -1  # as in nibble's format; bitsandbytes has -0.993, but reads a file's own map
    offset = state.absmax.double().mean().float()  # a mean in fp32 changes with the thread count
    scale_codes, group_scales = torch.ops.bitsandbytes.quantize_blockwise.default.redispatch(
        PORTABLE, state.absmax - offset, levels, GROUP_BLOCKS
    )
    return codes, bnb.QuantState(
        scale_codes,
        shape=weight.shape,
        code=state.code,
        blocksize=BLOCK_VALUES,
        quant_type="nf4",
        dtype=torch.float32,
        offset=offset,
        state2=bnb.QuantState(
            group_scales, code=levels, blocksize=GROUP_BLOCKS, dtype=torch.float32
        ),
    )


def rounded(weight: Any) -> Any:
    return bnb.dequantize_4bit(*quantize(weight))


def dequantize_stored(tensors: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's tensors, with floats in the place of each weight's codes and state."""
    tensors = dict(tensors)
    for name in [name.removesuffix(".absmax") for name in tensors if name.endswith(".absmax")]:
        parts = {key: tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")}
        state = bnb.QuantState.from_dict(parts, torch.device("cpu"))
        tensors[name] = bnb.dequantize_4bit(tensors[name], state)
    return tensors
