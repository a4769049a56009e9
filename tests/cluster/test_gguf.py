"""`merge --format gguf`. tests/long/test_gguf.py runs what it writes in llama.cpp and Ollama."""

import json
import os

import numpy as np
import pytest

from cluster.test_export import read_weights
from support import chats, gguf, tokenizer
from support.adapters import Adapter
from support.checkpoints import Checkpoint, generate_weights, tiny_config
from support.data import read_rows, write_rows
from support.errors import error_line
from support.experts import STACKS
from support.multimodal import multimodal

MODELS = gguf.tiny_models(vocab_size=tokenizer.TOKEN_COUNT)
NO_CHANGE = Adapter(b_deviation=0)
TOKENIZER = "tokenizer.ggml."
NORMAL, CONTROL, UNUSED = 1, 3, 5


def write_source(folder, config, adapter=NO_CHANGE):
    return {
        "model": Checkpoint(config).write(folder / "model"),
        "adapter": adapter.write(folder / "adapter", config),
    }


def export(nibble, folder, **options):
    nibble.run("merge", output=folder / "gguf", format="gguf", **options)
    return gguf.File(folder / "gguf/model.gguf")


def refusal(nibble, folder, **options):
    result = nibble.run("merge", output=folder / "gguf", format="gguf", status=1, **options)
    assert not (folder / "gguf").exists()
    return error_line(result)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "expected", read_rows(gguf.CONVERTED), ids=lambda case: f"{case['family']}-{case['type']}"
)
def test_a_base_comes_out_as_from_the_converter_of_llama_cpp(nibble, tmp_path, expected):
    source = write_source(tmp_path, MODELS[expected["family"]])

    file = export(nibble, tmp_path, **source, quant="none", gguf_type=expected["type"])

    assert sorted(os.listdir(tmp_path / "gguf")) == ["Modelfile", "model.gguf"]
    assert file.tensors.keys() == expected["tensors"].keys()
    for name, (type_, shape, checksum) in expected["tensors"].items():
        # exp, and Llama 3's factors, may differ in their last bit.
        assert file.tensors[name].summary() == [type_, shape, pytest.approx(checksum, abs=1e-5)], (
            name
        )
    # Nothing reads this beside experts.
    unread = ".feed_forward_length" if "moe" in expected["family"] else ()
    keys = {key: value for key, value in expected["keys"].items() if not key.endswith(unread)}
    assert {key: file.keys.get(key) for key in keys} == keys


@pytest.mark.parametrize(
    ("family", "adapter"),
    [("qwen3", Adapter(dora=True, head=True)), ("qwen3_moe", Adapter(stacks=STACKS))],
)
def test_the_sums_are_those_of_a_merge_for_transformers(nibble, tmp_path, family, adapter):
    source = write_source(tmp_path, MODELS[family], adapter)
    nibble.run("merge", **source, output=tmp_path / "merged", threads=1)
    merged = {name: values for name, (values, _) in read_weights(tmp_path / "merged").items()}

    tensors = export(nibble, tmp_path, **source, threads=3).tensors

    assert np.array_equal(tensors["output.weight"].values, merged["lm_head.weight"])
    layer = "model.layers.1."
    assert np.array_equal(
        tensors["blk.1.attn_k.weight"].values, merged[layer + "self_attn.k_proj.weight"]
    )
    for part in ("gate", "up", "down") if adapter.stacks else ():
        experts = [merged[f"{layer}mlp.experts.{i}.{part}_proj.weight"] for i in range(5)]
        assert np.array_equal(tensors[f"blk.1.ffn_{part}_exps.weight"].values, experts)


def test_an_output_that_is_named_as_a_file_is_refused(nibble, tmp_path):
    result = nibble.run("merge", adapter=tmp_path, output=tmp_path / "mine.gguf", status=1)

    assert "give --output FOLDER --format gguf" in error_line(result)


def test_rows_that_are_not_whole_blocks_of_q8_0_are_in_f16(nibble, tmp_path):
    source = write_source(tmp_path, tiny_config(intermediate_size=72))

    tensors = export(nibble, tmp_path, **source, gguf_type="q8_0").tensors

    assert [tensors[f"blk.0.ffn_{name}.weight"].type for name in ("up", "down")] == ["q8_0", "f16"]


def test_a_job_brings_its_tokens_its_template_and_its_variables(nibble, model, tmp_path):
    (tmp_path / "chat.jinja").write_text(chats.TEMPLATES["reasoning"])
    adapter = nibble.train(
        model=model,
        data=write_rows(tmp_path / "data.jsonl", [chats.chat("Why?", "Because.")]),
        chat_template=tmp_path / "chat.jinja",
        template_vars="enable_thinking=false",
        add_tokens=f"{chats.TURN_START},{chats.TURN_END}",
        max_steps=1,
    ).folder

    keys = export(nibble, tmp_path, adapter=adapter).keys

    described = json.loads((model / "tokenizer.json").read_text())["model"]
    added = [tokenizer.END_TEXT, chats.TURN_START, chats.TURN_END]
    assert keys[TOKENIZER + "tokens"] == [*described["vocab"], *added, "[PAD514]"]
    assert keys[TOKENIZER + "token_type"] == [NORMAL] * 511 + [CONTROL] * 3 + [UNUSED]
    assert keys[TOKENIZER + "merges"] == [" ".join(pair) for pair in described["merges"]]
    ends = [keys[f"{TOKENIZER}{name}_token_id"] for name in ("eos", "eot")]
    assert ends == keys[TOKENIZER + "eos_token_ids"] == [tokenizer.END_TOKEN, chats.TURN_END_TOKEN]
    # llama.cpp always passes this variable.
    template = chats.compile_template(keys["tokenizer.chat_template"], enable_thinking=True)
    asking = "<|over|>\n<|turn|>assistant\n<think>\n\n</think>\n\n"
    assert chats.prompt(template, chats.chat("Why?")["messages"]) == "<|turn|>user\nWhy?" + asking
    modelfile = (tmp_path / "gguf/Modelfile").read_text()
    assert json.dumps(asking) in modelfile
    assert f'PARAMETER stop "{chats.TURN_END}"' in modelfile


