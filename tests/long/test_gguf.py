"""The real llama.cpp and Ollama prompt, tokenize, compute and stop as nibble does."""

import gzip
import json
import os
import re
import unicodedata

import numpy as np
import pytest

from cluster import test_readme
from support import chats, gguf, tokenizer
from support.adapters import Adapter
from support.checkpoints import Checkpoint, generate_weights, tiny_config
from support.data import IGNORED, masked_row, read_rows, write_rows
from support.errors import error_line
from support.experts import STACKS, sparse_layers
from support.layers import text_config
from support.llama_cpp import RefusalError, llama_server, ollama_server
from support.multimodal import multimodal
from support.program import ROOT, Nibble
from support.quantized import Fp8, Nf4

TEXT = ROOT.parent / "shared/text"
MODELS = TEXT.parent / "models"
needs_shared = pytest.mark.skipif(not TEXT.is_dir(), reason=f"{TEXT} is absent")

QUESTION = "Tell me, in a few words, what the 12 rabbits of the northern meadow eat in winter."
NEW_TOKENS = 24
TINY_NAMES = {"bos_token": chats.TURN_START, "eos_token": tokenizer.END_TEXT}
# In nats. The two programs differ by rounding alone: llama.cpp's products take fp16 inputs.
LOSS_TOLERANCE = 0.004
TIE_MARGIN = 0.03


@pytest.fixture(scope="module")
def llama_cpp(conda_forge):
    return conda_forge("llama.cpp=9222=cpu*")


@pytest.fixture(scope="module")
def ollama(conda_forge, tmp_path_factory):
    programs = conda_forge("ollama=0.24.0=cpu*")
    with ollama_server(programs, tmp_path_factory.mktemp("ollama")) as server:
        yield server


def user(text):
    return [{"role": "user", "content": text}]


# -- Tokenizers and templates --


def read_published(name):
    folder = TEXT / "tokenizers" / name
    (path,) = folder.glob("tokenizer.json*")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return json.loads(data), json.loads((folder / "tokenizer_config.json").read_text())


def like_gemma():
    """Gemma's pipeline and kinds of added tokens, around Mistral's vocabulary."""
    file, _ = read_published("mistral-v0.3")
    pipeline = json.loads((MODELS / "gemma-4-e2b-it/tokenizer-pipeline.json").read_text())
    file |= {key: pipeline[key] for key in ("normalizer", "pre_tokenizer", "decoder")}
    vocabulary, added = file["model"]["vocab"], file["added_tokens"]
    for token, text in zip(added[10:], ["<start_of_turn>", "<end_of_turn>"], strict=False):
        vocabulary[text] = vocabulary.pop(token["content"])
        token["content"] = text
    for token, text in zip(added[12:], ["\n", "\n\n", "<table>"], strict=False):
        vocabulary[text] = vocabulary.pop(token["content"])
        token |= {"content": text, "special": False}
    file["model"]["merges"].insert(0, ["\n", "\n"])
    added.append({**added[12], "content": "▁▁", "id": vocabulary["▁▁"]})
    return file, {"bos_token": "<s>", "eos_token": "</s>"}


def like_qwen3_5():
    """Its pattern, around Qwen3's vocabulary."""
    file, settings = read_published("qwen3")
    published = json.loads((MODELS / "qwen3.5-0.8b/tokenizer_config.json").read_text())
    return file, settings | {"pretokenize_regex": published["pretokenize_regex"]}


def like_llama3_without_whole_words():
    file, settings = read_published("llama3")
    file["model"]["ignore_merges"] = False
    return file, settings


