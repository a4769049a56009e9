"""Text models inside multimodal checkpoints: their exports and their adapters.

tests/compare/layouts.py loads the same in transformers and PEFT.
"""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors

from support import adapters, tokenizer
from support.adapters import Adapter
from support.checkpoints import (
    Checkpoint,
    generate_weights,
    linear_shapes,
    save_stored,
    save_tensors,
    tiny_config,
)
from support.errors import error_line
from support.multimodal import multimodal
from support.quantized import Fp8, Nf4, Stored

BORROWING = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
CONFIGS = {
    "qwen3_5": multimodal(tiny_config("qwen3_5")),
    "gemma3": multimodal(tiny_config("gemma3")),
    "gemma4": multimodal(tiny_config("gemma4", **BORROWING)),
    "gemma4_unified": multimodal(tiny_config("gemma4_unified")),
    "mistral3": multimodal(tiny_config("ministral3", tie_word_embeddings=False)),
}
GEMMA = CONFIGS["gemma3"]
TOWER_MODULE = "model.vision_tower.encoder.layers.0.self_attn.q_proj"
MODELS = Path(__file__).resolve().parents[3] / "shared/models"


def read_stored(folder):
    """Each tensor's type, shape and bytes."""
    files = folder.glob("*.safetensors")
    return {n: dict(t) for file in files for n, t in safetensors.deserialize(file.read_bytes())}


def read_json(path):
    return json.loads(path.read_text())


# ---- Exports ----


@pytest.mark.parametrize("command", ["merge", "quantize"])
@pytest.mark.parametrize("family", CONFIGS)
def test_export_changes_only_the_text_models_modules(nibble, tmp_path, family, command):
    config, out = CONFIGS[family], tmp_path / "out"
    base = Checkpoint(config, file_count=2).write(tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"size": 896}')
    adapter = {"adapter": Adapter().write(tmp_path / "adapter", config)}
    nibble.run(command, model=base, output=out, **(adapter if command == "merge" else {}))

    before, after = read_stored(base), read_stored(out)
    modules = {f"{module}.weight" for module in linear_shapes(config)}
    assert {name for name in before if before[name] != after[name]} == modules
    assert all(
        name.partition(".weight.")[0] + ".weight" in modules for name in after.keys() - before
    )
    written = read_json(out / "config.json")
    assert {key: written[key] for key in config} == config
    assert (out / "preprocessor_config.json").read_text() == '{"size": 896}'


def test_merged_model_keeps_the_end_token_of_its_text_config(nibble, tmp_path):
    config, out = multimodal(tiny_config("qwen3_5", eos_token_id=7)), tmp_path / "out"
    base = Checkpoint(config).write(tmp_path / "base")
    nibble.run("merge", model=base, adapter=Adapter().write(tmp_path / "a", config), output=out)
    for file in ("config.json", "generation_config.json"):
        assert read_json(out / file)["eos_token_id"] == [7, tokenizer.END_TOKEN]


def test_quantized_model_lists_its_towers_as_skipped(nibble, tmp_path):
    base, out = Checkpoint(GEMMA).write(tmp_path / "base"), tmp_path / "out"
    nibble.run("quantize", model=base, output=out)
    skipped = read_json(out / "config.json")["quantization_config"]["llm_int8_skip_modules"]
    assert {"lm_head", "model.vision_tower", "model.multi_modal_projector"} <= set(skipped)


@pytest.mark.parametrize(
    "quantization", [Nf4(double=False), Fp8(scaling="tensor")], ids=["nf4", "fp8"]
)
def test_merge_dequantizes_a_quantized_tower(nibble, tmp_path, quantization):
    config, out = CONFIGS["qwen3_5"], tmp_path / "out"
    base = Checkpoint(config, file_count=2, quantization=quantization).write(tmp_path / "base")
    signs = np.where(np.arange(3 * 64).reshape(3, 64) % 5, 1.75, -1.75).astype(np.float32)
    extra = quantization.quantize("mtp.extra", signs)
    extra["mtp.extra.weight_too"] = Stored.of(signs[:0], "float32")
    save_stored(base / "extra.safetensors", extra)
    index = read_json(base / "model.safetensors.index.json")
    index["weight_map"] |= dict.fromkeys(extra, "extra.safetensors")
    (base / "model.safetensors.index.json").write_text(json.dumps(index))

    nibble.run("merge", model=base, adapter=Adapter().write(tmp_path / "a", config), output=out)
    merged = read_stored(out)
    assert merged.keys() == {*generate_weights(config), "mtp.extra.weight", "mtp.extra.weight_too"}
    assert merged["mtp.extra.weight"]["data"] == Stored.of(signs, "bfloat16").bits.tobytes()
    assert "quantization_config" not in read_json(out / "config.json")


