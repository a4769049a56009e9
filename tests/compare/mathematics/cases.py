"""The jobs that both trainers run. After a change here, run record.py."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from support import draws
from support.adapters import Adapter
from support.checkpoints import (
    GEMMA_EXPERTS,
    TINY_VOCAB_SIZE,
    Checkpoint,
    Config,
    linear_shapes,
    tiny_config,
)
from support.data import rows_of_lengths, write_rows
from support.experts import STACKS
from support.layers import QWEN_3_5, family_of, head_size
from support.multimodal import multimodal
from support.quantized import Fp8, Mxfp4, Nf4
from support.trees import tree_rows


@dataclass(frozen=True)
class Settings:
    """Named as nibble's options are."""

    quant: str = "nf4"
    batch_size: int = 4
    micro_batch_tokens: int = 48
    epochs: int = 2
    max_steps: int | None = None
    learning_rate: float = 3e-3
    lr_scheduler: str = "cosine"
    warmup_steps: float = 2
    weight_decay: float = 0.5
    max_grad_norm: float = 1.0


@dataclass(frozen=True)
class WithDropout(Settings):
    lora_dropout: float = 0.2


@dataclass(frozen=True)
class Job:
    """All that a trainer is given."""

    model: Path
    adapter: Path
    data: Path
    settings: Settings
    prompt: str
    new_token_count: int

    def without_new_tokens(self) -> "Job":
        """For the base alone, which lacks those by which the adapter makes it grow."""
        known = self.data.with_name("known.jsonl")
        return replace(self, data=known) if known.exists() else self


@dataclass(frozen=True)
class Case:
    name: str
    checkpoint: Checkpoint
    adapter: Adapter = field(default_factory=Adapter)
    settings: Settings = field(default_factory=Settings)
    # Ten, so each epoch ends with a short step.
    row_lengths: tuple[int, ...] = tuple(draws.integers("lengths", 10, 5, 41))
    prompt: str = "The moon is not at home."
    longest_masked: int | None = None
    begins_alike: bool = False  # the rows are trees, and only their count is that of the lengths

    def write(self, folder: Path) -> Job:
        vocab_size = (
            self.adapter.vocab_size(self.checkpoint.config)
            if self.adapter.tokens
            else TINY_VOCAB_SIZE
        )
        rows = rows_of_lengths(self.row_lengths, vocab_size, self.longest_masked)
        if self.begins_alike:
            # With this seed, each step has equal targets on one token, and different ones.
            rows = tree_rows("a", len(rows), trunk=40, longest_branch=40)
        if vocab_size > TINY_VOCAB_SIZE:
            folder.mkdir(parents=True, exist_ok=True)
            write_rows(folder / "known.jsonl", rows_of_lengths(self.row_lengths))
        return Job(
            model=self.checkpoint.write(folder / "model"),
            adapter=self.adapter.write(folder / "adapter", self.checkpoint.config),
            data=write_rows(folder / "data.jsonl", rows),
            settings=self.settings,
            prompt=self.prompt,
            new_token_count=24,  # longer than most windows, as most rows are
        )


def _packed_case(name: str, checkpoint: Checkpoint, quant: str = "nf4") -> Case:
    """What these add is the base's format, so a small adapter will do."""
    targets = ("q_proj", "v_proj", "o_proj", "down_proj")
    return Case(name, checkpoint, Adapter(rank=2, targets=targets), Settings(quant=quant))


# 192 is a block of 128 and a short one.
_UNEVEN = tiny_config("qwen3", intermediate_size=192)
_FOR_CUDA = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
_OTHER_PROMPT = "The sun is not at home."  # where two tokens nearly tie after the usual one

# For a subject after which no two tokens nearly tie. The long one outlasts a chunk of the delta
# rule, a tile of attention and every window.
_SHORT_PROMPT = "The {} is not at home."
_LONG_PROMPT = (
    "The {} is not at home, and the sun has gone to look for it behind the hills, "
    "where the old river turns north."
)
# On either side of LongRoPE's original length, and one that is longer than a tile of attention.
_ROWS = (32, 9, 12, 33, 5, 20, 70)
# Of three chunks, one and just over one, and shorter than the convolution.
_DELTA_ROWS = (64, 3, 12, 2, 65, 20, 135)
_PAIR = ["sliding_attention", "full_attention"]
_SOFT_CAP = {"final_logit_softcapping": 10.0}  # a lower one brings the likeliest tokens to ties
_ONE_KV_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}


