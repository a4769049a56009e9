"""A tiny byte-level BPE tokenizer: 256 bytes, 255 pairs of common letters and an end token."""

import itertools
import json
from pathlib import Path

TOKEN_COUNT = 512
END_TOKEN = TOKEN_COUNT - 1
END_TEXT = "<|end|>"


def _byte_characters() -> list[str]:
    """GPT-2's alphabet: visible bytes stand for themselves, the others for U+0100 and up."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = itertools.count(0x100)
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


def write(folder: Path) -> None:
    """Writes tokenizer.json and tokenizer_config.json. A byte's id is its value."""
    characters = _byte_characters()
    letters = "etaoinshrdlcumw"
    merges = list(itertools.product([characters[ord(" ")], *letters, "p"], letters))
    tokens = characters + [left + right for left, right in merges]
    assert len(tokens) == END_TOKEN

    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description = {
        "version": "1.0",
        "added_tokens": [{"id": END_TOKEN, "content": END_TEXT, "special": True, **flags}],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": merges,
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_TEXT}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
