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
        for module, (rank, outputs, inputs) in self._sizes(config).items():
            halves = {
                "A": ((rank, inputs), 1 / math.sqrt(3 * inputs)),
                "B": ((outputs, rank), self.b_deviation),
            }
            for half, (shape, deviation) in halves.items():
                name = f"{module}.lora_{half}.weight"
                values = draws.bell(f"base_model.model.model.{name}", shape, deviation)
                tensors[f"base_model.model.{prefix}{name}"] = values
        return tensors

    def _target_modules(self, config: Config) -> str | tuple[str, ...]:
        found = dict.fromkeys(module.rpartition(".")[2] for module in self._modules(config))
        targets = self.targets or tuple(found)
        if "text_config" in config and targets:
            # The other towers have modules of the same names, which a list would adapt too.
            return rf".*language_model.*\.({'|'.join(targets)})"
        if experts.sparse_layers(text_config(config)):
            # Without its parent, PEFT may take the name of an MLP's module for the experts' too.
            return tuple(dict.fromkeys(".".join(m.split(".")[-2:]) for m in self._modules(config)))
        return targets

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
        (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2))
        save_tensors(folder / WEIGHTS_FILE, self.generate_tensors(config))
        return folder


def read_tensors(folder: Path) -> Tensors:
    return load_file(folder / WEIGHTS_FILE)
