"""The README.md and the nibble.json beside a job's adapter, and the base that they lead to."""

import json
import os
import re
import shutil
import socket
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from support import adapters
from support.chats import chat
from support.checkpoints import Checkpoint, generate_weights, tiny_config
from support.data import read_rows, token_rows, write_rows
from support.errors import error_line
from support.program import Nibble, Output
from support.quantized import Fp8, Nf4

NAME = "maker/tiny"
RELEASED = Path(__file__).parent / "released/finished"
TRAINED_COMMIT, LATER_COMMIT = "a" * 40, "b" * 40
SETTINGS = {"quant": "none", "lora_r": 4, "learning_rate": 0.03, "max_steps": 3, "batch_size": 4}


def publish(hub_cache, commit, dtype, config=None):
    """Makes a tiny model the newest of its name in the hub's cache."""
    repository = hub_cache / ("models--" + NAME.replace("/", "--"))
    folder = Checkpoint(config or tiny_config(), dtype).write(repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return folder


def table(folder):
    text = (folder / "README.md").read_text().replace("`", "")
    return dict(re.findall(r"^\| (.+?) \| (.+) \|$", text, re.MULTILINE))


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a job's "output", and the "hub" cache that has its base."""
    folder = tmp_path_factory.mktemp("finished")
    publish(folder / "hub", TRAINED_COMMIT, "bfloat16")
    data = write_rows(folder / "data.jsonl", token_rows(16))
    with Nibble(folder / "nibble") as nibble:
        nibble.environment["HF_HUB_CACHE"] = str(folder / "hub")
        evaluation = {"eval_fraction": 0.25, "eval_steps": 1}
        nibble.train(
            folder / "output", model=NAME, data=data, device="cpu", **SETTINGS, **evaluation
        )
    return folder


@pytest.fixture
def base(finished):
    (folder,) = finished.glob("hub/*/snapshots/*")
    return folder


def test_the_card_has_the_base_the_settings_and_the_final_loss(finished):
    output = finished / "output"
    last = Output(output).metrics()[-1]

    rows = table(output)

    assert f"\nbase_model: {NAME}\n" in (output / "README.md").read_text()
    assert rows["Training loss of the last step"] == f"{last['loss']:.4f}"
    assert rows["Loss on held-out data"] == f"{last['eval_loss']:.4f}"
    assert rows["Examples in the data"] == "12"
    for name, value in SETTINGS.items():
        assert rows["--" + name.replace("_", "-")] == str(value)


def plotted(folder):
    """The curves of the picture that the card links to, as read off its axes: {step: loss}."""
    (name,) = re.findall(r"!\[.+\]\((.+)\)", (folder / "README.md").read_text())
    svg = ElementTree.parse(folder / name).getroot()
    ticks = [text for text in svg.findall("{*}text") if text.text[0].isdigit()]

    def scale(axis, anchor, baseline):
        own = [tick for tick in ticks if tick.get("text-anchor") == anchor]
        pixels = [float(tick.get(axis)) - baseline for tick in own]
        return np.polynomial.Polynomial.fit(pixels, [float(tick.text) for tick in own], deg=1)

    step_at, loss_at = scale("x", "middle", 0), scale("y", "end", 4)
    curves = []
    for line in svg.findall("{*}polyline"):
        x, y = np.array([pair.split(",") for pair in line.get("points").split()], float).T
        curves.append(dict(zip(step_at(x).round(), loss_at(y), strict=True)))
    return curves


@pytest.mark.parametrize("adapter", ["output", "output/best", "output/checkpoints/step-00000003"])
def test_the_plot_shows_both_losses_up_to_the_adapters_step(finished, adapter):
    rows = table(finished / adapter)
    lines = read_rows(finished / "output/metrics.jsonl")[: int(rows["Steps"])]

    training, held_out = plotted(finished / adapter)

    assert training == pytest.approx({line["step"]: line["loss"] for line in lines}, abs=5e-3)
    later = {line["step"]: line["eval_loss"] for line in lines}
    assert held_out == pytest.approx({0: lines[0]["initial_eval_loss"], **later}, abs=5e-3)
    assert rows["Loss on held-out data before training"] == f"{lines[0]['initial_eval_loss']:.4f}"


def test_a_merged_model_has_the_plot_too(nibble, finished, base, tmp_path):
    nibble.run("merge", model=base, adapter=finished / "output", output=tmp_path / "merged")

    assert plotted(tmp_path / "merged") == plotted(finished / "output")


def test_a_long_run_has_a_small_plot_that_keeps_its_lowest_and_last_loss(nibble, base, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", token_rows(4, shortest=2, longest=3))
    job = {"max_steps": 301, "batch_size": 1, "eval_fraction": 0.25, "eval_steps": 1}
    output = nibble.train(model=base, data=data, device="cpu", threads=1, lora_r=1, **job)

    training, held_out = plotted(output.folder)

    lowest = min(output.metrics(), key=lambda line: line["eval_loss"])
    assert len(training) == 151
    assert set(held_out) == {*range(0, 301, 8), lowest["step"], 301}
    assert (output.folder / "loss.svg").stat().st_size < 12_000


def test_a_picture_of_the_users_own_stays_and_is_not_linked(nibble, base, tmp_path):
    own = tmp_path / "output/loss.svg"
    own.parent.mkdir()
    own.write_text("<svg/>")
    data = write_rows(tmp_path / "data.jsonl", token_rows(4))

    nibble.train(own.parent, model=base, data=data, device="cpu", max_steps=1)

    assert own.read_text() == "<svg/>"
    assert own.name not in own.with_name("README.md").read_text()


def test_the_best_adapter_has_a_card_of_its_own(finished):
    best = min(Output(finished / "output").metrics(), key=lambda line: line["eval_loss"])

    rows = table(finished / "output/best")

    assert best["step"] < SETTINGS["max_steps"]
    assert rows["Steps"] == str(best["step"])
    assert rows["Loss on held-out data"] == f"{best['eval_loss']:.4f}"


@pytest.mark.parametrize("adapter", ["output", "output/best", "output/checkpoints/step-00000003"])
def test_merge_takes_the_base_that_was_trained_on(nibble, finished, base, tmp_path, adapter):
    hub = shutil.copytree(finished / "hub", tmp_path / "hub")
    publish(hub, LATER_COMMIT, "float16")
    nibble.environment["HF_HUB_CACHE"] = str(hub)
    adapter = finished / adapter

    nibble.run("merge", model=NAME, adapter=adapter, output=tmp_path / "default")

    nibble.run("merge", model=base, adapter=adapter, output=tmp_path / "stated", quant="none")
    assert weights(tmp_path / "default") == weights(tmp_path / "stated")
    assert table(tmp_path / "default") == table(adapter)


def test_another_base_format_is_obeyed_with_a_warning(nibble, finished, base, tmp_path):
    result = nibble.run(
        "merge", model=base, adapter=finished / "output", output=tmp_path / "out", quant="nf4"
    )

    assert "trained with --quant none" in result.stderr
    assert "quantized to NF4" in result.stderr


def test_a_checkpoint_in_another_format_is_pointed_out(nibble, finished, tmp_path):
    nf4 = Checkpoint(tiny_config(), quantization=Nf4()).write(tmp_path / "nf4")

    result = nibble.run("merge", model=nf4, adapter=finished / "output", output=tmp_path / "out")

    assert f"trained with --quant none, but {nf4} is in NF4" in result.stderr


def use(nibble, command, finished, tmp_path, **options):
    """Runs any command that takes the finished adapter."""
    adapter, data = finished / "output", finished / "data.jsonl"
    output = Path(tempfile.mkdtemp(dir=tmp_path)) / "out"
    own = {
        "eval": {"adapter": adapter, "data": data},
        "generate": {"adapter": adapter, "prompt": "The", "max_new_tokens": 16},
        "merge": {"adapter": adapter, "output": output},
        "train": {"init_adapter": adapter, "data": data, "output": output, "max_steps": 1},
    }
    result = nibble.run(command, **own[command], **options)
    files = b"".join(path.read_bytes() for path in output.glob("*.safetensors"))
    return result, files or result.stdout


COMMANDS = ["eval", "generate", "merge", "train"]


@pytest.mark.parametrize("command", COMMANDS)
def test_an_adapter_finds_its_commit_after_main_has_moved(
    nibble, finished, base, tmp_path, command
):
    hub = shutil.copytree(finished / "hub", tmp_path / "hub")
    publish(hub, LATER_COMMIT, "float16")
    nibble.environment["HF_HUB_CACHE"] = str(hub)

    _, expected = use(nibble, command, finished, tmp_path, model=base, quant="none")

    assert use(nibble, command, finished, tmp_path)[1] == expected
    assert use(nibble, command, finished, tmp_path, model=NAME)[1] == expected


def test_peft_is_told_the_commit_and_its_word_is_taken(nibble, finished, base, tmp_path):
    nibble.environment["HF_HUB_CACHE"] = str(shutil.copytree(finished / "hub", tmp_path / "hub"))
    publish(tmp_path / "hub", LATER_COMMIT, "float16")
    bare = shutil.copytree(finished / "output/best", tmp_path / "bare")
    (bare / "nibble.json").unlink()
    job = {"adapter": bare, "data": finished / "data.jsonl", "quant": "none"}

    assert json.loads((bare / adapters.CONFIG_FILE).read_text())["revision"] == TRAINED_COMMIT
    assert nibble.evaluate(**job) == nibble.evaluate(model=base, **job)


@pytest.mark.parametrize("command", COMMANDS)
def test_other_weights_of_the_same_shape_are_refused_unless_they_are_meant(
    nibble, finished, tmp_path, command
):
    changed = generate_weights(tiny_config())
    changed["model.layers.1.mlp.up_proj.weight"][5, 7] += 0.5
    twin = Checkpoint(tiny_config()).write(tmp_path / "twin", changed)

    refusal, left = use(nibble, command, finished, tmp_path, model=twin, status=1)

    assert f"{twin} has other weights" in error_line(refusal)
    assert f"{NAME} at commit {TRAINED_COMMIT}" in error_line(refusal)
    assert not left
    assert use(nibble, command, finished, tmp_path, model=twin, allow_other_base=True)[1]


def test_the_same_weights_pass_in_other_files_and_a_wider_type(nibble, finished, base, tmp_path):
    stored = generate_weights(tiny_config())
    rounded = {n: (w.view(np.uint32) & 0xFFFF0000).view(np.float32) for n, w in stored.items()}
    copy = Checkpoint(tiny_config(), "float32", file_count=3).write(tmp_path / "copy", rounded)

    losses = [use(nibble, "eval", finished, tmp_path, model=m)[1] for m in (base, copy)]

    assert losses[0] == losses[1]


@pytest.mark.parametrize("quantization", [Nf4(), Nf4(block_size=32, skipped=()), Fp8()])
@pytest.mark.parametrize("changed", [None, "layers.0.mlp.up_proj", "embed_tokens", "model.norm"])
def test_a_quantized_copy_passes_and_one_of_other_weights_does_not(
    nibble, finished, tmp_path, quantization, changed
):
    stored = generate_weights(tiny_config())
    for name in stored:
        if changed and changed in name:
            stored[name] *= -1 if "proj" in name else 1.05
    copy = Checkpoint(tiny_config(), quantization=quantization).write(tmp_path / "copy", stored)

    result, _ = use(nibble, "eval", finished, tmp_path, model=copy, status=1 if changed else 0)

    assert ("has other weights" in result.stderr) == bool(changed)


def test_an_adapter_is_not_added_to_its_own_merged_model(nibble, finished, base, tmp_path):
    nibble.run("merge", model=base, adapter=finished / "output", output=tmp_path / "merged")

    result, _ = use(nibble, "eval", finished, tmp_path, model=tmp_path / "merged", status=1)

    assert "has other weights" in error_line(result)


def test_a_base_in_a_folder_is_found_from_another_directory(nibble, model, data, tmp_path):
    output = nibble.train(model="../model", data=data, max_steps=1).folder
    expected = nibble.evaluate(model=model, adapter=output, data=data)

    with Nibble(tmp_path / "some/where") as elsewhere:
        assert elsewhere.evaluate(adapter=output, data=data) == expected
        model.rename(tmp_path / "moved")
        refusal = elsewhere.run("eval", adapter=output, data=data, status=1)

    assert f"no longer in {model}; give it as --model" in error_line(refusal)


def test_a_merged_model_is_not_quantized_back_to_its_base(nibble, model, data, tmp_path):
    output = nibble.train(model=model, data=data, max_steps=3, learning_rate=1e-3).folder
    nibble.run("merge", adapter=output, output=tmp_path / "merged")

    def loss(**options):
        return nibble.evaluate(data=data, **options)["loss"]

    gain = loss(model=model) - loss(adapter=output)
    assert loss(model=model) - loss(model=tmp_path / "merged") == pytest.approx(gain, rel=0.1)
    assert loss(model=model) - loss(model=tmp_path / "merged", quant="nf4") < gain / 2
    copy = nibble.run("quantize", model=tmp_path / "merged", output=tmp_path / "nf4")
    assert "rounding undoes much" in copy.stderr


def test_an_adapter_of_an_fp8_checkpoint_is_not_merged_onto_nf4_values(
    nibble, model, data, tmp_path
):
    fp8 = Checkpoint(tiny_config(), quantization=Fp8()).write(tmp_path / "fp8")
    adapter = nibble.train(model=fp8, data=data, device="cpu", max_steps=1).folder
    merge = {"model": model, "adapter": adapter, "output": tmp_path / "out"}

    assert "trained on a prequantized model" in error_line(nibble.run("merge", status=1, **merge))
    assert "original weights" in nibble.run("merge", quant="none", **merge).stderr


def test_the_record_of_other_weights_is_not_believed(nibble, finished, base, tmp_path):
    adapter = adapters.Adapter().write(tmp_path / "adapter", tiny_config())
    shutil.copy(finished / "output/nibble.json", adapter)

    result = nibble.run("merge", model=base, adapter=adapter, output=tmp_path / "out")

    assert "made for other weights" in result.stderr
    assert "quantized to NF4" in result.stderr
    assert table(tmp_path / "out") == {}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"version": 1, "qua', "nibble.json"),
        ('{"version": 1, "quant": 4}', "damaged"),
        ('{"version": 2}', "use a newer one"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused(nibble, finished, base, tmp_path, text, words):
    adapter = shutil.copytree(finished / "output/best", tmp_path / "adapter")
    (adapter / "nibble.json").write_text(text)

    result = nibble.run("merge", model=base, adapter=adapter, output=tmp_path / "out", status=1)

    assert words in error_line(result)


def test_a_card_of_the_first_release_still_gives_the_commit_format_and_template(nibble, tmp_path):
    config = tiny_config(num_hidden_layers=1)
    base = publish(tmp_path / "hub", TRAINED_COMMIT, "bfloat16", config)
    publish(tmp_path / "hub", LATER_COMMIT, "float16", config)
    nibble.environment["HF_HUB_CACHE"] = str(tmp_path / "hub")
    adapter = shutil.copytree(RELEASED / "best", tmp_path / "adapter")
    before, line, after = re.split(r"(?<=\nnibble: )(.*)", (adapter / "README.md").read_text())
    record = json.loads(line) | {"base": NAME, "base_commit": TRAINED_COMMIT}
    record["training"]["settings"] |= {"--quant": "none", "--chat-template": "gone.jinja"}
    record["training"]["chat"] = {"template": "{{ messages }}"}
    (adapter / "README.md").write_text(before + json.dumps(record) + after)

    nibble.run("merge", adapter=adapter, output=tmp_path / "default")

    nibble.run("merge", model=base, adapter=adapter, output=tmp_path / "stated", quant="none")
    assert weights(tmp_path / "default") == weights(tmp_path / "stated")
    assert (tmp_path / "default/chat_template.jinja").read_text() == "{{ messages }}"


@pytest.mark.parametrize("listens", [False, True])
def test_a_hub_that_refuses_or_is_silent_is_worth_a_restart(nibble, data, tmp_path, listens):
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))
        if listens:
            hub.listen()
        nibble.environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "0.1",
        }
        job = {"model": NAME, "data": data, "output": tmp_path / "out", "listen": "127.0.0.1:0"}

        result = nibble.run("server", status=os.EX_TEMPFAIL, **job)

    assert "check the network" in error_line(result)


