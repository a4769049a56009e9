"""Hugging Face checkpoints with generated weights."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors
from numpy.typing import NDArray

from support import draws, tokenizer

Config = dict[str, Any]
Dtype = Literal["bfloat16", "float16", "float32"]

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Past the tokenizer's last id, as in real models, and a multiple of no tile size.
TINY_VOCAB_SIZE = tokenizer.TOKEN_COUNT + 3


def tiny_config(family: str = "llama", **changes: Any) -> Config:
    """A two-layer config.json.

    Keep every linear's input width a multiple of 64: bitsandbytes dequantizes others wrongly
    on AVX-512.
    """
    return {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        "vocab_size": TINY_VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": None,
        "eos_token_id": tokenizer.END_TOKEN,
        # Left out, qwen3's head size is 128 whatever the hidden size.
        **({"head_dim": 16} if family == "qwen3" else {}),
        **changes,
    }


def head_size(config: Config) -> int:
    return int(config.get("head_dim", config["hidden_size"] // config["num_attention_heads"]))


def linear_shapes(config: Config) -> dict[str, tuple[int, int]]:
    """The full name of every layer's seven linear modules, with (outputs, inputs)."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * head_size(config)
    keys = config["num_key_value_heads"] * head_size(config)
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    return {
        f"model.layers.{layer}.{module}": shape
        for layer in range(config["num_hidden_layers"])
        for module, shape in shapes.items()
    }


def _has_bias(config: Config, module: str) -> bool:
    if config["model_type"] == "qwen2":
        return module.endswith(("q_proj", "k_proj", "v_proj"))
    return bool(config.get("mlp_bias" if ".mlp." in module else "attention_bias"))


def generate_weights(config: Config) -> dict[str, draws.Floats]:
    """Weights far larger than a fresh model's, so that every tensor has a say in the loss."""
    weights = {}
    hidden = config["hidden_size"]

    def add(name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> None:
        weights[name] = draws.bell(name, shape, deviation, mean)

    def add_norm(module: str, size: int) -> None:
        add(f"{module}.weight", (size,), 0.2, mean=1.0)

    add("model.embed_tokens.weight", (config["vocab_size"], hidden), 2 / math.sqrt(hidden))
    for module, (outputs, inputs) in linear_shapes(config).items():
        add(f"{module}.weight", (outputs, inputs), 1 / math.sqrt(inputs))
        if _has_bias(config, module):
            add(f"{module}.bias", (outputs,), 0.2)
    for layer in range(config["num_hidden_layers"]):
        add_norm(f"model.layers.{layer}.input_layernorm", hidden)
        add_norm(f"model.layers.{layer}.post_attention_layernorm", hidden)
        if config["model_type"] == "qwen3":
            add_norm(f"model.layers.{layer}.self_attn.q_norm", head_size(config))
            add_norm(f"model.layers.{layer}.self_attn.k_norm", head_size(config))
    # Of either sign, or a tied head would keep predicting the token that it has just read.
    add("model.norm.weight", (hidden,), 1.0)
    if not config.get("tie_word_embeddings"):
        add("lm_head.weight", (config["vocab_size"], hidden), 2 / math.sqrt(hidden))
    return weights


def _narrow(values: draws.Floats, dtype: Dtype) -> NDArray[Any]:
    if dtype == "bfloat16":  # numpy has no such type; it is the upper half of a float32
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype)


def save_tensors(path: Path, tensors: dict[str, draws.Floats], dtype: Dtype = "float32") -> None:
    arrays = {name: _narrow(values, dtype) for name, values in tensors.items()}
    specs = {
        name: safetensors.TensorSpec(
            dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
        )
        for name, array in arrays.items()
    }
    safetensors.serialize_file(specs, path, metadata={"format": "pt"})


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    dtype: Dtype = "bfloat16"
    file_count: int = 1

    def write(self, folder: Path, weights: dict[str, draws.Floats] | None = None) -> Path:
        """Writes config, tokenizer and weights (generated unless given), and returns `folder`."""
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        tokenizer.write(folder)
        if weights is None:
            weights = generate_weights(self.config)
        if self.file_count == 1:
            save_tensors(folder / "model.safetensors", weights, self.dtype)
        else:
            self._write_split(folder, weights)
        return folder

    def _write_split(self, folder: Path, weights: dict[str, draws.Floats]) -> None:
        """Deals the tensors out in turn, so that every layer spans the files."""
        weight_map = {}
        for index in range(self.file_count):
            file = f"model-{index + 1:05}-of-{self.file_count:05}.safetensors"
            names = list(weights)[index :: self.file_count]
            save_tensors(folder / file, {name: weights[name] for name in names}, self.dtype)
            weight_map.update(dict.fromkeys(names, file))
        listing = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))
