"""Records what transformers and PEFT do, for the unit suites of lib/model.

It rewrites tests/unit/model/expected, but for the file of record_nf4.py:

PYTHONPATH=tests .venv/peer/bin/python -m compare.record_model
"""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.ministral3.modeling_ministral3 import get_llama_4_attn_scale

from compare.mathematics import fp8

ROOT = Path(__file__).resolve().parents[2]
EXPECTED = ROOT / "tests/unit/model/expected"
PUBLISHED_CONFIGS = ROOT.parent / "shared/text/configs"
PUBLISHED_MODELS = ROOT.parent / "shared/models"

Json = dict[str, Any]

# The twins of TINY_CONFIG and sample_bits in tests/unit/model/fixtures.c.
TINY_CONFIG = {
    "model_type": "llama",
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SAMPLE_FORMATS = {  # the type, then the bits that are random and the bits that are set
    "F32": (torch.float32, 0x83FFFFFF, 0x3C000000),
    "BF16": (torch.bfloat16, 0x83FF, 0x3C00),
    "F16": (torch.float16, 0xBFFF, 0),
}


def mix(key: int, value: int) -> int:
    z = (key + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def sample(name: str, dtype: str, rows: int, cols: int) -> Any:
    torch_type, random_bits, set_bits = SAMPLE_FORMATS[dtype]
    key = 0
    for byte in name.encode():
        key = mix(key, byte)
    bits = [mix(key, i) & random_bits | set_bits for i in range(rows * cols)]
    array = np.array(bits, dtype=f"u{torch_type.itemsize}")
    return torch.from_numpy(array).view(torch_type).reshape(rows, cols)


def digest(tensor: Any) -> str:
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()


def write_cases(name: str, cases: Json) -> None:
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(case)}" for key, case in cases.items())
    (EXPECTED / name).write_text(f"{{\n{lines}\n}}\n")


def fp8_case(dtype: str, rows: int, cols: int, zero_count: int = 0) -> Json:
    weight = sample("model.layers.0.mlp.up_proj.weight", dtype, rows, cols)
    weight.view(-1)[:zero_count] = 0
    codes, scales = fp8.quantize(weight)
    return {
        "dtype": dtype,
        "rows": rows,
        "cols": cols,
        "zero_count": zero_count,
        "codes": digest(codes.view(torch.uint8)),
        "scales": digest(scales),
        "decoded": digest(fp8.dequantize(codes, scales, fp8.OWN_BLOCK)),
    }


def record_fp8() -> None:
    cases = {
        "short_edges": fp8_case("F32", 301, 250),
        "zero_block": fp8_case("BF16", 130, 64, zero_count=128 * 64),
        "several_pieces_a_band": fp8_case("F16", 129, 700),
    }
    every_bf16 = torch.arange(0x4400, dtype=torch.int16).view(torch.bfloat16).float()
    encoded = torch.cat([every_bf16, -every_bf16]).clamp(-448, 448).to(torch.float8_e4m3fn)
    write_cases("fp8.json", {**cases, "every_bf16_below_512": digest(encoded.view(torch.uint8))})


def load_whole_config(config: Json) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return AutoConfig.from_pretrained(folder)


def load_config(overrides: Json) -> Any:
    return load_whole_config(TINY_CONFIG | overrides)


def without_weights(config: Any) -> Any:
    auto = AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM
    with torch.device("meta"):
        return auto.from_config(config)


def text_tensors(model: Any) -> dict[str, Any]:
    """By the names that a text model has on its own."""
    tensors = {f"model.{name}": t for name, t in model.get_decoder().state_dict().items()}
    return tensors | {"lm_head.weight": model.lm_head.weight}


def describe_attention(config: Any, layers: Any, index: int) -> list[float]:
    """Its head size, key heads, window, lender (or -1) and scale. Empty for another mixer."""
    attention = getattr(layers[index], "self_attn", None)
    if attention is None:
        return []
    has_one_window = config.model_type in ("mistral", "ministral3", "phi3")
    window = getattr(config if has_one_window else attention, "sliding_window", None) or 0
    lenders = [
        number
        for number, layer in enumerate(layers)
        if getattr(attention, "is_kv_shared_layer", False)
        and layer.self_attn.store_full_length_kv
        and layer.self_attn.layer_type == attention.layer_type
    ]
    kv_head_count = config.num_attention_heads // attention.num_key_value_groups
    return [attention.head_dim, kv_head_count, window, max(lenders, default=-1), attention.scaling]


def describe_model(whole: Any) -> Json:
    model = without_weights(whole)
    config, layers = whole.get_text_config(), model.get_decoder().layers
    tensors = {name: list(tensor.shape) for name, tensor in text_tensors(model).items()}
    # Layers that are alike need to be listed only once.
    first_alike: dict[str, int] = {}
    for index, layer in enumerate(layers):
        first_alike.setdefault(repr([(n, t.shape) for n, t in layer.state_dict().items()]), index)
    listed = tuple(f"model.layers.{index}." for index in first_alike.values())
    end_tokens = getattr(whole, "eos_token_id", None) or config.eos_token_id or []
    return {
        "max_positions": config.max_position_embeddings,
        "norm_eps": config.rms_norm_eps,
        "tied": whole.tie_word_embeddings,
        "end_tokens": end_tokens if isinstance(end_tokens, list) else [end_tokens],
        "attention": [describe_attention(config, layers, i) for i in range(len(layers))],
        "tensor_count": len(tensors),
        "tensors": {
            name: shape
            for name, shape in tensors.items()
            if ".layers." not in name or name.startswith(listed)
        },
    }


def config_case(**overrides: Any) -> Json:
    return {"overrides": overrides, **describe_model(load_config(overrides))}


def whole_case(**config: Any) -> Json:
    """Without the sizes of TINY_CONFIG, so that the family's defaults show."""
    return {"config": config, **describe_model(load_whole_config(config))}


def newer_config_cases() -> Json:
    families = ["mistral", "ministral3", "phi3", "qwen3_5_text", "gemma3_text", "gemma4_text"]
    cases = {
        f"{family}_defaults": whole_case(model_type=family)
        for family in (*families, "gemma4_unified_text")
    }
    tiny = {key: size for key, size in TINY_CONFIG.items() if key != "model_type"}
    tiny |= {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": None}
    sliding, full = "sliding_attention", "full_attention"
    gemma4 = tiny | {"num_hidden_layers": 7, "layer_types": [sliding, full] * 3 + [sliding]}
    gemma4 |= {"global_head_dim": 16, "num_global_key_value_heads": 1}
    saved_again = load_whole_config(
        gemma4 | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True}
    )
    return cases | {
        "phi3_window": config_case(model_type="phi3", sliding_window=5, eos_token_id=3, **tiny),
        "qwen3_5_interval": whole_case(
            model_type="qwen3_5",
            text_config=tiny | {"full_attention_interval": 2, "attention_bias": True},
        ),
        "qwen3_5_layer_types": whole_case(
            model_type="qwen3_5",
            tie_word_embeddings=True,
            text_config=tiny | {"layer_types": [full, "linear_attention"], "eos_token_id": 4},
        ),
        "gemma3_pattern": whole_case(
            model_type="gemma3",
            eos_token_id=[1, 9],
            text_config=tiny | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 168},
        ),
        "gemma3_untied": whole_case(
            model_type="gemma3", tie_word_embeddings=False, text_config=tiny
        ),
        "gemma4_borrowers": whole_case(
            model_type="gemma4",
            text_config=gemma4
            | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "attention_bias": True}
            | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 20},
        ),
        "gemma4_unified_global_heads": whole_case(
            model_type="gemma4_unified", text_config=gemma4 | {"attention_k_eq_v": True}
        ),
        "gemma4_unified_text_per_layer_config": whole_case(
            **json.loads(saved_again.to_json_string())
        ),
        "mistral3_ministral3": whole_case(
            model_type="mistral3",
            tie_word_embeddings=False,
            text_config=tiny | {"model_type": "ministral3", "sliding_window": 7},
        ),
    }


