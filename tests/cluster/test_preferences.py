"""DPO: its mathematics against stored outcomes of TRL, and its jobs through fleets and restarts."""

import json
import math
import re
import shutil
import struct
from collections import Counter

import pytest

from compare.mathematics.outcome import past_tolerance
from compare.preferences import outcome
from compare.preferences.cases import CASES, CUDA_CASE
from support.adapters import Adapter
from support.checkpoints import FAMILIES, Checkpoint, generate_weights, tiny_config
from support.client import Contribution, hash_of, pb
from support.data import token_rows, write_rows
from support.emulator import emulated_gpus
from support.errors import error_line
from support.fleet import ONE_THREAD, Fleet
from support.pairs import text_pairs
from support.program import Nibble, Output
from support.scripted import scripted_servers

REWARDS = ("reward_accuracy", "reward_margin")
EPOCH_STEPS = 3
STEP_COUNT = 6


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_steps_and_evaluation_match_trl(nibble, tmp_path, case):
    job = case.write(tmp_path)

    actual = Output(outcome.train(nibble, job)).metrics()

    errors = outcome.errors(actual, outcome.load(case.name, job))
    assert past_tolerance(errors, outcome.TOLERANCES) == {}


def test_emulated_gpus_match_trl_and_their_count_leaves_the_same_bytes(nibble, tmp_path):
    job = CUDA_CASE.write(tmp_path)

    one, two = (Output(outcome.train(nibble, job, **emulated_gpus(count))) for count in (1, 2))

    errors = outcome.errors(two.metrics(), outcome.load(CUDA_CASE.name, job))
    assert past_tolerance(errors, outcome.BF16_TOLERANCES) == {}
    assert two.column("reward_margin")[0] == 0
    assert result_of(one) == result_of(two)


# -- One job, however it is run --


