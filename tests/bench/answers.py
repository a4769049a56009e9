"""The `generate` case: greedy answers to 50 prompts, from the real SmolLM2-135M-Instruct."""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from bench.cases import THREADS, Options
from support.data import write_rows
from support.processes import Process
from support.program import Nibble, flags

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_NEW_TOKENS = 128  # generate's default
LEAST_SPEED = 2
# The two sum in different orders, so now and then a near tie goes the other way.
LEAST_AGREEING = 48

# What each of side_by_side.py's peers is here.
PEER_OPTIONS: dict[str, Options] = {
    "plain": {"cache": "dynamic"},
    "tuned": {"cache": "dynamic"},
    "compiled": {"cache": "static", "compile": True},
}

# Some ask for a line and some for a page, as the rows of a real test set do.
TASKS = (
    "What is the capital of {country}?",
    "Write a SQL query that counts the rows of the table {table} whose status is 'open'.",
    "Explain in simple words how {topic} works.",
    "Rewrite this more formally: hey, the {table} report is late again, can you fix it?",
    "Give three tips for someone who will travel to {country} for the first time.",
)
COUNTRIES = "France Japan Kenya Peru Norway Egypt Canada India Portugal Vietnam"
TABLES = "orders tickets invoices shipments accounts claims bookings loans reviews repairs"
TOPICS = "rain sleep radar yeast inflation gravity recycling vaccination email photosynthesis"
PROMPTS = [
    task.format(country=country, table=table, topic=topic)
    for country, table, topic in zip(*map(str.split, (COUNTRIES, TABLES, TOPICS)), strict=True)
    for task in TASKS
]

# Given a peer's name, its module, its words and its log.
PeerStarter = Callable[[str, str, list[str], Path], Process]


@dataclass(frozen=True)
class Run:
    answers: list[str]
    seconds: float  # with the model loaded
    whole_seconds: float


def run_nibble(nibble: Nibble, job: Options) -> Run:
    start = time.monotonic()
    result = nibble.run("generate", device="cpu", json=True, **job)
    (seconds,) = re.findall(r"^answered .* in ([\d.]+) s$", result.stderr, re.MULTILINE)
    answers = [json.loads(line)["text"] for line in result.stdout.splitlines()]
    return Run(answers, float(seconds), time.monotonic() - start)


def run_peer(start_peer: PeerStarter, peer: str, job: Options, log: Path, limit_s: float) -> Run:
    start = time.monotonic()
    process = start_peer(peer, "bench.answers_peer", flags(job | PEER_OPTIONS[peer]), log)
    try:
        result = json.loads(process.finish(limit_s=limit_s).stdout)
    finally:
        process.kill()
    return Run(result["answers"], result["seconds"], time.monotonic() - start)


def count_equal(answers: list[str], others: list[str]) -> int:
    return sum(answer == other for answer, other in zip(answers, others, strict=True))


def run_case(
    nibble: Nibble, start_peer: PeerStarter, peers: list[str], scratch: Path, rounds: int
) -> bool:
    """Prints the figures, and returns whether nibble meets the targets."""
    model = huggingface_hub.snapshot_download(
        MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]
    )
    rows = [{"messages": [{"role": "user", "content": prompt}]} for prompt in PROMPTS]
    settings: Options = {"model": model, "max_new_tokens": MAX_NEW_TOKENS, "threads": THREADS}
    job = settings | {"data": write_rows(scratch / "prompts.jsonl", rows)}

    runs: dict[str, list[Run]] = {}
    for turn in range(1, rounds + 1):
        print(f"Round {turn} of {rounds}", file=sys.stderr)
        runs.setdefault("nibble", []).append(run_nibble(nibble, job))
        for peer in filter(PEER_OPTIONS.__contains__, peers):
            run = run_peer(start_peer, peer, job, scratch / f"{peer}-{turn}", limit_s=3600)
            runs.setdefault(f"Python, {peer}", []).append(run)
    ours = runs["nibble"][0].answers
    singles = [
        nibble.run("generate", device="cpu", prompt=prompt, **settings).stdout.removesuffix("\n")
        for prompt in PROMPTS
    ]

    print(f"\n{MODEL}, NF4, fp32: greedy answers to {len(PROMPTS)} prompts,")
    print(f"of up to {MAX_NEW_TOKENS} tokens, on {THREADS} threads\n")
    print(f"{'':20}{'seconds':>9}{'with loading':>14}{'equal answers':>15}")
    seconds, equal = {}, {}
    for name, own in runs.items():
        seconds[name] = statistics.median(run.seconds for run in own)
        equal[name] = count_equal(own[0].answers, singles)
        whole = statistics.median(run.whole_seconds for run in own)
        print(f"{name:20}{seconds[name]:9.2f}{whole:14.2f}{equal[name]:15}")
    print("\nAnswers are compared with those of single runs of nibble.")
    is_right = ours == singles and min(equal.values()) >= LEAST_AGREEING
    own_seconds = seconds.pop("nibble")
    if not seconds:
        return is_right
    ratio = min(seconds.values()) / own_seconds
    print(f"Speed: {ratio:.2f} times the fastest peer's (at least {LEAST_SPEED})\n", flush=True)
    return is_right and ratio >= LEAST_SPEED