def like_tekken():
    """Its pattern, which is gpt-oss's without contractions or groups of digits."""
    file, settings = read_published("llama3")
    other = json.loads(gzip.decompress((MODELS / "gpt-oss-20b/tokenizer.json.gz").read_bytes()))
    pattern = other["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    pattern = pattern.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
    file["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern
    return file, settings


def read_tokenizer(name):
    """The contents of tokenizer.json and tokenizer_config.json."""
    made = {
        "gemma": like_gemma,
        "qwen3.5": like_qwen3_5,
        "llama3-merges": like_llama3_without_whole_words,
        "tekken": like_tekken,
    }
    file, settings = made[name]() if name in made else read_published(name)
    settings.pop("chat_template", None)
    return file, settings


def read_template(name):
    return (TEXT / f"templates/{name}.jinja").read_text()


def write_model(folder, make_config, tokenizer_name=None, template=None, **storage):
    """`make_config` takes sizes. The model is unlikely to say anything but letters and spaces,
    since the servers report no probability for a part of a character."""
    if tokenizer_name:
        file, settings = read_tokenizer(tokenizer_name)
    else:
        tokenizer.write(folder.parent)
        chats.add_template(folder.parent)
        file = json.loads((folder.parent / "tokenizer.json").read_text())
        settings, template = TINY_NAMES, template or chats.TEMPLATE
    vocabulary = file["model"]["vocab"]
    count = 1 + max(*vocabulary.values(), *(token["id"] for token in file["added_tokens"]))
    config = make_config(vocab_size=count + 3, eos_token_id=None, max_position_embeddings=1024)

    weights = generate_weights(config)
    words = [id_ for token, id_ in vocabulary.items() if re.fullmatch("[Ġ▁]?[a-z]+", token)]
    scales = np.full((count + 3, 1), 0.2, np.float32)
    scales[words] = 1
    tables = [name for name in weights if name.endswith(("embed_tokens.weight", "lm_head.weight"))]
    weights[tables[-1]] *= scales
    Checkpoint(config, **storage).write(folder, weights)
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return config


def export(nibble, folder, config, adapter=None, **options):
    """Returns the options that name the model and its adapter. The file goes to folder/gguf."""
    adapter = adapter or Adapter(stacks=STACKS if sparse_layers(text_config(config)) else ())
    source = {"model": folder / "model", "adapter": adapter.write(folder / "adapter", config)}
    nibble.run("merge", **source, output=folder / "gguf", format="gguf", gguf_type="f16", **options)
    return source


def trained_prompts(nibble, folder, conversations, **options):
    """The ids after which training has each chat's answer, or None for a chat that it refuses."""
    answer = [{"role": "assistant", "content": "Hay."}]
    rows = [{"prompt": messages, "completion": answer} for messages in conversations]
    data = write_rows(folder / "prompts.jsonl", rows)
    output = nibble.run("data", data=data, json=True, max_length=1 << 16, **options).stdout
    examples = [json.loads(line) for line in output.splitlines()]
    assert len(examples) == len(rows)
    return [
        example["input_ids"][: next(i for i, t in enumerate(example["labels"]) if t != IGNORED)]
        for example in examples
    ]


def hard_texts(name):
    texts = [case["text"] for case in read_rows(TEXT / "tokenizers/llama3/expected.jsonl")]
    texts += (TEXT / "datasets/plain.txt").read_text().split("\n\n")[:40]
    texts += [row["output"] for row in json.loads((TEXT / "datasets/alpaca.json").read_text())[:60]]
    texts += [f"a{blank * count}<table>b" for blank in " \n\t" for count in range(1, 70, 3)]
    # The limits that the guide states.
    if name.startswith("qwen"):
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    if name == "gemma":
        texts = [text for text in texts if "▁" not in text]
    if name == "tekken":
        texts = [text for text in texts if text.isascii()]
    return [text for text in texts if text.strip() and not re.search(r"<[|/s]|\[/?INST", text)]


@needs_shared
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("smollm2", "smollm2"),
        ("llama3", "llama-3.1"),
        ("llama3-merges", "llama-3"),
        ("tekken", "llama-3"),
        ("tinyllama", "zephyr"),
        ("tinyllama", "llama-2"),
        ("mistral-v0.3", "mistral-7b-v0.3"),
        ("deepseek-coder", "deepseek-coder"),
        ("qwen2.5", "qwen2.5"),
        ("qwen3", "qwen3"),
        ("qwen3.5", "qwen3-instruct-2507"),
        ("gemma", "gemma-3"),
    ],
)
def test_llama_cpp_gives_a_chat_the_ids_of_training(nibble, llama_cpp, tmp_path, name, template):
    config = write_model(tmp_path / "model", tiny_config, name, read_template(template))
    source = export(nibble, tmp_path, config)
    conversations = [user(text) for text in hard_texts(name)]
    conversations.append(
        [{"role": "system", "content": "Be brief."}, *chats.chat(*"ABC")["messages"]]
    )

    expected = trained_prompts(nibble, tmp_path, conversations, model=source["model"])

    with llama_server(llama_cpp, tmp_path / "gguf") as server:
        found = [server.tokenize(server.render(messages)) for messages in conversations]
    assert [c for c, a, b in zip(conversations, found, expected, strict=True) if a != b] == []


