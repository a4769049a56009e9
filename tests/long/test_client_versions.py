"""The Python client with the oldest and the newest libraries that it allows, and no others."""

import subprocess
import sys
import tomllib

import pytest

from support import chats
from support.learners import Host
from support.program import ROOT

NEEDED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.mark.parametrize("bound", ["==", ">="], ids=["oldest", "newest"])
def test_an_example_runs(nibble, model, tmp_path, bound):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    wanted = [requirement.replace(">=", bound) for requirement in NEEDED]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)

    with Host(nibble, tmp_path / "jobs", model=chats.add_template(model)) as host:
        host.start()
        script = host.start_script(ROOT / "examples/supervised.py", "--steps", "2", python=python)

        assert script.finish().stderr == ""
    assert host.job("supervised").adapter_bytes()