def record_configs() -> None:
    wide = {"hidden_size": 128, "num_attention_heads": 64}
    qwen2 = {"model_type": "qwen2", "num_key_value_heads": 1}
    sliding = {"use_sliding_window": True, "sliding_window": 4}
    cases = {
        "llama": config_case(**wide, sliding_window=4),
        "mistral": config_case(**wide, model_type="mistral", attention_bias=True, mlp_bias=True),
        "qwen2": config_case(**wide, model_type="qwen2", sliding_window=4, max_window_layers=0),
        "qwen3": config_case(**wide, model_type="qwen3"),
        "smollm3": config_case(
            **wide, **sliding, model_type="smollm3", vocab_size=128256, num_hidden_layers=5
        ),
        "granite": config_case(**wide, model_type="granite"),
        "llama_options": config_case(
            attention_bias=True,
            mlp_bias=True,
            head_dim=12,
            num_key_value_heads=1,
            rms_norm_eps=1e-5,
            tie_word_embeddings=True,
            eos_token_id=[7, 3],
        ),
        "mistral_nulls": config_case(
            model_type="mistral", sliding_window=None, num_key_value_heads=2, head_dim=None
        ),
        "qwen2_default_windows": config_case(
            **qwen2, use_sliding_window=True, num_hidden_layers=30
        ),
        "qwen2_later_layers": config_case(**qwen2, **sliding, max_window_layers=1),
        "qwen3_layer_types": config_case(
            **sliding,
            model_type="qwen3",
            num_key_value_heads=None,
            attention_bias=True,
            layer_types=["sliding_attention", "full_attention"],
        ),
    }
    write_cases("configs.json", cases | newer_config_cases())


