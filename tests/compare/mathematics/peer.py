"""Runs a job with transformers + PEFT + bitsandbytes, on the CPU in fp32.

The steps are Trainer's own, so that batching, the loss's divisor, clipping, AdamW and the schedule
are not ours. It pads each step into one batch, where nibble packs several micro-batches.
Under LongRoPE, where a batch's length chooses the frequencies, each row is a batch of its own.
"""

import json
import math
import statistics
import tempfile
import warnings
from pathlib import Path
from typing import Any

import bitsandbytes
import peft
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from compare.mathematics import dropout, fp8, nf4, rounding
from compare.mathematics.cases import Job, WithDropout
from compare.mathematics.outcome import Outcome, Reading, Step, adapter_change
from support.adapters import CONFIG_FILE, read_tensors
from support.data import IGNORED, Row, read_rows

# Where the two likeliest tokens' logits are closer than this, rounding could choose either.
CLEAR_LOGIT_GAP = 2e-3
# The same for a router's last chosen expert and the next, even with bf16's rounding.
CLEAR_ROUTER_GAP = 0.1

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
warnings.filterwarnings("ignore", message="Could not find a config file")  # of the base, on saving
warnings.filterwarnings("ignore", message="Model has `tie_word_embeddings=True`")
warnings.filterwarnings("ignore", message="Setting `save_embedding_layers`")


class NearTieError(Exception):
    """A choice of tokens or of experts that no other implementation can be held to."""


def keep_in_fp32(model: Any) -> None:
    """transformers loads some weights of a quantized model as stored, whatever `dtype`."""
    for parameter in model.parameters():
        if not isinstance(parameter, bitsandbytes.nn.Params4bit):
            parameter.data = parameter.data.float()
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.compute_dtype = torch.float32
            module.support_avx512bf16_for_cpu = False  # or evaluation switches to a bf16 kernel


def named_class(folder: Path) -> Any:
    """For a multimodal checkpoint, an auto class may load the text model alone."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name)


def _load(model_class: Any, folder: Path | None, **options: Any) -> Any:
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not report["missing_keys"], report
    # Of a quantized model, transformers passes over the keys and values that a layer borrows.
    assert not [name for name in report["unexpected_keys"] if ".self_attn." not in name], report
    return model


def _load_dequantized(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    stated = config.quantization_config
    del config.quantization_config
    tensors: dict[str, Any] = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    if stated["quant_method"] == "bitsandbytes":
        tensors = nf4.dequantize_stored(tensors)
    else:
        tensors = fp8.dequantize_stored(tensors, stated)
    return _load(named_class(folder), None, config=config, state_dict=tensors)


def _has_separate_experts(folder: Path) -> bool:
    return any(".experts.0." in name for f in folder.glob("*.safetensors") for name in load_file(f))


def load_base(folder: Path, quant: str) -> Any:
    stated = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    method = stated.get("quant_method")
    if method == "bitsandbytes" and not _has_separate_experts(folder):
        model = _load(named_class(folder), folder, device_map="cpu")
        keep_in_fp32(model)
        rounding.round_experts(model, nf4.rounded)  # bitsandbytes has no form for a stack
        return model
    if method not in (None, "mxfp4"):  # transformers can train neither FP8 nor experts in NF4
        return _load_dequantized(folder)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if method else {}
    model = _load(named_class(folder), folder, device_map="cpu", **options)
    keep_in_fp32(model)
    if quant != "none":
        rounded = {"nf4": nf4.rounded, "fp8": fp8.rounded}[quant]
        rounding.round_linears(model, rounded)
        if not method:
            rounding.round_experts(model, rounded)
    return model


def save_as_nf4(folder: Path, output: Path) -> None:
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=torch.bfloat16,
        bnb_4bit_compute_dtype=torch.float32,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", quantization_config=config
    )
    model.save_pretrained(output, max_shard_size="100KB")


def load_model(job: Job, adapter: Path | None) -> Any:
    model = load_base(job.model, job.settings.quant)
    if adapter is None:
        return model
    indices = json.loads((adapter / CONFIG_FILE).read_text()).get("trainable_token_indices") or []
    tokens = indices["embed_tokens"] if isinstance(indices, dict) else indices
    if max(tokens, default=0) >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(max(tokens) + 1)
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    # PEFT passes over stray keys and only warns of missing ones.
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    stored = read_tensors(adapter)
    assert loaded.keys() == stored.keys(), f"missing or stray: {loaded.keys() ^ stored.keys()}"
    assert all(torch.equal(loaded[name], torch.from_numpy(stored[name])) for name in stored)
    return model


def _pad(rows: list[Row]) -> dict[str, Any]:
    """On the right, where causal attention needs no mask."""

    def padded(key: str, filler: int) -> Any:
        columns = [torch.tensor(row[key]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(columns, batch_first=True, padding_value=filler)

    return {"input_ids": padded("input_ids", 0), "labels": padded("labels", IGNORED)}


def takes_rows_alone(model: Any) -> bool:
    return bool(model.config.get_text_config().rope_parameters.get("rope_type") == "longrope")


def evaluate(model: Any, job: Job) -> tuple[float, int]:
    return evaluate_rows(model, read_rows(job.data))


def evaluate_rows(model: Any, rows: list[Row]) -> tuple[float, int]:
    """The mean loss over the rows' targets, and their number."""
    batches = [_pad([row]) for row in rows] if takes_rows_alone(model) else [_pad(rows)]
    counts = [int((batch["labels"][:, 1:] != IGNORED).sum()) for batch in batches]
    with torch.no_grad():
        losses = [model.eval()(**batch).loss.item() for batch in batches]
    return statistics.fmean(losses, counts), sum(counts)


