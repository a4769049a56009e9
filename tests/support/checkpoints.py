"""Hugging Face checkpoints with generated weights."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from support import draws, layers, tokenizer
from support.layers import GEMMA_4, GEMMAS, family_of, text_config
from support.multimodal import OTHER_MODULES, layout_of
from support.quantized import Dtype, Fp8, Nf4, Stored

Config = dict[str, Any]
Weights = dict[str, draws.Floats]

# Past the tokenizer's last id, as in real models, and a multiple of no tile size.
TINY_VOCAB_SIZE = tokenizer.TOKEN_COUNT + 3

_GEMMA = {
    "head_dim": 16,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
}
_GEMMA_4 = {**_GEMMA, "global_head_dim": 32, "final_logit_softcapping": 4.0}
# What each family must state, as its default suits no tiny model.
_OWN_SETTINGS: dict[str, Config] = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "smollm3": {"pad_token_id": None},
    "granite": {},
    "qwen3_5": {
        "head_dim": 32,
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "gemma3": {**_GEMMA, "query_pre_attn_scalar": 24},
    "gemma4": {
        **_GEMMA_4,
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": TINY_VOCAB_SIZE,
    },
    "gemma4_unified": {**_GEMMA_4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "phi3": {"pad_token_id": None},
    "ministral3": {"head_dim": 16},
}
FAMILIES = tuple(_OWN_SETTINGS)


def tiny_config(family: str = "llama", **changes: Any) -> Config:
    """A text model's config.json, with two layers: one of each type where the family has two.

    Keep every linear's input width a multiple of 64: bitsandbytes dequantizes others wrongly
    on AVX-512.
    """
    class_names = {"smollm3": "SmolLM3", "gemma4_unified": "Gemma4Unified"}
    return {
        "architectures": [f"{class_names.get(family, family.capitalize())}ForCausalLM"],
        "model_type": f"{family}_text" if family in ("qwen3_5", *GEMMAS) else family,
        "vocab_size": TINY_VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": None,
        "eos_token_id": tokenizer.END_TOKEN,
        **_OWN_SETTINGS.get(family, {}),
        **changes,
    }


def stored_name(config: Config, name: str) -> str:
    """In the checkpoint of `config`, of what a text model on its own calls `name`."""
    layout = layout_of(config)
    if not layout:
        return name
    if name.startswith("lm_head"):
        return layout.head + name.removeprefix("lm_head")
    return layout.prefix + name.removeprefix("model.")


def linear_shapes(config: Config) -> layers.Shapes:
    """The text model's linear modules but the head, by their names in the checkpoint."""
    shapes = layers.linear_shapes(text_config(config))
    return {stored_name(config, f"model.{module}"): shape for module, shape in shapes.items()}


def _has_bias(text: Config, module: str) -> bool:
    if family_of(text) == "qwen2":
        return module.endswith(("q_proj", "k_proj", "v_proj"))
    if ".self_attn." in module:
        return bool(text.get("attention_bias"))
    return ".mlp." in module and bool(text.get("mlp_bias"))


def _is_tied(config: Config) -> bool:
    """mistral3 is tied by default too, but Mistral Small stores a head, which then prevails."""
    return bool(config.get("tie_word_embeddings", family_of(config) in ("smollm3", *GEMMAS)))


