"""PEFT adapters: generated ones to start from, and trained ones read back."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from support import draws
from support.checkpoints import Config, linear_shapes, save_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
ALL_LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

Tensors = dict[str, draws.Floats]


@dataclass(frozen=True)
class Adapter:
    rank: int = 4
    alpha: int = 8
    targets: tuple[str, ...] = ALL_LINEAR
    rslora: bool = False
    b_deviation: float = 0.05  # with B at zero, A would get no gradient in the first step

    def generate_tensors(self, config: Config) -> Tensors:
        tensors = {}
        for module, (outputs, inputs) in linear_shapes(config).items():
            if module.endswith(self.targets):
                a, b = (f"base_model.model.{module}.lora_{half}.weight" for half in "AB")
                tensors[a] = draws.bell(a, (self.rank, inputs), 1 / math.sqrt(3 * inputs))
                tensors[b] = draws.bell(b, (outputs, self.rank), self.b_deviation)
        return tensors

    def write(self, folder: Path, config: Config) -> Path:
        """Writes an adapter for the model of `config`, and returns `folder`."""
        folder.mkdir(parents=True)
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": self.targets,
            "use_rslora": self.rslora,
        }
        (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2))
        save_tensors(folder / WEIGHTS_FILE, self.generate_tensors(config))
        return folder


def read_tensors(folder: Path) -> Tensors:
    return load_file(folder / WEIGHTS_FILE)
