"""The training API, through the Python client: its mathematics, its calls and its errors."""

import itertools
import json
import math
import re
import shutil
import signal

import numpy as np
import pytest

from compare.mathematics.outcome import past_tolerance
from compare.training_api import ours, outcome
from compare.training_api.cases import CASES
from support import chats, draws, tokenizer
from support.adapters import CONFIG_FILE, read_tensors
from support.checkpoints import Checkpoint, tiny_config
from support.data import IGNORED, write_rows
from support.learners import Host, api, datum_of
from support.program import ROOT, Nibble

TOKENS = draws.integers("tokens", 12, 0, 500)
DATUM = datum_of(TOKENS)
ADAM = api.AdamParams(learning_rate=1e-2)
_names = (f"learner-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return chats.add_template(Checkpoint(tiny_config()).write(tmp_path_factory.mktemp("m") / "m"))


@pytest.fixture(scope="module")
def host(tmp_path_factory, chat_model):
    folder = tmp_path_factory.mktemp("host")
    with Nibble(folder) as nibble, Host(nibble, folder / "jobs", model=chat_model) as started:
        started.start(max_jobs=64)
        yield started


@pytest.fixture
def make(host):
    """Makes learners, which are all alike unless told otherwise."""
    service = host.connect()
    usual = {"rank": 2, "max_length": 64, "micro_batch_tokens": 64}
    yield lambda **own: service.create_lora_training_client(next(_names), **{**usual, **own})
    service.close()


def trained(client, step_count=1):
    for _ in range(step_count):
        client.forward_backward([DATUM])
        client.optim_step(ADAM)
    return client


def failure(future):
    with pytest.raises(api.Error) as caught:
        future.result()
    return f"{caught.value.code}: {caught.value}"


# -- Mathematics --


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_losses_gradients_and_steps_match_peft_and_pytorch(host, tmp_path, case):
    expected = outcome.load(case, case.write_model(tmp_path / "model"))

    errors = outcome.errors(ours.run(host, case), expected)

    assert past_tolerance(errors, outcome.TOLERANCES) == {}


@pytest.mark.parametrize("head", [False, True])
def test_the_samplers_logprobs_are_the_trainers_bit_for_bit(make, head):
    client = trained(make(train_unembed=head), 2)
    sampler = client.save_weights_and_get_sampling_client()
    prompts = [TOKENS * 2, [*TOKENS * 2, 7], TOKENS[:1]]

    groups = sampler.sample_many(prompts, 3, max_tokens=9, temperature=0.7, top_p=0.9).result()

    pairs = [(p, sample) for p, group in zip(prompts, groups, strict=True) for sample in group]
    data = [datum_of(prompt + sample.tokens) for prompt, sample in pairs]
    for call in client.forward, client.forward_backward:
        for (prompt, sample), row in zip(pairs, call(data).result().logprobs, strict=True):
            assert row[len(prompt) - 1 :] == sample.logprobs
    client.optim_step(ADAM).result()
    prompt, sample = pairs[0]
    scored = sampler.compute_logprobs(prompt + sample.tokens).result()
    assert (scored[0], scored[len(prompt) :]) == (None, sample.logprobs)


def test_a_custom_loss_is_what_the_metrics_show(host, make):
    client = make()
    ones = [[1.0] * len(DATUM.tokens)]

    result = client.forward_backward_custom([DATUM], with_derivatives=lambda *_: (2.5, ones))
    client.optim_step(ADAM)

    assert result.result().loss == 2.5
    assert host.job(client.get_info().name).column("loss") == [2.5]
    with pytest.raises(ValueError, match="shape of the log-probabilities"):
        client.forward_backward_custom([DATUM], with_derivatives=lambda *_: (0, [[1.0]]))
    with pytest.raises(ValueError, match="derivative of the custom loss is not finite"):
        client.forward_backward_custom([DATUM], with_derivatives=lambda *_: (0, [[math.nan] * 11]))
    dropping = make(lora_dropout=0.1)
    refused = dropping.forward_backward_custom([DATUM], with_derivatives=lambda *_: (0, ones))
    assert "lora_dropout of 0" in failure(refused)


# -- Sampling --


def test_unseeded_samples_differ_but_a_rerun_repeats_them(make):
    def run(**settings):
        sampler = make(**settings).save_weights_and_get_sampling_client()
        futures = [sampler.sample(TOKENS, 2, max_tokens=6) for _ in range(20)]
        futures.append(sampler.sample(TOKENS, 2, max_tokens=6, seed=3))
        return [tuple(sample.tokens) for future in futures for sample in future.result()]

    first, again, other = run(), run(), run(seed=1)

    assert len(set(first)) == len(first)
    assert again == first
    assert set(other) & set(first) == set(first[-2:])


def test_greedy_and_narrow_sampling_agree(make):
    sampler = make().save_weights_and_get_sampling_client()
    ways = ({"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {})

    *narrow, free = (sampler.sample(TOKENS, max_tokens=8, **way).result() for way in ways)

    assert narrow[0] == narrow[1] == narrow[2] != free


def test_a_sample_ends_with_the_token_that_completes_a_stop(make):
    sampler = make().save_weights_and_get_sampling_client()
    decode = sampler.get_tokenizer().decode

    def draw(stop=None):
        return sampler.sample(TOKENS, 6, max_tokens=20, seed=1, stop=stop).result()

    whole = draw()
    texts = [[decode([token]) for token in sample.tokens] for sample in whole]
    across = next(
        a[-1] + b[0] for a, b in itertools.pairwise(texts[0][2:]) if (a + b).isascii() and a and b
    )
    stops = [across, next(text for text in texts[1] if text.isascii()), whole[2].tokens[4]]

    def cut(sample):
        for end in range(1, len(sample.tokens) + 1):
            text = decode(sample.tokens[:end])
            if stops[0] in text or stops[1] in text or sample.tokens[end - 1] == stops[2]:
                return api.Sample(sample.tokens[:end], sample.logprobs[:end], "stop")
        return sample

    stopped = draw(stops)
    assert stopped == [cut(sample) for sample in whole]
    assert {sample.stop_reason for sample in stopped} == {"stop", "length"}
    assert draw(stops[2]) == draw([stops[2]]) != whole


def test_only_the_last_eight_frozen_adapters_are_kept(make):
    client = make()
    first = client.save_weights_and_get_sampling_client()
    later = [client.save_weights_and_get_sampling_client() for _ in range(7)]
    before = first.compute_logprobs(TOKENS).result()

    client.save_weights_and_get_sampling_client()

    assert "save it as a state" in failure(first.compute_logprobs(TOKENS))
    assert later[0].compute_logprobs(TOKENS).result() == before


# -- States --


def test_a_state_goes_on_with_or_without_its_optimizer(host, make):
    client = trained(make(lora_alpha=5), 2)
    path = client.save_state("middle").result().path
    logprobs = client.forward([DATUM]).result().logprobs[0]
    wanted = host.saved_bytes(trained(client), "end")
    service = host.connect()

    whole = service.create_training_client_from_state_with_optimizer(path, next(_names))
    bare = service.create_training_client_from_state(path, next(_names))

    assert service.create_sampling_client(path).compute_logprobs(TOKENS).result()[1:] == logprobs
    assert bare.forward([DATUM]).result().logprobs[0] == logprobs
    assert host.saved_bytes(trained(whole), "end") == wanted
    afresh = host.saved_bytes(trained(bare), "end")
    assert afresh != wanted
    for load, end in (client.load_state, afresh), (client.load_state_with_optimizer, wanted):
        client.forward_backward([DATUM])  # which is dropped
        load("middle")
        assert host.saved_bytes(trained(client), load.__name__) == end
    assert "another rank" in failure(make(rank=3).load_state(path))


def test_a_state_that_is_removed_and_saved_anew_is_sampled_anew(host, make):
    client = make()
    path = client.save_state("latest").result().path
    sampler = client.create_sampling_client("latest")
    sampler.compute_logprobs(TOKENS).result()
    assert "ALREADY_EXISTS" in failure(client.save_state("latest"))

    shutil.rmtree(host.state_folder(path))
    trained(client).save_state("latest")

    now = client.forward([DATUM]).result().logprobs[0]
    assert sampler.compute_logprobs(TOKENS).result()[1:] == now


def test_a_learner_has_at_most_1024_states(host, make):
    client = make()
    states = host.state_folder(client.save_state("first").result().path).parent
    for number in range(1022):
        (states / str(number)).mkdir()

    client.save_state("last").result()

    assert "has 1024 states; remove old ones" in failure(client.save_state("too-many"))


# -- Failures --


def test_calls_after_a_failure_are_skipped_until_it_has_been_seen(host, make):
    client = make()
    bad = client.forward_backward([datum_of([1, 99999])])
    skipped = [client.forward_backward([DATUM]), client.optim_step(ADAM)]
    host.server.wait_until(bad.done)
    skipped.append(client.save_state("never"))

    for future in skipped:
        assert re.search("skipped, as an earlier forward_backward failed: .*99999", failure(future))
    assert failure(bad).startswith("INVALID_ARGUMENT: datum 0: target_tokens[0] is 99999")
    assert host.saved_bytes(trained(client), "end") == host.saved_bytes(trained(make()), "end")


def test_a_with_block_raises_a_failure_that_nobody_saw(host):
    with pytest.raises(api.Error, match="no state named absent"), host.connect() as service:
        service.create_lora_training_client(next(_names), 1).load_state("absent")


def test_failed_calls_leave_the_learner_as_it_was(host, make):
    client, twin = make(), make()
    for each in client, twin:
        trained(each).forward_backward([DATUM])
    ones = [1] * len(DATUM.tokens)
    unlikely = api.Datum(DATUM.tokens, TOKENS[1:], logprobs=[-999] * len(ones), advantages=ones)
    clipping = {"clip_low_threshold": 2}
    refusals = [
        (lambda: client.forward_backward([]), "no data"),
        (lambda: client.forward_backward([DATUM, datum_of([1] * 66)]), "datum 1: .* room for 64"),
        (lambda: client.forward_backward([api.Datum([1, 2], [2])]), "1 target_tokens"),
        (lambda: client.forward_backward([datum_of([1, IGNORED])]), "the weight 0"),
        (lambda: client.forward_backward([datum_of(TOKENS, math.nan)]), "not finite"),
        (lambda: client.forward_backward([*[DATUM] * 9, datum_of(TOKENS, 1e30)]), "too large"),
        (lambda: client.forward_backward([unlikely], "importance_sampling"), "finite|too large"),
        (lambda: client.forward_backward([unlikely], "ppo", clipping), "low <= high"),
        (lambda: client.optim_step(api.AdamParams(beta1=1)), "betas"),
        (lambda: client.save_state("../up"), "INVALID_ARGUMENT"),
        (lambda: client.load_state("absent"), "NOT_FOUND"),
        (lambda: client.create_sampling_client("absent").sample([1], max_tokens=1), "NOT_FOUND"),
    ]

    for call, pattern in refusals:
        assert re.search(pattern, failure(call()))

    assert client.optim_step(ADAM).result() == twin.optim_step(ADAM).result()
    assert host.saved_bytes(client, "end") == host.saved_bytes(twin, "end")


def test_a_sum_that_would_wrap_is_refused_and_the_rest_is_kept(host, make):
    client = make()
    client.forward_backward([DATUM])
    norm = client.optim_step(api.AdamParams(learning_rate=0)).result().grad_norm
    weight = 2.0 ** math.floor(math.log2(2**26 / norm))

    futures = [client.forward_backward([datum_of(TOKENS, weight)]) for _ in range(200)]

    assert "with the calls before it, the gradient is too large" in failure(futures[-1])
    count = len(list(host.own_folder(client.get_info().name).glob("calls/*"))) - 2
    assert count > 1
    assert client.optim_step(ADAM).result().grad_norm == pytest.approx(count * weight * norm)


def test_a_second_driver_stops_the_first(host, make):
    first = trained(make())
    second = host.connect().get_training_client(first.get_info().name)

    assert trained(second).get_info().step == 2
    assert "let one client drive it" in failure(first.optim_step(ADAM))


# -- Arguments --


def test_inputs_may_be_arrays_and_are_copied_as_the_call_is_made(host, make):
    client = make()
    wanted = client.forward([DATUM]).result()
    ids = np.array(TOKENS)
    data = [api.Datum(ids[:-1], ids[1:], np.ones(len(ids) - 1, np.float16))]
    name = client.get_info().name

    host.control("pause", job=name)
    client.optim_step(ADAM)
    future = client.forward_backward(data)
    data[0].tokens.reverse()
    data.clear()
    with pytest.raises(TimeoutError):
        future.result(0.05)
    host.control("resume", job=name)

    assert future.result() == wanted


def test_mistaken_arguments_are_refused_at_once(make):
    client = make()
    sampler = client.save_weights_and_get_sampling_client()
    for_rl = api.Datum([1], [2], logprobs=[-1], advantages=[1])
    mistakes = [
        (lambda: api.Datum([1.5], [2]), "tokens must be a flat list of token ids"),
        (lambda: api.Datum([1], np.array([[2]])), "target_tokens must be a flat list"),
        (lambda: client.forward_backward([for_rl]), "cross_entropy does not read"),
        (lambda: client.forward_backward([DATUM], "ppo"), "needs logprobs and advantages"),
        (lambda: client.forward_backward([DATUM], "dro"), "'dro' is no loss"),
        (lambda: client.forward([for_rl], "ppo", {"clip": 1}), "no setting 'clip'"),
        (lambda: client.forward([datum_of([300] * 150000)]), "datum 0 takes 1,2.* cut or split"),
        (lambda: sampler.sample("text", max_tokens=1), "not a str"),
        (lambda: sampler.sample([1], max_tokens=1, stop=""), "a stop is empty"),
        (lambda: sampler.sample([1], max_tokens=1, stop=b"a"), "stop is bytes"),
        (lambda: sampler.sample([1], max_tokens=1, seed=-1), "seed must be .* from 0 to"),
        (lambda: sampler.sample([1], max_tokens=1, seed=2**64), "seed must be"),
        (lambda: sampler.sample([1], max_tokens=None), "max_tokens must be .*, not None"),
        (lambda: sampler.sample([1], -1, max_tokens=1), "num_samples must be"),
        (lambda: sampler.sample([2**40], max_tokens=1), "which is no token id"),
        (lambda: client.load_state(api.SavedState("a/b")), "must be a str, not a SavedState"),
        (lambda: client.create_sampling_client(""), "name is empty"),
        (lambda: client.get_tokenizer().encode("a\0b"), "zero character"),
        (lambda: make(add_tokens="<a>,<b>"), "give tokens as a list"),
        (lambda: make(target_modules="q_proj", train_mlp=False), "takes the place"),
    ]

    for call, pattern in mistakes:
        with pytest.raises((TypeError, ValueError), match=pattern):
            call()

    assert "at most 65536 samples" in failure(sampler.sample([1], 70000, max_tokens=1))
    assert "room for 62 new tokens, not 63" in failure(sampler.sample([1, 2], max_tokens=63))
    assert "own tokenizer" in failure(sampler.sample([9999], max_tokens=1))
    with pytest.raises(api.Error, match="-100 is no token id"):
        client.get_tokenizer().decode([5, IGNORED])
    with pytest.raises(api.Error, match="nothing to train on"):
        client.get_tokenizer().encode_row({"input_ids": [5]})
    with pytest.raises(api.Error, match="a learner has no use for it"):
        make(epochs=2)


@pytest.mark.parametrize(
    ("family", "attention", "mlp"),
    [
        ("llama", "self_attn", "mlp"),
        ("phi3", "self_attn", "mlp"),
        ("qwen3_5_moe", "self_attn|linear_attn", "shared_expert"),
    ],
)
def test_the_switches_divide_all_linear_in_two(nibble, tmp_path, family, attention, mlp):
    model = Checkpoint(tiny_config(family)).write(tmp_path / "model")
    with Host(nibble, tmp_path / "jobs", model=model) as host:
        host.serve()

        def tensors(**switches):
            client = host.connect().create_lora_training_client(next(_names), 1, **switches)
            return set(read_tensors(host.state_folder(client.save_state("s").result().path)))

        whole = tensors()
        assert tensors(train_mlp=False) == {n for n in whole if re.search(attention, n)}
        assert tensors(train_attn=False) == {n for n in whole if re.search(mlp, n)}


# -- Text --


def test_the_tokenizer_gives_the_tokens_and_masks_of_training(host, make, chat_model, tmp_path):
    row = chats.chat("Where is the café?", "Here.", "And then?", "There.")
    options = {"model": chat_model, "template_vars": "greeting=12 o'clock"}
    data = write_rows(tmp_path / "data.jsonl", [row])
    wanted = json.loads(host.nibble.run("data", data=data, json=True, **options).stdout)
    text = make(template_vars={"greeting": "12 o'clock"}).get_tokenizer()

    (datum,) = text.encode_row(row)

    assert datum.tokens + datum.target_tokens[-1:] == wanted["input_ids"]
    assert datum.weights == [label != IGNORED for label in wanted["labels"][1:]]
    prompt = text.decode(text.encode_prompt(row["messages"][:1]))
    assert prompt == "12 o'clock<|turn|>user\nWhere is the café?<|over|>\n<|turn|>assistant\n"
    ended = [*text.encode("café"), tokenizer.END_TOKEN]
    assert text.batch_decode([ended, [], ended * 20000], True) == ["café", "", "café" * 20000]


# -- Control and access --


def test_stop_resume_fetch_and_finish(host, make, tmp_path):
    client, twin = make(lora_alpha=3), make(lora_alpha=3)
    name = client.get_info().name
    trained(client).forward_backward([DATUM]).result()

    host.control("stop", job=name)
    assert f"nibble resume --job {name}" in failure(client.optim_step(ADAM))
    host.control("resume", job=name)
    client.optim_step(ADAM).result()
    host.control("fetch", job=name, output=tmp_path / "fetched")
    client.finish()

    path = trained(twin, 2).save_state("end").result().path
    wanted = (host.state_folder(path) / "adapter_model.safetensors").read_bytes()
    assert host.job(name).adapter_bytes() == wanted
    assert (tmp_path / "fetched/adapter_model.safetensors").read_bytes() == wanted
    assert json.loads((host.job(name).folder / CONFIG_FILE).read_text())["lora_alpha"] == 3
    assert "has finished" in failure(client.optim_step(ADAM))


def test_a_user_reaches_only_its_own_learners_and_states(host, make):
    path = make().save_state("secret").result().path
    user = host.connect("user")
    own = user.create_lora_training_client(next(_names), 2)
    reaches = [
        lambda: user.get_training_client(path.partition("/")[0]),
        lambda: user.create_training_client_from_state(path, next(_names)),
        lambda: user.create_sampling_client(path).sample([1], max_tokens=1).result(),
        lambda: user.create_sampling_client(path).get_tokenizer().encode("a"),
        lambda: own.create_sampling_client(path).compute_logprobs([1, 2]).result(),
        lambda: own.load_state(path).result(),
        lambda: host.connect("join").create_lora_training_client(next(_names)),
    ]

    for reach in reaches:
        with pytest.raises(api.Error) as caught:
            reach()
        assert caught.value.code == "PERMISSION_DENIED"

    own.load_state(own.save_state("mine").result().path).result()


def test_both_sides_must_agree_to_do_without_tls(nibble, host, model, tmp_path):
    with pytest.raises(ValueError, match="leave out insecure"):
        host.connect(insecure=True)
    with pytest.raises(ValueError, match="not an access file"):
        api.connect(model / "config.json")
    server = nibble.serve(model=model, insecure=True, threads=1)
    with pytest.raises(ValueError, match="pass insecure=True"):
        api.connect(server.output.join_file)

    with api.connect(server=server.address, insecure=True) as service:
        assert service.create_lora_training_client("open", 3).get_info().rank == 3


# -- Scripts --

WAITING_SCRIPT = """
import signal, sys, nibble
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
nibble._connection.PATIENCE_S = 0.02
client = nibble.connect(sys.argv[1]).get_training_client(sys.argv[2])
future = client.optim_step(nibble.AdamParams())
if sys.argv[3] == "wait":
    future.result()
"""


@pytest.mark.parametrize("ending", ["wait", "exit"])
def test_a_script_ends_at_once_with_a_call_open_and_says_so(host, make, tmp_path, ending):
    name = make().get_info().name
    host.control("pause", job=name)
    (tmp_path / "script.py").write_text(WAITING_SCRIPT)
    proxy = f"http://127.0.0.1:{host.port}"  # which is none, so a client that used it would fail
    variables = dict.fromkeys(("grpc_proxy", "https_proxy", "http_proxy"), proxy)

    script = host.start_script(tmp_path / "script.py", name, ending, **variables)
    if ending == "wait":
        script.wait_until(lambda: f"the learner {name} is paused" in script.stderr)
        script.send_signal(signal.SIGINT)

    log = script.finish(-signal.SIGINT if ending == "wait" else 0).stderr
    assert f"calls to {name} that were not answered, and may not be applied: 1" in log
    assert log.count("still waiting") <= 1


@pytest.mark.parametrize("example", ["supervised", "custom_loss", "grpo"])
def test_the_examples_run(host, example):
    words = ["--name", f"example-{example}", "--steps", "2"]
    words += ["--test-prompts", "2"] * (example == "grpo")

    result = host.start_script(ROOT / f"examples/{example}.py", *words).finish()

    assert re.findall(r"^step (\d)", result.stdout, re.MULTILINE) == ["1", "2"]
    assert result.stderr == ""
    assert host.job(f"example-{example}").adapter_bytes()
    if example == "custom_loss":
        first, second = map(float, re.findall(r"loss (\S+)", result.stdout))
        assert second < first == pytest.approx(math.log(2), abs=1e-4)
