"""Routed experts: their tensors in transformers, their weights, and how checkpoints store them.

A router's choice is not continuous. Where two experts nearly tie, rounding decides, and two right
implementations part. So the generated routers have no ties: each token's embedding marks its
experts, in as many leading channels as there are experts, and the layers write little there.
"""

import math
from typing import Literal

import numpy as np

from support import draws
from support.layers import Config, family_of, has_experts

Weights = dict[str, draws.Floats]
Layout = Literal["fused", "separate"]

STACKS = ("gate_up_proj", "down_proj")
# The channel that no token marks. Layer n has it for expert n + 1, which is therefore idle.
UNMARKED = 1
_WRITERS = ("o_proj", "out_proj", "down_proj", "per_layer_projection")  # to the residual stream
_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_GRANITE_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


def expert_count(text: Config) -> int:
    return int(text.get("num_experts") or text["num_local_experts"])


def chosen_count(text: Config) -> int:
    return int(text.get("top_k_experts") or text["num_experts_per_tok"])


def sparse_layers(text: Config) -> list[int]:
    return [layer for layer in range(text["num_hidden_layers"]) if has_experts(text, layer)]


def _block(text: Config, layer: int) -> str:
    """How the names of that layer's router and experts begin, within the text model."""
    own = {"gemma4": "", "granitemoe": "block_sparse_moe."}.get(family_of(text), "mlp.")
    return f"layers.{layer}.{own}"


def _router(text: Config) -> str:
    own = {"gemma4": "router.proj", "granitemoe": "router", "gpt_oss": "router"}
    return own.get(family_of(text), "gate")


def routing_modules(text: Config) -> list[str]:
    """Routers and the gates of shared experts, which published checkpoints leave in 16 bits."""
    gates = ["shared_expert_gate"] if family_of(text) == "qwen3_5_moe" else []
    names = [_router(text), *gates]
    return [_block(text, layer) + name for layer in sparse_layers(text) for name in names]


def stack_shapes(text: Config, layer: int) -> dict[str, tuple[int, int, int]]:
    """As (experts, outputs, inputs), although gpt-oss holds each expert transposed."""
    count, hidden = expert_count(text), text["hidden_size"]
    width: int = text.get("moe_intermediate_size") or text["intermediate_size"]
    return {
        f"{_block(text, layer)}experts.gate_up_proj": (count, 2 * width, hidden),
        f"{_block(text, layer)}experts.down_proj": (count, hidden, width),
    }


def is_stack(name: str) -> bool:
    return name.endswith(tuple(f".experts.{stack}" for stack in STACKS))


# -- Weights --


def _add_layer(weights: Weights, text: Config, layer: int) -> None:
    family, hidden, count = family_of(text), text["hidden_size"], expert_count(text)
    block = _block(text, layer)

    def add(name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> draws.Floats:
        weights[f"model.{name}"] = draws.bell(name, shape, deviation, mean)
        return weights[f"model.{name}"]

    router = add(f"{block}{_router(text)}.weight", (count, hidden), 0.15 / math.sqrt(hidden))
    router[:, :count] += np.roll(np.eye(count, dtype=np.float32), layer, axis=0)
    for name, (_, outputs, inputs) in stack_shapes(text, layer).items():
        tensors = [add(name, (count, outputs, inputs), 1 / math.sqrt(inputs))]
        if family == "gpt_oss":
            weights[f"model.{name}"] = tensors[0].swapaxes(1, 2)  # a view
            tensors.append(add(f"{name}_bias", (count, outputs), 0.2))
        if name.endswith("down_proj"):
            for tensor in tensors:
                tensor[:, :count] /= 16
    if family == "gpt_oss":
        add(f"{block}router.bias", (count,), 0.1)
    elif family == "qwen3_5_moe":
        add(f"{block}shared_expert_gate.weight", (1, hidden), 1 / math.sqrt(hidden))
    elif family == "gemma4":
        root = math.sqrt(hidden)  # by which the router divides
        add(f"{block}router.scale", (hidden,), 0.1 * root, mean=0.7 * root)
        add(f"{block}router.per_expert_scale", (count,), 0.2, mean=1.0)


def _mark_tokens(embeddings: draws.Floats, text: Config) -> None:
    count, token_count = expert_count(text), len(embeddings)
    lots = draws.bell("lots", (token_count, count), 1.0)
    lots[:, UNMARKED] = np.inf
    places = lots.argsort(axis=1, kind="stable").argsort(axis=1)
    marks = draws.bell("marks", (token_count, count), 0.15, mean=2.0)
    embeddings[:, :count] = np.where(places < chosen_count(text), marks, 0)


def add_experts(weights: Weights, text: Config) -> None:
    """To all the other weights of a text model, of which it changes those that routers read."""
    _mark_tokens(weights["model.embed_tokens.weight"], text)
    for name, values in weights.items():
        if name.rsplit(".", 2)[-2] in _WRITERS:
            values[: expert_count(text)] /= 16
    for layer in sparse_layers(text):
        _add_layer(weights, text, layer)


# -- Checkpoints --


def published_layout(config: Config, is_fp8: bool) -> Layout:
    family = family_of(config)
    is_separate = family in ("qwen3_moe", "mixtral") or (family == "qwen3_5_moe" and is_fp8)
    return "separate" if is_separate else "fused"


def _separate(family: str, name: str, stack: draws.Floats) -> Weights:
    parent, _, own = name.rpartition(".")
    modules = ["gate_proj", "up_proj"] if own == "gate_up_proj" else [own]
    if family == "mixtral":
        modules = [_MIXTRAL_NAMES[module] for module in modules]
    return {
        f"{parent}.{index}.{module}.weight": part
        for index, expert in enumerate(stack)
        for module, part in zip(modules, np.split(expert, len(modules)), strict=True)
    }


def lay_out(weights: Weights, config: Config, layout: Layout) -> Weights:
    """Under the names that a checkpoint has for them."""
    family = family_of(config)
    stored: Weights = {}
    for own_name, values in weights.items():
        name = own_name
        if family == "mixtral" and layout == "separate":
            name = name.replace(".mlp.", ".block_sparse_moe.")
        if family == "granitemoe" and layout == "fused":
            for own, published in _GRANITE_NAMES.items():
                name = name.replace(own, published)
        if layout == "separate" and is_stack(name):
            stored |= _separate(family, name, values)
        else:
            stored[name] = values
    return stored
