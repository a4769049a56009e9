"""Rows whose columns need padding, and layouts of data sets with what `load_dataset` makes of them.

`make compare` checks the layouts against `datasets`.
"""

import gzip
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from support import chats, tokenizer
from support.data import Row

# -- Rows --

# It shows every key that a message, a tool or a call has, and every variable.
_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if mood is defined %}{{ mood }}{% endif %}{% if depth is defined %}{{ depth }}{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}"
    "{% if 'tool_calls' in message %}{{ message.tool_calls | tojson }}{% endif %}<|over|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def write_tokenizer(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.write(folder)
    chats.add_template(folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder


def _tool_chat(name: str, properties: Row, arguments: Row) -> Row:
    parameters = {"type": "object", "properties": properties}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [
            {"role": "user", "content": f"Use {name}."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "done"},
            {"role": "assistant", "content": "It is done."},
        ],
        "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}],
    }


_WEATHER = {"city": {"type": "string"}, "unit": {"nullable": True, "default": None}}
_SUM = {"terms": {"type": "array"}, "exact": {"type": "boolean"}, "count": {"type": "integer"}}

TWINS: dict[str, list[Row]] = {
    "tools": [
        _tool_chat("weather", _WEATHER, {"city": "Zürich", "unit": "C"}),
        _tool_chat("weather", _WEATHER, {"city": "Oslo"}),  # the schema would allow a null unit
        _tool_chat("sum", _SUM, {"terms": [2.0, 0.1, 1e-7, None], "exact": False, "count": 2**53}),
        _tool_chat("sum", _SUM, {}),
        {**chats.chat("Hello", 'a "quote", a \\, a tab\t, \x01 and 😀\r\non two lines')},
        {**chats.chat("Why?", "Because."), "chat_template_kwargs": {"mood": "calm"}},
        {**chats.chat("How?", "So."), "chat_template_kwargs": {"depth": 3}},
    ],
    "shapes": [
        {"instruction": "Add.", "input": "1 and 2", "output": "3", "id": 1},
        {"instruction": "Greet.", "output": "Hello"},
        {"text": "Plain text."},
        {"prompt": "One, two, ", "completion": "three"},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"question": "Six times seven?", "answer": 42},
    ],
    "pairs": [
        {"prompt": "Two and two: ", "chosen": "four", "rejected": "five"},
        {"chosen": "The sun is hot", "rejected": "The sun is cold"},
    ],
}


def table_of(rows: list[Row]) -> pa.Table:
    """With the columns of all rows."""
    return pa.Table.from_struct_array(pa.array(rows))


# -- Layouts --


def _card(yaml: str) -> bytes:
    return f"---\nlicense: mit\nconfigs:{yaml}\n---\n# Title\n\n---\n".encode()


def content_of(path: str) -> bytes:
    """A file of one row, whose text is its path."""
    if path.endswith(".parquet"):
        pq.write_table(pa.table({"text": [path]}), sink := io.BytesIO())
        return sink.getvalue()
    content = f"text\n{path}\n" if path.endswith(".csv") else json.dumps({"text": path}) + "\n"
    return gzip.compress(content.encode()) if path.endswith(".gz") else content.encode()


@dataclass(frozen=True)
class Layout:
    paths: list[str]
    chosen: dict[str, list[int]]  # the places in `paths`, for what follows OWNER/NAME
    card: bytes = b"# No front matter\n"

    def files(self) -> dict[str, bytes]:
        return {"README.md": self.card} | {path: content_of(path) for path in self.paths}


def subset_and_split(ending: str) -> tuple[str | None, str | None]:
    match = re.fullmatch(r"(?:/([^:]+))?(?::(.+))?", ending)
    assert match
    return match[1], match[2]


LAYOUTS = {
    "pushed": Layout(
        [
            "data/train-00001-of-00002.parquet",
            "data/train-00000-of-00002-9f1c.parquet",
            "data/test_sft-00000-of-00001.parquet",
            "extra/train.parquet",
        ],
        {"": [1, 0], ":test_sft": [2], "/default:train": [1, 0]},
    ),
    "split-in-folder": Layout(
        ["my_train/b.jsonl", "training/deep/er/a.jsonl", "dev/train.jsonl", "trainer/c.jsonl"],
        {"": [0, 1], ":validation": [2]},
    ),
    "split-in-name": Layout(
        ["a b/x-train.jsonl.gz", "train2.jsonl.gz", "eval_set.jsonl.gz", "latest.jsonl.gz"],
        {"": [1, 0], ":test": [2]},
    ),
    "no-splits": Layout(
        ["b.json", "a#1%.jsonl", "c.csv", "z/d.jsonl", ".e.jsonl", "__x/f.jsonl", "config.json"],
        {"": [1, 0, 3]},
    ),
    "only-test": Layout(["test.csv"], {"": [0]}),
    "subsets": Layout(
        ["en/1.parquet", "en/x/2.parquet", "de/train.parquet", "de/test.parquet", "fr/3.parquet"],
        {"": [2], ":test": [3], "/en": [4, 0], "/en:hard": [1], "/all": [3, 2, 0, 1, 4]},
        _card("""
- config_name: en
  data_files:
  - split: train
    path: ["fr/*", "en/?.parquet"]
  - split: hard
    path: en/**/2.parquet
- config_name: de
  data_dir: de
  default: true
- config_name: all
  data_files: "**/*.parquet" """),
    ),
}

TWO_SUBSETS = Layout(
    ["a.jsonl", "b.jsonl"],
    {"/b": [1]},
    _card("\n- {config_name: a, data_files: a.jsonl}\n- {config_name: b, data_files: [b.*]}"),
)
