"""The jobs that both trainers run. After a change here, run record.py."""

from dataclasses import dataclass, field
from pathlib import Path

from support.adapters import Adapter
from support.checkpoints import Checkpoint, tiny_config
from support.data import token_rows, write_rows
from support.layers import head_size
from support.quantized import Fp8, Nf4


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
class Job:
    """All that a trainer is given."""

    model: Path
    adapter: Path
    data: Path
    settings: Settings
    prompt: str
    new_token_count: int


@dataclass(frozen=True)
class Case:
    name: str
    checkpoint: Checkpoint
    adapter: Adapter = field(default_factory=Adapter)
    settings: Settings = field(default_factory=Settings)
    row_count: int = 10  # so each epoch ends with a short step
    prompt: str = "The moon is not at home."

    def write(self, folder: Path) -> Job:
        return Job(
            model=self.checkpoint.write(folder / "model"),
            adapter=self.adapter.write(folder / "adapter", self.checkpoint.config),
            data=write_rows(folder / "data.jsonl", token_rows(self.row_count)),
            settings=self.settings,
            prompt=self.prompt,
            new_token_count=24,  # longer than every window, as most rows are
        )


def _packed_case(name: str, checkpoint: Checkpoint, quant: str = "nf4") -> Case:
    """What these add is the base's format, so a small adapter will do."""
    targets = ("q_proj", "v_proj", "o_proj", "down_proj")
    return Case(name, checkpoint, Adapter(rank=2, targets=targets), Settings(quant=quant))


# 192 is a block of 128 and a short one.
_UNEVEN = tiny_config("qwen3", intermediate_size=192)
_FOR_CUDA = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
_OTHER_PROMPT = "The sun is not at home."  # where two tokens nearly tie after the usual one

CASES = (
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
)

# The CUDA attention takes no other head sizes.
CUDA_CASES = tuple(case for case in CASES if head_size(case.checkpoint.config) in (64, 128))
