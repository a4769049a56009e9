"""DoRA, a LoRA on the head and trained tokens, as jobs. test_mathematics.py holds them to PEFT."""

import json
import re
import shutil

import numpy as np
import pytest

from compare.mathematics import outcome
from compare.mathematics.cases import KIND_CASES
from support import adapters, chats, token_files, tokenizer
from support.adapters import Adapter
from support.checkpoints import (
    TINY_VOCAB_SIZE,
    Checkpoint,
    generate_weights,
    save_tensors,
    tiny_config,
)
from support.data import rows_of_lengths, write_rows
from support.emulator import emulated_gpus
from support.errors import error_line
from support.fleet import ONE_THREAD, Fleet, Trained
from support.multimodal import multimodal
from support.pairs import text_pairs, words
from support.program import Nibble, files_in

FOR_CUDA = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
TIED = tiny_config(tie_word_embeddings=True, num_hidden_layers=3, **FOR_CUDA)
# The model has three spare rows.
NEW_TOKENS = (chats.TURN_START, chats.TURN_END, "<a>", "<b>", "<c>")
GROWN_SIZE = tokenizer.TOKEN_COUNT + len(NEW_TOKENS)
PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"
# PEFT takes any two of the three on a tied head.
KINDS = {
    "dora-and-head": {"dora": True, "target_modules": "all-linear,lm_head"},
    "dora-and-tokens": {"dora": True, "train_tokens": "he,7"},
    "head-and-tokens": {"target_modules": "v_proj,lm_head", "train_tokens": "he,7"},
}


def read_json(path):
    return json.loads(path.read_text())


def write_chat_job(folder):
    """With DoRA, dropout, and a template whose tokens the model lacks."""
    rows = [
        chats.chat(words(f"q {i}", 2, 4) + "<c>", words(f"a {i}", 1, 3).strip()) for i in range(8)
    ]
    model = Checkpoint(TIED).write(folder / "model")
    (folder / "template.jinja").write_text(chats.TEMPLATE)
    return {
        "model": model,
        "data": write_rows(folder / "chats.jsonl", rows),
        "chat_template": folder / "template.jinja",
        "add_tokens": ",".join(NEW_TOKENS),
        "dora": True,
        "lora_r": 3,
        "lora_dropout": 0.1,
        "batch_size": 4,
        "micro_batch_tokens": 64,
        "max_steps": 4,
        "learning_rate": 1e-2,
        "warmup_steps": 0,
    }


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_chat_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, job):
    with Nibble(tmp_path_factory.mktemp("trained")) as nibble:
        return nibble.train(**job, **ONE_THREAD)


def refusal(nibble, tmp_path, **options):
    return error_line(nibble.run("train", status=1, output=tmp_path / "refused", **options))


# -- How they start --


def test_a_new_adapter_starts_from_the_base(nibble, tmp_path, data):
    config = tiny_config()
    model = Checkpoint(config, dtype="float32").write(tmp_path / "untied")
    job = {"model": model, "data": data, "quant": "none", "max_steps": 1, "learning_rate": 0}

    output = nibble.train(**job, dora=True, train_tokens="9,2", add_tokens=",".join(NEW_TOKENS))

    weights, tensors = generate_weights(config), adapters.read_tensors(output.folder)
    module = "model.layers.1.mlp.down_proj"
    lengths = np.linalg.norm(weights[f"{module}.weight"], axis=1)
    assert tensors[f"{PREFIX}{module}.lora_magnitude_vector"] == pytest.approx(lengths, rel=1e-6)
    for table in ("model.embed_tokens", "lm_head"):
        rows, known = tensors[f"{PREFIX}{table}.{ROWS}"], weights[f"{table}.weight"]
        mean = known[: tokenizer.TOKEN_COUNT].mean(axis=0)
        assert np.array_equal(rows[:2], known[[2, 9]])
        assert rows[2:] == pytest.approx(np.tile(mean, (len(NEW_TOKENS), 1)), abs=1e-6)
    ids = [2, 9, *range(tokenizer.TOKEN_COUNT, GROWN_SIZE)]
    stated = read_json(output.folder / adapters.CONFIG_FILE)["trainable_token_indices"]
    assert stated == {"embed_tokens": ids, "lm_head": ids}


