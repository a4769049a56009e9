"""Both ends keep to nibble.proto, as another implementation of gRPC reads it."""

import copy
import json
import math
import resource
import select
import shutil
import socket
from contextlib import ExitStack

import numpy as np
import pytest

from support import adapters, draws
from support.client import LOSS_SCALE, Code, Worker, hash_of, pb, refusal
from support.data import IGNORED
from support.errors import error_line
from support.mock_server import Recording, Replay, serving
from support.program import Nibble
from support.scripted import (
    MICRO_BATCH_COUNT,
    ROW_TOKENS,
    ROWS,
    STEP_COUNT,
    scripted_servers,
    write_job,
)

MAX_REQUEST_BYTES = 1 << 20
MAX_CONNECTIONS = 2048
MAX_CALLS_A_CONNECTION = 16
MAX_WORKERS = 512
MAX_NAME_BYTES = 64
MAX_KIND_BYTES = 128


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, job):
    with Nibble(tmp_path_factory.mktemp("undisturbed")) as nibble:
        return nibble.train(**job, device="cpu").adapter_bytes()


@pytest.fixture
def serve(nibble, job):
    with scripted_servers(nibble, job) as start:
        yield start


# ---- A well-behaved client ----


@pytest.mark.parametrize("insecure", [False, True], ids=["tls", "plain"])
def test_status_follows_the_job(serve, job, insecure):
    server = serve(insecure=insecure)
    worker = server.join("first", device_kind="abacus", device_count=3)

    before = worker.client.status()
    lease = worker.lease()
    during = worker.client.status()
    worker.do_step()
    worker.do_step()
    after = server.await_end()

    assert (before.state, before.step, before.total_steps) == ("waiting", 0, STEP_COUNT)
    assert before.model == str(job["model"])
    assert list(before.workers) == [
        pb.WorkerStatus(
            name="first", state="loading", device_kind="abacus", device_count=3, figures={}
        )
    ]
    assert (lease.step.number, during.state) == (1, "training")
    assert during.workers[0].state == "computing"
    assert (after.state, after.step, after.saved_step) == ("finished", STEP_COUNT, STEP_COUNT)
    assert worker.last_word() == pb.JobEvent(ended=pb.JobEnded())


def test_another_protocol_version_is_turned_away(serve):
    server = serve()

    code, text = refusal(server.join, "newer", protocol_version=77)

    assert code == Code.FAILED_PRECONDITION
    assert "version 77" in text
    assert "version 5" in text
    assert not server.workers()


def test_welcome_describes_the_job(serve, job):
    welcome = serve(seed=9, lora_alpha=5, lora_dropout=0.25).join("reader").welcome

    assert welcome.model_config == (job["model"] / "config.json").read_bytes()
    assert (welcome.job.lora.rank, welcome.job.lora.alpha, welcome.job.lora.dropout) == (3, 5, 0.25)
    assert not welcome.job.lora.use_rslora
    assert welcome.job.lora.modules == ["q_proj", "k_proj", "down_proj"]
    assert welcome.job.seed == 9
    assert (welcome.job.max_micro_batch_tokens, welcome.job.max_example_tokens) == (
        ROW_TOKENS,
        ROW_TOKENS,
    )


def test_shards_match_their_hashes(serve):
    worker = serve().join("reader")

    assert len(worker.welcome.shards) == 4  # the embedding, two layers and the head
    for shard in worker.welcome.shards:
        data = worker.client.shard(shard.hash)
        assert (len(data), hash_of(data)) == (shard.size_bytes, shard.hash)
    for unknown in (hash_of(b"another"), b""):
        assert refusal(worker.client.shard, unknown)[0] == Code.NOT_FOUND


def test_a_lease_grows_to_the_rows_of_the_step(serve):
    worker = serve().join("greedy", device_count=MICRO_BATCH_COUNT)

    lease = worker.lease()
    grants = [lease, *(worker.extend(lease) for _ in range(MICRO_BATCH_COUNT - 1))]

    assert worker.extend(lease) == pb.LeaseReply()
    batches = [grant.micro_batch for grant in grants]
    assert sorted(batch.index for batch in batches) == list(range(MICRO_BATCH_COUNT))
    assert sorted(batch.example_ids[0] for batch in batches) == list(range(MICRO_BATCH_COUNT))
    for batch in batches:
        row = ROWS[batch.example_ids[0]]
        assert batch.tokens == row["input_ids"]
        assert batch.example_lengths == [ROW_TOKENS]
        assert batch.is_target == bytes(label != IGNORED for label in row["labels"])
    assert lease.step.target_count == sum(sum(batch.is_target) for batch in batches)