def _generate_text_weights(text: Config, is_tied: bool) -> Weights:
    weights = {}
    family, hidden, vocab_size = family_of(text), text["hidden_size"], text["vocab_size"]
    linears = layers.linear_shapes(text)
    stored_less = 1.0 if family in ("qwen3_5", "gemma3") else 0.0  # these add 1 to a norm's weight

    def add(name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> None:
        weights[name] = draws.bell(name, shape, deviation, mean)

    def add_norm(module: str, size: int) -> None:
        # Gemma 4 leaves the scale of its attention scores to the keys' norm.
        mean = 1 / math.sqrt(size) if family in GEMMA_4 and module.endswith("k_norm") else 1.0
        less = 0.0 if module.endswith("linear_attn.norm") else stored_less
        add(f"{module}.weight", (size,), 0.2 * mean, mean - less)

    def add_delta_rule(layer: int) -> None:
        mixer, head_count = f"layers.{layer}.linear_attn", text["linear_num_value_heads"]
        channel_count, _ = linears[f"{mixer}.in_proj_qkv"]
        taps = (channel_count, 1, text.get("linear_conv_kernel_dim", 4))
        add(f"model.{mixer}.conv1d.weight", taps, 0.5)
        add(f"model.{mixer}.dt_bias", (head_count,), 0.7)
        # From a head that remembers for several chunks to one that forgets in a token or two.
        add(f"model.{mixer}.A_log", (head_count,), 0.1)
        weights[f"model.{mixer}.A_log"] += np.linspace(-5, 0.5, head_count, dtype=np.float32)

    add("model.embed_tokens.weight", (vocab_size, hidden), 2 / math.sqrt(hidden))
    for module, (outputs, inputs) in linears.items():
        add(f"model.{module}.weight", (outputs, inputs), 1 / math.sqrt(inputs))
        if _has_bias(text, module):
            add(f"model.{module}.bias", (outputs,), 0.2)
    for layer in range(text["num_hidden_layers"]):
        for module, size in layers.norm_sizes(text, layer).items():
            add_norm(f"model.layers.{layer}.{module}", size)
        if layers.has_delta_rule(text, layer):
            add_delta_rule(layer)
        if family in GEMMA_4:
            add(f"model.layers.{layer}.layer_scalar", (1,), 0.08, mean=0.7)
    if size := layers.layer_input_size(text):
        table = (text["vocab_size_per_layer_input"], text["num_hidden_layers"] * size)
        add("model.embed_tokens_per_layer.weight", table, 1 / math.sqrt(size))
        add_norm("model.per_layer_projection_norm", size)
    # Of either sign, or a tied head would keep predicting the token that it has just read.
    add("model.norm.weight", (hidden,), 1.0, mean=0.0 - stored_less)
    if not is_tied:
        add("lm_head.weight", (vocab_size, hidden), 2 / math.sqrt(hidden))
    return weights


def _unused_shapes(text: Config) -> dict[str, tuple[int, ...]]:
    """What the published files hold for keys and values in the layers that borrow theirs."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in range(text["num_hidden_layers"]):
        if layers.borrows_keys(text, layer):
            norm = {"self_attn.k_norm": (layers.layer_head_size(text, layer),)}
            for module, shape in {**layers.key_and_value_shapes(text, layer), **norm}.items():
                shapes[f"model.layers.{layer}.{module}.weight"] = shape
    return shapes


def generate_weights(config: Config) -> Weights:
    """Weights far larger than a fresh model's, so that every tensor has a say in the loss.

    A text model has the same values inside a multimodal one as on its own.
    """
    text = text_config(config)
    generated = _generate_text_weights(text, _is_tied(config))
    weights = {stored_name(config, name): values for name, values in generated.items()}
    if layout := layout_of(config):
        unused = {stored_name(config, name): shape for name, shape in _unused_shapes(text).items()}
        for name, shape in (unused | layout.other_tensors).items():
            weights[name] = draws.bell(name, shape, 0.2)
    return weights


def save_stored(path: Path, tensors: dict[str, Stored]) -> None:
    specs = {
        name: safetensors.TensorSpec(
            dtype=tensor.dtype,
            shape=tensor.bits.shape,
            data_ptr=tensor.bits.ctypes.data,
            data_len=tensor.bits.nbytes,
        )
        for name, tensor in tensors.items()
    }
    safetensors.serialize_file(specs, path, metadata={"format": "pt"})


def save_tensors(path: Path, tensors: Weights, dtype: Dtype = "float32") -> None:
    save_stored(path, {name: Stored.of(values, dtype) for name, values in tensors.items()})


def save_in_files(folder: Path, file_count: int, part: Callable[[int], dict[str, Stored]]) -> None:
    """Writes file i from part(i), one at a time, and then the index."""
    weight_map = {}
    for index in range(file_count):
        file = f"model-{index + 1:05}-of-{file_count:05}.safetensors"
        tensors = part(index)
        save_stored(folder / file, tensors)
        weight_map.update(dict.fromkeys(tensors, file))
    listing = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    dtype: Dtype = "bfloat16"
    file_count: int = 1
    quantization: Nf4 | Fp8 | None = None

    def write(self, folder: Path, weights: Weights | None = None) -> Path:
        """Writes config, tokenizer and weights (generated unless given), and returns `folder`."""
        self.write_all_but_weights(folder)
        tensors = self._store(generate_weights(self.config) if weights is None else weights)
        if self.file_count == 1:
            save_stored(folder / "model.safetensors", tensors)
        else:  # dealt out in turn, so that every layer spans the files
            items = list(tensors.items())
            save_in_files(folder, self.file_count, lambda i: dict(items[i :: self.file_count]))
        return folder

    def write_all_but_weights(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        stated = {}
        if self.quantization:
            skipped = self.quantization.skipped + (OTHER_MODULES if layout_of(self.config) else ())
            stated["quantization_config"] = replace(self.quantization, skipped=skipped).config()
        (folder / "config.json").write_text(json.dumps(self.config | stated, indent=2))
        tokenizer.write(folder)

    def _store(self, weights: Weights) -> dict[str, Stored]:
        linears = {*linear_shapes(self.config), stored_name(self.config, "lm_head")}
        # As Qwen3.5 is published.
        in_fp32 = (".A_log", ".linear_attn.norm.weight") if layout_of(self.config) else ()
        tensors: dict[str, Stored] = {}
        for name, values in weights.items():
            module = name.removesuffix(".weight")
            if (
                self.quantization
                and module in linears
                and not module.endswith(self.quantization.skipped)
            ):
                tensors |= self.quantization.quantize(module, values)
            else:
                tensors[name] = Stored.of(
                    values, "float32" if name.endswith(in_fp32) else self.dtype
                )
        return tensors
