"""No call of the training API is applied twice, and none that was answered is lost."""

import contextlib
import json
import shutil
import socket
import threading

import pytest

from support import isolation
from support.learner_script import NAME, live
from support.learners import Host, api, datum_of
from support.link import Link
from support.program import Nibble

ADAM = api.AdamParams(learning_rate=1e-2)
DATUM = datum_of(range(12))


@pytest.fixture(scope="module")
def calm(tmp_path_factory, small_job):
    folder = tmp_path_factory.mktemp("calm")
    with Nibble(folder) as nibble, Host(nibble, folder / "jobs", model=small_job["model"]) as host:
        host.start()
        return live(host)


@pytest.fixture
def host(nibble, small_job, tmp_path):
    with Host(nibble, tmp_path / "jobs", model=small_job["model"]) as made:
        yield made


class BreakableLink(Link):
    def __init__(self, server_port):
        self._clients = []
        super().__init__(server_port)

    def _admit(self, client):
        self._clients.append(client)
        return True

    def cut(self):
        while self._clients:
            with contextlib.suppress(OSError):
                self._clients.pop().shutdown(socket.SHUT_RDWR)


def test_a_kill_between_calls_loses_none_and_the_client_finds_the_new_port(host, calm):
    host.start()

    assert live(host, lambda number: number in (2, 6, 9, 14) and host.restart()) == calm

    # The end too was answered, however soon the kill came.
    host.restart()
    host.server.wait_until(
        lambda: (
            json.loads(host.control("status", job=NAME, json=True).stdout)["state"] == "finished"
        )
    )


@pytest.mark.parametrize(
    ("numbers", "mishap"),
    [
        ((2, 3, 4, 5, 8), "kill"),
        ((3, 8), "save and kill"),
        ((2, 3, 4, 14), "cut"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_whose_answer_is_lost_is_answered_again_and_applied_once(
    host, calm, numbers, mishap
):
    host.start()
    link = BreakableLink(lambda: host.port)

    def lose_answer(number):
        record = host.own_folder(NAME) / f"calls/{number:012}"
        is_held = threading.Event()

        def is_open():
            """The server records a call before it answers, so only then is anything held back."""
            if not record.exists() and not (host.job(NAME).folder / "README.md").exists():
                return True
            is_held.set()
            return False

        def strike():
            is_held.wait()
            if mishap == "save and kill":
                host.control("save", job=NAME)
            if mishap != "cut":
                host.restart()
            link.cut()
            link.down.is_open = lambda: True

        link.down.is_open = is_open
        threading.Thread(target=strike, daemon=True).start()

    with contextlib.closing(link):
        seen = live(host, lambda n: n in numbers and lose_answer(n), server=link.address)

    assert seen == calm


def test_a_kill_while_the_fleet_computes_or_replays(host, calm):
    host.start()

    def strike():
        for _ in range(2):
            host.server.wait_until(
                lambda: '"waiting"' in host.control("status", job=NAME, json=True).stdout
            )
            host.kill()
            host.serve()
        host.start_worker()

    def before_call(number):
        if number == 2:
            host.workers[0].kill()
            threading.Thread(target=strike, daemon=True).start()

    assert live(host, before_call) == calm


def test_the_journal_covers_damaged_checkpoints_and_a_removed_state(host, calm):
    host.start()

    def before_call(number):
        if number in (4, 8, 9, 11):  # the third of these replaces the second
            host.control("save", job=NAME)
        if number == 13:
            host.kill()
            shutil.rmtree(host.state_folder(f"{NAME}/first"))
            for step in 2, 3:
                folder = host.job(NAME).folder / f"checkpoints/step-{step:08}"
                (folder / "optimizer.safetensors").write_bytes(b"damaged")
            host.start()

    assert live(host, before_call) == calm
    assert "applying 9 recorded calls again" in host.server.stderr


def test_a_damaged_journal_fails_the_learner_rather_than_lose_a_call(host):
    host.start()
    client = host.connect().create_lora_training_client(NAME, 2)
    client.forward_backward([DATUM]).result()
    host.kill()
    record = host.own_folder(NAME) / f"calls/{1:012}"
    record.write_bytes(record.read_bytes().replace(b"\x05", b"\x06"))
    host.serve()

    with pytest.raises(api.Error, match="has failed"):
        client.optim_step(ADAM).result()
    assert "000000000001 is damaged" in host.server.stderr


def test_a_call_that_cannot_be_recorded_leaves_nothing_behind(host):
    host.serve()
    client = host.connect().create_lora_training_client(NAME, 2)
    for _ in range(8):
        client.save_weights_and_get_sampling_client()
    frozen = sorted(host.own_folder(NAME).glob("frozen/*"))
    (host.own_folder(NAME) / f"calls/{9:012}").mkdir()

    for call in (
        client.save_weights_and_get_sampling_client,
        lambda: client.save_state("s").result(),
    ):
        with pytest.raises(api.Error, match="cannot record the call"):
            call()

    assert sorted(host.own_folder(NAME).glob("frozen/*")) == frozen
    assert not host.state_folder(f"{NAME}/s").exists()


def test_on_a_full_disk_calls_fail_whole_and_can_be_made_again(nibble, small_job, tmp_path):
    with (
        isolation.small_disk(tmp_path / "disk", 4 << 20) as disk,
        Host(nibble, disk / "jobs", model=small_job["model"]) as host,
    ):
        host.start()
        client, twin = (host.connect().create_lora_training_client(n, 2) for n in ("a", "b"))
        calls = [
            lambda c: c.forward_backward([DATUM]).result(),
            lambda c: c.forward_backward([DATUM]).result(),
            lambda c: c.optim_step(ADAM).result(),
            lambda c: c.save_state("s").result(),
            lambda c: c.save_weights_and_get_sampling_client(),
            lambda c: c.load_state("s").result(),
            lambda c: c.forward_backward([DATUM]).result(),
            lambda c: c.optim_step(ADAM).result(),
            lambda c: c.finish(),
        ]
        for call in calls:
            call(twin)
        host.server.wait_until(lambda: not (host.own_folder("b") / "calls").exists())
        for call in calls:
            with contextlib.suppress(OSError):
                (disk / "ballast").write_bytes(bytes(4 << 20))
            with pytest.raises(api.Error, match="No space left"):
                call(client)
            (disk / "ballast").unlink()
            call(client)

        assert host.job("a").adapter_bytes() == host.job("b").adapter_bytes()
        assert host.job("a").column("loss") == host.job("b").column("loss")