def test_a_readme_of_the_users_own_is_kept_and_costs_no_record(nibble, model, tmp_path):
    readme = tmp_path / "output/README.md"
    readme.parent.mkdir()
    readme.write_text("My notes\n")
    text = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    template = tmp_path / "own.jinja"
    template.write_text(text)
    data = write_rows(tmp_path / "chat.jsonl", [chat("Hello", "Ahoy")])
    nibble.train(readme.parent, model=model, data=data, quant="none", chat_template=template)
    template.unlink()

    result = nibble.run("merge", adapter=readme.parent, output=tmp_path / "out")

    assert readme.read_text() == "My notes\n"
    assert "original weights" in result.stderr
    assert (tmp_path / "out/chat_template.jinja").read_text() == text


def test_fetch_replaces_only_an_earlier_step_of_the_same_job(fleet, nibble, tmp_path):
    other = nibble.train(**{**fleet.job, "max_steps": 1}).folder
    shutil.rmtree(other / "checkpoints")
    foreign = adapters.Adapter().write(tmp_path / "foreign", tiny_config())
    own = tmp_path / "own"
    fleet.serve(eval_fraction=0.2, eval_steps=2)
    fleet.gather("a")
    fleet.control("fetch", output=own)
    fleet.run_to(3)
    fleet.control("fetch", output=own)
    nibble.run("merge", adapter=own, output=tmp_path / "merged")

    for folder, best, words in [
        (other, False, "another job"),
        (foreign, False, "another job"),
        (tmp_path / "merged", False, "a merged model"),
        (own, True, "after step 3, which is later than step 2"),
    ]:
        before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
        assert words in error_line(fleet.control("fetch", output=folder, best=best, status=1))
        assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before

    fleet.control("save")
    saved = fleet.checkpoints()[3]
    assert (own / "nibble.json").read_text() == (saved / "nibble.json").read_text()
