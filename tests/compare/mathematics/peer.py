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

from compare.mathematics import fp8, nf4
from compare.mathematics.cases import Job
from compare.mathematics.outcome import Outcome, Reading, Step, adapter_change
from support.adapters import read_tensors
from support.data import IGNORED, Row, read_rows

# Where the two likeliest tokens' logits are closer than this, rounding could choose either.
CLEAR_LOGIT_GAP = 2e-3

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
warnings.filterwarnings("ignore", message="Could not find a config file")  # of the base, on saving


class NearTieError(Exception):
    """A greedy continuation that no other implementation can be held to."""


def keep_in_fp32(model: Any) -> None:
    """Of an NF4 checkpoint, whose other weights transformers loads as stored, whatever `dtype`."""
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


def load_base(folder: Path, quant: str) -> Any:
    stated = json.loads((folder / "config.json").read_text()).get("quantization_config")
    if stated and stated["quant_method"] != "bitsandbytes":
        return fp8.load_dequantized(named_class(folder), folder)
    model, report = named_class(folder).from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", output_loading_info=True
    )
    assert not report["missing_keys"], report
    if stated:
        keep_in_fp32(model)
    elif quant == "nf4":
        nf4.round_layers(model)
    elif quant == "fp8":
        fp8.round_layers(model)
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
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    # PEFT passes over stray keys and only warns of missing ones.
    loaded, stored = peft.get_peft_model_state_dict(model), read_tensors(adapter)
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


def _read(job: Job, adapter: Path | None, refuse_near_ties: bool) -> Reading:
    model = load_model(job, adapter)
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
    trainer = transformers.Trainer(
        model, arguments, data_collator=_pad, train_dataset=read_rows(job.data)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    model.save_pretrained(output)
    lines = [line for line in trainer.state.log_history if "loss" in line]
    return [Step(line["loss"], line["grad_norm"], line["learning_rate"]) for line in lines]


def run(job: Job, refuse_near_ties: bool = True) -> Outcome:
    with tempfile.TemporaryDirectory() as output:
        return Outcome(
            base=_read(job, None, refuse_near_ties),
            adapted=_read(job, job.adapter, refuse_near_ties),
            steps=train(load_model(job, job.adapter), job, Path(output)),
            change=adapter_change(job, Path(output)),
        )