def test_a_row_of_zeros_starts_as_a_new_token_does(nibble, tmp_path):
    config = tiny_config(num_hidden_layers=6)
    weights, tables = generate_weights(config), ("model.embed_tokens", "lm_head")
    for table in tables:
        weights[f"{table}.weight"][[3, 7]] = [[1e-8], [0]]
    model = Checkpoint(config, dtype="float32").write(tmp_path / "model", weights)
    data = write_rows(tmp_path / "data.jsonl", [{"input_ids": [7, 1, 2, 7, 3]}])

    output = nibble.train(model=model, data=data, train_tokens="3,7", max_steps=1, learning_rate=0)

    tensors = adapters.read_tensors(output.folder)
    for table in tables:
        mean = weights[f"{table}.weight"].mean(axis=0)
        assert tensors[f"{PREFIX}{table}.{ROWS}"] == pytest.approx(np.tile(mean, (2, 1)), abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_as_a_reference_a_new_adapter_is_the_base(nibble, tmp_path, kind):
    model = Checkpoint(TIED).write(tmp_path / "model")
    pairs = write_rows(tmp_path / "pairs.jsonl", text_pairs(4))
    job = {
        "model": model,
        "data": pairs,
        "eval_data": pairs,
        "learning_rate": 1e-2,
        "warmup_steps": 0,
    }

    output = nibble.train(**job, **KINDS[kind], max_steps=2)

    first, last = output.metrics()
    assert first["reward_margin"] == 0
    assert last["eval_reward_margin"] > 0.1
    report = nibble.evaluate(adapter=output.folder, data=pairs)
    assert report["reward_margin"] == pytest.approx(last["eval_reward_margin"], rel=1e-6)
    on_chosen = {"data": pairs, "objective": "sft"}
    untrained = nibble.train(model=model, **on_chosen, **KINDS[kind], max_steps=1)
    base_loss = nibble.evaluate(model=model, **on_chosen)["loss"]
    assert untrained.column("loss") == pytest.approx([base_loss], rel=1e-6)


# -- Which tokens are meant --


def with_accent(model):
    """Its last merge makes one token of the two bytes of é, which is also how 0xE9 is spelt."""
    description = read_json(model / "tokenizer.json")
    vocab, merges = description["model"]["vocab"], description["model"]["merges"]
    vocab["Ã©"] = vocab.pop("".join(merges.pop()))
    merges.append(["Ã", "©"])
    (model / "tokenizer.json").write_text(json.dumps(description))
    return model


def test_a_text_trains_the_token_that_it_gives(nibble, tmp_path, data):
    model = with_accent(Checkpoint(TIED).write(tmp_path / "model"))
    job = {"model": model, "data": data, "max_steps": 1}
    space_and_t, accent = 257, 510  # as transformers encodes " t" and "é"

    output = nibble.train(**job, train_tokens=" t,é")

    stated = read_json(output.folder / adapters.CONFIG_FILE)["trainable_token_indices"]
    assert stated == [space_and_t, accent]
    assert f"--train-tokens {accent} " in refusal(nibble, tmp_path, **job, add_tokens="é")
    spaced = nibble.run("train", status=2, **job, output=tmp_path / "no", train_tokens="he, t")
    assert "in an option of its own" in error_line(spaced)


def test_a_text_that_gives_another_token_within_a_word_is_refused(nibble, tmp_path, data):
    model = Checkpoint(TIED).write(tmp_path / "model")
    description = read_json(model / "tokenizer.json")
    description["pre_tokenizer"]["add_prefix_space"] = True
    (model / "tokenizer.json").write_text(json.dumps(description))

    message = refusal(nibble, tmp_path, model=model, data=data, train_tokens="t")

    assert "id 257 at the start of a text, and id 116 within a word" in message


# -- The same bytes --


@pytest.mark.parametrize("kind", KINDS)
def test_devices_placements_and_memory_levels_leave_the_same_bytes(nibble, tmp_path, data, kind):
    model = Checkpoint(TIED).write(tmp_path / "model")
    job = {
        "model": model,
        "data": data,
        "batch_size": 8,
        "micro_batch_tokens": 48,
        "lora_dropout": 0.1,
    }
    expected = Trained.read(nibble.train(**job, **KINDS[kind], **ONE_THREAD))

    for placement, activations in [("sharded", "keep"), ("offload", "recompute")]:
        fleet = {"device": "cpu", "devices": 3, "placement": placement, "activations": activations}
        assert Trained.read(nibble.train(**job, **KINDS[kind], **fleet)) == expected, placement


def test_emulated_gpus_leave_the_same_bytes_however_they_hold_the_base(nibble, job):
    job = job | {"max_steps": 2, "target_modules": "q_proj,down_proj"}
    lean = {"placement": "sharded", "activations": "recompute"}

    one = nibble.train(**job, **emulated_gpus(1))
    two = nibble.train(**job, **emulated_gpus(2), **lean)

    assert Trained.read(one) == Trained.read(two)


@pytest.mark.parametrize("kind", ["dora-and-head", "head-and-tokens"])
def test_the_head_sums_its_gradient_over_chunks_of_targets(nibble, tmp_path, kind):
    model = Checkpoint(TIED).write(tmp_path / "model")
    data = write_rows(tmp_path / "long.jsonl", rows_of_lengths([100] * 7, longest_prompt=4))
    job = {
        "model": model,
        "data": data,
        "max_steps": 2,
        "warmup_steps": 0,
        "lora_dropout": 0.1,
        **KINDS[kind],
    }

    whole, apart = (nibble.train(**job, micro_batch_tokens=count) for count in (700, 100))

    assert whole.column("grad_norm") == pytest.approx(apart.column("grad_norm"), rel=1e-5)


def test_a_job_resumes_on_another_fleet_and_fetch_brings_the_tokenizer(
    nibble, tmp_path, job, trained
):
    fetched = tmp_path / "fetched"
    with Fleet(nibble, job, tmp_path) as fleet:
        fleet.serve()
        fleet.gather("a", "b")
        fleet.save_at(2)
        fleet.control("fetch", output=fetched)
        checkpoint = fleet.checkpoints()[2]
        for name in (adapters.WEIGHTS_FILE, "tokenizer.json", "tokenizer_config.json"):
            assert (fetched / name).read_bytes() == (checkpoint / name).read_bytes()
        fleet.control("fetch", output=fetched)
        (fetched / "tokenizer_config.json").write_text("{}")
        base = shutil.copytree(job["model"], tmp_path / "base")
        for folder, content in [(fetched, "a tokenizer_config.json"), (base, "a base")]:
            before = files_in(folder)
            assert f"holds {content}" in error_line(fleet.control("fetch", status=1, output=folder))
            assert files_in(folder) == before
        fleet.kill()

        assert "--dora was true" in fleet.refusal(dora=None)
        assert "--add-tokens was" in fleet.refusal(add_tokens=",".join(reversed(NEW_TOKENS)))
        (fleet.output.folder / "tokenizer.json").write_text("mine")
        assert fleet.finish_alone()[0] == Trained.read(trained)
        kept = fleet.output.folder / "checkpoints/set-aside-1/tokenizer.json"
        assert kept.read_text() == "mine"


# -- Using the result --


@pytest.mark.parametrize("case", KIND_CASES, ids=lambda case: case.name)
def test_the_merged_model_has_the_loss_of_peft(nibble, tmp_path, case):
    job = case.write(tmp_path)
    merged, adapter = tmp_path / "merged", case.adapter

    nibble.run(
        "merge", model=job.model, adapter=job.adapter, quant=job.settings.quant, output=merged
    )

    loss = nibble.evaluate(model=merged, quant="none", data=job.data)["loss"]
    expected = outcome.load(case.name, job).adapted.loss
    assert loss == pytest.approx(expected, rel=outcome.BF16_TOLERANCES["eval_loss"])
    if case.checkpoint.config.get("tie_word_embeddings"):
        assert read_json(merged / "config.json")["tie_word_embeddings"] == (not adapter.head)


def test_new_tokens_go_with_the_adapter_and_into_the_merged_model(nibble, tmp_path, job, trained):
    merged = tmp_path / "merged"
    nibble.run("merge", adapter=trained.folder, output=merged)

    ids = dict(zip(NEW_TOKENS, range(tokenizer.TOKEN_COUNT, GROWN_SIZE), strict=True))
    assert read_json(trained.folder / "nibble.json")["added_tokens"] == ids
    assert read_json(merged / "config.json")["vocab_size"] == GROWN_SIZE
    assert chats.TURN_END_TOKEN in read_json(merged / "generation_config.json")["eos_token_id"]
    asked = {"data": job["data"], "json": True}
    as_in_training = {key: job[key] for key in ("model", "chat_template", "add_tokens")}
    examples = nibble.run("data", **asked, **as_in_training).stdout
    assert str(ids["<c>"]) in examples
    for folder in (trained.folder, merged):
        assert nibble.run("data", model=folder, **asked).stdout == examples
    of_adapter = nibble.evaluate(adapter=trained.folder, data=job["data"])["loss"]
    assert of_adapter < trained.column("loss")[0] - 1
    assert nibble.evaluate(model=merged, data=job["data"])["loss"] == pytest.approx(
        of_adapter, rel=3e-3
    )


def test_the_saved_tokenizers_keep_what_the_older_map_decided(nibble, tmp_path, data):
    """compare.adapter_kinds has transformers read the same."""
    model, merged = Checkpoint(TIED).write(tmp_path / "model"), tmp_path / "merged"
    token_files.write(model, token_files.OVERRULED_CONFIG)

    output = nibble.train(model=model, data=data, add_tokens="<a>", max_steps=1)
    nibble.run("merge", adapter=output.folder, output=merged)

    for folder in (output.folder, merged):
        saved = read_json(folder / "tokenizer_config.json")
        assert {key: saved[key] for key in token_files.AS_OVERRULED} == token_files.AS_OVERRULED


@pytest.mark.parametrize(
    ("token", "change"),
    [
        *(("<a>", {flag: True}) for flag in ("lstrip", "rstrip", "normalized")),
        ("<a>", {"special": False}),
        (tokenizer.END_TEXT, {"rstrip": True}),
    ],
)
def test_another_trainers_token_that_a_job_would_change_is_refused(
    nibble, tmp_path, job, trained, token, change
):
    start = shutil.copytree(trained.folder, tmp_path / "start")
    (start / "nibble.json").unlink()
    settings = read_json(start / "tokenizer_config.json")
    for entry in settings["added_tokens_decoder"].values():
        entry |= change if entry["content"] == token else {}
    (start / "tokenizer_config.json").write_text(json.dumps(settings))

    message = refusal(nibble, tmp_path, model=job["model"], data=job["data"], init_adapter=start)

    assert f'cannot keep the token "{token}"' in message
    assert "merge the adapter" in message


@pytest.mark.parametrize("has_record", [True, False])
def test_an_initial_adapter_brings_its_kind_and_its_tokens(
    nibble, tmp_path, job, trained, has_record
):
    start = shutil.copytree(trained.folder, tmp_path / "start")
    if not has_record:
        (start / "nibble.json").unlink()
    usual = {"model": job["model"], "data": job["data"], "init_adapter": start, "max_steps": 1}

    output = nibble.train(**usual, learning_rate=0)

    assert output.adapter_bytes() == trained.adapter_bytes()
    loss = nibble.evaluate(adapter=trained.folder, data=job["data"])["loss"]
    assert output.column("loss") == pytest.approx([loss], rel=1e-6)
    assert (output.folder / "tokenizer.json").read_bytes() == (
        start / "tokenizer.json"
    ).read_bytes()
    assert "--dora disagrees" in refusal(nibble, tmp_path, **usual, **{"dora=false": True})
    assert "id 3 is not among" in refusal(nibble, tmp_path, **usual, train_tokens=3)


def test_a_tokenizer_that_would_give_the_tokens_other_ids_is_refused(
    nibble, tmp_path, job, trained
):
    other = chats.add_template(shutil.copytree(job["model"], tmp_path / "other"), tokens=["<x>"])

    result = nibble.run("eval", status=1, model=other, adapter=trained.folder, data=job["data"])

    assert "cannot give the adapter's new tokens their ids" in error_line(result)


@pytest.mark.parametrize("command", ["eval", "merge"])
def test_a_copy_of_the_head_that_peft_saved_must_be_the_models(
    nibble, tmp_path, model, data, command
):
    config = tiny_config()
    adapter = Adapter(head=True).write(tmp_path / "adapter", config)
    head = generate_weights(config)["lm_head.weight"]
    tensors = adapters.read_tensors(adapter) | {f"{PREFIX}lm_head.base_layer.weight": head}

    def run(status):
        save_tensors(adapter / adapters.WEIGHTS_FILE, tensors)
        own = {"data": data} if command == "eval" else {"output": tmp_path / f"merged-{status}"}
        return nibble.run(command, status=status, model=model, adapter=adapter, **own)

    run(0)
    head[-1] *= 1.1
    assert "lm_head.base_layer.weight, which differs" in error_line(run(1))


def test_plan_and_bench_take_the_options(nibble, model):
    def value_count(**options):
        text = nibble.run("plan", model=model, device_memory="80GB", lora_r=2, **options).stdout
        return int(re.findall(r"(\d+) values", text)[0])

    on_head = 2 * (64 + TINY_VOCAB_SIZE)
    assert value_count(target_modules="lm_head") == on_head
    assert value_count(target_modules="lm_head", dora=True) == on_head + TINY_VOCAB_SIZE
    assert value_count(add_tokens="<a>", train_tokens="he") == value_count() + 2 * 2 * 64
    options = {
        "model": model,
        "max_length": 16,
        "max_steps": 1,
        "batch_size": 1,
        **KINDS["dora-and-head"],
    }
    kernels = json.loads(nibble.run("bench", json=True, **options).stdout)["kernels"]
    calls = {kernel["name"]: kernel["calls"] for kernel in kernels}
    assert calls["dora_backward"] == 2 * 7 + 1
    assert "dora_scales" not in calls  # only the first pass after an update makes them


# -- Refusals --


def test_a_template_with_unknown_tokens_is_refused_with_the_option_that_adds_them(
    nibble, tmp_path, job
):
    job = {key: value for key, value in job.items() if key != "add_tokens"}

    (tokens,) = re.findall(r"--add-tokens '(.*?)'", refusal(nibble, tmp_path, **job))

    assert tokens == f"{chats.TURN_START},{chats.TURN_END}"
    output = nibble.train(**job, add_tokens=tokens)
    assert read_json(output.folder / "nibble.json")["end_tokens"] == [chats.TURN_END_TOKEN]


GROWING = {"add_tokens": ",".join(NEW_TOKENS)}
REFUSED = {
    "an old token as new": ({}, {"add_tokens": tokenizer.END_TEXT}, "give it as --train-tokens"),
    "a new token twice": ({}, {"add_tokens": "<a>,<a>"}, "give it once"),
    "a new token as old": ({}, {"train_tokens": "<a>"}, "give it as --add-tokens"),
    "a byte's spelling as an old token": ({}, {"train_tokens": "é"}, "spells id 233 so"),
    "a byte's spelling as a new token": ({}, {"add_tokens": "é"}, "choose another text"),
    "a new token after a space": ({}, {"add_tokens": " <a>"}, "whitespace"),
    "an id beyond the model": ({}, {"train_tokens": TINY_VOCAB_SIZE}, "give a lower id"),
    "a LoRA on the embedding": ({}, {"target_modules": "embed_tokens"}, "--train-tokens"),
    "DoRA on experts": (
        tiny_config("mixtral"),
        {"dora": True, "target_modules": "experts"},
        "leave out --dora",
    ),
    "all three on a tied head": (
        TIED,
        KINDS["dora-and-head"] | {"train_tokens": 1},
        "leave lm_head out",
    ),
    "a LoRA on an untied head that grows": (
        {},
        {"target_modules": "lm_head", **GROWING},
        "leave lm_head out",
    ),
    "growing embeddings for each layer": (tiny_config("gemma4"), GROWING, "--train-tokens"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_done_is_refused_with_a_remedy(nibble, tmp_path, data, name):
    config, options, remedy = REFUSED[name]
    model = Checkpoint(config or tiny_config()).write(tmp_path / "model")

    assert remedy in refusal(nibble, tmp_path, model=model, data=data, **options)


def test_tokens_are_refused_where_the_config_is_wrong_about_the_tie(nibble, tmp_path, data):
    model = Checkpoint(TIED).write(
        tmp_path / "model", generate_weights(TIED | {"tie_word_embeddings": False})
    )

    message = refusal(nibble, tmp_path, model=model, data=data, train_tokens=1)

    assert 'set "tie_word_embeddings" to false' in message


@pytest.mark.parametrize(
    ("family", "text_is_tied", "is_tied"),
    [("ministral3", False, False), ("ministral3", False, True), ("qwen3_5", True, True)],
)
def test_tokens_are_refused_until_a_multimodal_class_is_told_of_the_tie(
    nibble, tmp_path, data, family, text_is_tied, is_tied
):
    """By default mistral3 ties and qwen3_5 does not, whatever their text models say."""
    config = multimodal(tiny_config(family, tie_word_embeddings=text_is_tied))
    del config["tie_word_embeddings"]
    remedied = config | {"tie_word_embeddings": is_tied}
    model = Checkpoint(config).write(tmp_path / "model", generate_weights(remedied))
    job = {"model": model, "data": data, "train_tokens": 1, "max_steps": 1}

    message = refusal(nibble, tmp_path, **job)

    assert f'set "tie_word_embeddings" to {json.dumps(is_tied)} at the top' in message
    (model / "config.json").write_text(json.dumps(remedied))
    stated = read_json(nibble.train(**job).folder / adapters.CONFIG_FILE)["trainable_token_indices"]
    assert stated == ([1] if is_tied else {"embed_tokens": [1], "lm_head": [1]})


@pytest.mark.parametrize(
    ("name", "tokens_from"),
    [
        ("tokenizer.json", "add_tokens"),
        ("best/tokenizer.json", "add_tokens"),
        ("tokenizer_config.json", "init_adapter"),
    ],
)
def test_a_tokenizer_in_the_output_is_not_replaced(
    nibble, tmp_path, job, trained, name, tokens_from
):
    own = tmp_path / "refused" / name
    own.parent.mkdir(parents=True)
    own.write_text("mine")
    if tokens_from == "init_adapter":
        job = {"model": job["model"], "data": job["data"], "init_adapter": trained.folder}

    assert f"holds {name}, which" in refusal(nibble, tmp_path, **job, eval_data=job["data"])
    assert own.read_text() == "mine"