def rope_case(position: int = 30_000, layer: int = 0, **overrides: Any) -> Json:
    """A row of nb_rope_table: the last of an example. One ulp of a frequency shows that far out."""
    overrides = {"head_dim": 16, **overrides}
    config = load_config(overrides)
    rotary = type(without_weights(config).model.rotary_emb)(config)
    layer_type = [config.layer_types[layer]] if "gemma" in config.model_type else []
    cosines, sines = rotary(torch.zeros(1), torch.tensor([[position]]), *layer_type)
    row = torch.cat([cosines.flatten().chunk(2)[0], sines.flatten().chunk(2)[0]])
    query_scale = 1.0
    if config.model_type == "ministral3":
        stated = config.rope_parameters
        query_scale = get_llama_4_attn_scale(
            torch.tensor([[position]]),
            stated["llama_4_scaling_beta"],
            stated["original_max_position_embeddings"],
        ).item()
    return {
        "overrides": overrides,
        "position": position,
        "layer": layer,
        "query_scale": query_scale,
        "row": [round(x, 9) for x in row.tolist()],
    }


def newer_rope_cases() -> Json:
    heads: Json = {"num_key_value_heads": 2, "pad_token_id": None}
    factors = {"short_factor": [1, 1.1, 1.3, 2, 2.5, 3], "long_factor": [1.1, 2, 5, 9, 30, 60.5]}
    phi: Json = heads | {"model_type": "phi3", "hidden_size": 32, "partial_rotary_factor": 0.75}
    phi |= {"max_position_embeddings": 131072, "rope_scaling": {"type": "su"} | factors}
    phi_options = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 9}
    other_phi: Json = phi | {"rope_scaling": phi_options | factors}
    gemma3: Json = heads | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
    old_gemma3: Json = gemma3 | {"rope_theta": 5e5, "rope_local_base_freq": 2e4}
    old_gemma3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    by_type = {"sliding_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 3e4}}
    gemma4: Json = heads | {"model_type": "gemma4_unified_text", "global_head_dim": 32}
    yarn = {"rope_type": "yarn", "factor": 3.0, "mscale": 0.7}
    return {
        "yarn_mscale_alone": rope_case(rope_parameters=yarn),
        "yarn_mscales": rope_case(rope_parameters=yarn | {"mscale_all_dim": 1.3}),
        "ministral3": rope_case(40_000, model_type="ministral3", **heads),
        "longrope_last_short": rope_case(4095, **phi),
        "longrope_first_long": rope_case(4096, **phi),
        "longrope_options": rope_case(100, **other_phi),
        "qwen3_5": rope_case(
            layer=1, model_type="qwen3_5_text", full_attention_interval=2, **heads
        ),
        "gemma3_sliding": rope_case(**gemma3),
        "gemma3_full": rope_case(layer=1, **gemma3),
        "gemma3_old_sliding": rope_case(**old_gemma3),
        "gemma3_old_full": rope_case(layer=1, **old_gemma3),
        "gemma3_by_type": rope_case(rope_parameters=by_type, **gemma3),
        "gemma4_sliding": rope_case(**gemma4),
        "gemma4_proportional": rope_case(layer=1, **gemma4),
    }


def record_rope() -> None:
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    yarn = {"rope_type": "yarn", "factor": 3.0}
    original = {"original_max_position_embeddings": 8192}
    cases = {
        "default": rope_case(),
        "theta_at_top": rope_case(rope_theta=500000, rope_scaling=None),
        "theta_in_parameters": rope_case(rope_theta=10.0, rope_parameters={"rope_theta": 500000.0}),
        "linear_type": rope_case(rope_scaling={"type": "linear", "factor": 3.0}),
        "rope_type_beats_type": rope_case(
            rope_scaling={"type": "yarn", "rope_type": "linear", "factor": 3.0}
        ),
        "scaling_beats_parameters": rope_case(
            rope_scaling={"rope_type": "linear", "factor": 3.0}, rope_parameters=yarn
        ),
        "llama3_scaling": rope_case(rope_theta=5e5, rope_scaling=llama3 | original, head_dim=64),
        "llama3_parameters": rope_case(rope_parameters=llama3 | {"rope_theta": 5e5}),
        "yarn": rope_case(rope_theta=1e6, rope_scaling=yarn | original, head_dim=64),
        "yarn_options": rope_case(
            rope_parameters=yarn
            | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.25}
        ),
        "yarn_original_at_top": rope_case(
            rope_scaling=yarn | original, original_max_position_embeddings=256
        ),
    }
    write_cases("rope.json", cases | newer_rope_cases())