def result_of(output):
    timeless = [{**line, "seconds": 0, "workers": 0} for line in output.metrics()]
    return output.adapter_bytes(), timeless


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Ten pairs are trained on and four held out. A full step has about three micro-batches."""
    folder = tmp_path_factory.mktemp("job")
    return {
        "model": Checkpoint(tiny_config()).write(folder / "model"),
        "init_adapter": Adapter().write(folder / "adapter", tiny_config()),
        "data": write_rows(folder / "data.jsonl", text_pairs(14)),
        "eval_fraction": 0.3,
        "eval_steps": 2,
        "batch_size": 4,
        "micro_batch_tokens": 64,
        "epochs": 2,
        "learning_rate": 1e-3,
        "lr_scheduler": "constant",
    }


@pytest.fixture(scope="module")
def finished(tmp_path_factory, job):
    with Nibble(tmp_path_factory.mktemp("finished")) as nibble:
        return nibble.train(**job, **ONE_THREAD)


def test_the_first_step_starts_exactly_at_the_reference(finished):
    first = finished.metrics()[0]

    assert (first["loss"], first["reward_margin"], first["workers"]) == (math.log(2), 0, 1)
    assert finished.metrics()[0]["initial_eval_loss"] == math.log(2)
    assert finished.column("step") == list(range(1, STEP_COUNT + 1))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_starts_exactly_at_its_reference(nibble, job, tmp_path, family):
    config = tiny_config(family)
    output = nibble.train(
        model=Checkpoint(config).write(tmp_path / "model"),
        init_adapter=Adapter().write(tmp_path / "adapter", config),
        data=job["data"],
        max_steps=1,
        **ONE_THREAD,
    )

    assert output.column("loss") == [math.log(2)]


@pytest.mark.parametrize(
    "fleet", [{"workers": 3, "audit": 1, "threads": 1}, {"devices": 2, "threads": 4}], ids=str
)
def test_any_fleet_gives_the_same_bytes(nibble, job, finished, fleet):
    assert result_of(nibble.train(**job, device="cpu", **fleet)) == result_of(finished)


def test_kills_within_and_after_the_first_epoch_leave_the_same_bytes(
    nibble, job, finished, tmp_path
):
    with Fleet(nibble, job, tmp_path) as fleet:
        for step in (1, EPOCH_STEPS + 1):
            fleet.start()
            fleet.save_at(step)
            fleet.kill()
        fleet.finish_alone()

    assert result_of(fleet.output) == result_of(finished)


def test_an_extended_job_goes_on_to_pairs_that_it_had_not_reached(nibble, job, finished):
    short = nibble.train(**job, **ONE_THREAD, max_steps=2)

    longer = nibble.train(short.folder, **job, **ONE_THREAD, extend=True)

    assert result_of(longer) == result_of(finished)


def test_a_skipped_line_takes_both_answers_with_it(nibble, job, tmp_path):
    pairs = text_pairs(3)
    data = write_rows(tmp_path / "three.jsonl", pairs)
    options = {**job, **ONE_THREAD, "eval_fraction": None, "eval_steps": None}

    skipped = nibble.train(**{**options, "data": data}, skip_lines=f"{data}:2")

    without = nibble.train(**{**options, "data": write_rows(tmp_path / "two.jsonl", pairs[::2])})
    assert result_of(skipped) == result_of(without)
    record = json.loads((skipped.folder / "nibble.json").read_text())
    assert [skip["line"] for skip in record["course"]["skipped_lines"]] == [2]


def test_a_pair_that_is_not_finite_is_named_once_and_can_be_skipped(nibble, tmp_path):
    weights = generate_weights(tiny_config())
    weights["model.embed_tokens.weight"][ord("#")] = 3e38
    pairs = text_pairs(4)
    pairs[2]["rejected"] += "#"
    options = {
        "model": Checkpoint(tiny_config()).write(tmp_path / "model", weights),
        "data": write_rows(tmp_path / "data.jsonl", pairs),
        "max_steps": 2,
        "output": tmp_path / "output",
        **ONE_THREAD,
    }

    message = error_line(nibble.run("train", status=1, **options))

    assert message.startswith("step 1, data line 3: the loss is not finite")
    assert message.endswith(f"--skip-lines {options['data']}:3")
    nibble.train(**options, skip_lines=f"{options['data']}:3")


# -- What the server asks of its workers --


@pytest.fixture
def serve(nibble, job):
    with scripted_servers(nibble, {**job, "threads": 1}) as start:
        yield start


def hand_in(worker, lease, loss):
    """Gives every target that loss, and no gradient. Returns whether it counted."""
    header = worker.header(lease)
    header.work = lease.step.work
    has_gradient = lease.step.work == pb.WORK_KIND_GRADIENT
    sent = Contribution(header, [lease.micro_batch.index], [0] * worker.value_count * has_gradient)
    target_count = sum(lease.micro_batch.is_target)
    losses = struct.pack("<f", loss) * target_count
    packed = b"".join(chunk.packed for chunk in sent.chunks) + losses
    sent.trailer.loss_sum = round(loss * 2**24) * target_count
    sent.trailer.packed_bytes, sent.trailer.checksum = len(packed), hash_of(packed)
    *start, trailer = sent.parts()
    parts = [*start, pb.ContributionPart(losses=losses), trailer]
    return worker.client.call("Contribute", iter(parts)).counted


def examples_in(batch):
    tokens = iter(batch.tokens)
    return [tuple(next(tokens) for _ in range(length)) for length in batch.example_lengths]


def work_through(server, last_step):
    """Does all of the job's work up to that step, and returns the examples of its references."""
    worker = server.join("script")
    referenced, evaluated_count = [], 0
    while evaluated_count < 8:  # each held-out example, after the last step
        lease = worker.lease()
        batch = lease.micro_batch
        assert list(batch.example_ids[1::2]) == [i + 1 for i in batch.example_ids[::2]]
        if not batch.reference_losses:
            assert lease.step.work == pb.WORK_KIND_LOSS
            referenced += examples_in(batch)
        elif (lease.step.number, lease.step.work) == (last_step, pb.WORK_KIND_LOSS):
            evaluated_count += len(batch.example_ids)
        assert hand_in(worker, lease, 2.0)
    server.finish()
    return referenced


