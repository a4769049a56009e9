"""A job's held-out loss, its best adapter and its patience are as fleet-proof as its result."""

import re
import shutil
import signal

import pytest

from support import adapters
from support.client import LOSS_SCALE, Code, Contribution, pb, refusal
from support.data import read_rows, token_rows, write_rows
from support.fleet import ONE_THREAD, STEP_COUNT, Fleet, Trained
from support.program import Nibble, Output
from support.scripted import ROWS, scripted_servers, write_job

EVAL_STEPS = 4


def eval_losses(output):
    return {line["step"]: line["eval_loss"] for line in output.metrics() if "eval_loss" in line}


def best_bytes(output):
    return (output.folder / "best" / adapters.WEIGHTS_FILE).read_bytes()


def outcome(output):
    return Trained.read(output), eval_losses(output), best_bytes(output)


@pytest.fixture(scope="module")
def job(tmp_path_factory, small_job):
    """It soon learns its rows by heart. A held-out one is longer than any micro-batch."""
    rows = token_rows(27, shortest=4, longest=60)[20:]
    assert max(len(row["input_ids"]) for row in rows) > small_job["micro_batch_tokens"]
    held_out = write_rows(tmp_path_factory.mktemp("held-out") / "rows.jsonl", rows)
    return {**small_job, "eval_data": held_out, "eval_steps": EVAL_STEPS, "learning_rate": 1e-2}


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory, job):
    with Nibble(tmp_path_factory.mktemp("evaluated")) as program:
        return program.train(**job, **ONE_THREAD)


@pytest.fixture
def fleet(nibble, job, tmp_path):
    with Fleet(nibble, job, tmp_path) as started:
        yield started


def loss_of(nibble, job, adapter, **options):
    usual = {"data": job.get("eval_data"), "micro_batch_tokens": job["micro_batch_tokens"]}
    return nibble.evaluate(model=job["model"], adapter=adapter, **{**usual, **options})["loss"]


def test_evaluating_changes_nothing_in_training(nibble, job, small_job, undisturbed):
    output = nibble.train(**small_job, **ONE_THREAD, eval_data=job["eval_data"], eval_steps=10)

    assert Trained.read(output) == undisturbed
    assert list(eval_losses(output)) == [10, 20, STEP_COUNT]


def test_any_fleet_finds_the_loss_that_eval_finds(nibble, job, evaluated):
    three = nibble.train(**job, **ONE_THREAD, workers=3)

    assert outcome(three) == outcome(evaluated)
    assert eval_losses(three)[STEP_COUNT] == loss_of(nibble, job, three.folder)


def test_the_loss_before_training_is_the_bases_and_is_logged_once(nibble, job, fleet):
    expected = loss_of(nibble, job, adapter=None)
    for last_step, is_saved in ((1, False), (2, True)):
        fleet.start()
        fleet.run_to(last_step)
        if is_saved:
            fleet.control("save")
        assert f"eval loss {expected:.4f} before step 1" in fleet.log
        fleet.kill()
    fleet.serve()

    assert fleet.status()["initial_eval_loss"] == expected
    assert f"eval loss {expected:.4f} before training" in fleet.control("status").stdout
    fleet.start_worker("a")
    fleet.finish()
    assert f"eval loss {expected:.4f} before" not in fleet.log
    first, *later = fleet.output.metrics()
    assert (first["step"], first["initial_eval_loss"]) == (1, expected)
    assert not any("initial_eval_loss" in line for line in later)


def test_training_that_never_beats_its_start_says_so_and_still_has_a_best(nibble, job, tmp_path):
    harmful = {**job, "learning_rate": 1.0, "max_steps": 4, "eval_steps": 1, "patience": 2}
    harmful["warmup_steps"] = 0
    output = Output(tmp_path / "harmed")

    log = nibble.run("train", **harmful, **ONE_THREAD, output=output.folder).stderr

    assert min(eval_losses(output).values()) > output.metrics()[0]["initial_eval_loss"]
    assert "warning: training did not lower the eval loss" in log
    assert len(output.metrics()) >= 3
    assert loss_of(nibble, job, output.folder / "best") == min(eval_losses(output).values())


def test_the_adapter_of_the_lowest_loss_is_kept(nibble, job, evaluated):
    losses = eval_losses(evaluated)

    assert min(losses.values()) < losses[STEP_COUNT]
    assert loss_of(nibble, job, evaluated.folder / "best") == min(losses.values())