def record_adapter() -> None:
    """An adapter whose targets differ by layer, as PEFT saves it."""
    options = LoraConfig(
        r=3,
        lora_alpha=5,
        lora_dropout=0.25,
        use_rslora=True,
        task_type="CAUSAL_LM",
        target_modules=r".*(\.0\.self_attn\.q_proj|\.1\.mlp\.up_proj|down_proj)",
    )
    model = get_peft_model(AutoModelForCausalLM.from_config(load_config({})), options)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = sample(name.replace(".default", ""), "F32", *parameter.shape)
    model.peft_config["default"].base_model_name_or_path = "tiny"  # not a temporary folder's name
    model.save_pretrained(EXPECTED / "adapter", save_embedding_layers=False)
    (EXPECTED / "adapter/README.md").unlink()


def count_values(config: Any) -> int:
    """Of the text model, without its head."""
    return sum(t.numel() for t in without_weights(config).get_decoder().state_dict().values())


def record_published() -> None:
    """The size of each published model that has no experts."""
    cases = {}
    for file in sorted(
        [*PUBLISHED_CONFIGS.glob("*/config.json"), *PUBLISHED_MODELS.glob("*/config.json")]
    ):
        stated = json.loads(file.read_text())
        text = stated.get("text_config", stated)
        if not any(value for key, value in text.items() if key.endswith("_experts")):
            cases[file.parent.name] = count_values(AutoConfig.from_pretrained(file.parent))
    write_cases("parameter_counts.json", cases)


def main() -> None:
    EXPECTED.mkdir(exist_ok=True)
    record_fp8()
    record_configs()
    record_rope()
    record_adapter()
    if PUBLISHED_CONFIGS.is_dir() and PUBLISHED_MODELS.is_dir():
        record_published()


if __name__ == "__main__":
    main()
