"""The shapes of the models that are timed on a GPU, and whose speed there is estimated."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    title: str
    period: int  # after so many layers, their kinds repeat
    config: dict[str, Any]  # what it leaves out has transformers' default

    @property
    def period_count(self) -> int:
        return int(self.config["num_hidden_layers"]) // self.period

    def with_periods(self, count: int) -> dict[str, Any]:
        return self.config | {"num_hidden_layers": count * self.period}


def _config(model_type: str, **settings: Any) -> dict[str, Any]:
    return {"model_type": model_type, "dtype": "bfloat16", **settings}


SHAPES = {
    "qwen3-8b": Shape(
        "Qwen3-8B",
        1,
        _config(
            "qwen3",
            vocab_size=151936,
            hidden_size=4096,
            intermediate_size=12288,
            num_hidden_layers=36,
            num_attention_heads=32,
            num_key_value_heads=8,
            max_position_embeddings=40960,
        ),
    ),
    "qwen3.5-9b": Shape(
        "Qwen3.5-9B",
        4,
        _config(
            "qwen3_5_text",
            vocab_size=248320,
            hidden_size=4096,
            intermediate_size=12288,
            num_hidden_layers=32,
            num_attention_heads=16,
            num_key_value_heads=4,
            linear_num_value_heads=32,
        ),
    ),
    "qwen3-30b-a3b": Shape(
        "Qwen3-30B-A3B",
        1,
        _config(
            "qwen3_moe",
            vocab_size=151936,
            hidden_size=2048,
            num_hidden_layers=48,
            num_attention_heads=32,
            num_key_value_heads=4,
            head_dim=128,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
            norm_topk_prob=True,
        ),
    ),
    "gemma-4-12b": Shape(
        "Gemma 4 12B",
        6,
        _config(
            "gemma4_unified_text",
            vocab_size=262144,
            hidden_size=3840,
            intermediate_size=15360,
            num_hidden_layers=48,
            num_attention_heads=16,
            num_key_value_heads=8,
            num_global_key_value_heads=1,
            attention_k_eq_v=True,
            final_logit_softcapping=30.0,
        ),
    ),
}