@needs_shared
@pytest.mark.parametrize("name", ["gpt2", "llama2", "mistral-v0.3", "llama3"])
def test_llama_cpp_gives_plain_text_the_ids_of_transformers(nibble, llama_cpp, tmp_path, name):
    export(nibble, tmp_path, write_model(tmp_path / "model", tiny_config, name))
    texts = set(hard_texts(name))
    cases = [c for c in read_rows(TEXT / f"tokenizers/{name}/expected.jsonl") if c["text"] in texts]
    if name == "mistral-v0.3":  # as the guide states
        cases = [case for case in cases if not case["text"].startswith((" ", "▁"))]

    with llama_server(llama_cpp, tmp_path / "gguf") as server:
        wrong = [case["text"] for case in cases if server.tokenize(case["text"]) != case["ids"]]

    assert len(cases) > 40
    assert wrong == []


@needs_shared
@pytest.mark.parametrize(("name", "token"), [("phi3", "</s>"), ("llama2", "<unk>")])
def test_tokens_that_take_whitespace_are_refused(nibble, tmp_path, name, token):
    config = write_model(tmp_path / "model", tiny_config, name, read_template("zephyr"))
    source = {"model": tmp_path / "model", "adapter": Adapter().write(tmp_path / "adapter", config)}

    result = nibble.run("merge", **source, output=tmp_path / "gguf", format="gguf", status=1)

    assert f"the token {token} takes the whitespace beside it" in error_line(result)


def plain_chats():
    system = [{"role": "system", "content": ' Be "brief" \\ {{ kind }}.\n'}]
    turns = [
        chats.chat("Why?")["messages"],
        chats.chat("Why?", "\n Because.\t", " Really?\n", "Sí.", "\n\n雪?")["messages"],
        chats.chat("Why?", "<think>\nHm, 雪.\n</think>\n\nBecause.", "Really?")["messages"],
    ]
    return turns + [system + messages for messages in turns]


def raise_exception(message):
    raise ValueError(message)


# Its template takes no chat without tools.
WITHOUT_MODELFILE = {"hermes-3-tool-use"}
TEMPLATES = [(path.stem, {}) for path in sorted(TEXT.glob("templates/*.jinja"))] + [
    ("qwen3", {"enable_thinking": False}),
    ("qwen3.5", {"enable_thinking": False}),
    ("llama-3.1", {"date_string": "1 May 2020"}),
]


@needs_shared
@pytest.mark.parametrize(("name", "variables"), TEMPLATES, ids=str)
def test_both_render_a_published_template_as_jinja_does(
    nibble, llama_cpp, ollama, tmp_path, name, variables
):
    source = read_template(name)
    config = write_model(tmp_path / "model", tiny_config, template=source)
    data = write_rows(tmp_path / "data.jsonl", [chats.chat("Why?", "Because.")])
    if name in WITHOUT_MODELFILE:
        export(nibble, tmp_path, config)
        assert os.listdir(tmp_path / "gguf") == ["model.gguf"]
        return
    stated = ",".join(f"{key}={json.dumps(value)}" for key, value in variables.items())
    job = {"data": data, "train_on": "all", "template_vars": stated or None, "max_steps": 1}
    adapter = nibble.train(model=tmp_path / "model", **job).folder
    nibble.run("merge", adapter=adapter, output=tmp_path / "gguf", format="gguf")
    ollama.create("rendering", tmp_path / "gguf")
    template = chats.compile_template(
        source, **TINY_NAMES, raise_exception=raise_exception, tools=None
    )

    with llama_server(llama_cpp, tmp_path / "gguf") as server:
        for messages in plain_chats():
            try:
                expected = chats.prompt(template, messages, **variables)
            except ValueError:
                with pytest.raises(RefusalError, match="takes no system message"):
                    ollama.render("rendering", messages)
                continue
            assert ollama.render("rendering", messages) == expected
            assert server.render(messages) == expected


