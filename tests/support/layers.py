"""The tensors that each family's layers have, named and shaped as in transformers."""

from typing import Any

Config = dict[str, Any]
Shapes = dict[str, tuple[int, int]]  # of linear modules, as (outputs, inputs)

GEMMA_4 = ("gemma4", "gemma4_unified")
GEMMAS = ("gemma3", *GEMMA_4)


def text_config(config: Config) -> Config:
    text: Config = config.get("text_config", config)
    return text


def family_of(config: Config) -> str:
    """That of the text model."""
    return str(text_config(config)["model_type"]).removesuffix("_text")


def head_size(config: Config) -> int:
    text = text_config(config)
    return int(text.get("head_dim", text["hidden_size"] // text["num_attention_heads"]))


def layer_input_size(text: Config) -> int:
    """The width of each layer's own embedding of a token, or 0."""
    return int(text["hidden_size_per_layer_input"]) if family_of(text) == "gemma4" else 0


def has_delta_rule(text: Config, layer: int) -> bool:
    if family_of(text) != "qwen3_5":
        return False
    if "layer_types" in text:
        return bool(text["layer_types"][layer] == "linear_attention")
    return bool((layer + 1) % text.get("full_attention_interval", 4))


def borrows_keys(text: Config, layer: int) -> bool:
    return bool(layer >= text["num_hidden_layers"] - text.get("num_kv_shared_layers", 0))


def _has_global_heads(text: Config, layer: int) -> bool:
    if family_of(text) not in GEMMA_4:
        return False
    is_last = layer == text["num_hidden_layers"] - 1
    return bool(is_last or text["layer_types"][layer] == "full_attention")


def layer_head_size(text: Config, layer: int) -> int:
    return int(text["global_head_dim"]) if _has_global_heads(text, layer) else head_size(text)


def key_and_value_shapes(text: Config, layer: int) -> Shapes:
    """As if the layer borrowed none."""
    head_count, modules = text["num_key_value_heads"], ["k_proj", "v_proj"]
    if _has_global_heads(text, layer) and text.get("attention_k_eq_v"):
        head_count, modules = text.get("num_global_key_value_heads") or head_count, ["k_proj"]
    shape = (head_count * layer_head_size(text, layer), text["hidden_size"])
    return {f"self_attn.{module}": shape for module in modules}


def _attention_shapes(text: Config, layer: int) -> Shapes:
    hidden = text["hidden_size"]
    queries = text["num_attention_heads"] * layer_head_size(text, layer)
    others = {} if borrows_keys(text, layer) else key_and_value_shapes(text, layer)
    if family_of(text) == "phi3":
        inputs = {"self_attn.qkv_proj": (queries + sum(n for n, _ in others.values()), hidden)}
    else:
        gates = queries if family_of(text) == "qwen3_5" else 0
        inputs = {"self_attn.q_proj": (queries + gates, hidden), **others}
    return {**inputs, "self_attn.o_proj": (hidden, queries)}


def _delta_rule_shapes(text: Config) -> Shapes:
    hidden, head_count = text["hidden_size"], text["linear_num_value_heads"]
    keys = text["linear_num_key_heads"] * text["linear_key_head_dim"]
    values = head_count * text["linear_value_head_dim"]
    return {
        "linear_attn.in_proj_qkv": (2 * keys + values, hidden),
        "linear_attn.in_proj_z": (values, hidden),
        "linear_attn.in_proj_b": (head_count, hidden),
        "linear_attn.in_proj_a": (head_count, hidden),
        "linear_attn.out_proj": (hidden, values),
    }


def _mlp_shapes(text: Config, layer: int) -> Shapes:
    hidden, inner = text["hidden_size"], text["intermediate_size"]
    if text.get("use_double_wide_mlp") and borrows_keys(text, layer):
        inner *= 2
    if family_of(text) == "phi3":
        inputs = {"mlp.gate_up_proj": (2 * inner, hidden)}
    else:
        inputs = {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    return {**inputs, "mlp.down_proj": (hidden, inner)}


def linear_shapes(text: Config) -> Shapes:
    """Every linear module but the head, named within the text model."""
    hidden, layer_count = text["hidden_size"], text["num_hidden_layers"]
    own_input = layer_input_size(text)
    shapes: Shapes = {}
    for layer in range(layer_count):
        is_delta = has_delta_rule(text, layer)
        modules = _delta_rule_shapes(text) if is_delta else _attention_shapes(text, layer)
        modules |= _mlp_shapes(text, layer)
        if own_input:
            modules["per_layer_input_gate"] = (own_input, hidden)
            modules["per_layer_projection"] = (hidden, own_input)
        shapes |= {f"layers.{layer}.{module}": shape for module, shape in modules.items()}
    if own_input:
        shapes["per_layer_model_projection"] = (layer_count * own_input, hidden)
    return shapes


def norm_sizes(text: Config, layer: int) -> dict[str, int]:
    """Those that have a weight, named within the layer."""
    family, hidden = family_of(text), text["hidden_size"]
    sizes = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if has_delta_rule(text, layer):
        sizes["linear_attn.norm"] = text["linear_value_head_dim"]
    elif family in ("qwen3", "qwen3_5", *GEMMAS):
        sizes["self_attn.q_norm"] = layer_head_size(text, layer)
        if not borrows_keys(text, layer):
            sizes["self_attn.k_norm"] = layer_head_size(text, layer)
    if family in GEMMAS:
        sizes |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
    if layer_input_size(text):
        sizes["post_per_layer_input_norm"] = hidden
    return sizes
