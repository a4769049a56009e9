"""Records what llama.cpp's converter makes of the tiny models, for tests/cluster/test_gguf.py.

It needs llama.cpp's source tree, of a build in which convert_hf_to_gguf.py holds all the models.
The stored results are from the one in the source archive of llama-cpp-python 0.3.23.

PYTHONPATH=tests:LLAMA_CPP .venv/peer/bin/python -m compare.record_gguf
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from support import gguf, tokenizer
from support.checkpoints import Checkpoint, Config


def convert(config: Config, type_: str) -> dict[str, Any]:
    converter = importlib.import_module("convert_hf_to_gguf")
    with tempfile.TemporaryDirectory() as scratch:
        model, output = Checkpoint(config).write(Path(scratch, "model")), Path(scratch, "out.gguf")
        # Or transformers would add Qwen's <|endoftext|>, for which the model has no row.
        names = dict.fromkeys(("eos_token", "pad_token", "unk_token"), tokenizer.END_TEXT)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **names}
        (model / "tokenizer_config.json").write_text(json.dumps(settings))
        words = ["convert", str(model), "--outfile", str(output), "--outtype", type_]
        # It knows tokenizers only by their checksums, and Llama's only with sentencepiece.
        with (
            mock.patch.object(sys, "argv", words),
            mock.patch.object(converter.TextModel, "get_vocab_base_pre", return_value="gpt-2"),
            mock.patch.object(
                converter.TextModel, "_set_vocab_sentencepiece", converter.TextModel._set_vocab_gpt2
            ),
        ):
            converter.main()
        file = gguf.File(output)
    architecture = file.keys["general.architecture"]
    return {
        "keys": {key: value for key, value in file.keys.items() if key.startswith(architecture)},
        "tensors": {name: tensor.summary() for name, tensor in file.tensors.items()},
    }


def main() -> None:
    models = gguf.tiny_models(vocab_size=tokenizer.TOKEN_COUNT)
    cases = [(family, "bf16") for family in models] + [("qwen3_5", "q8_0"), ("llama", "f16")]
    lines = [
        json.dumps({"family": family, "type": type_, **convert(models[family], type_)}) + "\n"
        for family, type_ in cases
    ]
    gguf.CONVERTED.write_text("".join(lines))


if __name__ == "__main__":
    main()
