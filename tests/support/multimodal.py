"""Multimodal checkpoints as they are published: where the text model is, and what else they hold.

The other parts are tiny but whole, so that transformers misses no tensor.
"""

from dataclasses import dataclass, replace
from typing import Any

from support.layers import Config, family_of

TensorShapes = dict[str, tuple[int, ...]]

# Of the text model's modules in every multimodal class, and so in PEFT's files.
CLASS_PREFIX = "model.language_model."
# The modules of those classes that are no part of the text model.
OTHER_MODULES = tuple(
    f"model.{name}"
    for name in (
        *("visual", "vision_tower", "vision_embedder", "embed_vision", "multi_modal_projector"),
        *("audio_tower", "embed_audio"),
    )
)

WIDTH, INNER, PATCH, POSITIONS = 16, 24, 2, 4
_ENCODER = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "patch_size": PATCH,
}


@dataclass(frozen=True)
class Layout:
    class_name: str
    settings: Config  # beside text_config
    prefix: str  # of the text model's tensors
    head: str
    other_tensors: TensorShapes


def _weights(prefix: str, shapes: TensorShapes, with_biases: bool = False) -> TensorShapes:
    tensors = {f"{prefix}{module}.weight": shape for module, shape in shapes.items()}
    if with_biases:
        tensors |= {f"{prefix}{module}.bias": shape[:1] for module, shape in shapes.items()}
    return tensors


def _gated_block(attention: str, mlp: str, suffix: str = "") -> TensorShapes:
    return {
        **{f"{attention}.{m}_proj{suffix}": (WIDTH, WIDTH) for m in "qkvo"},
        **{f"{mlp}.{m}_proj{suffix}": (INNER, WIDTH) for m in ("gate", "up")},
        f"{mlp}.down_proj{suffix}": (WIDTH, INNER),
    }


def _qwen3_5(hidden: int) -> Layout:
    vision = {
        "depth": 1,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_heads": 2,
        "out_hidden_size": hidden,
        "patch_size": PATCH,
        "num_position_embeddings": POSITIONS,
    }
    modules: TensorShapes = {
        "patch_embed.proj": (WIDTH, 3, 2, PATCH, PATCH),
        **dict.fromkeys(("blocks.0.norm1", "blocks.0.norm2", "merger.norm"), (WIDTH,)),
        "blocks.0.attn.qkv": (3 * WIDTH, WIDTH),
        "blocks.0.attn.proj": (WIDTH, WIDTH),
        "blocks.0.mlp.linear_fc1": (INNER, WIDTH),
        "blocks.0.mlp.linear_fc2": (WIDTH, INNER),
        "merger.linear_fc1": (4 * WIDTH, 4 * WIDTH),
        "merger.linear_fc2": (hidden, 4 * WIDTH),
    }
    # transformers passes over the multi-token predictor, so a part of one will do.
    predictor: TensorShapes = {
        "fc": (hidden, 2 * hidden),
        "layers.0.input_layernorm": (hidden,),
        "layers.0.mlp.up_proj": (INNER, hidden),
        "norm": (hidden,),
    }
    tensors = _weights("model.visual.", modules, with_biases=True) | _weights("mtp.", predictor)
    tensors["model.visual.pos_embed.weight"] = (POSITIONS, WIDTH)
    return Layout("Qwen3_5", {"vision_config": vision}, CLASS_PREFIX, "lm_head", tensors)


def _gemma3(hidden: int) -> Layout:
    vision = {
        **_ENCODER,
        "model_type": "siglip_vision_model",
        "image_size": 2 * PATCH,
        "vision_use_head": False,
    }
    block = "encoder.layers.0"
    modules: TensorShapes = {
        "embeddings.patch_embedding": (WIDTH, 3, PATCH, PATCH),
        **{f"{block}.layer_norm{number}": (WIDTH,) for number in (1, 2)},
        **{f"{block}.self_attn.{m}_proj": (WIDTH, WIDTH) for m in ("q", "k", "v", "out")},
        f"{block}.mlp.fc1": (INNER, WIDTH),
        f"{block}.mlp.fc2": (WIDTH, INNER),
        "post_layernorm": (WIDTH,),
    }
    tensors = {
        **_weights("vision_tower.vision_model.", modules, with_biases=True),
        "vision_tower.vision_model.embeddings.position_embedding.weight": (POSITIONS, WIDTH),
        "multi_modal_projector.mm_input_projection_weight": (WIDTH, hidden),
        "multi_modal_projector.mm_soft_emb_norm.weight": (WIDTH,),
    }
    settings = {"vision_config": vision, "mm_tokens_per_image": POSITIONS}
    return Layout("Gemma3", settings, "language_model.model.", "language_model.lm_head", tensors)