def _long_case(
    name: str,
    checkpoint: Checkpoint,
    adapter: Adapter,
    quant: str = "nf4",
    prompt: str = Case.prompt,
) -> Case:
    """With fewer and longer rows, which still share micro-batches."""
    rows = _DELTA_ROWS if family_of(checkpoint.config) in QWEN_3_5 else _ROWS
    settings = Settings(quant=quant, batch_size=3, micro_batch_tokens=96)
    # A step with few targets would not average out bf16's rounding.
    return Case(name, checkpoint, adapter, settings, rows, prompt, longest_masked=4)


def _longrope(pair_count: int) -> Config:
    return {
        "short_factor": [1 + pair / 32 for pair in range(pair_count)],
        "long_factor": [1.25 + pair / 2 for pair in range(pair_count)],
    }


def _sharing_gemma4(layer_types: list[str], borrower_count: int, **changes: Any) -> Config:
    """With the smallest heads that CUDA takes, unless `changes` has others."""
    layers = {
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "num_kv_shared_layers": borrower_count,
    }
    return tiny_config("gemma4", **_FOR_CUDA, **_SOFT_CAP, global_head_dim=128) | layers | changes


_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
    "beta_slow": 0.25,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}

DENSE_CASES = (
    Case(
        "llama-tied",
        Checkpoint(
            tiny_config(
                "llama",
                tie_word_embeddings=True,
                rms_norm_eps=1e-2,
                rope_theta=500.0,
                rope_scaling={
                    "rope_type": "llama3",
                    "factor": 8.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 32,
                },
                torch_dtype="bfloat16",
            )
        ),
    ),
    Case(
        "llama-biases",
        Checkpoint(
            tiny_config(
                "llama",
                num_key_value_heads=4,
                attention_bias=True,
                mlp_bias=True,
                rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 200.0},
                dtype="float16",
            ),
            dtype="float16",
            file_count=3,
        ),
        Adapter(rank=3, alpha=4, rslora=True),
        Settings(lr_scheduler="linear", warmup_steps=0.25),
    ),
    Case(
        "llama-unquantized",
        Checkpoint(
            tiny_config("llama", rope_scaling={"type": "linear", "factor": 2.0}), dtype="float32"
        ),
        Adapter(targets=("q_proj", "v_proj")),
        Settings(quant="none", lr_scheduler="constant", max_grad_norm=0),
    ),
    Case(
        "mistral",
        # The MLP's weights have more blocks than one group of double-quantized scales holds.
        Checkpoint(
            tiny_config(
                "mistral",
                intermediate_size=320,
                num_key_value_heads=1,
                head_dim=32,
                sliding_window=6,
            )
        ),
        Adapter(rank=2),
        Settings(lr_scheduler="constant_with_warmup", warmup_steps=3, max_steps=7),
    ),
    Case(
        "qwen2",
        Checkpoint(
            tiny_config(
                "qwen2",
                use_sliding_window=True,
                sliding_window=5,
                max_window_layers=1,
                rope_theta=1000.0,
                rope_scaling={
                    "type": "yarn",
                    "factor": 4.0,
                    "original_max_position_embeddings": 64,
                },
            ),
            dtype="float32",
            file_count=2,
        ),
        Adapter(targets=("k_proj", "o_proj", "up_proj", "down_proj")),
    ),
    Case(
        "qwen2-unquantized",
        # As in the released Qwen2.5 configs, the window is stated but switched off.
        Checkpoint(
            tiny_config(
                "qwen2",
                tie_word_embeddings=True,
                use_sliding_window=False,
                sliding_window=5,
                max_window_layers=0,
            )
        ),
        Adapter(rank=2),
        Settings(quant="none", lr_scheduler="linear", warmup_steps=0),
    ),
    Case(
        "qwen3",
        Checkpoint(
            tiny_config(
                "qwen3",
                head_dim=64,
                attention_bias=True,
                use_sliding_window=True,
                sliding_window=7,
                layer_types=["sliding_attention", "full_attention"],
                rope_parameters={
                    "rope_type": "yarn",
                    "rope_theta": 5000.0,
                    "factor": 2.0,
                    "original_max_position_embeddings": 128,
                },
            )
        ),
        Adapter(rank=2),
    ),
    Case(
        "qwen3-tied",
        Checkpoint(
            tiny_config(
                "qwen3",
                tie_word_embeddings=True,
                num_attention_heads=2,
                num_key_value_heads=1,
                head_dim=128,
            ),
            dtype="float16",
        ),
        Adapter(rank=2, targets=("q_proj", "k_proj", "gate_proj")),
        Settings(micro_batch_tokens=2048),
    ),
    Case(
        "llama-64",
        Checkpoint(
            tiny_config(
                "llama", num_attention_heads=2, head_dim=64, mlp_bias=True, dtype="float16"
            ),
            dtype="float16",
        ),
        Adapter(rank=3, alpha=4, rslora=True),
    ),
    Case(
        "mistral-128",
        Checkpoint(
            tiny_config(
                "mistral",
                num_attention_heads=2,
                num_key_value_heads=1,
                head_dim=128,
                sliding_window=6,
            )
        ),
        Adapter(rank=2),
        Settings(quant="none"),
    ),
    Case(
        "qwen2-64",
        Checkpoint(
            tiny_config("qwen2", hidden_size=128, num_attention_heads=2, num_key_value_heads=1),
            dtype="float32",
        ),
        Adapter(rank=2, targets=("q_proj", "v_proj", "o_proj", "up_proj")),
    ),
    Case(
        "smollm3",
        # By default the embeddings are tied, and every fourth layer has no RoPE.
        Checkpoint(tiny_config("smollm3", num_hidden_layers=4)),
        Adapter(rank=2, targets=("q_proj", "k_proj", "down_proj")),
        prompt=_OTHER_PROMPT,
    ),
    Case(
        "smollm3-interval",
        # Without layer_types, the window is on the layers that have no RoPE.
        Checkpoint(
            tiny_config(
                "smollm3",
                no_rope_layer_interval=2,
                use_sliding_window=True,
                sliding_window=6,
                attention_bias=True,
                mlp_bias=True,
                tie_word_embeddings=False,
            )
        ),
        Adapter(rank=2),
    ),
    Case(
        "smollm3-64",
        # Both lists overrule the interval. A 1 in no_rope_layers means that the layer has RoPE.
        Checkpoint(
            tiny_config(
                "smollm3",
                **_FOR_CUDA,
                no_rope_layers=[0, 1],
                no_rope_layer_interval=2,
                use_sliding_window=True,
                sliding_window=7,
                layer_types=["full_attention", "sliding_attention"],
                rope_theta=1000.0,
                tie_word_embeddings=True,
            )
        ),
        Adapter(rank=2),
    ),
    Case(
        "granite",
        Checkpoint(
            tiny_config(
                "granite",
                embedding_multiplier=3,  # whole, as in Granite 4's configs
                residual_multiplier=0.6,
                rms_norm_eps=0.05,  # large, as nibble rescales it with the residual stream
                attention_multiplier=0.15,
                logits_scaling=1.5,
                attention_bias=True,
                mlp_bias=True,
            )
        ),
        Adapter(rank=2),
    ),
    Case(
        "granite-defaults",
        # Every multiplier is then 1, so the scores are not divided by the root of the head size.
        Checkpoint(tiny_config("granite")),
        Adapter(rank=2, targets=("q_proj", "v_proj")),
        Settings(quant="none"),
    ),
    Case(
        "granite-64",
        # The head shares the embeddings, but not their multiplier.
        Checkpoint(
            tiny_config(
                "granite",
                **_FOR_CUDA,
                embedding_multiplier=2.5,
                residual_multiplier=0.7,
                attention_multiplier=0.08,
                logits_scaling=1.25,
                attention_bias=True,
                mlp_bias=True,
                tie_word_embeddings=True,
            )
        ),
        Adapter(rank=2),
        prompt=_OTHER_PROMPT,
    ),
    _packed_case(
        "q4-nf4-bf16-storage",
        Checkpoint(
            tiny_config("llama", intermediate_size=320),
            file_count=3,
            quantization=Nf4("bfloat16", skipped=("lm_head", "model.layers.1.mlp.down_proj")),
        ),
    ),
    _packed_case(
        "nf4-single-with-head",
        Checkpoint(
            tiny_config("qwen2", **_FOR_CUDA),
            quantization=Nf4("float32", double=False, skipped=()),
        ),
    ),
    _packed_case(
        "nf4-short-blocks",
        Checkpoint(tiny_config("qwen3", head_dim=64), quantization=Nf4(block_size=32)),
    ),
    _packed_case(
        "nf4-long-blocks",
        Checkpoint(
            tiny_config("llama", hidden_size=128, intermediate_size=384),
            quantization=Nf4(block_size=128),
        ),
    ),
    _packed_case(
        "q3-fp8-blocks", Checkpoint(_UNEVEN | _FOR_CUDA, file_count=2, quantization=Fp8())
    ),
    _packed_case("fp8-tensor", Checkpoint(tiny_config(), quantization=Fp8("fp8", "tensor"))),
    _packed_case(
        "compressed-blocks",
        Checkpoint(_UNEVEN, quantization=Fp8("compressed-tensors", (16, 32), "float16")),
    ),
    _packed_case(
        "compressed-channels",
        Checkpoint(
            tiny_config("qwen2"), quantization=Fp8("compressed-tensors", "channel", "bfloat16")
        ),
    ),
    _packed_case(
        "compressed-tensor",
        Checkpoint(tiny_config(), quantization=Fp8("compressed-tensors", "tensor", skipped=())),
    ),
    _packed_case(
        "fbgemm",
        Checkpoint(
            tiny_config(),
            quantization=Fp8(
                "fbgemm_fp8", "channel", skipped=("lm_head", "model.layers.0.self_attn.q_proj")
            ),
        ),
    ),
    _packed_case("quantized-to-fp8", Checkpoint(tiny_config(intermediate_size=192)), quant="fp8"),
    _long_case(
        "qwen3_5",
        # By default a quarter of each head is turned.
        Checkpoint(
            tiny_config(
                "qwen3_5",
                **_ONE_KV_HEAD,
                head_dim=256,
                linear_num_key_heads=2,
                linear_num_value_heads=8,
                rms_norm_eps=1e-4,
            )
        ),
        Adapter(rank=2),
        prompt=_LONG_PROMPT.format("sun"),
    ),
    _long_case(
        "qwen3_5-multimodal",
        Checkpoint(
            multimodal(
                tiny_config(
                    "qwen3_5",
                    **_FOR_CUDA,
                    num_hidden_layers=3,
                    layer_types=["linear_attention", "linear_attention", "full_attention"],
                    linear_num_key_heads=2,
                    tie_word_embeddings=True,
                    rope_parameters={
                        "rope_type": "default",
                        "rope_theta": 500,
                        "partial_rotary_factor": 0.5,
                        "mrope_interleaved": True,
                        "mrope_section": [6, 5, 5],
                    },
                )
            ),
            file_count=2,
            quantization=Fp8(skipped=("lm_head", "in_proj_a", "in_proj_b")),
        ),
        Adapter(rank=2, targets=("in_proj_a", "in_proj_z", "q_proj", "down_proj")),
        prompt=_SHORT_PROMPT.format("king"),
    ),
    _long_case(
        "qwen3_5-upper",
        Checkpoint(
            tiny_config(
                "qwen3_5",
                **_FOR_CUDA,
                num_hidden_layers=3,
                linear_num_value_heads=8,
                attention_bias=True,
            ),
            dtype="float16",
        ),
        Adapter(rank=2, targets=("in_proj_b", "out_proj", "k_proj"), layers=(1, 2)),
        quant="none",
        prompt=_SHORT_PROMPT.format("sun"),
    ),
    _long_case(
        "gemma3",
        # With the keys of the first releases, and a hidden size whose root bf16 cannot hold.
        Checkpoint(
            tiny_config(
                "gemma3",
                **_ONE_KV_HEAD,
                hidden_size=128,
                head_dim=256,
                query_pre_attn_scalar=168,
                layer_types=None,
                sliding_window_pattern=2,
                rope_theta=5000.0,
                rope_local_base_freq=100.0,
                rope_scaling={"rope_type": "linear", "factor": 8.0},
                **_SOFT_CAP,
            )
        ),
        Adapter(rank=2),
        prompt=_SHORT_PROMPT.format("sun"),
    ),
    _long_case(
        "gemma3-multimodal",
        Checkpoint(
            multimodal(
                tiny_config(
                    "gemma3",
                    **_FOR_CUDA,
                    query_pre_attn_scalar=64,
                    sliding_window=40,
                    rope_parameters={
                        "full_attention": {"rope_type": "linear", "factor": 4.0},
                        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
                    },
                )
            ),
            quantization=Nf4(),
        ),
        Adapter(rank=2, targets=("q_proj", "v_proj", "gate_proj")),
        prompt=_LONG_PROMPT.format("king"),
    ),
    _long_case(
        "gemma4",
        # Layers 1 and 2 each lend to two others. Only a large epsilon shows the scales of the
        # per-layer inputs, as a norm follows each.
        Checkpoint(
            _sharing_gemma4(
                ["sliding_attention", *_PAIR * 3], 4, intermediate_size=64, rms_norm_eps=0.1
            )
        ),
        Adapter(rank=1, alpha=2),  # larger steps through seven layers magnify bf16's rounding
        prompt=_SHORT_PROMPT.format("sun"),
    ),
    _long_case(
        "gemma4-multimodal",
        Checkpoint(
            multimodal(
                _sharing_gemma4(
                    _PAIR * 2, 2, head_dim=256, global_head_dim=512, use_double_wide_mlp=True
                )
            ),
            file_count=3,
        ),
        Adapter(rank=1),
        prompt=_SHORT_PROMPT.format("tailor"),
    ),
    _long_case(
        "gemma4-lenders",
        Checkpoint(_sharing_gemma4(_PAIR * 2, 2, sliding_window=40, hidden_size=128)),
        Adapter(rank=2, targets=("k_proj", "v_proj")),
        quant="none",
        prompt=_LONG_PROMPT.format("cat"),
    ),
    _long_case(
        "gemma4-upper",
        # One lender is adapted, and the other is below the lowest adapted layer.
        Checkpoint(_sharing_gemma4(_PAIR * 2, 2, use_double_wide_mlp=True)),
        Adapter(
            rank=2, targets=("q_proj", "k_proj", "up_proj", "per_layer_input_gate"), layers=(1, 3)
        ),
        quant="fp8",
    ),
    _long_case(
        "gemma4-k-as-v",
        Checkpoint(
            _sharing_gemma4(
                _PAIR * 2,
                2,
                hidden_size_per_layer_input=0,
                attention_k_eq_v=True,
                num_global_key_value_heads=2,
                tie_word_embeddings=False,
                final_logit_softcapping=None,
                rope_parameters={
                    "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
                    "full_attention": {
                        "rope_type": "proportional",
                        "rope_theta": 50.0,
                        "partial_rotary_factor": 0.5,
                        "factor": 2.0,
                    },
                },
            ),
            quantization=Nf4(),
        ),
        Adapter(rank=2, targets=("k_proj", "o_proj")),
    ),
    _long_case(
        "gemma4_unified",
        Checkpoint(
            multimodal(
                tiny_config(
                    "gemma4_unified",
                    **_SOFT_CAP,
                    num_attention_heads=2,
                    head_dim=256,
                    global_head_dim=512,
                )
            )
        ),
        Adapter(rank=1),
        prompt=_SHORT_PROMPT.format("king"),
    ),
    _long_case(
        "phi3",
        # The prompt is shorter than the original length, and its continuation passes that.
        Checkpoint(
            tiny_config(
                "phi3",
                hidden_size=192,
                num_attention_heads=2,
                sliding_window=20,
                original_max_position_embeddings=32,
                rope_scaling={"type": "longrope", **_longrope(48)},
            )
        ),
        Adapter(rank=2),
    ),
    _long_case(
        "phi3-partial",
        # As Phi-4-mini: 96 of a head's 128 are turned.
        Checkpoint(
            tiny_config(
                "phi3",
                **_ONE_KV_HEAD,
                hidden_size=256,
                tie_word_embeddings=True,
                original_max_position_embeddings=32,
                rope_parameters={
                    "rope_type": "longrope",
                    "rope_theta": 500.0,
                    "partial_rotary_factor": 0.75,
                    "original_max_position_embeddings": 32,
                    **_longrope(48),
                },
            )
        ),
        Adapter(rank=2, targets=("qkv_proj",)),
        quant="none",
        prompt=_LONG_PROMPT.format("moon"),
    ),
    _long_case(
        "phi3-prequantized",
        Checkpoint(tiny_config("phi3"), quantization=Nf4()),
        Adapter(rank=2, targets=("o_proj", "gate_up_proj")),
        prompt=_SHORT_PROMPT.format("king"),
    ),
    _long_case(
        "ministral3",
        Checkpoint(
            tiny_config(
                "ministral3",
                **_ONE_KV_HEAD,
                head_dim=128,
                rope_parameters=_MINISTRAL_ROPE | {"mscale_all_dim": 0.5},
            )
        ),
        Adapter(rank=2),
    ),
    _long_case(
        "mistral3-fp8",
        Checkpoint(
            multimodal(
                tiny_config(
                    "ministral3",
                    **_FOR_CUDA,
                    tie_word_embeddings=True,
                    rope_parameters=_MINISTRAL_ROPE,
                )
            ),
            quantization=Fp8("fp8", "tensor", "bfloat16"),
        ),
        Adapter(rank=2, targets=("q_proj", "k_proj", "down_proj")),
        prompt=_LONG_PROMPT.format("moon"),
    ),
    _long_case(
        "mistral3",
        # As Mistral Small: the config ties the head by default, but the files hold another.
        Checkpoint(multimodal(tiny_config("mistral", sliding_window=None))),
        Adapter(rank=2, targets=("q_proj", "v_proj")),
    ),
)

