"""`make bench-text`: how fast `nibble data` tokenizes beside the tokenizers library, and how its
time and memory grow with the data.

nibble's time is the whole command's: it starts, loads the tokenizer, and reads, parses, tokenizes,
labels and keeps the rows. The library is timed only on loading the tokenizer and encoding strings
that are already in memory, with its fastest call, which computes no offsets.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import pyarrow.json
import pyarrow.parquet
import tokenizers

from bench.side_by_side import processor_name, read_peak_bytes
from support.data import Row
from support.program import program_path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_ROWS = 20_000
PEER_BATCH_ROWS = 1000  # as datasets.map gives them
MEGABYTE = 10**6
SAMPLE_S = 0.002
WHOLE = 262_144  # a --max-length that cuts no ordinary row

LEAST_SPEED_RATIO = 1.0
MOST_GROWTH = 12.0  # of the time, for ten times the rows
MOST_LONG_ROW_GROWTH = 20.0  # a heap is n log n; quadratic would be 100
MOST_BYTES_PER_TOKEN = 8.0
MOST_REFUSAL_S = 1.0

# English with some code, which every Python has: the reference manual.
WORDS = " ".join(topics[name] for name in sorted(topics)).split()


@dataclass(frozen=True)
class Run:
    seconds: float
    processor_seconds: float
    peak_bytes: int
    log: str

    @property
    def token_count(self) -> int:
        match = re.search(r"examples?, (\d+) tokens", self.log)
        assert match, self.log
        return int(match[1])


def passage(draws: random.Random, least_words: int, most_words: int) -> str:
    start = draws.randrange(len(WORDS) - most_words)
    return " ".join(WORDS[start : start + draws.randint(least_words, most_words)])


def chats(count: int) -> Iterator[Row]:
    draws = random.Random(1)
    for _ in range(count):
        question = {"role": "user", "content": passage(draws, 4, 16)}
        yield {"messages": [question, {"role": "assistant", "content": passage(draws, 8, 40)}]}


def write(path: Path, rows: Iterable[Row]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def write_parquet(path: Path, rows: Iterable[Row]) -> Path:
    """As one row group, which a careless reader would hold whole."""
    table = pyarrow.json.read_json(write(path, rows))
    pyarrow.parquet.write_table(table, path, row_group_size=len(table), compression="zstd")
    return path


def children_processor_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def verdict(text: str, is_met: bool) -> bool:
    print(f"  {text}{'' if is_met else '  MISSED'}", flush=True)
    return is_met


@dataclass(frozen=True)
class Bench:
    model: Path
    scratch: Path
    rounds: int

    def run_once(self, data: Path, status: int, *flags: str) -> Run:
        """Memory is sampled, since the figure at a child's exit includes its parent's peak."""
        command = [str(program_path()), "data", *flags, "--max-length", str(WHOLE)]
        command += ["--model", str(self.model), "--data", str(data)]
        log = self.scratch / "log"
        start_s, start_processor_s = time.monotonic(), children_processor_seconds()
        peaks: dict[int, int] = {}
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
            while process.poll() is None:
                peaks |= read_peak_bytes([process.pid])
                time.sleep(SAMPLE_S)
        seconds = time.monotonic() - start_s
        assert process.returncode == status, log.read_text()
        processor_s = children_processor_seconds() - start_processor_s
        return Run(seconds, processor_s, sum(peaks.values()), log.read_text())

    def run(self, data: Path, *flags: str, status: int = 0) -> Run:
        runs = (self.run_once(data, status, *flags) for _ in range(self.rounds))
        return min(runs, key=lambda run: run.seconds)

    def run_peer(self, texts: list[str]) -> tuple[float, int]:
        start = time.monotonic()
        tokenizer = tokenizers.Tokenizer.from_file(str(self.model / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        token_count = 0
        for first in range(0, len(texts), PEER_BATCH_ROWS):
            batch = tokenizer.encode_batch_fast(texts[first : first + PEER_BATCH_ROWS])
            token_count += sum(map(len, batch))
        return time.monotonic() - start, token_count

    def speed(self) -> bool:
        draws = random.Random(0)
        texts = [passage(draws, 50, 400) for _ in range(TEXT_ROWS)]
        data = write(self.scratch / "text.jsonl", ({"text": text} for text in texts))
        alone, ours = self.run(data, "--threads", "1"), self.run(data)
        peer_s, token_count = min(self.run_peer(texts) for _ in range(self.rounds))
        assert ours.token_count == token_count + TEXT_ROWS, "each row adds only its end token"

        print(f"{TEXT_ROWS:,} rows of text, {data.stat().st_size / MEGABYTE:.0f} MB")
        for name, seconds in [
            ("nibble, one thread", alone.seconds),
            ("nibble", ours.seconds),
            (f"tokenizers {tokenizers.__version__}", peer_s),
        ]:
            print(f"  {name:20}{seconds:6.2f} s{token_count / seconds / 1e6:7.2f} M tokens/s")
        ratio = peer_s / ours.seconds
        return verdict(f"{ratio:.2f} times the library's speed", ratio >= LEAST_SPEED_RATIO)

    def growth(
        self, row_count: int, name: str, writer: Callable[[Path, Iterable[Row]], Path]
    ) -> bool:
        print(f"Chats in {name}")
        runs = []
        for count in (row_count // 10, row_count):
            run = self.run(writer(self.scratch / "chats", chats(count)))
            print(
                f"  {count:9,} rows{run.token_count:12,} tokens{run.seconds:7.2f} s"
                f"{run.processor_seconds / run.seconds:5.1f} cores busy"
                f"{run.peak_bytes / MEGABYTE:6.0f} MB"
            )
            runs.append(run)
        few, many = runs
        ratio = many.seconds / few.seconds
        per_token = (many.peak_bytes - few.peak_bytes) / (many.token_count - few.token_count)
        constant = (many.peak_bytes - per_token * many.token_count) / MEGABYTE
        return verdict(f"{ratio:.1f} times the time", ratio <= MOST_GROWTH) & verdict(
            f"{per_token:.1f} bytes a token plus {constant:.0f} MB",
            per_token <= MOST_BYTES_PER_TOKEN,
        )

    def long_row(self) -> bool:
        """In processor time, less the start-up, which would hide the growth."""
        print("One row without spaces")
        letters = re.sub("[^a-z]", "", "".join(WORDS))
        is_met = True
        for name, unit in [("letters of prose", letters), ("one letter", "a")]:
            text = unit * (10 * MEGABYTE // len(unit) + 1)
            rows = ([{"text": text[:size]}] for size in (2, MEGABYTE, 10 * MEGABYTE))
            runs = [self.run(write(self.scratch / "long.jsonl", row)) for row in rows]
            start_s, short_s, long_s = (run.processor_seconds for run in runs)
            ratio = (long_s - start_s) / (short_s - start_s)
            is_met &= verdict(
                f"{name}: 1 MB {short_s:.2f} s, 10 MB {long_s:.2f} s, {ratio:.1f} times the work"
                f" and {runs[-1].peak_bytes / MEGABYTE:.0f} MB",
                ratio <= MOST_LONG_ROW_GROWTH,
            )
        return is_met

    def refusals(self) -> bool:
        print("Past the limits")
        endless, nested = self.scratch / "endless.jsonl", self.scratch / "nested.jsonl"
        endless.write_text('{"text": "')
        os.truncate(endless, 10_000 * MEGABYTE)
        nested.write_text('{"text": ' + "[" * 10 * MEGABYTE)
        is_met = True
        for name, data in [("a row of 10 GB", endless), ("ten million levels", nested)]:
            run = self.run(data, status=1)
            assert "over the limit" in run.log, run.log
            is_met &= verdict(
                f"{name}: refused in {run.seconds:.2f} s", run.seconds <= MOST_REFUSAL_S
            )
        return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder or a Hugging Face name")
    parser.add_argument("--chat-rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=2, help="the fastest counts")
    arguments = parser.parse_args()
    model = Path(arguments.model)
    if not model.is_dir():
        files = ["*.json", "*.jinja"]
        model = Path(huggingface_hub.snapshot_download(arguments.model, allow_patterns=files))

    print(f"{arguments.model}, {len(os.sched_getaffinity(0))} cores of {processor_name()}\n")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(model, Path(folder), arguments.rounds)
        met = [
            bench.speed(),
            bench.growth(arguments.chat_rows, "JSON Lines", write),
            bench.growth(arguments.chat_rows, "Parquet", write_parquet),
            bench.long_row(),
            bench.refusals(),
        ]
    if not all(met):
        sys.exit("nibble misses a target.")


if __name__ == "__main__":
    main()
