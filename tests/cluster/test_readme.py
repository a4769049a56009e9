"""The README's commands, as they stand there, on a tiny model in the place of the hub's."""

import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq

from support import chats, gguf
from support.checkpoints import Checkpoint
from support.program import ROOT

MODEL = "Qwen/Qwen3-0.6B"
ANSWERS = {"Up": "Sky.", "Down": "Sea."}
# A generated model has everything to learn.
EAGER = {"NIBBLE_LEARNING_RATE": "1e-2", "NIBBLE_MAX_STEPS": "80", "NIBBLE_THREADS": "1"}


def commands_under(heading):
    section = (ROOT / "README.md").read_text().partition(f"## {heading}\n")[2]
    block = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def write_chats(path, pairs):
    pq.write_table(pa.Table.from_pylist([chats.chat(*pair) for pair in pairs]), path)


def follow_the_path_to_an_exported_model(nibble, folder):
    """Returns the result of each command, by its name."""
    chats.add_template(Checkpoint(gguf.tiny_models()["qwen3"]).write(folder / MODEL))
    write_chats(folder / "train.parquet", [*ANSWERS.items()] * 10)
    write_chats(folder / "test.parquet", [*ANSWERS.items(), ("Up", "Not taught.")])
    nibble.environment |= EAGER
    commands = commands_under("From your data to a scored, exported model")
    assert {program for program, *_ in commands} == {"nibble"}
    return {words[0]: nibble.run(*words) for _, *words in commands}


def test_the_path_from_data_to_a_scored_exported_model(nibble, tmp_path):
    folder = tmp_path / "nibble"

    results = follow_the_path_to_an_exported_model(nibble, folder)

    assert "20 examples" in results["data"].stderr
    assert results["generate"].stdout.splitlines() == ["Sky.", "Sea.", "Sky."]
    assert "exact match: 2 of 3" in results["generate"].stderr
    merged = nibble.run("generate", model="runs/merged", data="test.parquet")
    assert merged.stdout == results["generate"].stdout
    exported = gguf.File(folder / "runs/gguf/model.gguf")
    assert exported.keys["general.architecture"] == "qwen3"
    assert "FROM ./model.gguf" in (folder / "runs/gguf/Modelfile").read_text()