def test_patience_ends_the_job_for_good(nibble, job, evaluated):
    losses = eval_losses(evaluated)
    last_step = min(losses, key=losses.get) + 2 * EVAL_STEPS
    assert last_step < STEP_COUNT

    output = nibble.train(**job, **ONE_THREAD, patience=2)
    ended = outcome(output)
    nibble.train(output.folder, **job, **ONE_THREAD, patience=2)

    assert Trained.read(output).log == Trained.read(evaluated).log[:last_step]
    assert best_bytes(output) == best_bytes(evaluated)
    assert outcome(output) == ended


def test_a_kill_loses_neither_the_best_adapter_nor_the_spent_patience(nibble, job, fleet):
    expected = nibble.train(**job, **ONE_THREAD, patience=2)
    saved_step = len(expected.metrics()) - EVAL_STEPS + 1
    fleet.serve(patience=2)
    fleet.hold_after(0)
    fleet.start_worker("a")
    fleet.run_to(saved_step)
    fleet.control("save")
    fleet.advance(1)
    fleet.server.kill()
    fleet.workers["a"].kill()
    (fleet.output.folder / "best" / adapters.WEIGHTS_FILE).unlink()

    _, log = fleet.finish_alone(patience=2)

    assert f"resuming after step {saved_step}," in log
    assert outcome(fleet.output) == outcome(expected)


def test_the_best_adapter_can_be_fetched_once_there_is_one(fleet, evaluated, tmp_path):
    fleet.serve()
    refused = fleet.control("fetch", best=True, output=tmp_path / "early", status=1)
    fleet.hold_after(0)
    fleet.start_worker("a")
    fleet.run_to(EVAL_STEPS + 1)
    card = fleet.output.folder / "best" / "README.md"
    assert f"| Steps | {EVAL_STEPS} |" in card.read_text()
    fleet.finish()
    fleet.control("fetch", best=True, output=tmp_path / "got" / "best")

    assert "no evaluation" in refused.stderr
    got = tmp_path / "got" / "best" / adapters.WEIGHTS_FILE
    assert got.read_bytes() == best_bytes(evaluated) != evaluated.adapter_bytes()
    for name in ("README.md", "loss.svg"):
        assert got.with_name(name).read_text() == card.with_name(name).read_text()


def test_an_earlier_best_adapter_never_passes_for_this_jobs(nibble, small_job, fleet, evaluated):
    best = shutil.copytree(evaluated.folder / "best", fleet.output.folder / "best")

    for job in (small_job, {**fleet.job, "init_adapter": best}, {**fleet.job, "seed": 1}):
        refused = nibble.run("train", **job, output=fleet.output.folder, status=1)
        assert "already holds an adapter in best/" in refused.stderr
    assert best_bytes(fleet.output) == best_bytes(evaluated)


def test_a_best_adapter_from_beyond_the_checkpoint_stays_until_it_is_bettered(fleet, evaluated):
    fleet.start()
    fleet.run_to(2 * EVAL_STEPS + 1)
    ahead = best_bytes(fleet.output)
    fleet.kill()
    losses = eval_losses(evaluated)
    assert losses[2 * EVAL_STEPS] < losses[EVAL_STEPS]

    fleet.start()
    fleet.run_to(EVAL_STEPS + 1)

    assert best_bytes(fleet.output) == ahead
    fleet.finish()
    assert outcome(fleet.output) == outcome(evaluated)


def test_a_damaged_best_adapter_is_restored(fleet, evaluated):
    shutil.copytree(evaluated.folder, fleet.output.folder)
    weights = fleet.output.folder / "best" / adapters.WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))

    fleet.finish_alone()

    assert outcome(fleet.output) == outcome(evaluated)


def test_a_fraction_is_held_out_of_training(nibble, small_job):
    options = {**small_job, "epochs": 1, "seed": 5}
    output = nibble.train(**options, **ONE_THREAD, eval_fraction=0.25)
    held_out = {"data": options["data"], "eval_fraction": 0.25, "seed": 5}
    all_tokens = sum(len(row["input_ids"]) for row in read_rows(options["data"]))

    assert eval_losses(output) == {2: loss_of(nibble, options, output.folder, **held_out)}
    assert 5 * 13 <= all_tokens - sum(output.column("tokens")) <= 5 * 24