def values_in_wire_order(folder):
    tensors = adapters.read_tensors(folder)
    return np.concatenate(
        [
            tensors[f"base_model.model.model.layers.{layer}.{module}.lora_{half}.weight"].ravel()
            for layer in range(2)
            for module in ("self_attn.q_proj", "self_attn.k_proj", "mlp.down_proj")
            for half in "AB"
        ]
    )


def test_sums_reach_the_adapter_in_the_stated_units_and_order(serve):
    server = serve(batch_size=1, max_steps=1, learning_rate=0.01, max_grad_norm=0)
    worker = server.join("scribe")
    lease = worker.lease()
    before = worker.client.adapter(lease.step.adapter_hash)
    # Growing, so that blocks have many widths.
    sizes = np.geomspace(1e-3, 1e6, len(before))
    gradient = sizes * np.copysign(1, draws.bell("signs", before.shape, 1))
    contribution = worker.contribution(lease, gradient)
    contribution.chunks.reverse()
    contribution.seal()
    contribution.trailer.loss_sum = 3 * LOSS_SCALE * lease.step.target_count

    assert worker.send(contribution)
    server.finish()

    (metrics,) = server.output.metrics()
    assert metrics["loss"] == 3
    assert metrics["grad_norm"] == pytest.approx(np.linalg.norm(gradient), rel=1e-6)
    # AdamW's first step moves each value by the learning rate, against its gradient.
    change = values_in_wire_order(server.output.folder) - before
    np.testing.assert_allclose(change, -0.01 * np.sign(gradient), rtol=1e-4)


def test_a_worker_that_leaves_is_dismissed_after_its_lease(serve):
    server = serve()
    worker = server.join("leaver")
    lease = worker.lease()

    worker.client.call("Leave", pb.LeaveRequest(worker_id=worker.id))

    assert server.workers()["leaver"].state == "draining"
    assert worker.extend(lease) == pb.LeaseReply()
    assert worker.contribute(lease)
    assert worker.last_word() == pb.JobEvent(dismissal=pb.Dismissal())
    assert refusal(worker.lease)[0] == Code.ABORTED


# ---- Contributions that must not count ----


def cut_before_the_trailer(contribution):
    contribution.trailer = None


def lose_a_chunk(contribution):
    del contribution.chunks[1]


def flip_a_bit(contribution):
    packed = bytearray(contribution.chunks[0].packed)
    packed[1] ^= 1
    contribution.chunks[0].packed = bytes(packed)


def omit_the_header(contribution):
    contribution.header = None


def leave_values_out(contribution):
    del contribution.chunks[1]
    contribution.seal()


def repeat_a_chunk(contribution):
    contribution.chunks[1] = contribution.chunks[0]
    contribution.seal()


def reach_past_the_adapter(contribution):
    contribution.chunks[-1].first_value = 2**64 - 1


def claim_a_width_of_65(contribution):
    contribution.chunks[0].packed = bytes([65]) + contribution.chunks[0].packed[1:]
    contribution.seal()


def name_another_job(contribution):
    contribution.header.job_id ^= 1


def name_another_step(contribution):
    contribution.header.step += 1


def name_another_adapter(contribution):
    contribution.header.adapter_hash = hash_of(b"another")


def name_another_lease(contribution):
    contribution.header.lease_id += 1


def name_another_worker(contribution):
    contribution.header.worker_id ^= 2


def claim_a_micro_batch_twice(contribution):
    contribution.trailer.micro_batches.append(contribution.trailer.micro_batches[0])


def claim_an_unleased_micro_batch(contribution):
    contribution.trailer.micro_batches.append(contribution.trailer.micro_batches[0] ^ 1)


def claim_a_micro_batch_past_the_step(contribution):
    contribution.trailer.micro_batches[0] = 2**32 - 1


def claim_no_micro_batch(contribution):
    del contribution.trailer.micro_batches[:]


REFUSED = {
    cut_before_the_trailer: Code.DATA_LOSS,
    lose_a_chunk: Code.DATA_LOSS,
    flip_a_bit: Code.DATA_LOSS,
    omit_the_header: Code.INVALID_ARGUMENT,
    leave_values_out: Code.INVALID_ARGUMENT,
    repeat_a_chunk: Code.INVALID_ARGUMENT,
    reach_past_the_adapter: Code.INVALID_ARGUMENT,
    claim_a_width_of_65: Code.INVALID_ARGUMENT,
}
PASSED_OVER = (
    name_another_job,
    name_another_step,
    name_another_adapter,
    name_another_lease,
    name_another_worker,
    claim_a_micro_batch_twice,
    claim_an_unleased_micro_batch,
    claim_a_micro_batch_past_the_step,
    claim_no_micro_batch,
)


