"""Gives a model of transformers the weight values that `--quant` leaves."""

from collections.abc import Callable
from typing import Any

import torch

from support.experts import STACKS

Rounding = Callable[[Any], Any]  # of one matrix

ROUTING = ("router.proj", "shared_expert_gate")  # linear modules that nibble keeps in 16 bits


def round_linears(model: Any, rounded: Rounding) -> None:
    for name, module in model.get_decoder().named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith(ROUTING):
            module.weight.data = rounded(module.weight.data)


def round_experts(model: Any, rounded: Rounding) -> None:
    """A stack is one matrix to nibble: expert after expert, each with its gate's rows first."""
    for name, module in model.get_decoder().named_modules():
        if not name.endswith(".experts"):
            continue
        for stack in STACKS:
            view = getattr(module, stack).data
            if module.is_transposed:
                view = view.transpose(1, 2)
            if stack == "gate_up_proj" and not module.is_concatenated:
                view = view.unflatten(1, (-1, 2)).transpose(1, 2)
            view.copy_(rounded(view.flatten(end_dim=-2).contiguous()).view(view.shape))
