"""`make compare`: passes mixtures of experts and their adapters between nibble and transformers.

transformers makes and saves the models, so their tensors have its names and its order. Each check
gives two losses of one model. It runs alone too, for all families or the named ones:

PYTHONPATH=tests .venv/peer/bin/python -m compare.expert_layouts [FAMILY...]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from compare import layouts
from compare.mathematics import live, outcome, peer
from support import tokenizer
from support.checkpoints import GEMMA_EXPERTS, Config, tiny_config
from support.data import read_rows, token_rows, write_rows
from support.multimodal import multimodal
from support.program import Nibble

TOLERANCE = outcome.TOLERANCES["eval_loss"]
ROUNDED_TOLERANCE = outcome.BF16_TOLERANCES["eval_loss"]  # a merge rounds its sums to 16 bits
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
CONFIGS = {
    "qwen3_moe": tiny_config("qwen3_moe", mlp_only_layers=[1], num_hidden_layers=3),
    "qwen3_5_moe": multimodal(tiny_config("qwen3_5_moe")),
    "mixtral": tiny_config("mixtral"),
    "granitemoe": tiny_config("granitemoe", residual_multiplier=0.5),
    "gpt_oss": tiny_config("gpt_oss", intermediate_size=96),
    "gemma4": multimodal(tiny_config("gemma4", **GEMMA_EXPERTS)),
}


def make_model(config: Config) -> Any:
    """With values that bf16 holds, large enough for every tensor to have a say."""
    auto = transformers.AutoModelForCausalLM
    if "text_config" in config:
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(transformers.AutoConfig.for_model(**config))
    for parameter in model.parameters():
        parameter.data = (parameter + 0.1 * torch.randn_like(parameter)).bfloat16().float()
    return model


def read_weights(folder: Path) -> dict[str, Any]:
    return load_file(folder / "model.safetensors")


def shapes(folder: Path) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in read_weights(folder).items()}


def edit_config(folder: Path, **changes: Any) -> None:
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_mxfp4_experts(base: Path, folder: Path) -> Path:
    """A copy with random codes and exponents in the place of each stack."""
    shutil.copytree(base, folder)
    weights = read_weights(base)
    for name in [name for name in weights if name.endswith(tuple(STACKS))]:
        count, inputs, outputs = weights.pop(name).shape
        grid = (count, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(120, 124, grid, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder


class Checks:
    """Collects each error, with its tolerance."""

    def __init__(self, nibble: Nibble, folder: Path) -> None:
        folder.mkdir()
        self.nibble, self.folder = nibble, folder
        self.data = write_rows(folder / "rows.jsonl", token_rows(4))
        self.errors: dict[str, tuple[float, float]] = {}

    def check(self, name: str, theirs: Any, tolerance: float = TOLERANCE, **options: Any) -> None:
        ours = self.nibble.evaluate(data=self.data, device="cpu", quant="none", **options)["loss"]
        loss, _ = peer.evaluate_rows(theirs, read_rows(self.data))
        self.errors[name] = outcome.worst_relative_error([(ours, loss)]), tolerance

    def save(self, model: Any, name: str, **options: Any) -> Path:
        model.save_pretrained(self.folder / name, **options)
        tokenizer.write(self.folder / name)
        return self.folder / name

    def train(self, base: Path, targets: str) -> Path:
        """One step so large that B has a say."""
        return self.nibble.train(
            self.folder / f"{base.name} with {targets}",
            model=base,
            data=self.data,
            device="cpu",
            quant="none",
            target_modules=targets,
            lora_r=2,
            learning_rate=0.03,
            warmup_steps=0,
            max_steps=1,
        ).folder

    def merge(self, base: Path, adapter: Path) -> Path:
        merged = self.folder / f"merged {base.name} and {adapter.name}"
        self.nibble.run("merge", model=base, adapter=adapter, output=merged, quant="none")
        theirs = layouts.load(merged)
        self.check(merged.name, theirs, model=merged)
        self.check(f"{merged.name}, apart", theirs, ROUNDED_TOLERANCE, model=base, adapter=adapter)
        return merged


def compare_adapters(checks: Checks, base: Path) -> Path:
    """Returns the one that PEFT made."""
    for targets in ("all-linear", "experts,all-linear", "experts.gate_up_proj"):
        ours = checks.train(base, targets)
        theirs = layouts.with_adapter(layouts.load(base), ours)
        checks.check(f"our adapter on {targets}", theirs, model=base, adapter=ours)
    queries = r"model\.(language_model\.)?layers.*\.q_proj"
    options = peft.LoraConfig(r=2, target_modules=queries, target_parameters=STACKS)
    model = peft.get_peft_model(layouts.load(base), options)
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapter = checks.folder / "theirs"
    model.save_pretrained(adapter)
    checks.check("their adapter", model, model=base, adapter=adapter)
    return adapter


def compare_nf4(checks: Checks, base: Path) -> None:
    """transformers leaves the experts in 16 bits, which nibble does only if they are named."""

    def name_experts(folder: Path) -> None:
        options = json.loads((folder / "config.json").read_text())["quantization_config"]
        options["llm_int8_skip_modules"] = [
            *(options.get("llm_int8_skip_modules") or []),
            "experts",
        ]
        edit_config(folder, quantization_config=options)

    checks.nibble.run("quantize", model=base, output=checks.folder / "quantized")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    checks.save(layouts.load(base, quantization_config=nf4), "their NF4")
    for name in ("quantized", "their NF4"):
        theirs = layouts.load(checks.folder / name)
        name_experts(checks.folder / name)
        checks.check(name, theirs, model=checks.folder / name)


def compare(checks: Checks, config: Config) -> None:
    model = make_model(config)
    base = checks.save(model, "published")
    fused = checks.save(model, "fused", save_original_format=False)
    adapter = compare_adapters(checks, base)
    for folder in (base, fused):
        checks.check(folder.name, model, model=folder)
        assert shapes(checks.merge(folder, adapter)) == shapes(folder)
    compare_nf4(checks, base)
    if config["model_type"] == "gpt_oss":
        mxfp4 = with_mxfp4_experts(base, checks.folder / "MXFP4")
        checks.check("MXFP4", layouts.load(mxfp4), model=mxfp4)
        assert shapes(checks.merge(mxfp4, adapter)) == shapes(base)
        assert shapes(checks.merge(mxfp4, checks.train(mxfp4, "all-linear"))) == shapes(mxfp4)


def main(families: list[str]) -> None:
    failures = []
    with tempfile.TemporaryDirectory() as path, Nibble(Path(path), live.TIME_LIMIT_S) as nibble:
        for family in families:
            torch.manual_seed(0)
            checks = Checks(nibble, Path(path) / family)
            compare(checks, CONFIGS[family])
            for name, (error, tolerance) in checks.errors.items():
                print(family.ljust(12), name.ljust(52), live.show(error), flush=True)
                if not error <= tolerance:
                    failures.append(f"{name} of {family}")
    if failures:
        sys.exit("Past the tolerance: " + ", ".join(failures))


if __name__ == "__main__":
    main(sys.argv[1:] or list(CONFIGS))
