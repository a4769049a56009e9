"""An adapter on experts has one order in files and another on the wire, and takes no dropout."""

import pytest

from support.checkpoints import Checkpoint, tiny_config
from support.fleet import Fleet
from support.program import Output


@pytest.fixture
def job(tmp_path, data):
    model = Checkpoint(tiny_config("mixtral")).write(tmp_path / "experts")
    return {"model": model, "data": data, "target_modules": "all-linear,experts", "batch_size": 2}


def test_fetch_gives_the_bytes_of_the_checkpoint(nibble, job, tmp_path):
    fetched = Output(tmp_path / "fetched")
    with Fleet(nibble, job | {"max_steps": 4}, tmp_path) as fleet:
        fleet.serve()
        fleet.gather("a")
        fleet.save_at(2)

        fleet.control("fetch", output=fetched.folder)

        assert fetched.adapter_bytes() == Output(fleet.checkpoints()[2]).adapter_bytes()


def test_dropout_is_refused_before_any_worker_comes(nibble, job, tmp_path):
    options = {"output": tmp_path / "output", "listen": "127.0.0.1:0", "lora_dropout": 0.1}

    result = nibble.run("server", status=1, **job, **options)

    assert "--lora-dropout" in result.stderr
    assert "experts" in result.stderr
