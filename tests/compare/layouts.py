"""`make compare`: passes multimodal checkpoints and their adapters between nibble and transformers.

Each check gives two losses of one model. It runs alone too:

PYTHONPATH=tests .venv/peer/bin/python -m compare.layouts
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

from compare.mathematics import live, outcome, peer
from support.adapters import Adapter, read_tensors
from support.checkpoints import Checkpoint, Config, tiny_config
from support.data import read_rows, token_rows, write_rows
from support.multimodal import multimodal
from support.program import Nibble

TOLERANCE = outcome.TOLERANCES["eval_loss"]
BORROWING = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
CONFIGS = {
    "qwen3_5": multimodal(tiny_config("qwen3_5")),
    "gemma3": multimodal(tiny_config("gemma3")),
    "gemma4": multimodal(tiny_config("gemma4", **BORROWING)),
    "gemma4_unified": multimodal(tiny_config("gemma4_unified")),
    "mistral3": multimodal(tiny_config("ministral3", tie_word_embeddings=False)),
}


def named_class(folder: Path) -> Any:
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name)


def load(folder: Path, loader: Any = None, **options: Any) -> Any:
    """On the class that it names, with no more settings than its own, but computing in fp32."""
    model, report = (loader or named_class(folder)).from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    peer.keep_in_fp32(model)
    return model


def with_adapter(model: Any, adapter: Path) -> Any:
    """PEFT passes over stray tensors, and starts a target that has none at zero."""
    is_text_class = not hasattr(model.config, "text_config")
    renaming = {r"^model\.language_model\.": "model."} if is_text_class else None
    model = peft.PeftModel.from_pretrained(model, adapter, key_mapping=renaming)
    loaded = [p for name, p in model.named_parameters() if ".lora_" in name]
    assert len(loaded) == len(read_tensors(adapter)), "the targets are not those of the tensors"
    assert all(p.any() for p in loaded), "a matrix was not loaded"
    return model


def adapted_as_by_text(model: Any) -> Any:
    """With B at zero outside the text model, as training on text leaves it."""
    text_modules = set(model.get_decoder().modules())
    options = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(model, options)
    for module in adapted.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer) and module.base_layer in text_modules:
            torch.nn.init.normal_(module.lora_B["default"].weight, std=0.05)
    return adapted


def compare(nibble: Nibble, config: Config, folder: Path) -> dict[str, float]:
    base = Checkpoint(config).write(folder / "base")
    data = write_rows(folder / "rows.jsonl", token_rows(4))
    errors = {}

    def check(name: str, theirs: Any, **options: Any) -> None:
        ours = nibble.evaluate(data=data, device="cpu", quant="none", **options)["loss"]
        loss, _ = peer.evaluate_rows(theirs, read_rows(data))
        errors[name] = outcome.worst_relative_error([(ours, loss)])

    def save(model: Any, name: str) -> Path:
        model.save_pretrained(folder / name)
        shutil.copy(base / "tokenizer.json", folder / name)
        return folder / name

    loaders = {"its class": named_class(base)}
    if (
        type(transformers.AutoConfig.from_pretrained(base))
        in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        loaders["AutoModelForCausalLM"] = transformers.AutoModelForCausalLM
    start = Adapter().write(folder / "start", config)
    job: Config = {"model": base, "data": data, "device": "cpu", "max_steps": 1}
    ours = nibble.train(folder / "trained", init_adapter=start, **job).folder
    for on, loader in loaders.items():
        model = load(base, loader)
        check(f"saved by {on}", model, model=save(model, f"model of {on}"))
        check(f"our adapter on {on}", with_adapter(model, ours), model=base, adapter=ours)
        model = load(base, loader)
        model.load_adapter(str(ours))
        check(f"load_adapter on {on}", model, model=base, adapter=ours)
        model = adapted_as_by_text(load(base, loader))
        check(f"adapter made on {on}", model, model=base, adapter=save(model, f"adapter of {on}"))

    nibble.run("quantize", model=base, output=folder / "quantized")
    nibble.run("merge", model=base, adapter=start, output=folder / "merged")
    # With nothing to skip, transformers quantizes the towers too, which a merge must undo.
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    their_nf4 = load(base, quantization_config=nf4)
    check("their NF4", their_nf4, model=save(their_nf4, "nf4"))
    nibble.run("merge", model=folder / "nf4", adapter=start, output=folder / "merged NF4")
    for name in ("quantized", "merged", "merged NF4"):
        for on, loader in loaders.items():
            check(f"{name} on {on}", load(folder / name, loader), model=folder / name)
    return errors


def main() -> None:
    failures = []
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as path, Nibble(Path(path), live.TIME_LIMIT_S) as nibble:
        for family in CONFIGS:
            for name, error in compare(nibble, CONFIGS[family], Path(path) / family).items():
                print(family.ljust(16), name.ljust(40), live.show(error), flush=True)
                if not error <= TOLERANCE:
                    failures.append(f"{name} of {family}")
    if failures:
        sys.exit("Past the tolerance: " + ", ".join(failures))


if __name__ == "__main__":
    main()