def test_a_reference_is_computed_once_and_only_when_its_pair_is_reached(serve):
    first = serve(max_steps=2)
    early = work_through(first, 2)
    first.output.join_file.unlink()  # or the next server would be sought at this one's port
    later = work_through(serve(output=first.output.folder, extend=True), STEP_COUNT)

    assert len(early) == 2 * (8 + 4)
    assert len(later) == 2 * 2
    assert set(Counter(early + later).values()) == {1}


def test_an_audit_catches_a_wrong_reference(serve):
    server = serve(audit=1, eval_fraction=None, eval_steps=None)
    first, second = server.join("first"), server.join("second")
    lease = first.lease()
    second.lease()

    assert not lease.micro_batch.reference_losses
    assert server.admin.status().state == "training"
    assert not hand_in(first, lease, 2.0)
    repeated = second.lease()
    assert repeated.micro_batch == lease.micro_batch
    assert not hand_in(second, repeated, 2.5)

    message = error_line(server.finish(status=1))
    assert re.match(r"step 1, data lines? [\d, ]+: the audit found sums that differ", message)
    assert message.partition(":")[0].count(",") == len(lease.micro_batch.example_ids) // 2


# -- What people see --


def test_rewards_reach_the_status_prometheus_tensorboard_and_the_card(nibble, serve, tmp_path):
    server = serve(prometheus=tmp_path / "nibble.prom")
    server.start_real_worker().finish()
    server.await_end()
    status = json.loads(nibble.run("status", join=server.admin_file, json=True).stdout)
    shown = " ".join(nibble.run("status", join=server.admin_file).stdout.split())
    server.finish()

    folder, last = server.output.folder, server.output.metrics()[-1]
    rewards = {key: last[key] for name in REWARDS for key in (name, f"eval_{name}")}
    assert status.items() >= {"objective": "dpo", **rewards}.items()
    assert f"reward margin {last['reward_margin']:.3f}" in shown
    assert f"eval accuracy {last['eval_reward_accuracy']:.2f}" in shown
    gauges = (tmp_path / "nibble.prom").read_text()
    record = json.loads((folder / "nibble.json").read_text())
    for key, value in rewards.items():
        assert float(re.search(rf"^nibble_{key}\S* (.+)", gauges, re.M)[1]) == pytest.approx(value)
        assert record["results"][key] == pytest.approx(value)
    events = (folder / "events.out.tfevents.nibble").read_bytes()
    assert b"eval/rewards/margins\x15" + struct.pack("<f", last["eval_reward_margin"]) in events
    assert b"train/rewards/accuracies\x15" + struct.pack("<f", last["reward_accuracy"]) in events
    assert record["settings"].items() >= {"--objective": "dpo", "--dpo-beta": 0.1}.items()
    card = (folder / "README.md").read_text()
    assert f"| Reward margin on held-out data | {last['eval_reward_margin']:.4f} |" in card


@pytest.mark.parametrize("from_adapter", [True, False])
def test_eval_gives_the_jobs_own_figures(nibble, job, from_adapter):
    changes = {"dpo_beta": 0.3, "dpo_loss": "ipo", "sft_weight": 0.2}
    start = {} if from_adapter else {"init_adapter": None}
    output = nibble.train(**{**job, **start}, **changes, **ONE_THREAD, max_steps=2)

    report = nibble.evaluate(
        adapter=output.folder, data=job["data"], eval_fraction=0.3, micro_batch_tokens=64
    )

    last = output.metrics()[-1]
    assert report == {"pairs": 4, **{key: last[f"eval_{key}"] for key in ("loss", *REWARDS)}}


def test_eval_refuses_to_guess_a_reference(nibble, job, tmp_path):
    start = shutil.copytree(job["init_adapter"], tmp_path / "start")
    output = nibble.train(**{**job, "init_adapter": start}, **ONE_THREAD, max_steps=1)
    options = {"adapter": output.folder, "data": job["data"]}
    expected = nibble.evaluate(**options)

    def refusal(**given):
        return error_line(nibble.run("eval", status=1, **given))

    shutil.rmtree(start)
    assert "give it as --reference-adapter" in refusal(**options)
    Adapter(b_deviation=0.01).write(start, tiny_config())
    assert "no longer holds the adapter that the job began with" in refusal(**options)
    assert nibble.evaluate(**options, reference_adapter=job["init_adapter"]) == expected
    assert "give --adapter, or --objective sft" in refusal(model=job["model"], data=job["data"])


