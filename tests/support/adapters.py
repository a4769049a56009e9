"""PEFT adapters: generated ones to start from, and trained ones read back."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from support import draws, experts
from support.checkpoints import Config, save_tensors
from support.layers import Shapes, linear_shapes, text_config
from support.multimodal import CLASS_PREFIX

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
ALL_LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

Tensors = dict[str, draws.Floats]


@dataclass(frozen=True)
class Adapter:
    rank: int = 4
    alpha: int = 8
    targets: tuple[str, ...] | None = None  # None for every linear module of the text model
    rslora: bool = False
    b_deviation: float = 0.05  # with B at zero, A would get no gradient in the first step
    layers: tuple[int, ...] | None = None  # None for all
    stacks: tuple[str, ...] = ()  # those of experts.STACKS that it adapts, in every layer
    dora: bool = False
    head: bool = False  # a LoRA on lm_head
    # Trained rows. Ids beyond the model's make it grow, and a tied head shares the embedding's.
    tokens: tuple[int, ...] = ()
    head_tokens: tuple[int, ...] = ()

    def vocab_size(self, config: Config) -> int:
        return max([text_config(config)["vocab_size"], *(token + 1 for token in self.tokens)])

    def _modules(self, config: Config) -> Shapes:
        """Those that it adapts, named within the text model."""
        in_layers = tuple(f"layers.{layer}." for layer in self.layers) if self.layers else ""
        return {
            module: shape
            for module, shape in linear_shapes(text_config(config)).items()
            if module.startswith(in_layers)
            and (self.targets is None or module.rpartition(".")[2] in self.targets)
        }

    def _sizes(self, config: Config) -> dict[str, tuple[int, int, int]]:
        """Of each pair of matrices, as (rank, outputs, inputs), by PEFT's name for their owner."""
        sizes = {module: (self.rank, *shape) for module, shape in self._modules(config).items()}
        text = text_config(config)
        for layer in experts.sparse_layers(text):
            for name, (count, outputs, inputs) in experts.stack_shapes(text, layer).items():
                owner, _, stack = name.rpartition(".")
                if stack == "gate_up_proj" and "down_proj" in self.stacks:
                    owner += ".base_layer"  # PEFT wraps the module once for each parameter
                if stack in self.stacks:
                    sizes[owner] = (count * self.rank, outputs, inputs)
        return sizes

    def generate_tensors(self, config: Config) -> Tensors:
        """Named for the class of `config`. The values are the same on either class."""
        prefix = CLASS_PREFIX if "text_config" in config else "model."
        tensors = {}
        hidden = text_config(config)["hidden_size"]
        sizes = self._sizes(config)
        if self.head:
            sizes["lm_head"] = (self.rank, self.vocab_size(config), hidden)

        def add(module: str, name: str, shape: tuple[int, ...], *spread: float) -> None:
            owner = module if module == "lm_head" else prefix + module
            values = draws.bell(f"base_model.model.model.{module}.{name}", shape, *spread)
            tensors[f"base_model.model.{owner}.{name}"] = values

        for module, (rank, outputs, inputs) in sizes.items():
            add(module, "lora_A.weight", (rank, inputs), 1 / math.sqrt(3 * inputs))
            add(module, "lora_B.weight", (outputs, rank), self.b_deviation)
            if self.dora:
                usual = 2 if module == "lm_head" else 1  # the length of a generated weight's row
                add(module, "lora_magnitude_vector", (outputs,), 0.2 * usual, usual)
        for module, tokens in {"embed_tokens": self.tokens, "lm_head": self.head_tokens}.items():
            if tokens:
                name = "token_adapter.trainable_tokens_delta"
                add(module, name, (len(tokens), hidden), 2 / math.sqrt(hidden))
        return tensors

    def _target_modules(self, config: Config) -> str | tuple[str, ...]:
        found = dict.fromkeys(module.rpartition(".")[2] for module in self._modules(config))
        targets = self.targets or tuple(found)
        if "text_config" in config and targets:
            # The other towers have modules of the same names, which a list would adapt too.
            return rf".*language_model.*\.({'|'.join(targets)})" + "|lm_head" * self.head
        if experts.sparse_layers(text_config(config)):
            # Without its parent, PEFT may take the name of an MLP's module for the experts' too.
            targets = tuple(
                dict.fromkeys(".".join(m.split(".")[-2:]) for m in self._modules(config))
            )
        return (*targets, "lm_head") if self.head else targets

    def write(self, folder: Path, config: Config) -> Path:
        """Writes an adapter for the model of `config`, and returns `folder`."""
        folder.mkdir(parents=True)
        settings: Config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": self._target_modules(config),
            "use_rslora": self.rslora,
            **({"layers_to_transform": self.layers} if self.layers else {}),
        }
        if self.stacks:
            settings["target_parameters"] = [f"experts.{stack}" for stack in self.stacks]
        if self.dora:
            settings["use_dora"] = True
        if self.head_tokens:
            settings["trainable_token_indices"] = {
                "embed_tokens": self.tokens,
                "lm_head": self.head_tokens,
            }
        elif self.tokens:
            settings["trainable_token_indices"] = self.tokens
        (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2))
        save_tensors(folder / WEIGHTS_FILE, self.generate_tensors(config))
        return folder


def read_tensors(folder: Path) -> Tensors:
    """Without the copies of the base's embedding and head that PEFT may have saved."""
    tensors = load_file(folder / WEIGHTS_FILE)
    return {name: tensors[name] for name in tensors if not name.endswith("base_layer.weight")}