def spoilt_contribution(worker, spoil):
    contribution = worker.contribution(worker.lease(), 1.0)
    spoil(contribution)
    return contribution


def test_a_cut_or_damaged_contribution_never_counts(serve, undisturbed):
    server = serve()
    worker = server.join("careless")

    for spoil, code in REFUSED.items():
        assert refusal(worker.send, spoilt_contribution(worker, spoil))[0] == code, spoil.__name__

    server.kill(worker)
    assert server.finish_with_real_worker() == undisturbed


def test_a_contribution_for_other_work_never_counts(serve, undisturbed):
    server = serve()
    worker = server.join("confused")

    for spoil in PASSED_OVER:
        assert not worker.send(spoilt_contribution(worker, spoil)), spoil.__name__

    server.kill(worker)
    assert server.finish_with_real_worker() == undisturbed


def test_a_repeated_or_late_contribution_never_counts(serve):
    server = serve()
    worker = server.join("echo")
    given_up = worker.lease()

    for _ in range(MICRO_BATCH_COUNT):
        lease = worker.lease()
        assert not worker.contribute(given_up, 100.0)
        assert worker.contribute(lease, 1.0)
        assert not worker.contribute(lease, 1.0)
    worker.lease()
    assert not worker.contribute(lease, 100.0)
    assert refusal(worker.client.adapter, lease.step.adapter_hash)[0] == Code.ABORTED
    worker.do_step(1.0)
    server.finish()

    norm = MICRO_BATCH_COUNT * math.sqrt(worker.value_count)
    assert server.output.column("grad_norm") == pytest.approx([norm] * STEP_COUNT, rel=1e-6)


def test_a_silent_worker_is_overtaken_and_its_sum_comes_too_late(serve):
    server = serve(batch_size=1)
    silent, idle = server.join("silent"), server.join("idle")
    lease = silent.lease()

    copied = idle.lease()

    assert copied.micro_batch == lease.micro_batch
    assert idle.contribute(copied)
    assert next(silent.events).cancelled_lease == lease.lease_id
    assert not silent.contribute(lease)


# ---- Limits ----


def test_a_message_past_the_limit_is_refused(serve, undisturbed):
    server = serve()
    client = server.connect()

    def report_of(size_bytes):
        report = pb.FailureReport(reason="x" * (size_bytes - 4))  # less its tag and length
        assert report.ByteSize() == size_bytes
        return report

    assert client.call("ReportFailure", report_of(MAX_REQUEST_BYTES)) == pb.Empty()
    code, _ = refusal(client.call, "ReportFailure", report_of(MAX_REQUEST_BYTES + 1))
    assert code == Code.RESOURCE_EXHAUSTED
    assert server.finish_with_real_worker() == undisturbed


def test_a_name_past_the_limit_is_refused(serve):
    server = serve()
    longest = server.join("n" * MAX_NAME_BYTES)

    for name in ("", "n" * (MAX_NAME_BYTES + 1), "é" * MAX_NAME_BYTES):
        assert refusal(server.join, name)[0] == Code.INVALID_ARGUMENT
    code, _ = refusal(server.join, "fine", device_kind="k" * (MAX_KIND_BYTES + 1))
    assert code == Code.INVALID_ARGUMENT
    assert list(server.workers()) == [longest.name]


def test_a_worker_past_the_limit_is_refused(serve):
    server = serve()
    working = server.join("working")
    crowd = []
    for number in range(MAX_WORKERS - 1):
        if number % MAX_CALLS_A_CONNECTION == 0:
            client = server.connect()
        crowd.append(Worker(client, f"crowd-{number}"))

    code, text = refusal(server.join, "one more")

    assert code == Code.RESOURCE_EXHAUSTED
    assert str(MAX_WORKERS) in text
    assert len(server.workers()) == MAX_WORKERS
    server.kill(crowd[-1])
    assert server.join("one more").id
    working.do_step()
    working.do_step()
    server.finish()


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2 * MAX_CONNECTIONS:
        pytest.skip(f"a process may open only {hard} files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def closed_count(connections):
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLRDHUP)
    return len(poll.poll(0))


