"""examples/grpo.py on the real SmolLM2-135M-Instruct, alone and amid mishaps."""

import os
import re
import resource
import time

from support.learners import Host
from support.program import ROOT, Nibble

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIME_LIMIT_S = 3600


def start_grpo(host, samples):
    return host.start_script(ROOT / "examples/grpo.py", "--samples", str(samples))


def test_grpo_doubles_its_reward_and_repeats_through_kills_beside_another_job(tmp_path):
    with Nibble(tmp_path / "nibble", TIME_LIMIT_S) as nibble:
        # It reaches the hub as the user would, and keeps the model in the user's cache.
        nibble.environment = {**os.environ, "NIBBLE_CACHE_DIR": str(tmp_path / "cache")}

        start_s, before_cpu = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
        with Host(nibble, tmp_path / "alone", model=MODEL) as alone:
            alone.serve()
            alone.start_worker(threads=2)
            log = start_grpo(alone, tmp_path / "alone.jsonl").finish(0, TIME_LIMIT_S).stdout
        wall_s, after_cpu = time.monotonic() - start_s, resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{log}{wall_s:.0f} s, and {sum(after_cpu[:2]) - sum(before_cpu[:2]):.0f} s of CPU")
        before, after = map(float, re.findall(r"reward (\S+) on fresh words", log))
        assert 0.1 < before <= after / 2
        assert wall_s < 15 * 60

        with Host(nibble, tmp_path / "amid", model=MODEL, save_steps=3) as amid:
            amid.serve()
            for _ in range(3):
                amid.start_worker()
            script = start_grpo(amid, tmp_path / "amid.jsonl")

            def await_step(step, then_s):
                script.wait_until(lambda: f"step {step} " in script.stdout, TIME_LIMIT_S)
                time.sleep(then_s)  # into the next step's sampling or gradient

            await_step(1, 0)
            other = {"data": ROOT / "examples/demo/train.jsonl", "batch_size": 2, "max_steps": 12}
            amid.control("submit", name="other", lora_r=4, **other)
            await_step(2, 0.5)
            amid.workers[0].kill()
            amid.start_worker()
            await_step(4, 2)
            amid.server.kill()
            amid.serve(listen=f"127.0.0.1:{amid.port}")  # to which the workers come back
            await_step(7, 1.5)
            amid.workers[1].kill()
            await_step(8, 0.2)
            amid.kill()
            amid.serve()
            for _ in range(3):
                amid.start_worker()

            assert script.finish(0, TIME_LIMIT_S).stdout == log
            amid.control("status", job="other", watch=True)

    assert (tmp_path / "amid.jsonl").read_text() == (tmp_path / "alone.jsonl").read_text()
    assert amid.job("grpo").adapter_bytes() == alone.job("grpo").adapter_bytes()
    assert max(amid.job("grpo").column("workers")) > 1
    assert amid.job("other").column("step") == list(range(1, 13))
