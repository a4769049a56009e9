"""Ten times the rows of a Parquet or Arrow file take ten times as long, and no more memory than
their tokens need."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import chats, data_sets
from support.program import Nibble

MOST_GROWTH = 12
BYTES_PER_TOKEN, BYTES_PER_EXAMPLE = 5, 16
SPARE_BYTES = 32 << 20
NOTE_BYTES = 400


def write_one_row_group(table, path):
    pq.write_table(table, path, row_group_size=len(table))


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


def chats_with_notes(count):
    """The notes cannot be compressed and are not read, so they show any file that is held whole."""
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), count * NOTE_BYTES, np.uint8)
    notes = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(NOTE_BYTES), count, [None, pa.py_buffer(letters)]
    )
    rows = [chats.chat(f"What follows {index}?", str(index + 1)) for index in range(count)]
    return data_sets.table_of(rows).append_column("note", notes)


def measure(nibble, model, path):
    """The count of examples, processor seconds, and the peak bytes beyond the examples' own."""
    launcher = ["/usr/bin/time", "--format", "%U %S %M"]
    log = nibble.run("data", model=model, data=path, threads=2, launcher=launcher).stderr
    examples, tokens = map(int, re.search(r"(\d+) examples, (\d+) tokens", log).groups())
    user_s, system_s, peak_kib = map(float, log.splitlines()[-1].split())
    kept_bytes = tokens * BYTES_PER_TOKEN + examples * BYTES_PER_EXAMPLE
    return examples, user_s + system_s, peak_kib * 1024 - kept_bytes


@pytest.mark.parametrize("write", [write_one_row_group, write_stream])
def test_a_million_rows_take_ten_times_as_long_as_100_000_in_bounded_memory(tmp_path, write):
    model, table = data_sets.write_tokenizer(tmp_path / "model"), chats_with_notes(1_000_000)
    write(table[:100_000], tmp_path / "few")
    write(table, tmp_path / "many")

    with Nibble(tmp_path / "nibble", limit_s=600) as nibble:
        few, few_s, few_bytes = measure(nibble, model, tmp_path / "few")
        many, many_s, many_bytes = measure(nibble, model, tmp_path / "many")

    print(
        f"{few_s:.2f} s and {few_bytes / 1e6:.0f} MB; {many_s:.2f} s and {many_bytes / 1e6:.0f} MB"
    )
    assert (few, many) == (100_000, 1_000_000)
    assert many_s < MOST_GROWTH * few_s
    assert many_bytes < few_bytes + SPARE_BYTES
