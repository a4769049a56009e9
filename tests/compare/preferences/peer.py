"""Runs a job with TRL's DPOTrainer, on the CPU in fp32. It pads each step into one batch."""

import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl

from compare.mathematics.peer import load_base
from compare.preferences import outcome
from compare.preferences.cases import Job
from support.data import IGNORED, Row, read_rows
from support.program import Nibble

datasets.disable_progress_bars()

_TRL_NAMES = {"reward_accuracy": "rewards/accuracies", "reward_margin": "rewards/margins"}


def load_tokenizer(folder: Path) -> Any:
    """As its file has it: transformers 5 replaces parts of some tokenizers."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def make_trainer(model: Any, folder: Path, rows: list[Row], scratch: str, **settings: Any) -> Any:
    """`folder` has the tokenizer. The settings are DPOConfig's."""
    usual = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    trainer = trl.DPOTrainer(
        model,
        args=trl.DPOConfig(output_dir=scratch, **{**usual, **settings}),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=load_tokenizer(folder),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _pick(line: Row, keys: tuple[str, ...], prefix: str = "") -> dict[str, float]:
    names = {key: key.removeprefix(prefix) for key in keys}
    return {key: line[prefix + _TRL_NAMES.get(name, name)] for key, name in names.items()}


def run(nibble: Nibble, job: Job) -> outcome.Steps:
    """For a job without an adapter, nibble only supplies the random A that it starts from."""
    settings, held_out = job.settings, read_rows(job.held_out)
    start = job.adapter or outcome.train(
        nibble, job, eval_data=None, learning_rate=0, max_steps=1, batch_size=1
    )
    base = load_base(job.model, settings.quant)
    model = peft.PeftModel.from_pretrained(base, start, is_trainable=True)
    base.lm_head.bias = None  # TRL reads it, and PEFT's wrapper for trained tokens lacks it
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(
            model,
            job.model,
            read_rows(job.data),
            scratch,
            loss_type=[settings.dpo_loss, "sft"],
            loss_weights=[1, settings.sft_weight],
            beta=settings.dpo_beta,
            max_length=settings.max_length,
            per_device_train_batch_size=settings.batch_size,
            per_device_eval_batch_size=len(held_out),
            num_train_epochs=settings.epochs,
            learning_rate=settings.learning_rate,
            lr_scheduler_type=settings.lr_scheduler,
            warmup_steps=settings.warmup_steps,
        )
        trainer.train()
        trainer.evaluate(datasets.Dataset.from_list(held_out))
    history = trainer.state.log_history
    steps = [_pick(line, outcome.STEP_KEYS) for line in history if "loss" in line]
    steps[-1] |= _pick(history[-1], outcome.EVAL_KEYS, "eval_")
    return steps


def examples_of(folder: Path, rows: list[Row], max_length: int) -> list[Row]:
    """What the trainer gives the model for rows of one shape: the chosen answer, then the other."""
    config = transformers.LlamaConfig(
        vocab_size=len(load_tokenizer(folder)),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    model = peft.get_peft_model(
        transformers.LlamaForCausalLM(config), peft.LoraConfig(task_type="CAUSAL_LM")
    )
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(model, folder, rows, scratch, max_length=max_length)
    examples = []
    for row in trainer.train_dataset:
        batch = trainer.data_collator([row])
        labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORED)
        for side, is_real in enumerate(batch["attention_mask"].bool()):
            ids = batch["input_ids"][side][is_real]
            examples.append({"input_ids": ids.tolist(), "labels": labels[side][is_real].tolist()})
    return examples