def _gemma4(hidden: int) -> Layout:
    vision = {
        **_ENCODER,
        "num_key_value_heads": 2,
        "head_dim": WIDTH // 2,
        "position_embedding_size": POSITIONS,
    }
    audio = {
        "hidden_size": WIDTH,
        "num_attention_heads": 2,
        "num_hidden_layers": 0,
        "output_proj_dims": INNER,
        "subsampling_conv_channels": [8, 4],
    }
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    block: TensorShapes = {
        **_gated_block("self_attn", "mlp", ".linear"),
        **{f"{place}_layernorm": (WIDTH,) for place in norms},
        **{f"self_attn.{m}_norm": (WIDTH // 2,) for m in "qk"},
    }
    subsampler: TensorShapes = {
        "layer0.conv": (8, 1, 3, 3),
        "layer0.norm": (8,),
        "layer1.conv": (4, 8, 3, 3),
        "layer1.norm": (4,),
        "input_proj_linear": (WIDTH, 8),
    }
    tensors = {
        **_weights("model.vision_tower.encoder.layers.0.", block),
        "model.vision_tower.patch_embedder.input_proj.weight": (WIDTH, 3 * PATCH**2),
        "model.vision_tower.patch_embedder.position_embedding_table": (2, POSITIONS, WIDTH),
        "model.embed_vision.embedding_projection.weight": (hidden, WIDTH),
        **_weights("model.audio_tower.subsample_conv_projection.", subsampler),
        **_weights("model.audio_tower.", {"output_proj": (INNER, WIDTH)}, with_biases=True),
        "model.embed_audio.embedding_projection.weight": (hidden, INNER),
    }
    settings = {"vision_config": vision, "audio_config": audio}
    return Layout("Gemma4", settings, CLASS_PREFIX, "lm_head", tensors)


def _gemma4_unified(hidden: int) -> Layout:
    vision = {
        "mm_embed_dim": WIDTH,
        "mm_posemb_size": POSITIONS,
        "output_proj_dims": WIDTH,
        "patch_size": PATCH,
        "pooling_kernel_size": 1,
    }
    modules: TensorShapes = {
        "patch_ln1": (3 * PATCH**2,),
        "patch_dense": (WIDTH, 3 * PATCH**2),
        "patch_ln2": (WIDTH,),
        "pos_norm": (WIDTH,),
    }
    tensors = {
        **_weights("model.vision_embedder.", modules, with_biases=True),
        "model.vision_embedder.pos_embedding": (POSITIONS, 2, WIDTH),
        "model.embed_vision.embedding_projection.weight": (hidden, WIDTH),
        "model.embed_audio.embedding_projection.weight": (hidden, INNER),
    }
    settings = {"vision_config": vision, "audio_config": {"audio_embed_dim": INNER}}
    return Layout("Gemma4Unified", settings, CLASS_PREFIX, "lm_head", tensors)


def _mistral3(hidden: int) -> Layout:
    vision = {**_ENCODER, "model_type": "pixtral", "head_dim": WIDTH // 2, "image_size": 2 * PATCH}
    block = _gated_block("attention", "feed_forward")
    block |= {"attention_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    projector: TensorShapes = {
        "norm": (WIDTH,),
        "patch_merger.merging_layer": (WIDTH, 4 * WIDTH),
        "linear_1": (hidden, WIDTH),
        "linear_2": (hidden, hidden),
    }
    tensors = {
        **_weights("vision_tower.", {"patch_conv": (WIDTH, 3, PATCH, PATCH), "ln_pre": (WIDTH,)}),
        **_weights("vision_tower.transformer.layers.0.", block),
        **_weights("multi_modal_projector.", projector),
    }
    settings = {"vision_config": vision}
    return Layout("Mistral3", settings, "language_model.model.", "language_model.lm_head", tensors)


_LAYOUTS = {
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": lambda hidden: replace(_qwen3_5(hidden), class_name="Qwen3_5Moe"),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
    "mistral3": _mistral3,
}


def layout_of(config: Config) -> Layout | None:
    """None for a text model on its own."""
    if "text_config" not in config:
        return None
    return _LAYOUTS[config["model_type"]](config["text_config"]["hidden_size"])


def multimodal(text: Config, **changes: Any) -> Config:
    """The config.json of the multimodal model that has the text model `text`."""
    model_type = "mistral3" if family_of(text) in ("mistral", "ministral3") else family_of(text)
    layout = _LAYOUTS[model_type](text["hidden_size"])
    return {
        "architectures": [f"{layout.class_name}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
        **layout.settings,
        **{key: text[key] for key in ("tie_word_embeddings",) if key in text},
        **changes,
    }