def test_an_adapter_for_plain_text_gets_no_chat_template(nibble, model, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [{"text": "Rabbits eat hay."}])
    adapter = nibble.train(model=chats.add_template(model), data=data, max_steps=1).folder

    assert "tokenizer.chat_template" not in export(nibble, tmp_path, adapter=adapter).keys
    assert "TEMPLATE {{ .Prompt }}\n" in (tmp_path / "gguf/Modelfile").read_text()


def test_ollama_gets_room_for_the_longest_example(nibble, data, tmp_path):
    model = Checkpoint(tiny_config(max_position_embeddings=8192)).write(tmp_path / "model")
    adapter = nibble.train(model=model, data=data, max_steps=1, max_length=5000).folder

    export(nibble, tmp_path, adapter=adapter)

    assert "PARAMETER num_ctx 5000\n" in (tmp_path / "gguf/Modelfile").read_text()


@pytest.mark.parametrize("content", ["m.content | upper", "loop.index ~ m.content"])
def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(nibble, tmp_path, content):
    source = write_source(tmp_path, tiny_config())
    chats.add_template(source["model"], chats.TEMPLATE.replace("m.content", content))

    result = nibble.run("merge", **source, output=tmp_path / "gguf", format="gguf")

    assert os.listdir(tmp_path / "gguf") == ["model.gguf"]
    assert "no Modelfile for Ollama is written" in result.stderr


def test_a_window_that_llama_cpp_lacks_limits_the_context(nibble, tmp_path):
    source = write_source(tmp_path, tiny_config("mistral", sliding_window=100))

    assert export(nibble, tmp_path, **source).keys["llama.context_length"] == 100


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (tiny_config("granite"), "python convert_hf_to_gguf.py"),
        (multimodal(tiny_config("ministral3")), "not offered for ministral3"),
        (tiny_config("qwen2", head_dim=32), "head_dim"),
        (tiny_config("qwen3", attention_bias=True), "attention_bias"),
        (tiny_config("qwen3", rope_scaling=gguf.LLAMA3_ROPE), "rope_type"),
        (tiny_config(rope_scaling=gguf.YARN | {"beta_fast": 16}), "beta_fast"),
        (tiny_config("qwen3_moe"), "norm_topk_prob"),
        (tiny_config("qwen3_moe", norm_topk_prob=True, mlp_only_layers=[0]), "no experts"),
        (tiny_config("qwen3_5", linear_value_head_dim=64), "linear_key_head_dim"),
        (tiny_config("gemma3", layer_types=["full_attention", "sliding_attention"]), "layer_types"),
    ],
)
def test_what_llama_cpp_cannot_compute_is_refused_from_the_config(nibble, tmp_path, config, cause):
    Checkpoint(config).write_all_but_weights(tmp_path / "model")
    adapter = NO_CHANGE.write(tmp_path / "adapter", config)

    assert cause in refusal(nibble, tmp_path, model=tmp_path / "model", adapter=adapter)


def sentencepiece(*merges):
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "ab", "▁a", "▁ab"]
    vocabulary = {token: id_ for id_, token in enumerate([*tokens, tokenizer.END_TEXT])}
    return {
        "added_tokens": [],
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        },
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
    }


SPACED = {"type": "ByteLevel", "add_prefix_space": True}
STRIPPING = {"id": tokenizer.END_TOKEN, "content": tokenizer.END_TEXT, "special": True}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre_tokenizer": SPACED}, "pre_tokenizer"),
        ({"added_tokens": [STRIPPING | {"rstrip": True}]}, "takes the whitespace"),
        (sentencepiece("a b", "▁ a", "▁a b"), "the token ▁ab in a way that no merge does"),
        (sentencepiece("a b", "▁ a", "▁a b", "▁ ab"), "a space before a chat"),
    ],
)
def test_what_llama_cpp_would_tokenize_differently_is_refused(nibble, tmp_path, changes, cause):
    source = write_source(tmp_path, tiny_config())
    (source["model"] / "model.safetensors").unlink()
    edit(source["model"] / "tokenizer.json", **changes)
    start = "" if "chat" in cause else "{{ eos_token }}"
    (source["model"] / "chat_template.jinja").write_text(start + chats.TEMPLATE)

    assert cause in refusal(nibble, tmp_path, **source)


def test_more_end_tokens_than_llama_cpp_takes_are_refused(nibble, tmp_path):
    source = write_source(tmp_path, tiny_config(eos_token_id=list(range(6))))

    assert "has 7 end tokens" in refusal(nibble, tmp_path, **source)


def test_a_value_beyond_the_type_leaves_nothing(nibble, tmp_path):
    config = tiny_config()
    weights = generate_weights(config)
    weights["lm_head.weight"][3, 3] = 1e5
    model = Checkpoint(config).write(tmp_path / "model", weights)
    adapter = NO_CHANGE.write(tmp_path / "adapter", config)

    message = refusal(nibble, tmp_path, model=model, adapter=adapter, gguf_type="f16")

    assert "lm_head.weight gets a value beyond the range of float16" in message


def test_a_type_without_the_format_is_refused(nibble, tmp_path):
    source = write_source(tmp_path, tiny_config())

    result = nibble.run("merge", **source, output=tmp_path / "out", gguf_type="bf16", status=1)

    assert "add --format gguf" in error_line(result)