def test_eval_says_what_it_assumes_of_an_adapter_without_a_record(nibble, job):
    options = {"model": job["model"], "adapter": job["init_adapter"], "data": job["data"]}

    log = nibble.run("eval", **options).stderr
    refusal = error_line(nibble.run("eval", status=1, objective="sft", dpo_beta=3, **options))

    assert "using the base as the reference; if" in log
    assert "--dpo-beta 0.1, --dpo-loss sigmoid" in log
    assert "contradicts --objective sft" in refusal


def test_eval_of_pairs_passes_over_an_inherited_train_on(nibble, job):
    output = nibble.train(**job, **ONE_THREAD, objective="sft", train_on="all", max_steps=1)
    options = {"adapter": output.folder, "data": job["data"]}

    assert nibble.evaluate(**options) == nibble.evaluate(**options, train_on="assistant")
    assert "cannot apply" in error_line(nibble.run("eval", status=1, train_on="all", **options))


def test_advice_to_go_on_from_a_checkpoint_names_the_new_reference(nibble, job):
    options = {**job, **ONE_THREAD, "max_steps": 1}
    output = nibble.train(**options)

    refused = nibble.run("train", status=1, **options, output=output.folder, dpo_beta=0.7)

    assert "which then becomes the reference" in error_line(refused)


def test_plan_keeps_a_pair_in_one_micro_batch(nibble, job):
    options = {"model": job["model"], "device_memory": "8GiB", "micro_batch_tokens": 1}

    def plan(**given):
        found = json.loads(nibble.run("plan", json=True, **options, **given).stdout)
        return found["objective"], found["micro_batch_tokens"], found["step"]["micro_batches"]

    examples = outcome.examples_of(nibble, model=job["model"], data=job["data"])
    lengths = [len(example["input_ids"]) for example in examples]
    longest_pair = max(a + b for a, b in zip(lengths[::2], lengths[1::2], strict=True))
    assert plan(data=job["data"], batch_size=4) == ("dpo", longest_pair, 4)
    assert plan(objective="dpo", max_length=100, batch_size=4) == ("dpo", 200, 4)


# -- Settings --


@pytest.mark.parametrize(("objective", "rate"), [(None, 1e-5), ("sft", 2e-4)])
def test_the_default_rate_follows_the_objective(nibble, job, objective, rate):
    options = {**job, **ONE_THREAD, "learning_rate": None, "objective": objective}

    output = nibble.train(**options, max_steps=1)
    resumed = nibble.train(output.folder, **options, max_steps=2, extend=True)

    assert resumed.column("learning_rate") == [rate, rate]
    assert ("reward_margin" in resumed.metrics()[0]) == (objective is None)


def test_settings_that_make_no_sense_together_are_refused(nibble, job, finished, tmp_path):
    def refusal(**changes):
        options = {**job, **ONE_THREAD, "output": tmp_path / "out", **changes}
        return error_line(nibble.run("train", status=1, **options))

    plain = write_rows(tmp_path / "plain.jsonl", token_rows(4))
    assert "--lora-dropout would add noise" in refusal(lora_dropout=0.1)
    assert "--dpo-beta is for DPO, and contradicts" in refusal(objective="sft", dpo_beta=0.1)
    assert "--sft-weight is for DPO, but the data" in refusal(data=plain, sft_weight=1)
    assert "no preference pair" in refusal(eval_fraction=None, eval_data=plain)
    held = shutil.copytree(finished.folder, tmp_path / "held")
    assert '--objective was "dpo" and is now "sft"' in refusal(output=held, objective="sft")
    assert '--objective was "dpo" and is now "sft"' in refusal(output=held, data=plain)
