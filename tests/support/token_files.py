"""Files beside the tiny tokenizer.json, each with the tokens that transformers then makes of TEXT.

`compare.chats` checks these against transformers.
"""

import json
from pathlib import Path
from typing import Any

from support import tokenizer

TEXT = "<A> <B>x<|end|>y"
_A, _B, _END = [60, 65, 62], [60, 66, 62], tokenizer.END_TOKEN
_SPACE, _X, _Y = b" xy"
_FIRST, _SECOND = tokenizer.TOKEN_COUNT, tokenizer.TOKEN_COUNT + 1
_ONLY_A = [_FIRST, _SPACE, *_B, _X, _END, _Y]
_BOTH = [_FIRST, _SPACE, _SECOND, _X, _END, _Y]
_CONFIG, _MAP, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_DECODER = "added_tokens_decoder"

CASES: dict[str, tuple[dict[str, Any], list[int]]] = {
    "decoder": (
        {
            _CONFIG: {
                _DECODER: {"513": {"content": "<B>", "lstrip": True}, "512": {"content": "<A>"}}
            }
        },
        [_FIRST, _SECOND, _X, _END, _Y],
    ),
    "decoder beats older files": (
        {
            _CONFIG: {_DECODER: {"512": {"content": "<A>"}}},
            _ADDED: {"<B>": 513},
            _MAP: {"pad_token": "<B>"},
        },
        _ONLY_A,
    ),
    "added_tokens.json": ({_ADDED: {"<B>": 513, "<A>": 512}}, _BOTH),
    "map": ({_MAP: {"additional_special_tokens": ["<B>"], "pad_token": {"content": "<A>"}}}, _BOTH),
    "map extends extras": (
        {_CONFIG: {"extra_special_tokens": ["<A>"]}, _MAP: {"extra_special_tokens": ["<B>"]}},
        _BOTH,
    ),
    "older extras": ({_CONFIG: {"additional_special_tokens": ["<A>"]}}, _ONLY_A),
    "named extras": ({_CONFIG: {"extra_special_tokens": {"b": "<B>"}, "a_token": "<A>"}}, _BOTH),
    "split": (
        {_CONFIG: {"split_special_tokens": True, "pad_token": "<B>"}, _ADDED: {"<A>": 512}},
        [_FIRST, _SPACE, *_B, _X, 60, 124, 276, 100, 124, 62, _Y],
    ),
}

# Without a decoder the map beats the config, and these are the special tokens of transformers.
OVERRULED_CONFIG = {
    _CONFIG: {"pad_token": tokenizer.END_TEXT, "extra_special_tokens": ["<A>"]},
    _MAP: {"eos_token": {"content": "<B>"}, "pad_token": None, "extra_special_tokens": ["<C>"]},
}
AS_OVERRULED = {"eos_token": "<B>", "pad_token": None, "extra_special_tokens": ["<A>", "<C>"]}


def write(folder: Path, files: dict[str, Any]) -> None:
    tokenizer.write(folder)
    config = json.loads((folder / _CONFIG).read_text()) | files.get(_CONFIG, {})
    for name, content in (files | {_CONFIG: config}).items():
        (folder / name).write_text(json.dumps(content))
