"""The pipelines of published tokenizers, over small vocabularies, against AutoTokenizer."""

import itertools
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import pre_tokenizers
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from support.data import Row, write_rows
from support.program import Nibble

END = "<eos>"
PIECES = [
    *("the", "The", "THE", "camelCase", "'s", "'LL", "1", "2024", "/", "//", ".", "?!", "<td>"),
    *(" ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u2581", "<bos>", "<unused7>"),
    *("e\u0301", "\u00e9", "\u01c5", "नमस्ते", "สวัสดี", "مَرْحَبًا", "你好"),
]
RARE_PIECES = ["\U0001f44b\U0001f3fd", "\ua66e", " " * 40, "\n" * 40]  # not in the vocabulary
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
TEKKEN_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BEHAVIORS = ("isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous")


def texts(seed: int, pieces: list[str]) -> list[str]:
    draw = random.Random(seed)
    return ["the" + "".join(draw.choices(pieces, k=draw.randint(1, 30))) for _ in range(300)]


def learn_merges(tokenizer: Any, **options: Any) -> Any:
    trainer: Any = tokenizers.trainers.BpeTrainer
    tokenizer.train_from_iterator(
        texts(1, PIECES), trainer(vocab_size=1500, show_progress=False, **options)
    )
    return tokenizer


def gemma() -> Any:
    """With byte fallback, and thousands of added tokens, runs of whitespace among them."""
    tokenizer = transformers.GemmaTokenizer().backend_tokenizer
    names = ["<pad>", END, "<bos>", "<unk>", "<mask>"]
    learn_merges(tokenizer, special_tokens=names + [f"<0x{byte:02X}>" for byte in range(256)])
    description = json.loads(tokenizer.to_str())
    description["added_tokens"] = [t for t in description["added_tokens"] if t["content"] in names]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    runs = [character * count for character in "\n\t\u2581" for count in range(1, 32)]
    added = [*runs, "<td>", *(f"<unused{i}>" for i in range(6242))]
    added.remove("\u2581")
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", tokenizer.token_to_id("<bos>"))]
    )
    return tokenizer


def byte_level(pattern: Any, behavior: str = "isolated", **options: bool) -> Any:
    """Its merges are learned without the split, so that a wrong cut shows."""
    ignore_merges = options.get("ignore_merges", False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.pre_tokenizer = spelling
    learn_merges(tokenizer, special_tokens=[END], initial_alphabet=spelling.alphabet())
    split = pre_tokenizers.Split(pattern, behavior, invert=options.get("invert", False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, spelling])
    return tokenizer


def cases() -> Iterator[tuple[str, Any, Row]]:
    """Each is a model's type, its tokenizer.json and its tokenizer_config.json."""
    regex, generic = tokenizers.Regex, {"tokenizer_class": "TokenizersBackend"}
    for model_type in ("gemma3", "gemma4"):
        yield model_type, gemma(), {"tokenizer_class": "GemmaTokenizer"}
    own, older = tokenization_qwen3_5.PRETOKENIZE_REGEX, tokenization_qwen2.PRETOKENIZE_REGEX
    qwen = {"tokenizer_class": "Qwen2Tokenizer", "pretokenize_regex": own}
    for pattern in (own, older):
        yield "qwen3_5", byte_level(regex(pattern)), qwen
    tekken = byte_level(regex(TEKKEN_PATTERN), ignore_merges=True)
    yield "mistral3", tekken, {"tokenizer_class": "LlamaTokenizerFast"}
    yield "ministral3", tekken, generic
    phi = byte_level(regex(older), "removed", invert=True)
    yield "phi3", phi, {"tokenizer_class": "GPT2Tokenizer"}
    for pattern, behavior, invert in itertools.product(
        (" ", ".", regex(r"\s|\p{N}+")), BEHAVIORS, (False, True)
    ):
        yield "llama", byte_level(pattern, behavior, invert=invert), generic


def main() -> None:
    given = [text + " ." for text in texts(2, PIECES + RARE_PIECES)]
    case_count = 0
    with tempfile.TemporaryDirectory() as scratch, Nibble(Path(scratch)) as nibble:
        folder = Path(scratch)
        data = write_rows(folder / "texts.jsonl", [{"text": text} for text in given])
        for model_type, tokenizer, settings in cases():
            tokenizer.save(str(folder / "tokenizer.json"))
            (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": END}))
            (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
            theirs: Any = transformers.AutoTokenizer.from_pretrained(folder)
            lines = nibble.run("data", model=folder, data=data, json=True).stdout.splitlines()
            for text, line in zip(given, lines, strict=True):
                expected = [*theirs.encode(text), theirs.eos_token_id]
                assert json.loads(line)["input_ids"] == expected, (model_type, case_count, text)
            case_count += 1
    print(f"{case_count} tokenizers give the ids of AutoTokenizer on {len(given)} texts")


if __name__ == "__main__":
    main()