@pytest.mark.usefixtures("many_descriptors")
def test_a_connection_past_the_limit_is_closed(serve):
    server = serve()
    worker = server.join("working")
    host, port = server.address.split(":")

    with ExitStack() as stack:

        def connect():
            return stack.enter_context(socket.create_connection((host, int(port))))

        crowd = [connect() for _ in range(MAX_CONNECTIONS)]
        server.process.wait_until(lambda: closed_count(crowd))
        last = connect()
        server.process.wait_until(lambda: closed_count([last]))

        # Had it been closed for its silence, the older ones would have gone before it.
        assert closed_count(crowd) < MAX_CONNECTIONS / 2
        worker.do_step()

    worker.do_step()
    server.finish()


# ---- What people are shown ----


def test_a_mixed_fleet_shows_in_the_log_and_in_status(nibble, serve):
    server = serve()
    fleet = [server.join(name, device_kind="abacus") for name in ("a", "b")]
    assert not server.admin.status().mixed_fleet
    assert "mixed:" not in server.process.stderr

    fleet.append(server.join("c", device_kind="slide rule"))

    assert (
        "the fleet is mixed: c has slide rule, but the job began on abacus" in server.process.stderr
    )
    assert "the fleet is mixed" in nibble.run("status", join=server.admin_file).stdout
    assert json.loads(nibble.run("status", join=server.admin_file, json=True).stdout)["mixed_fleet"]


def test_a_fleet_that_is_mixed_across_a_resume_shows_too(serve):
    first = serve(max_steps=3, save_steps=1)
    first.finish_with_real_worker()
    shutil.rmtree(first.output.folder / "checkpoints/step-00000003")
    first.output.join_file.unlink()

    server = serve(max_steps=3, output=first.output.folder)
    assert not server.admin.status().mixed_fleet
    fleet = [server.join("late", device_kind="abacus")]

    assert server.admin.status().mixed_fleet
    assert f"{fleet[0].name} has abacus, but the job began on cpu" in server.process.stderr


def test_control_characters_from_a_worker_stay_text(nibble, serve):
    odd, shown = "Zoë\x1b[2J\r\nnext\x07\x9b", "Zoë?[2J??next?"
    server = serve()
    worker = server.join(odd, device_kind=odd)

    table = nibble.run("status", join=server.admin_file).stdout
    report = json.loads(nibble.run("status", join=server.admin_file, json=True).stdout)
    for _ in range(2):
        worker.report_failure(worker.lease(), odd)
    error = server.await_end().error
    log = server.finish(status=1).stderr

    for text in (table, report["workers"][0]["name"], error, log):
        assert shown in text
        assert "\nnext" not in text
        assert text.replace("\n", "").isprintable()


# ---- A real worker, and a server that breaks the contract ----


@pytest.fixture(scope="module")
def genuine(tmp_path_factory, job):
    with (
        Nibble(tmp_path_factory.mktemp("genuine")) as nibble,
        scripted_servers(nibble, job) as serve,
    ):
        return Recording.of(serve().join("recorder"))


@pytest.fixture
def recording(genuine):
    return copy.deepcopy(genuine)


def run_worker_on(nibble, recording, status):
    with serving(Replay(recording)) as address:
        return nibble.run(
            "worker", status=status, server=address, insecure=True, device="cpu", threads=1
        )


def replace(message, path, value):
    """Sets a field such as "lora.rank". None clears it."""
    *parents, name = path.split(".")
    for parent in parents:
        message = getattr(message, parent)
    message.ClearField(name)
    message.MergeFrom(type(message)(**{name: value}))


def test_a_worker_serves_another_implementation(nibble, recording):
    assert "the job has finished" in run_worker_on(nibble, recording, status=0).stderr


def contribution_to(nibble, recording):
    """The chunks, the targets' losses and the trailer that a worker hands in."""
    replay = Replay(recording)
    with serving(replay) as address:
        nibble.run("worker", server=address, insecure=True, device="cpu", threads=1)
    parts = replay.contribution
    packed = b"".join(part.chunk.packed for part in parts)
    losses = b"".join(part.losses for part in parts)
    assert parts[-1].trailer.checksum == hash_of(packed + losses)
    return packed, np.frombuffer(losses, dtype="<f4").astype(float), parts[-1].trailer