def _continue_prompt(model: Any, job: Job, refuse_near_ties: bool) -> str:
    # transformers 5 replaces parts of some tokenizers; nibble follows the file.
    tokenizer = tokenizers.Tokenizer.from_file(str(job.model / "tokenizer.json"))
    prompt = torch.tensor([tokenizer.encode(job.prompt).ids])
    sample = model.eval().generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=job.new_token_count,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best, second = torch.cat(sample.logits).topk(2).values.unbind(dim=1)
    if refuse_near_ties and (best - second).min() < CLEAR_LOGIT_GAP:
        raise NearTieError(f"two tokens nearly tie after {job.prompt!r}; choose another prompt")
    return str(tokenizer.decode(sample.sequences[0, prompt.shape[1] :].tolist()))


def _refuse_router_ties(model: Any) -> None:
    def check(_: Any, __: Any, outputs: Any) -> None:
        scores, _, choices = outputs
        logits = scores.log() if is_gemma else scores  # its router returns probabilities
        *_, last, next_best = logits.topk(choices.shape[1] + 1).values.unbind(dim=1)
        if (gap := (last - next_best).min()) < CLEAR_ROUTER_GAP:
            raise NearTieError(f"two experts' logits are only {gap:.2g} apart; change the weights")

    is_gemma = model.config.model_type.startswith("gemma4")
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(check)


def _read(model: Any, job: Job, refuse_near_ties: bool) -> Reading:
    loss, target_count = evaluate(model, job)
    text = _continue_prompt(model, job, refuse_near_ties)
    return Reading(loss, math.exp(loss), target_count, text)


def train(model: Any, job: Job, output: Path) -> list[Step]:
    settings = job.settings
    batch_size = 1 if takes_rows_alone(model) else settings.batch_size
    arguments = transformers.TrainingArguments(
        output_dir=output,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=settings.batch_size // batch_size,
        num_train_epochs=settings.epochs,
        max_steps=settings.max_steps or -1,
        learning_rate=settings.learning_rate,
        lr_scheduler_type=settings.lr_scheduler,
        warmup_steps=settings.warmup_steps,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        train_sampling_strategy="sequential",
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    if isinstance(settings, WithDropout):
        dropout.install(model, settings.lora_dropout, len(read_rows(job.data)), batch_size)
    trainer = transformers.Trainer(
        model, arguments, data_collator=_pad, train_dataset=read_rows(job.data)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    model.save_pretrained(output)
    lines = [line for line in trainer.state.log_history if "loss" in line]
    return [Step(line["loss"], line["grad_norm"], line["learning_rate"]) for line in lines]


def run(job: Job, refuse_near_ties: bool = True) -> Outcome:
    def load(adapter: Path | None) -> Any:
        model = load_model(job, adapter)
        if refuse_near_ties:
            _refuse_router_ties(model)
        return model

    with tempfile.TemporaryDirectory() as output:
        return Outcome(
            base=_read(load(None), job.without_new_tokens(), refuse_near_ties),
            adapted=_read(load(job.adapter), job, refuse_near_ties),
            steps=train(load(job.adapter), job, Path(output)),
            change=adapter_change(job, Path(output)),
        )
