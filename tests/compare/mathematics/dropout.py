"""Makes PEFT drop the very inputs that nibble does, so that a job with dropout can be compared.

Only the choice of inputs is nibble's, as kernels/dropout.h defines it. The rest is PEFT's.
"""

import math
import re
from typing import Any

import numpy as np
import torch

# In the order of nb_module_id.
MODULES = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("qkv_proj", "gate_up_proj", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"),
    *("per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"),
    *("experts.gate_up_proj", "experts.down_proj", "lm_head"),
)
MAX_LAYERS, PAGE_MODULES, DROPOUT_PURPOSE = 256, 7, 3


def _mix(key: Any, value: Any) -> Any:
    key, value = np.atleast_1d(np.uint64(key), np.uint64(value))
    z = key + (value + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _site(path: str) -> int:
    layer = re.search(r"layers\.(\d+)\.", path)
    page, place = divmod(MODULES.index(path.rpartition(".")[2]), PAGE_MODULES)
    return (page * MAX_LAYERS + (int(layer[1]) if layer else 0)) * PAGE_MODULES + place


class _Dropout(torch.nn.Module):  # type: ignore[misc]  # mypy runs without PyTorch
    def __init__(self, probability: float, site: int) -> None:
        super().__init__()
        self.probability, self.site = probability, site
        self.token_keys: Any = None  # [rows, positions]

    def forward(self, x: Any) -> Any:
        if not self.training:
            return x
        keys = _mix(self.token_keys, self.site)[..., None]
        z = keys.astype(np.uint32) + np.arange(x.shape[-1], dtype=np.uint32) * 0x9E3779B9
        z = (z ^ (z >> 16)) * 0x85EBCA6B + (keys >> 32).astype(np.uint32)
        z = (z ^ (z >> 13)) * 0xC2B2AE35
        is_kept = (z ^ (z >> 16)) >= int(float(np.float32(self.probability)) * 2**32)
        return x * torch.from_numpy(is_kept) / (1 - self.probability)


def install(model: Any, probability: float, row_count: int, batch_size: int) -> None:
    """For a job of seed 0 that takes its rows in order, each step in one pass."""
    dropouts = []
    for path, module in list(model.named_modules()):
        if hasattr(module, "lora_dropout"):
            dropouts.append(_Dropout(probability, _site(path)))
            module.lora_dropout["default"] = dropouts[-1]
    step = 0

    def begin_step(_: Any, __: Any, inputs: dict[str, Any]) -> None:
        nonlocal step
        first_row = step % math.ceil(row_count / batch_size) * batch_size
        step += 1
        rows, length = inputs["input_ids"].shape
        row_keys = _mix(_mix(_mix(0, DROPOUT_PURPOSE), step), first_row + np.arange(rows))
        for dropout in dropouts:
            dropout.token_keys = _mix(row_keys[:, None], np.arange(length))

    model.register_forward_pre_hook(begin_step, with_kwargs=True)
