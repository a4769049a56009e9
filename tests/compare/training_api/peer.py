"""Runs a case with PEFT, each loss's formula and torch's AdamW, one sequence at a time."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch

from compare.mathematics.peer import load_base
from compare.training_api.cases import RANK, REVEALING, Case, Sequence, Step
from compare.training_api.outcome import Outcome, joined
from support.data import token_rows, write_rows
from support.draws import Floats
from support.program import Nibble

_THRESHOLDS = {"importance_sampling": (0, 0), "ppo": (0.8, 1.2), "cispo": (0, 4)}


def _loss(step: Step, sequence: Sequence, p: Any) -> Any:
    weights = torch.tensor(sequence.weights)
    if step.loss == "cross_entropy":
        return -(weights * p).sum()
    if step.loss == "custom":
        return (weights * p).sum() ** 2 / 100
    ratio = torch.exp(p - torch.tensor(sequence.sampler_logprobs(p.tolist())))
    clipped = ratio.clamp(*(step.config.values() or _THRESHOLDS[step.loss]))
    if step.loss == "ppo":
        return -torch.minimum(ratio * weights, clipped * weights).sum()
    if step.loss == "cispo":
        return -(clipped.detach() * p * weights).sum()
    return -(ratio * weights).sum()


def _load(nibble: Nibble, case: Case, model: Path) -> Any:
    """`nibble train` supplies the random A, which a learner must therefore start from too."""
    start = nibble.train(
        model=model,
        data=write_rows(model.with_suffix(".jsonl"), token_rows(1)),
        lora_r=RANK,
        target_modules="all-linear,lm_head" if case.head else None,
        learning_rate=0,
        device="cpu",
    )
    return peft.PeftModel.from_pretrained(load_base(model, "nf4"), start.folder, is_trainable=True)


def run(nibble: Nibble, case: Case, folder: Path, in_bf16: bool = False) -> Outcome:
    model = _load(nibble, case, folder)
    trained = {n.replace(".default", ""): p for n, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values())

    def values() -> Floats:
        return joined({name: tensor.detach().numpy() for name, tensor in trained.items()})

    start = values()
    losses, logprobs, norms = [], [], []
    for step in case.steps:
        for call in step.calls:
            losses.append(0.0)
            for sequence in call:
                with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
                    logits = model(torch.tensor([sequence.tokens])).logits[0]
                table = logits.float().log_softmax(dim=1)
                p = table[range(len(table)), sequence.targets]
                loss = _loss(step, sequence, p)
                loss.backward()
                losses[-1] += loss.item()
                logprobs += p.tolist()
        adam = step.adam
        if adam is REVEALING:
            change = values() - start
            gradient = joined({name: tensor.grad.numpy() for name, tensor in trained.items()})
        most = adam.grad_clip_norm or math.inf
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), most).item())
        optimizer.param_groups[0].update(
            lr=adam.learning_rate,
            betas=(adam.beta1, adam.beta2),
            eps=adam.eps,
            weight_decay=adam.weight_decay,
        )
        optimizer.step()
        optimizer.zero_grad()
    return Outcome(np.array(losses), np.array(logprobs), np.array(norms), change, gradient)
