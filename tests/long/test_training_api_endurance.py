"""The training API through kills at any moment, and through 10,000 calls."""

import random
import re
import signal
import threading
import time
from pathlib import Path

import pytest

from support import draws
from support.learner_script import NAME, live
from support.learners import Host, api, datum_of


@pytest.mark.parametrize("save_steps", [None, 1])
def test_kills_at_random_moments_leave_the_same_answers_and_bytes(
    nibble, model, tmp_path, save_steps
):
    with Host(nibble, tmp_path / "calm", model=model) as host:
        host.start()
        calm = live(host)

    kill_count = 0
    for seed in range(6):
        with Host(nibble, tmp_path / str(seed), model=model, save_steps=save_steps) as host:
            host.start()
            is_over = threading.Event()
            chance = random.Random(seed)

            def kill_now_and_then(host=host, is_over=is_over, chance=chance):
                """Each server gets to record a call or two, so that the script moves on."""
                nonlocal kill_count
                calls = host.own_folder(NAME) / "calls"
                while not is_over.is_set():
                    known = set(calls.glob("*"))
                    while set(calls.glob("*")) <= known and not is_over.wait(0.0005):
                        pass
                    time.sleep(chance.expovariate(1 / 0.004))
                    host.server.send_signal(signal.SIGKILL)
                    host.restart()
                    kill_count += 1

            killer = threading.Thread(target=kill_now_and_then)
            killer.start()
            try:
                assert live(host) == calm, f"seed {seed}"
            finally:
                is_over.set()
                killer.join()
    print(f"{kill_count} kills")
    assert kill_count > 36


def resident_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+) kB", status)[1]) << 10


def test_memory_is_flat_and_the_journal_bounded_over_10000_calls(nibble, model, tmp_path):
    data = [datum_of(draws.integers(str(i), 30, 0, 500)) for i in range(3)]
    with Host(nibble, tmp_path / "jobs", model=model, save_seconds=0) as host:
        host.start()
        client = host.connect().create_lora_training_client(
            NAME, 4, max_length=64, micro_batch_tokens=64
        )
        text = client.get_tokenizer()
        client.save_state("start")
        by_state = client.create_sampling_client("start")
        memory, file_counts = [], []
        for turn in range(1000):  # of ten calls
            client.forward_backward(data)
            client.forward_backward(data[:1])
            client.optim_step(api.AdamParams())
            client.forward(data[:1])
            if turn % 50 == 0:
                client.save_state(f"turn-{turn}")
            else:
                client.load_state_with_optimizer(f"turn-{turn // 50 * 50}")
            sampler = client.save_weights_and_get_sampling_client()
            scored = by_state.compute_logprobs(data[0].tokens)
            samples = sampler.sample(text.encode("Hello"), 2, max_tokens=3).result()
            scored.result()
            if turn % 2:
                text.decode(samples[0].tokens)
            else:
                with pytest.raises(api.Error, match="too large"):
                    client.forward_backward([datum_of([1, 2], 1e30)]).result()
            memory.append((resident_bytes(host.server), resident_bytes(host.workers[0])))
            file_counts.append(len(list(host.own_folder(NAME).glob("*/*"))))

    # Free memory is given back only now and then, so the lowest figure is what is in use.
    for index, who in enumerate(("server", "worker")):
        early, late = (min(m[index] for m in memory[at : at + 200]) for at in (200, 800))
        print(f"{who}: {early >> 10} KiB after 2,000 calls, {late >> 10} KiB after 8,000")
        assert late - early < 2 << 20
    print(f"at most {max(file_counts)} files")
    assert max(file_counts[800:]) <= max(file_counts[:800]) + 8 < 4000


def test_an_idle_learner_makes_room_and_comes_back_with_its_gradient(nibble, model, tmp_path):
    with Host(nibble, tmp_path / "jobs", model=model, max_jobs=1) as host:
        host.start()
        service = host.connect()

        def begin(name):
            client = service.create_lora_training_client(name, 2)
            client.forward_backward([datum_of(range(9))])
            client.optim_step(api.AdamParams())
            client.forward_backward([datum_of(range(5))]).result()
            return client

        idle, later = begin("idle"), begin("later")  # which waits a minute for its place
        for client in later, idle:
            client.optim_step(api.AdamParams())
            client.finish()

        assert "idle: applying 1 recorded call again" in host.server.stderr
        assert host.job("idle").adapter_bytes() == host.job("later").adapter_bytes()