_GPT_OSS = tiny_config(
    "gpt_oss",
    **_FOR_CUDA,
    # The gradient jumps there, so bf16 could not be held to a limit that many values are near.
    swiglu_limit=2.5,
    rope_theta=1000.0,
    rope_scaling={
        "rope_type": "yarn",
        "factor": 8.0,
        "beta_fast": 4.0,
        "beta_slow": 0.5,
        "original_max_position_embeddings": 32,
        "truncate": False,
    },
)
_GRANITE_MULTIPLIERS = {
    "embedding_multiplier": 2.5,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.08,
    "logits_scaling": 1.25,
}
_GEMMA_4_MOE = tiny_config(
    "gemma4",
    **_FOR_CUDA,
    **_SOFT_CAP,
    **GEMMA_EXPERTS,
    global_head_dim=128,
    attention_k_eq_v=True,
    num_global_key_value_heads=1,
)
_ON_ALL = Adapter(rank=1, alpha=2, stacks=STACKS)
_ON_Q_AND_V = Adapter(rank=2, targets=("q_proj", "v_proj"))

# In each sparse layer, one expert is idle. support/experts.py says how, and why no router ties.
EXPERT_CASES = (
    _long_case(
        "qwen3_moe",
        # Only layers 1 and 3 have experts. By default the chosen weights are not normalized.
        Checkpoint(
            tiny_config(
                "qwen3_moe",
                num_hidden_layers=4,
                decoder_sparse_step=2,
                use_sliding_window=True,
                sliding_window=9,
            )
        ),
        Adapter(rank=1, alpha=2, targets=("q_proj", "gate_proj", "up_proj"), stacks=("down_proj",)),
    ),
    _long_case(
        "qwen3_moe-fp8",
        Checkpoint(
            tiny_config("qwen3_moe", **_FOR_CUDA, norm_topk_prob=True, moe_intermediate_size=192),
            file_count=2,
            quantization=Fp8(),
        ),
        Adapter(rank=2),
    ),
    _long_case(
        "qwen3_moe-fused",
        Checkpoint(
            tiny_config("qwen3_moe", **_FOR_CUDA, mlp_only_layers=[0]), expert_layout="fused"
        ),
        _ON_ALL,
        quant="fp8",
        prompt=_SHORT_PROMPT.format("sun"),
    ),
    _long_case(
        "qwen3_5_moe",
        Checkpoint(multimodal(tiny_config("qwen3_5_moe", **_FOR_CUDA, linear_num_value_heads=8))),
        _ON_ALL,
    ),
    _long_case(
        "qwen3_5_moe-fp8",
        Checkpoint(
            tiny_config("qwen3_5_moe", num_experts=8, num_experts_per_tok=3),
            quantization=Fp8(scale_dtype="bfloat16", skipped=("lm_head", "in_proj_a", "in_proj_b")),
        ),
        Adapter(rank=2, targets=("out_proj", "up_proj")),
    ),
    _long_case(
        "gpt_oss",
        Checkpoint(_GPT_OSS, quantization=Mxfp4()),
        _ON_ALL,
        prompt=_SHORT_PROMPT.format("king"),
    ),
    _long_case(
        "gpt_oss-16-bit",
        Checkpoint(_GPT_OSS | {"intermediate_size": 64, "swiglu_alpha": 1.2}),
        Adapter(rank=2, targets=(), stacks=("gate_up_proj",)),
        prompt=_SHORT_PROMPT.format("sun"),
    ),
    _long_case(
        "gpt_oss-unquantized",
        # With YaRN by default, and a limit that a third of the values pass.
        Checkpoint(tiny_config("gpt_oss", intermediate_size=96, swiglu_limit=1.0)),
        _ON_Q_AND_V,
        quant="none",
    ),
    _long_case(
        "mixtral",
        Checkpoint(tiny_config("mixtral", **_FOR_CUDA, sliding_window=20), quantization=Nf4()),
        Adapter(rank=2),
        prompt=_SHORT_PROMPT.format("king"),
    ),
    _long_case(
        "mixtral-unquantized",
        Checkpoint(
            tiny_config("mixtral", intermediate_size=40, num_local_experts=4),
            dtype="float16",
            file_count=3,
        ),
        Adapter(rank=3, alpha=4, rslora=True, targets=("v_proj",), stacks=STACKS),
        quant="none",
    ),
    _long_case(
        "granitemoe",
        Checkpoint(
            tiny_config(
                "granitemoe",
                **_FOR_CUDA,
                **_GRANITE_MULTIPLIERS,
                intermediate_size=64,
                num_local_experts=10,
                num_experts_per_tok=4,
                tie_word_embeddings=True,
            )
        ),
        Adapter(rank=2),
        prompt=_SHORT_PROMPT.format("sun"),
    ),
    _long_case("gemma4-moe", Checkpoint(multimodal(_GEMMA_4_MOE)), _ON_ALL),
    _long_case(
        "gemma4-moe-nf4",
        # bitsandbytes leaves the experts in 16 bits, and nibble then packs them.
        Checkpoint(_GEMMA_4_MOE, quantization=Nf4()),
        _ON_Q_AND_V,
    ),
)