def test_exported_phi_names_no_code_that_it_lacks(nibble, tmp_path):
    code = {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "modeling.Model"}
    base = Checkpoint(tiny_config("phi3", auto_map=code)).write(tmp_path / "base")
    nibble.run("quantize", model=base, output=tmp_path / "out")
    assert not read_json(tmp_path / "out/config.json").get("auto_map")


# ---- Adapters ----


def write_adapter(folder, prefix="model.language_model.", extra=None, **settings):
    Adapter().write(folder, GEMMA)
    tensors = {
        name.replace("model.language_model.", prefix): values
        for name, values in adapters.read_tensors(folder).items()
    }
    save_tensors(folder / adapters.WEIGHTS_FILE, tensors | (extra or {}))
    file = folder / adapters.CONFIG_FILE
    file.write_text(json.dumps(read_json(file) | settings))
    return folder


def tower_pair(b_value):
    return {
        f"base_model.model.{TOWER_MODULE}.lora_A.weight": np.ones((4, 16), np.float32),
        f"base_model.model.{TOWER_MODULE}.lora_B.weight": np.eye(16, 4, -12, np.float32) * b_value,
    }


@pytest.fixture
def gemma(tmp_path):
    return Checkpoint(GEMMA).write(tmp_path / "gemma")


@pytest.mark.parametrize(
    "variant",
    [
        {"prefix": "model.", "target_modules": adapters.ALL_LINEAR},
        {"prefix": "model.", "target_modules": r"model\.layers\..*_proj"},
        {"prefix": "language_model.model.", "target_modules": r"language_model\.model\..*_proj"},
        {"target_modules": r"(?:.*?(?:language|text).*?(?:self_attn|mlp).*?(?:_proj).*?)"},
        {"extra": tower_pair(0), "target_modules": adapters.ALL_LINEAR},
    ],
    ids=["text-class", "text-class-pattern", "older-class", "pattern", "untrained-tower"],
)
def test_adapter_of_any_class_gives_the_same_model(nibble, gemma, tmp_path, variant):
    for name, options in {"usual": {}, "other": variant}.items():
        adapter = write_adapter(tmp_path / name, **options)
        nibble.run("merge", model=gemma, adapter=adapter, output=tmp_path / f"{name}-merged")
    assert read_stored(tmp_path / "usual-merged") == read_stored(tmp_path / "other-merged")


def test_adapter_with_a_trained_tower_is_refused(nibble, gemma, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", extra=tower_pair(1e-9))
    result = nibble.run("merge", model=gemma, adapter=adapter, output=tmp_path / "out", status=1)
    assert f"trained values in base_model.model.{TOWER_MODULE}.lora_B" in error_line(result)


@pytest.mark.parametrize("layers", [None, (1,)], ids=["all", "one-layer"])
def test_written_targets_choose_the_adapted_modules_and_no_tower(nibble, data, tmp_path, layers):
    config = CONFIGS["gemma4"]
    base = Checkpoint(config).write(tmp_path / "base")
    start = Adapter(layers=layers).write(tmp_path / "start", config)
    out = nibble.train(model=base, data=data, init_adapter=start, max_steps=1).folder

    assert adapters.read_tensors(out).keys() == adapters.read_tensors(start).keys()
    adapted = {
        n.removeprefix("base_model.model.").split(".lora_")[0] for n in adapters.read_tensors(out)
    }
    pattern = read_json(out / adapters.CONFIG_FILE)["target_modules"]
    candidates = [*linear_shapes(config), TOWER_MODULE, "lm_head"]
    assert {module for module in candidates if re.fullmatch(pattern, module)} == adapted
    nibble.run("merge", model=base, adapter=out, output=tmp_path / "merged")


def test_part_of_a_fused_module_is_explained(nibble, data, tmp_path):
    base = Checkpoint(tiny_config("phi3")).write(tmp_path / "base")
    job = {"model": base, "data": data, "output": tmp_path / "out", "target_modules": "q_proj"}
    assert "q_proj only as part of qkv_proj" in error_line(nibble.run("train", status=1, **job))


# ---- Published models ----


@pytest.mark.skipif(not MODELS.is_dir(), reason=f"{MODELS} is absent")
def test_plan_takes_every_published_dense_model(nibble):
    recorded = Path(__file__).parents[1] / "unit/model/expected/parameter_counts.json"
    folders = [MODELS / name for name in read_json(recorded) if (MODELS / name).is_dir()]
    assert folders
    for folder in folders:
        result = nibble.run("plan", model=folder, device_memory="80GiB", json=True)
        assert "replicated" in json.loads(result.stdout)["fits"], folder.name