def test_eval_holds_out_the_rows_that_the_adapters_job_did(nibble, small_job):
    held_out = {"data": small_job["data"], "eval_fraction": 0.25, **ONE_THREAD}
    output = nibble.train(**{**small_job, **held_out, "epochs": 1}, seed=5, max_length=16)

    def loss(**options):
        return nibble.evaluate(adapter=output.folder, **held_out, **options)["loss"]

    expected = pytest.approx(output.metrics()[-1]["eval_loss"], rel=1e-6)
    assert loss() == expected
    assert loss(seed=0) != expected


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"eval_steps": 2}, "--eval-data or --eval-fraction"),
        ({"eval_fraction": 0.1, "patience": 2}, "needs --eval-steps"),
        ({"eval_fraction": 0.1, "eval_data": "rows.jsonl"}, "drop one"),
    ],
)
def test_options_that_cannot_work_together_are_refused(nibble, small_job, options, named):
    assert named in nibble.run("train", output="out", **small_job, **options, status=2).stderr


def test_other_held_out_data_cannot_resume_a_job(nibble, job, fleet, tmp_path):
    fleet.serve()
    fleet.hold_after(0)
    fleet.start_worker("a")
    fleet.run_to(1)
    fleet.control("save")
    fleet.server.kill()
    other = write_rows(tmp_path / "other.jsonl", read_rows(job["eval_data"])[1:])

    result = nibble.run(
        "train", **{**job, "eval_data": other}, output=fleet.output.folder, status=1
    )

    assert "the held-out data" in result.stderr


# -- Call by call --


@pytest.fixture
def serve(nibble, tmp_path):
    job = write_job(tmp_path)
    held_out = write_rows(tmp_path / "held-out.jsonl", ROWS[:2])
    with scripted_servers(nibble, {**job, "eval_data": held_out, "eval_steps": 1}) as start:
        yield start


def hand_in_loss(worker, lease, loss):
    header = worker.header(lease)
    header.work = pb.WORK_KIND_LOSS
    contribution = Contribution(header, [lease.micro_batch.index], [])
    contribution.trailer.loss_sum = loss * LOSS_SCALE
    return worker.send(contribution)


def join_after_initial_evaluation(server):
    worker = server.join("a")
    for _ in ROWS[:2]:
        assert hand_in_loss(worker, worker.lease(), 50)
    return worker


def test_a_held_out_row_that_fails_does_so_before_any_training(serve):
    server = serve()
    worker = server.join("a")

    for _ in range(2):
        lease = worker.lease()
        assert (lease.step.number, server.admin.status().state) == (0, "evaluating")
        worker.report_failure(lease, "the loss is not finite")

    assert "the evaluation before step 1, data line 1 of" in server.await_end().error


def test_losses_are_weighted_by_tokens_and_no_gradient_counts_as_one(serve):
    server = serve()
    worker = join_after_initial_evaluation(server)
    worker.do_step(0.01)
    first = worker.lease()

    assert first.step.work == pb.WORK_KIND_LOSS
    assert server.admin.status().state == "evaluating"
    assert not worker.contribute(first, 0.01)
    assert hand_in_loss(worker, worker.lease(), 30)
    assert hand_in_loss(worker, worker.lease(), 12)
    assert worker.lease().step.number == 2
    targets = sum(label >= 0 for row in ROWS[:2] for label in row["labels"])
    assert eval_losses(server.output) == {1: 42 / targets}


def test_a_held_out_row_that_fails_is_named_and_its_step_stays_unfinished(serve):
    server = serve()
    worker = join_after_initial_evaluation(server)
    worker.do_step(0.01)

    for _ in range(2):
        worker.report_failure(worker.lease(), "the loss is not finite")
    status = server.await_end()

    assert (status.state, status.step) == ("failed", 0)
    assert re.search(r"evaluation of step 1, data line 1 of \S+held-out.jsonl", status.error)


def test_a_step_whose_evaluation_is_cut_short_is_done_again(serve):
    expected = serve()
    expected.finish_with_real_worker()
    server = serve()
    worker = join_after_initial_evaluation(server)
    worker.do_step(0.01)
    assert worker.lease().step.work == pb.WORK_KIND_LOSS
    fetch = pb.FetchRequest(best=True)
    assert refusal(lambda: list(server.admin.call("Fetch", fetch)))[0] == Code.FAILED_PRECONDITION

    server.process.send_signal(signal.SIGTERM)
    server.process.finish(None)
    server.output.join_file.unlink()
    again = serve(output=server.output.folder)
    again.finish_with_real_worker()

    assert outcome(again.output) == outcome(expected.output)