# Out of order, and many enough for the rows to have some as inputs and as targets.
_TOKENS = tuple(range(TINY_VOCAB_SIZE - 2, 0, -9))
_GROWN = (*_TOKENS, *range(TINY_VOCAB_SIZE, TINY_VOCAB_SIZE + 21))
_LONG_DROPOUT = WithDropout(batch_size=3, micro_batch_tokens=96)
_GEMMA_4_CAPPED = tiny_config("gemma4", **_FOR_CUDA, **_SOFT_CAP, global_head_dim=128)
_FIRST_INPUT = rows_of_lengths([2], max(_GROWN) + 1)[0]["input_ids"][0]

# DoRA, a LoRA on the head, and trained tokens.
KIND_CASES = (
    _long_case(
        "dora",
        Checkpoint(tiny_config("llama", **_FOR_CUDA, attention_bias=True, mlp_bias=True)),
        Adapter(
            rank=3,
            alpha=4,
            rslora=True,
            dora=True,
            targets=("q_proj", "v_proj", "o_proj", "up_proj", "down_proj"),
        ),
    ),
    Case(
        "dora-dropout",
        Checkpoint(tiny_config("qwen3", **_FOR_CUDA)),
        Adapter(
            rank=2,
            dora=True,
            head=True,
            targets=("q_proj", "v_proj", "o_proj", "gate_proj", "down_proj"),
        ),
        WithDropout(quant="fp8", batch_size=3, micro_batch_tokens=96),
        _ROWS,
        longest_masked=4,
    ),
    Case(
        "dora-phi3",
        Checkpoint(tiny_config("phi3"), quantization=Nf4()),
        Adapter(rank=2, dora=True),
        prompt=_SHORT_PROMPT.format("king"),
    ),
    _long_case(
        "dora-qwen3_5_moe",
        Checkpoint(tiny_config("qwen3_5_moe")),
        # Not on the modules that write to the residual stream, whose magnitudes would bring the
        # generated routers to ties.
        Adapter(
            rank=1,
            alpha=2,
            dora=True,
            targets=("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "q_proj", "gate_proj"),
        ),
    ),
    Case(
        "dora-gemma4",
        Checkpoint(_GEMMA_4_CAPPED),
        Adapter(rank=1, alpha=2, dora=True, head=True),
        _LONG_DROPOUT,
        _ROWS,
        longest_masked=4,
    ),
    Case(
        "head-alone",
        Checkpoint(tiny_config("granite", **_GRANITE_MULTIPLIERS, tie_word_embeddings=True)),
        Adapter(targets=(), head=True),
    ),
    _long_case(
        "tokens-untied",
        Checkpoint(tiny_config("granite", **_FOR_CUDA, **_GRANITE_MULTIPLIERS)),
        Adapter(
            rank=2, targets=("v_proj",), layers=(1,), tokens=_GROWN, head_tokens=_GROWN[::-1][:40]
        ),
    ),
    Case(
        "tokens-tied",
        Checkpoint(tiny_config("qwen2", tie_word_embeddings=True, pad_token_id=_FIRST_INPUT)),
        Adapter(
            rank=2,
            targets=("q_proj", "down_proj"),
            dora=True,
            tokens=tuple(dict.fromkeys((*_GROWN, _FIRST_INPUT))),
        ),
    ),
    Case(
        "tokens-and-head",
        Checkpoint(tiny_config("llama", **_FOR_CUDA, tie_word_embeddings=True)),
        Adapter(rank=2, targets=("o_proj",), head=True, tokens=_GROWN),
        _LONG_DROPOUT,
        _ROWS,
        longest_masked=4,
    ),
    _long_case(
        "tokens-gemma4",
        # Each layer's own input is made from the embedding too.
        Checkpoint(multimodal(_GEMMA_4_CAPPED)),
        Adapter(rank=2, targets=("q_proj",), head=True, tokens=_TOKENS),
    ),
)


def _tree_case(family: str, adapter: Adapter, prompt: str, **changes: Any) -> Case:
    checkpoint = Checkpoint(tiny_config(family, **_FOR_CUDA, **changes))
    settings = Settings(batch_size=5, micro_batch_tokens=256)
    return Case(f"trees-{family}", checkpoint, adapter, settings, prompt=prompt, begins_alike=True)


TREE_CASES = (
    _tree_case("mistral", Adapter(rank=2), _OTHER_PROMPT, sliding_window=30),
    _tree_case("qwen3_5", Adapter(rank=1, alpha=2), _OTHER_PROMPT, linear_num_value_heads=8),
)
CASES = (*DENSE_CASES, *EXPERT_CASES, *KIND_CASES, *TREE_CASES)


def _suits_cuda(config: Config) -> bool:
    """It takes only some head sizes, and only linears whose sizes are multiples of 8."""
    sizes = [size for shape in linear_shapes(config).values() for size in shape]
    return head_size(config) in (64, 96, 128, 256, 512) and all(size % 8 == 0 for size in sizes)


CUDA_CASES = tuple(case for case in CASES if _suits_cuda(case.checkpoint.config))