@pytest.mark.parametrize("work", [pb.WORK_KIND_GRADIENT, pb.WORK_KIND_LOSS])
def test_a_worker_gives_each_targets_loss_and_their_weighted_sum(nibble, recording, work):
    recording.lease.step.work = work
    _, unasked, plain = contribution_to(nibble, recording)
    batch = recording.lease.micro_batch
    weights = np.arange(sum(batch.is_target)) / 4 - 1
    batch.weights[:] = weights
    batch.wants_losses = True

    _, losses, weighted = contribution_to(nibble, recording)

    assert len(unasked) == 0
    assert plain.loss_sum == np.rint(losses * LOSS_SCALE).sum()
    assert weighted.loss_sum == np.rint(weights * losses * LOSS_SCALE).sum()


def test_weights_of_a_half_give_the_gradient_of_a_step_with_twice_the_targets(nibble, recording):
    halved = copy.deepcopy(recording)
    halved.lease.micro_batch.weights[:] = [0.5] * sum(halved.lease.micro_batch.is_target)
    recording.lease.step.target_count *= 2

    gradient, _, _ = contribution_to(nibble, halved)

    assert any(gradient)
    assert gradient == contribution_to(nibble, recording)[0]


@pytest.mark.parametrize(
    ("path", "value", "complaint"),
    [
        ("model_config", b"{", "config.json"),
        ("job.lora", None, "impossible job"),
        ("job.lora.rank", 2**31, "impossible job"),
        ("job.lora.alpha", math.nan, "impossible job"),
        ("job.lora.dropout", 1, "impossible job"),
        ("job.lora.modules", None, "impossible job"),
        ("job.lora.modules", ["q_proj", "experts"], "impossible job"),
        ("job.lora.modules", ["model.layers.2.mlp.up_proj"], "impossible job"),
        (
            "job.lora.modules",
            ["q_proj", "v_proj", "down_proj"],
            "lays the adapter out in another way",
        ),
        ("job.lora.parameters_hash", None, "lays the adapter out in another way"),
        ("shards", None, "impossible job"),
        ("shards", [{"hash": b"../short", "size_bytes": 1}] * 4, "impossible job"),
        ("job.max_micro_batch_tokens", 2**32 - 1, "impossible job"),
        ("job.max_example_tokens", 0, "impossible job"),
        ("precision", 7, "unknown --precision"),
    ],
)
def test_a_worker_leaves_an_impossible_job(nibble, recording, path, value, complaint):
    replace(recording.welcome, path, value)

    assert complaint in error_line(run_worker_on(nibble, recording, status=1))


@pytest.mark.parametrize(
    ("path", "value", "complaint"),
    [
        ("step", None, "malformed lease"),
        ("step.work", 2, "malformed lease"),
        ("micro_batch.weights", [1.0] * ROW_TOKENS, "for each target"),
        ("micro_batch.weights", [math.inf] * (ROW_TOKENS - 1), "one finite number"),
        ("step.target_count", 0, "malformed lease"),
        ("step.adapter_hash", b"short", "malformed lease"),
        ("step.adapter_hash", bytes(16), "does not match its hash"),
        ("step.adapter_hash", bytes(range(16)), "does not match its hash"),
        ("micro_batch.index", MICRO_BATCH_COUNT, "malformed lease"),
        ("micro_batch.tokens", [10**6] * ROW_TOKENS, "outside the vocabulary"),
        ("micro_batch.tokens", [-1] * ROW_TOKENS, "outside the vocabulary"),
        ("micro_batch.tokens", [1] * 10_000, "lengths in a micro-batch"),
        ("micro_batch.is_target", b"\0", "lengths in a micro-batch"),
        ("micro_batch.is_target", b"\1" * ROW_TOKENS, "lengths in a micro-batch"),
        ("micro_batch.example_lengths", [-ROW_TOKENS], "lengths in a micro-batch"),
        ("micro_batch.example_ids", None, "lengths in a micro-batch"),
    ],
)
def test_a_worker_leaves_at_a_bad_lease(nibble, recording, path, value, complaint):
    replace(recording.lease, path, value)

    assert complaint in error_line(run_worker_on(nibble, recording, status=1))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: data[:-1], "does not match its hash"),
        (lambda data: data[::-1], "does not match its hash"),
        (lambda data: data + b"\0", "more than it announced"),
    ],
    ids=["cut", "garbled", "too long"],
)
def test_a_worker_leaves_at_a_bad_shard(nibble, recording, damage, complaint):
    recording.shards = {name: damage(data) for name, data in recording.shards.items()}

    assert complaint in error_line(run_worker_on(nibble, recording, status=1))


def test_a_worker_leaves_at_shards_in_the_wrong_order(nibble, recording):
    recording.welcome.shards.reverse()

    assert "shard" in error_line(run_worker_on(nibble, recording, status=1))