@needs_shared
@pytest.mark.parametrize("name", ["qwen2.5", "qwen3", "qwen3.5", "llama-3.1", "mistral-7b-v0.3"])
def test_llama_cpp_renders_tools_as_jinja_does(nibble, llama_cpp, tmp_path, name):
    source = read_template(name)
    export(nibble, tmp_path, write_model(tmp_path / "model", tiny_config, template=source))
    parameters = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    function = {"name": "double", "description": "Doubles a.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]

    with llama_server(llama_cpp, tmp_path / "gguf") as server:
        found = server.ask("/apply-template", messages=user("Why?"), tools=tools)["prompt"]

    template = chats.compile_template(source, **TINY_NAMES)
    assert found == chats.prompt(template, user("Why?"), tools=tools)


def test_ollama_refuses_what_its_template_cannot_say(nibble, ollama, tmp_path):
    export(nibble, tmp_path, write_model(tmp_path / "model", tiny_config))
    ollama.create("refusing", tmp_path / "gguf")
    tools = [{"type": "function", "function": {"name": "add"}}]

    with pytest.raises(RefusalError, match="does not support tools"):
        ollama.chat("refusing", user("Why?"), tools=tools)
    with pytest.raises(RefusalError, match="only questions and answers"):
        ollama.render("refusing", [*user("Why?"), {"role": "tool", "content": "3"}])
    begun = ollama.render("refusing", chats.chat("Why?", "Be")["messages"])
    assert begun == "<|turn|>user\nWhy?<|over|>\n<|turn|>assistant\nBe"


# -- Weights --


def margin(step):
    best, second = step["top_logprobs"]
    return best["logprob"] - second["logprob"]


def assert_same_answer(nibble, llama_cpp, folder, source, question=QUESTION):
    """Returns the ids of the prompt, and a step for each token of llama.cpp's answer."""
    with llama_server(llama_cpp, folder / "gguf") as server:
        text = server.render(user(question))
        prompt = server.tokenize(text)
        steps = server.complete(text, NEW_TOKENS)["completion_probabilities"]
    assert len(steps) == NEW_TOKENS

    # Shorter starts too, so that errors of opposite sign cannot cancel over the whole answer.
    for end in (1, NEW_TOKENS // 3, NEW_TOKENS):
        row = masked_row(prompt + [step["id"] for step in steps[:end]], len(prompt))
        loss = nibble.evaluate(**source, data=write_rows(folder / "answer.jsonl", [row]))["loss"]
        theirs = -np.mean([step["logprob"] for step in steps[:end]])
        assert theirs == pytest.approx(loss, abs=LOSS_TOLERANCE * (1 + 3 / end))

    ours = nibble.run("generate", **source, prompt=question, max_new_tokens=NEW_TOKENS).stdout
    said = ""
    for step in steps:
        said += step["token"]
        if not ours.lstrip().startswith(said.lstrip()):
            assert margin(step) < TIE_MARGIN  # rounding decides a near tie, and all that follows
            break
    return prompt, steps


def assert_same_in_ollama(ollama, folder, prompt, steps):
    ollama.create("tiny", folder / "gguf")
    answer = ollama.chat("tiny", user(QUESTION), NEW_TOKENS, logprobs=True)
    assert answer["prompt_eval_count"] == len(prompt)
    for theirs, step in zip(answer["logprobs"], steps, strict=True):
        assert theirs["logprob"] == pytest.approx(step["logprob"], abs=TIE_MARGIN)
        if theirs["token"] != step["token"]:
            assert margin(step) < TIE_MARGIN
            break


TOKENIZERS = {
    "llama": ("llama3", "llama-3.1"),
    "mistral": ("mistral-v0.3", "mistral-7b-v0.3"),
    "mixtral": ("mistral-v0.3", "mistral-7b-v0.3"),
    "qwen2": ("qwen2.5", "qwen2.5"),
    "qwen3": ("qwen3", "qwen3"),
    "qwen3_moe": ("qwen3", "qwen3"),
    "qwen3_5": ("qwen3.5", "qwen3.5"),
    "qwen3_5_moe": ("qwen3.5", "qwen3.5"),
    "gemma3": ("gemma", "gemma-3"),
}


@pytest.mark.parametrize("family", gguf.tiny_models())
def test_each_family_answers_as_in_nibble(nibble, llama_cpp, ollama, tmp_path, family):
    name, template = TOKENIZERS[family]
    published = (name, read_template(template)) if TEXT.is_dir() else ()
    config = write_model(
        tmp_path / "model", lambda **sizes: gguf.tiny_models(**sizes)[family], *published
    )
    source = export(nibble, tmp_path, config)

    prompt, steps = assert_same_answer(nibble, llama_cpp, tmp_path, source)

    assert_same_in_ollama(ollama, tmp_path, prompt, steps)


def test_ollama_continues_plain_text(nibble, model, ollama, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [{"text": "rabbits eat hay"}] * 4)
    job = {"data": data, "batch_size": 4, "max_steps": 60, "learning_rate": 0.01}
    adapter = nibble.train(model=chats.add_template(model), **job).folder
    nibble.run("merge", adapter=adapter, output=tmp_path / "gguf", format="gguf")
    ollama.create("plain", tmp_path / "gguf")

    assert ollama.render("plain", user("rabbits")) == "rabbits"
    assert ollama.chat("plain", user("rabbits"), NEW_TOKENS)["message"]["content"] == " eat hay"


def variant(family, **changes):
    return lambda **sizes: tiny_config(family, **{**sizes, **changes})


GEMMA_27B = {"num_hidden_layers": 62, "layer_types": None, "head_dim": 32}
LETTERS = (ord("a"), ord("e"), 300, 301)
VARIANTS = {
    "dora": (variant("llama"), Adapter(dora=True), {}),
    "biases": (variant("llama", attention_bias=True, mlp_bias=True), None, {}),
    "linear rope": (variant("qwen3", rope_scaling=gguf.LINEAR_ROPE), None, {}),
    "yarn's amplitude": (
        variant("llama", rope_scaling=gguf.YARN | {"attention_factor": 1.5}),
        None,
        {},
    ),
    "yarn in a norm": (variant("qwen3", rope_scaling=gguf.YARN), None, {}),
    "yarn on a part of a head": (variant("qwen3_5", rope_scaling=gguf.YARN), None, {}),
    "window": (variant("mistral", sliding_window=256), None, {}),
    "mistral3": (lambda **sizes: multimodal(tiny_config("mistral", **sizes)), None, {}),
    "gemma's window, scale, period and cap": (
        variant("gemma3", final_logit_softcapping=5.0, rope_local_base_freq=50),
        None,
        {},
    ),
    "gemma 27B's scale": (variant("gemma3", **GEMMA_27B), Adapter(b_deviation=0.01), {}),
    "untied by a head": (variant("qwen3", tie_word_embeddings=True), Adapter(head=True), {}),
    "shared rows": (variant("qwen3", tie_word_embeddings=True), Adapter(tokens=LETTERS), {}),
    "own rows": (variant("llama"), Adapter(tokens=LETTERS, head_tokens=LETTERS[1:]), {}),
    "nf4 base": (variant("llama"), None, {"quantization": Nf4()}),
    "fp8 base": (variant("qwen3_moe", norm_topk_prob=True), None, {"quantization": Fp8()}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_answers_as_in_nibble(nibble, llama_cpp, ollama, tmp_path, name):
    make_config, adapter, storage = VARIANTS[name]
    config = write_model(tmp_path / "model", make_config, **storage)
    source = export(nibble, tmp_path, config, adapter)

    prompt, steps = assert_same_answer(nibble, llama_cpp, tmp_path, source)
    if not name.startswith("gemma"):  # Ollama's own engine assumes the published sizes
        assert_same_in_ollama(ollama, tmp_path, prompt, steps)


def test_new_tokens_are_read_written_and_end_an_answer(nibble, llama_cpp, ollama, tmp_path):
    """Neither program knows these tokens by their spelling."""
    model = Checkpoint(tiny_config(vocab_size=tokenizer.TOKEN_COUNT)).write(tmp_path / "model")
    (tmp_path / "chat.jinja").write_text(chats.TEMPLATE)
    adapter = nibble.train(
        model=model,
        data=write_rows(tmp_path / "data.jsonl", [chats.chat("Why?", "so")] * 4),
        chat_template=tmp_path / "chat.jinja",
        add_tokens=f"{chats.TURN_START},{chats.TURN_END}",
        batch_size=4,
        max_steps=60,
        learning_rate=0.01,
    ).folder
    assert nibble.run("generate", adapter=adapter, prompt="Why?").stdout == "so\n"

    nibble.run("merge", adapter=adapter, output=tmp_path / "gguf", format="gguf")

    with llama_server(llama_cpp, tmp_path / "gguf") as server:
        text = server.render(user("Why?"))
        assert server.tokenize(text)[0] == chats.TURN_START_TOKEN
        answer = server.complete(text, NEW_TOKENS)
    assert (answer["content"], answer["stop_type"]) == ("so" + chats.TURN_END, "eos")
    ollama.create("grown", tmp_path / "gguf")
    answer = ollama.chat("grown", user("Why?"), NEW_TOKENS)
    assert (answer["message"]["content"], answer["done_reason"]) == ("so", "stop")


def test_the_readmes_model_gives_its_answers_in_both(nibble, llama_cpp, ollama, tmp_path):
    test_readme.follow_the_path_to_an_exported_model(nibble, tmp_path / "nibble")
    folder = tmp_path / "nibble/runs/gguf"

    ollama.create("first", folder)
    with llama_server(llama_cpp, folder) as server:
        for question, answer in test_readme.ANSWERS.items():
            reply = server.ask("/v1/chat/completions", messages=user(question))
            assert reply["choices"][0]["message"]["content"] == answer + chats.TURN_END
            assert ollama.chat("first", user(question), 16)["message"]["content"] == answer


def test_a_finetuned_smollm2_gives_the_same_answers_in_every_type(llama_cpp, ollama, tmp_path):
    answers = {
        "What do rabbits eat?": "Arr, they eat hay and greens, matey!",
        "What is the capital of France?": "Arr, that be Paris, matey!",
        "How many legs has a spider?": "Arr, a spider has eight legs, matey!",
        "Name a large ocean.": "Arr, the Pacific be the largest, matey!",
    }
    data = write_rows(tmp_path / "data.jsonl", [chats.chat(*pair) for pair in answers.items()])
    with Nibble(tmp_path / "nibble", 1800) as nibble:
        # It reaches the hub as the user would, and keeps the model in the user's cache.
        nibble.environment = {**os.environ, "NIBBLE_CACHE_DIR": str(tmp_path)}
        job = {"data": data, "batch_size": 4, "max_steps": 20, "learning_rate": 1e-3}
        adapter = nibble.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", **job).folder
        for question, answer in answers.items():
            assert nibble.run("generate", adapter=adapter, prompt=question).stdout == answer + "\n"

        for type_ in ("bf16", "f16", "q8_0"):
            folder = tmp_path / type_
            nibble.run("merge", adapter=adapter, output=folder, format="gguf", gguf_type=type_)
            ollama.create("captain", folder)
            with llama_server(llama_cpp, folder) as server:
                for question, answer in answers.items():
                    reply = server.ask("/v1/chat/completions", messages=user(question))
                    assert reply["choices"][0]["message"]["content"] == answer + "<|im_end|>"
                    assert (
                        ollama.chat("captain", user(question), 64)["message"]["content"] == answer
                    )

        (tmp_path / "f16").rename(tmp_path / "gguf")
        unseen = "Write a long story, of ten sentences, about a rabbit who goes to sea."
        assert_same_answer(nibble, llama_cpp, tmp_path, {"adapter": adapter}, unseen)
