"""Shows that the cases would notice a fault: spoils one feature of a job at a time, trains it with
the Python stack, and prints by how many tolerances the outcome leaves the stored one.

A feature that no setting or weight can switch off is patched out of transformers.

PYTHONPATH=tests .venv/peer/bin/python -m compare.mathematics.sensitivity [CASE...]
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5

from compare.mathematics import outcome, peer, rounding
from compare.mathematics.cases import CASES, Case, Job
from support.adapters import CONFIG_FILE, WEIGHTS_FILE, read_tensors
from support.checkpoints import generate_weights, save_tensors
from support.draws import Floats
from support.experts import STACKS
from support.layers import text_config
from support.quantized import Dtype

Fault = Callable[[Case, Job], Job]

LEAST_MARGIN = 5
KINDS = ("loss", "grad_norm", "adapter")


def _edit_json(path: Path, changes: dict[str, Any]) -> None:
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def config(**changes: Any) -> Fault:
    def spoil(_: Case, job: Job) -> Job:
        path = job.model / "config.json"
        text = json.loads(path.read_text()).get("text_config")
        _edit_json(path, {"text_config": text | changes} if text else changes)
        return job

    return spoil


def adapter(**changes: Any) -> Fault:
    def spoil(_: Case, job: Job) -> Job:
        _edit_json(job.adapter / CONFIG_FILE, changes)
        return job

    return spoil


def rope(key: str, **changes: Any) -> Fault:
    def spoil(case: Case, job: Job) -> Job:
        return config(**{key: text_config(case.checkpoint.config)[key] | changes})(case, job)

    return spoil


def rope_of(layer_type: str, **changes: Any) -> Fault:
    def spoil(case: Case, job: Job) -> Job:
        stated = transformers.AutoConfig.from_pretrained(job.model).get_text_config()
        ropes = stated.rope_parameters
        return config(rope_parameters=ropes | {layer_type: ropes[layer_type] | changes})(case, job)

    return spoil


def settings(**changes: Any) -> Fault:
    return lambda _, job: replace(job, settings=replace(job.settings, **changes))


def altered(suffix: str, change: Callable[[Floats], Floats]) -> Fault:
    """Of the tensors whose names end in `suffix`."""

    def spoil(case: Case, job: Job) -> Job:
        weights = generate_weights(case.checkpoint.config)
        changed = {name: change(each) for name, each in weights.items() if name.endswith(suffix)}
        assert changed, suffix
        shutil.rmtree(job.model)
        case.checkpoint.write(job.model, weights | changed)
        return job

    return spoil


def filled(suffix: str, value: float) -> Fault:
    """As if those tensors were not applied."""
    return altered(suffix, lambda values: np.full_like(values, value))


def patched(family: str, name: str, replacement: Any) -> Fault:
    """Replaces `name` in the family's modeling file, until the job has run."""

    def spoil(_: Case, job: Job) -> Job:
        mock.patch(f"transformers.models.{family}.modeling_{family}.{name}", replacement).start()
        return job

    return spoil


def in_modules(suffix: str, change: Callable[[Any], object]) -> Fault:
    """Applies `change` to each module whose name ends in `suffix`, whenever a model is loaded."""
    load_model = peer.load_model

    def load_and_change(job: Job, adapter: Path | None) -> Any:
        model = load_model(job, adapter)
        modules = [module for name, module in model.named_modules() if name.endswith(suffix)]
        assert modules, suffix
        for module in modules:
            change(module)
        return model

    def spoil(_: Case, job: Job) -> Job:
        mock.patch.object(peer, "load_model", load_and_change).start()
        return job

    return spoil


def attribute(suffix: str, name: str, value: Any) -> Fault:
    return in_modules(suffix, lambda module: setattr(module, name, value))


def output(suffix: str, change: Callable[[Any, Any], Any]) -> Fault:
    """Those modules give change(input, output)."""
    return in_modules(
        suffix, lambda module: module.register_forward_hook(lambda _, x, y: change(x[0], y))
    )


def skipped(suffix: str) -> Fault:
    return output(suffix, lambda x, _: x)


def newest_taps(count: int) -> Fault:
    return altered("conv1d.weight", lambda taps: taps * (np.arange(4) >= 4 - count))


def open_gates(_: Any, queries: Any) -> Any:
    heads = queries.unflatten(-1, (-1, 2, 256)).clone()
    heads[..., 1, :] = 30
    return heads.flatten(-3)


def delta_rule(change: Callable[..., Any]) -> Fault:
    """`change` is given the true rule, and then its arguments."""
    name = "torch_chunk_gated_delta_rule"
    return patched("qwen3_5", name, partial(change, getattr(modeling_qwen3_5, name)))


def forget_at_each_chunk(rule: Any, q: Any, k: Any, v: Any, g: Any, **others: Any) -> Any:
    return rule(q, k, v, g=g.index_fill(1, torch.arange(0, g.shape[1], 64), -50), **others)


def step_from_no_state(*arguments: Any, **named: Any) -> Any:
    named |= {"initial_state": None}
    return modeling_qwen3_5.torch_chunk_gated_delta_rule(*arguments, **named)


def deal_key_heads_in_turn(rule: Any, q: Any, k: Any, v: Any, **others: Any) -> Any:
    turns = (1, 1, v.shape[2] // q.shape[2], 1)
    return rule(q.repeat(turns), k.repeat(turns), v, **others)


def lend_without_gradient(layer: int) -> Fault:
    """That borrower's attention sends nothing back to its keys and values."""

    def detach(_: Any, arguments: Any, named: Any) -> Any:
        lent = named["shared_kv_states"].items()
        copies = {kind: tuple(tensor.detach() for tensor in pair) for kind, pair in lent}
        return arguments, named | {"shared_kv_states": copies}

    return in_modules(
        f"layers.{layer}.self_attn",
        lambda module: module.register_forward_pre_hook(detach, with_kwargs=True),
    )


def values_from_normed_keys(attention: Any) -> None:
    if getattr(attention, "v_proj", True) is None:
        attention.v_norm.register_forward_pre_hook(lambda _, x: attention.k_norm(x[0]))


def pad_rows_together(_: Case, job: Job) -> Job:
    mock.patch.object(peer, "takes_rows_alone", return_value=False).start()
    return job


def long_after(length: int) -> Fault:
    """The amplitude, which follows from that length too, stays."""

    def move(rotary: Any) -> None:
        rotary.config.original_max_position_embeddings = length
        rotary.config.rope_parameters["original_max_position_embeddings"] = length

    return in_modules("rotary_emb", move)


def longrope_factors(used: str, unused: str) -> Fault:
    def spoil(case: Case, job: Job) -> Job:
        factors = case.checkpoint.config["rope_scaling"][used]
        return rope("rope_scaling", **{unused: factors})(case, job)

    return spoil


def untied(head_factor: float | None = None) -> Fault:
    """With a head of its own: a generated one, or the embeddings times `head_factor`."""

    def spoil(case: Case, job: Job) -> Job:
        changed = case.checkpoint.config | {"tie_word_embeddings": False}
        weights = generate_weights(changed)
        if head_factor is not None:
            embeddings = weights["model.embed_tokens.weight"]
            weights["lm_head.weight"] = embeddings * np.float32(head_factor)
        shutil.rmtree(job.model)
        replace(case.checkpoint, config=changed).write(job.model, weights)
        return job

    return spoil


def without_head(case: Case, job: Job) -> Job:
    shutil.rmtree(job.model)
    tied = case.checkpoint.config | {"tie_word_embeddings": True}
    replace(case.checkpoint, config=tied).write(job.model)
    return job


def stored_as(dtype: Dtype) -> Fault:
    def spoil(case: Case, job: Job) -> Job:
        shutil.rmtree(job.model)
        replace(case.checkpoint, dtype=dtype).write(job.model)
        return job

    return spoil


def routing(suffix: str, change: Callable[[Any, Any, Any], Any]) -> Fault:
    """Those routers give their chosen experts the weights change(scores, weights, choices)."""
    return output(suffix, lambda _, y: (y[0], change(*y), y[2]))


def any_router(suffix: str) -> dict[str, Fault]:
    return {
        "no gradient through the router": routing(suffix, lambda _, w, __: w.detach()),
        "equal weights": routing(suffix, lambda _, w, __: w.mean(-1, keepdim=True).expand_as(w)),
        "weights in the wrong order": routing(suffix, lambda _, w, __: w.flip(-1)),
        "no gradient through the experts": in_modules("experts", detach_input),
        "gate and up swapped": altered("experts.gate_up_proj", swap_gate_and_up),
        "experts in the wrong order": altered("experts.down_proj", lambda w: np.roll(w, 1, 0)),
    }


def over_all_experts(logits: Any, _: Any, choices: Any) -> Any:
    return logits.softmax(-1).gather(-1, choices)


def detach_input(module: Any) -> None:
    module.register_forward_pre_hook(lambda _, inputs: (inputs[0].detach(), *inputs[1:]))


def use_silu(experts: Any) -> None:
    *_, innermost = (module for module in experts.modules() if hasattr(module, "act_fn"))
    innermost.act_fn = torch.nn.SiLU()


def swap_gate_and_up(stack: Floats) -> Floats:
    return np.roll(stack, stack.shape[1] // 2, axis=1)


def experts_left_in_16_bits(_: Case, job: Job) -> Job:
    mock.patch.object(rounding, "round_experts").start()
    return job


def routing_quantized(_: Case, job: Job) -> Job:
    mock.patch.object(rounding, "ROUTING", ()).start()
    return job


def clamped_glu(change: Callable[[Any, Any, float], Any]) -> Fault:
    """gpt-oss's experts give change(gate, up, limit) to their down projection."""

    def apply(experts: Any, gate_up: Any) -> Any:
        return change(gate_up[..., ::2], gate_up[..., 1::2], experts.limit)

    return patched("gpt_oss", "GptOssExperts._apply_gate", apply)


def swish(gate: Any) -> Any:
    return gate * torch.sigmoid(1.702 * gate)


def leaky_clamp(values: Any, limit: float) -> Any:
    """The gradient passes as if nothing were clamped."""
    return values + (values.clamp(-limit, limit) - values).detach()


def experts_adapter(suffix: str, change: Callable[[Floats], Floats]) -> Fault:
    """Of the initial adapter's tensors whose names end in `suffix`."""

    def spoil(_: Case, job: Job) -> Job:
        tensors = read_tensors(job.adapter)
        changed = {name: change(each) for name, each in tensors.items() if name.endswith(suffix)}
        assert changed, suffix
        save_tensors(job.adapter / WEIGHTS_FILE, tensors | changed)
        return job

    return spoil


def expert_by_expert(b: Floats) -> Floats:
    """B of rank 3, were its columns in the order of A's rows. In PEFT the experts alternate."""
    return b.reshape(len(b), -1, 3).swapaxes(1, 2).reshape(b.shape)


def norms_of_the_base(_: Case, job: Job) -> Job:
    def norms(_: Any, weight: Any, *__: Any, **___: Any) -> Any:
        return weight.norm(dim=1)

    mock.patch("peft.tuners.lora.dora.DoraLinearLayer.get_weight_norm", norms).start()
    return job


NO_MULTIPLIERS = {
    "no embedding multiplier": config(embedding_multiplier=1.0),
    "no residual multiplier": config(residual_multiplier=1.0),
    "no logits scaling": config(logits_scaling=1.0),
}
GEMMA_NORMS = (
    *(f"{place}_layernorm" for place in ("input", "post_attention")),
    *(f"{place}_feedforward_layernorm" for place in ("pre", "post")),
    *("q_norm", "k_norm"),
)
ANY_GEMMA = {
    **{f"no {norm}": skipped(norm) for norm in GEMMA_NORMS},
    "SiLU for GELU": config(hidden_activation="silu"),
    "no embedding scale": attribute("embed_tokens", "embed_scale", torch.tensor(1.0)),
    "no soft cap": config(final_logit_softcapping=None),
    "window one too long": config(sliding_window=7),
}
ANY_GEMMA_4 = {
    "no v norm": skipped("v_norm"),
    "no layer scalar": filled("layer_scalar", 1),
    "scores scaled": attribute("self_attn", "scaling", 256**-0.5),
    "whole heads turned": rope_of("full_attention", partial_rotary_factor=1.0),
    "one theta": rope_of("full_attention", rope_theta=10000.0),
}

FAULTS: dict[str, dict[str, Fault]] = {
    "dora": {"norms of the base alone": norms_of_the_base},
    "dora-dropout": {
        "other masks": settings(lora_dropout=0.19),
        "norms of the base alone": norms_of_the_base,
    },
    "dora-gemma4": {"no soft cap": config(final_logit_softcapping=None)},
    "head-alone": {"no logits scaling": config(logits_scaling=1.0)},
    "tokens-untied": NO_MULTIPLIERS,
    "tokens-tied": {"a gradient for the padding token": config(pad_token_id=None)},
    "llama-tied": {
        "no weight decay": settings(weight_decay=0),
        "no clipping": settings(max_grad_norm=0),
        "no warm-up": settings(warmup_steps=0),
        "linear for cosine": settings(lr_scheduler="linear"),
        "not quantized": settings(quant="none"),
        "default epsilon": config(rms_norm_eps=1e-6),
        "default theta": config(rope_theta=10000.0),
        "no llama3 scaling": config(rope_scaling=None),
        "another llama3 band": rope("rope_scaling", high_freq_factor=2.0),
        "no norm weights": filled("layernorm.weight", 1),
    },
    "llama-biases": {
        **{f"no {m} bias": filled(f"{m}_proj.bias", 0) for m in [*"qkvo", "gate", "up", "down"]},
        "no linear scaling": rope("rope_parameters", factor=1.0),
        "default theta": rope("rope_parameters", rope_theta=10000.0),
        "no rsLoRA": adapter(use_rslora=False),
        "warm-up rounded down": settings(warmup_steps=1),
        "fp16 cut to bf16": stored_as("bfloat16"),
    },
    "llama-unquantized": {
        "no linear scaling": config(rope_scaling=None),
        "warm-up in constant": settings(lr_scheduler="constant_with_warmup"),
        "clipping": settings(max_grad_norm=1),
        "fp32 cut to bf16": stored_as("bfloat16"),
    },
    "mistral": {
        "no window": config(sliding_window=None),
        "window one too long": config(sliding_window=7),
    },
    "qwen2": {
        **{f"no {m} bias": filled(f"{m}_proj.bias", 0) for m in "qkv"},
        "no window": config(use_sliding_window=False),
        "window on every layer": config(max_window_layers=0),
        "no yarn amplitude": rope("rope_scaling", attention_factor=1.0),
        "yarn not truncated": rope("rope_scaling", truncate=False),
    },
    "qwen2-unquantized": {"window switched on": config(use_sliding_window=True)},
    "qwen3": {
        "window on the other layer": config(layer_types=["full_attention", "sliding_attention"]),
        "no q norm weight": filled("q_norm.weight", 1),
        "no k norm weight": filled("k_norm.weight", 1),
        "no o bias": filled("o_proj.bias", 0),
        "no yarn": rope("rope_parameters", factor=1.0),
    },
    "smollm3": {
        "RoPE on every layer": config(no_rope_layers=[1, 1, 1, 1]),
        "interval counted from 0": config(no_rope_layers=[0, 1, 1, 1]),
        "llama's default theta": config(rope_theta=10000.0),
        "not tied": untied(),
    },
    "smollm3-interval": {
        "default interval": config(
            no_rope_layer_interval=4, layer_types=["full_attention", "sliding_attention"]
        ),
        "no window": config(use_sliding_window=False),
        "window on every layer": config(layer_types=["sliding_attention"] * 2),
        "tied": untied(head_factor=1),
        **{f"no {m} bias": filled(f"{m}_proj.bias", 0) for m in [*"qkvo", "gate", "up", "down"]},
    },
    "smollm3-64": {
        "interval before the list": config(no_rope_layers=None),
        "RoPE on every layer": config(no_rope_layers=[1, 1]),
        "no layer_types": config(layer_types=None),
        "window one too long": config(sliding_window=8),
    },
    "granite": {
        **NO_MULTIPLIERS,
        "llama's attention scale": config(attention_multiplier=16**-0.5),
        "eps not rescaled": config(rms_norm_eps=0.05 * 0.6**2),
        "logits multiplied": config(logits_scaling=1 / 1.5),
        **{f"no {m} bias": filled(f"{m}_proj.bias", 0) for m in [*"qkvo", "gate", "up", "down"]},
    },
    "granite-defaults": {"llama's attention scale": config(attention_multiplier=16**-0.5)},
    "granite-64": {
        **NO_MULTIPLIERS,
        "llama's attention scale": config(attention_multiplier=64**-0.5),
        "not tied": untied(),
        "multiplier in the head": untied(head_factor=2.5),
    },
    "qwen3_5": {
        "no attention gate": output("q_proj", open_gates),
        "whole heads turned": config(partial_rotary_factor=1.0),
        **{
            f"no 1 in {norm}": altered(f"{norm}.weight", lambda weight: weight - 1)
            for norm in ("input_layernorm", "post_attention_layernorm", "q_norm", "model.norm")
        },
        "no k norm weight": filled("k_norm.weight", 0),
        "1 in the gated norm": altered("linear_attn.norm.weight", lambda weight: weight + 1),
        "no gated norm weight": filled("linear_attn.norm.weight", 1),
        "no z gate": output("in_proj_z", lambda _, z: 0 * z + 1),
        "no convolution": newest_taps(1),
        "oldest tap dropped": newest_taps(3),
        "taps reversed": altered("conv1d.weight", lambda taps: taps[..., ::-1].copy()),
        "no SiLU after the taps": attribute("linear_attn", "activation", "linear"),
        "no decay": filled("A_log", -30),
        "no A_log": filled("A_log", 0),
        "no dt_bias": filled("dt_bias", 0),
        "decay ignores the token": output("in_proj_a", lambda _, a: 0 * a),
        "beta always 1": output("in_proj_b", lambda _, b: 0 * b + 30),
        "no L2 norm": patched("qwen3_5", "l2norm", lambda x, **_: x / 8),
        "state lost between chunks": delta_rule(forget_at_each_chunk),
        "key heads dealt in turn": delta_rule(deal_key_heads_in_turn),
        "default epsilon": config(rms_norm_eps=1e-6),
    },
    "qwen3_5-multimodal": {
        "default turned part": rope("rope_parameters", partial_rotary_factor=0.25),
        "default theta": rope("rope_parameters", rope_theta=10000.0),
    },
    "qwen3_5-upper": {f"no {m} bias": filled(f"{m}_proj.bias", 0) for m in "qkvo"},
    "gemma3": {
        **ANY_GEMMA,
        **{
            f"no 1 in {norm}": altered(f"{norm}.weight", lambda weight: weight - 1)
            for norm in (*GEMMA_NORMS, "model.norm")
        },
        "scaled by the head size": config(query_pre_attn_scalar=256),
        "default pattern": config(sliding_window_pattern=6),
        "no linear scaling": config(rope_scaling=None),
        "default theta": config(rope_theta=1e6),
        "default local theta": config(rope_local_base_freq=1e4),
    },
    "gemma3-multimodal": {
        "local RoPE scaled too": rope_of("sliding_attention", rope_type="linear", factor=4.0),
        "llama's default theta": rope_of("full_attention", rope_theta=10000.0),
        "window one too long": config(sliding_window=41),
    },
    "gemma4": {
        **ANY_GEMMA,
        **ANY_GEMMA_4,
        **{f"no gradient from layer {n}": lend_without_gradient(n) for n in (3, 4, 5, 6)},
        "no per-layer embeddings": filled("embed_tokens_per_layer.weight", 0),
        "those not scaled": attribute("embed_tokens_per_layer", "embed_scale", torch.tensor(1.0)),
        "no model projection": output("per_layer_model_projection", lambda _, y: 0 * y),
        "that not scaled": output("per_layer_model_projection", lambda _, y: 8 * y),
        "that not normed": skipped("per_layer_projection_norm"),
        "their sum not scaled": attribute("model", "per_layer_input_scale", 1.0),
        "no per-layer gate": output("per_layer_input_gate", lambda _, y: 0 * y + 1),
        "no per-layer output norm": skipped("post_per_layer_input_norm"),
    },
    "gemma4-multimodal": {
        "no soft cap": config(final_logit_softcapping=None),
        "wide MLP cut to half": output(
            "layers.3.mlp.up_proj", lambda _, y: y * (torch.arange(256) < 128)
        ),
    },
    "gemma4-lenders": {f"no gradient from layer {n}": lend_without_gradient(n) for n in (2, 3)},
    "gemma4-upper": {"no gradient from layer 3": lend_without_gradient(3)},
    "gemma4-k-as-v": {
        "v from the normed k": in_modules("self_attn", values_from_normed_keys),
        "no RoPE factor": rope_of("full_attention", factor=1.0),
        # Frequencies by the turned part's size, as other families have them.
        "partial for proportional": rope_of("full_attention", rope_theta=50.0**2),
    },
    "gemma4_unified": {
        **ANY_GEMMA_4,
        "v from the normed k": in_modules("self_attn", values_from_normed_keys),
        "no soft cap": config(final_logit_softcapping=None),
    },
    "phi3": {
        "k and v swapped": output("qkv_proj", lambda _, y: y[..., np.r_[:192, 384:576, 192:384]]),
        "gate and up swapped": output("gate_up_proj", lambda _, y: y.roll(128, -1)),
        "window one too long": config(sliding_window=21),
        "always the short factors": longrope_factors("short_factor", "long_factor"),
        "always the long factors": longrope_factors("long_factor", "short_factor"),
        "factors by the batch": pad_rows_together,
        "long a token early": long_after(31),
        "long a token late": long_after(33),
        "no amplitude": rope("rope_scaling", attention_factor=1.0),
    },
    "phi3-partial": {"default theta": rope("rope_parameters", rope_theta=10000.0)},
    "ministral3": {
        "no query scale": rope("rope_parameters", llama_4_scaling_beta=0.0),
        "no mscale": rope("rope_parameters", mscale=None),
        "no amplitude": rope("rope_parameters", attention_factor=1.0),
        "default betas": rope("rope_parameters", beta_fast=32.0, beta_slow=1.0),
    },
    "mistral3-fp8": {
        "no query scale": rope("rope_parameters", llama_4_scaling_beta=0.0),
        "no mscale": rope("rope_parameters", mscale=None),
    },
    "mistral3": {"tied": without_head},
    "qwen3_moe": {
        **any_router("mlp.gate"),
        "chosen weights normalized": config(norm_topk_prob=True),
        "one expert too few": config(num_experts_per_tok=1),
        "no window": config(use_sliding_window=False),
        "no q norm weight": filled("q_norm.weight", 1),
        "no dense MLP": output("layers.2.mlp", lambda _, y: 0 * y),
        "experts not quantized": experts_left_in_16_bits,
    },
    "qwen3_moe-fp8": {"chosen weights not normalized": config(norm_topk_prob=False)},
    "qwen3_moe-fused": {
        "experts not quantized": experts_left_in_16_bits,
        "no adapter on gate and up": experts_adapter("base_layer.lora_B.weight", np.zeros_like),
        "no adapter on down": experts_adapter("experts.lora_B.weight", np.zeros_like),
    },
    "qwen3_5_moe": {
        **any_router("mlp.gate"),
        "softmax over all experts": routing("mlp.gate", over_all_experts),
        "no shared expert": output("shared_expert", lambda _, y: 0 * y),
        "no shared gate": output("shared_expert_gate", lambda _, y: 0 * y + 30),
        "no gradient through that": output("shared_expert_gate", lambda _, y: y.detach()),
        "that quantized": routing_quantized,
    },
    "gpt_oss": {
        "no sinks": filled("sinks", -30),
        "one sink for all heads": altered("sinks", lambda sinks: np.full_like(sinks, sinks[0])),
        **{f"no {m} bias": filled(f"{m}_proj.bias", 0) for m in "qkvo"},
        **{f"no {stack} bias": filled(f"{stack}_bias", 0) for stack in STACKS},
        "no router bias": filled("router.bias", 0),
        "no gradient through the router": routing("router", lambda _, w, __: w.detach()),
        "softmax over all experts": routing("router", over_all_experts),
        "default limit": config(swiglu_limit=7.0),
        "gate not clamped": clamped_glu(lambda g, u, c: swish(g) * (u.clamp(-c, c) + 1)),
        "up not clamped below": clamped_glu(
            lambda g, u, c: swish(g.clamp(max=c)) * (u.clamp(max=c) + 1)
        ),
        "no 1 beside up": clamped_glu(lambda g, u, c: swish(g.clamp(max=c)) * u.clamp(-c, c)),
        "gradient past the clamp": clamped_glu(
            lambda g, u, c: swish(g.clamp(max=c)) * (leaky_clamp(u, c) + 1)
        ),
        "SiLU": config(swiglu_alpha=1.0),
        "adapter not interleaved": experts_adapter(
            "base_layer.lora_B.weight", lambda b: np.concatenate([b[::2], b[1::2]])
        ),
        "window one too long": config(sliding_window=7),
        "window on the other layer": config(layer_types=["full_attention", "sliding_attention"]),
        "yarn truncated": rope("rope_scaling", truncate=True),
        "no yarn amplitude": rope("rope_scaling", attention_factor=1.0),
        "attention not quantized": settings(quant="none"),
    },
    "gpt_oss-16-bit": {
        "default slope": config(swiglu_alpha=1.702),
        "gate and up not interleaved": altered(
            "experts.gate_up_proj", lambda w: np.concatenate([w[..., ::2], w[..., 1::2]], -1)
        ),
        "down not transposed": altered("experts.down_proj", lambda w: w.swapaxes(1, 2)),
        "experts not quantized": experts_left_in_16_bits,
    },
    "gpt_oss-unquantized": {
        "no yarn": config(rope_parameters={"rope_type": "default"}),
        "gate clamped below": clamped_glu(
            lambda g, u, c: swish(g.clamp(-c, c)) * (u.clamp(-c, c) + 1)
        ),
    },
    "mixtral": {
        **any_router("mlp.gate"),
        "softmax over all experts": routing("mlp.gate", over_all_experts),
        "no window": config(sliding_window=None),
        "llama's default theta": config(rope_theta=10000.0),
    },
    "mixtral-unquantized": {
        "no rsLoRA": adapter(use_rslora=False),
        "B expert by expert": experts_adapter("experts.lora_B.weight", expert_by_expert),
    },
    "granitemoe": {
        **any_router("router"),
        **NO_MULTIPLIERS,
        "softmax over all experts": routing("router", over_all_experts),
        "llama's attention scale": config(attention_multiplier=64**-0.5),
    },
    "gemma4-moe": {
        **any_router("router"),
        "no router scale": filled("router.scale", 1),
        "that the same everywhere": filled("router.scale", 5.6),
        "router not divided by the root": attribute("router", "scalar_root_size", 1.0),
        "no router norm": skipped("router.norm"),
        "no per-expert scale": filled("per_expert_scale", 1),
        "router quantized": routing_quantized,
        **{
            f"no {norm}": skipped(norm)
            for norm in (
                *("pre_feedforward_layernorm", "pre_feedforward_layernorm_2"),
                *(f"post_feedforward_layernorm{end}" for end in ("", "_1", "_2")),
            )
        },
        "SiLU in the experts": in_modules("experts", use_silu),
    },
    "gemma4-moe-nf4": {"experts not quantized": experts_left_in_16_bits},
}

# Those that only generation can have. Each must change a text.
FAULTS_IN_TEXT: dict[str, dict[str, Fault]] = {
    "qwen3_5": {
        "no recurrent state": patched(
            "qwen3_5", "torch_recurrent_gated_delta_rule", step_from_no_state
        ),
    },
    "phi3": {
        "short keys kept": patched(
            "phi3",
            "Phi3ForCausalLM.prepare_inputs_for_generation",
            transformers.GenerationMixin.prepare_inputs_for_generation,
        ),
    },
}


def errors_with(case: Case, fault: Fault) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        job = case.write(Path(folder))
        expected = outcome.load(case.name, job)
        actual = peer.run(fault(case, job), refuse_near_ties=False)
    mock.patch.stopall()
    return outcome.errors(actual, expected)


def main() -> None:
    unnoticed = []
    for case in CASES:
        if sys.argv[1:] and case.name not in sys.argv[1:]:
            continue
        for name, fault in FAULTS.get(case.name, {}).items():
            errors = errors_with(case, fault)
            margin = max(errors[kind] / outcome.TOLERANCES[kind] for kind in KINDS)
            print(f"{case.name:18} {name:34} {margin:8.1f}", flush=True)
            if not margin >= LEAST_MARGIN:
                unnoticed.append(f"{name} in {case.name}")
        for name, fault in FAULTS_IN_TEXT.get(case.name, {}).items():
            is_changed = errors_with(case, fault)["text"] > 0
            print(f"{case.name:18} {name:34} {'another' if is_changed else 'the same'} text")
            if not is_changed:
                unnoticed.append(f"{name} in {case.name}")
    if unnoticed:
        sys.exit(f"Under {LEAST_MARGIN} tolerances, or the same text: {', '.join(unnoticed)}")


if __name__ == "__main__":
    main()
