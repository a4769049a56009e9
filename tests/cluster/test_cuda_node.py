"""A worker with emulated GPUs: its choice of them, their memory, and the link between them."""

import json
import os
import re
import socket

import pytest

from support.adapters import WEIGHTS_FILE
from support.checkpoints import Checkpoint, tiny_config
from support.data import token_rows, write_rows
from support.emulator import emulated_gpus
from support.program import Nibble, Output

CONFIG = tiny_config("qwen3", num_attention_heads=2, num_key_value_heads=1, head_dim=64)
# Three steps of about four micro-batches.
SETTINGS = {
    "batch_size": 6,
    "micro_batch_tokens": 48,
    "learning_rate": 1e-3,
    "warmup_steps": 0,
    "lora_r": 4,
    "lora_dropout": 0.1,
}
RESERVED_MIB = 512  # that a worker leaves free on a GPU


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    model = Checkpoint(CONFIG).write(folder / "model")
    return {"model": model, "data": write_rows(folder / "data.jsonl", token_rows(18)), **SETTINGS}


@pytest.fixture(scope="module")
def reference(tmp_path_factory, job):
    with Nibble(tmp_path_factory.mktemp("reference")) as nibble:
        return nibble.train(**job, **emulated_gpus(1)).adapter_bytes()


def emulate(nibble, **settings):
    nibble.environment |= {f"CUDA_EMULATOR_{k.upper()}": str(v) for k, v in settings.items()}


def for_plan(job):
    return {key: job[key] for key in job.keys() - {"learning_rate", "warmup_steps"}}


def train(nibble, tmp_path, job, **options):
    """Returns the adapter and the log."""
    output = Output(tmp_path / "output")
    result = nibble.run("train", output=output.folder, **job, **options)
    return output.adapter_bytes(), result.stderr


def refusal(nibble, tmp_path, job, **options):
    """The log of a job that must fail without a step."""
    output = Output(tmp_path / "output")
    result = nibble.run("train", status=1, output=output.folder, **job, **options)
    assert not output.metrics_file.exists() or output.metrics() == []
    return result.stderr


def final_adapter(server):
    """Without waiting for the server, which lingers for the workers that have left."""
    server.process.wait_until((server.output.folder / WEIGHTS_FILE).exists)
    return server.output.adapter_bytes()


# -- The same bytes --


@pytest.mark.parametrize(("devices", "order"), [(2, "reversed"), (3, 7)])
def test_device_count_leaves_the_same_bytes(nibble, tmp_path, job, reference, devices, order):
    emulate(nibble, order=order)

    adapter, log = train(nibble, tmp_path, job, **emulated_gpus(devices))

    assert adapter == reference
    assert f"{devices} devices passed the self-check, and a known sum over NCCL" in log


def test_recomputing_on_two_workers_leaves_the_same_bytes(nibble, tmp_path, job, reference):
    options = {"workers": 2, "activations": "recompute", **emulated_gpus(1)}

    adapter, log = train(nibble, tmp_path, job, **options)

    assert adapter == reference
    assert "keeping only each layer's input" in log


def test_more_devices_than_micro_batches_leave_the_same_bytes(nibble, job):
    one_micro_batch = {**job, "micro_batch_tokens": 256, "max_steps": 2}

    outputs = [nibble.train(**one_micro_batch, **emulated_gpus(count)) for count in (1, 3)]

    assert outputs[0].adapter_bytes() == outputs[1].adapter_bytes()


def test_weights_kept_decoded_or_not_leave_the_same_bytes(nibble, tmp_path, job, reference):
    plan = nibble.run("plan", json=True, device_memory="1GiB", **for_plan(job)).stdout
    replicated = json.loads(plan)["placements"]["replicated"]
    least_bytes = replicated["device_bytes"] + (RESERVED_MIB << 20)

    adapter, log = train(nibble, tmp_path, job, device_memory=least_bytes, **emulated_gpus(1))

    assert replicated["decoded_layers"] == CONFIG["num_hidden_layers"]
    assert adapter == reference
    assert "free by --device-memory: replicated, keeping all activations" in log


# -- FP8 --


@pytest.fixture(scope="module")
def in_fp8(tmp_path_factory, job):
    with Nibble(tmp_path_factory.mktemp("in-fp8")) as nibble:
        return nibble.train(**job, precision="fp8", **emulated_gpus(1))


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        (2, {"placement": "sharded"}),
        (3, {"activations": "recompute"}),
        (1, {"placement": "offload"}),
    ],
)
def test_fp8_leaves_the_same_bytes_on_any_node(nibble, job, in_fp8, reference, devices, options):
    emulate(nibble, order=devices)

    output = nibble.train(**job, precision="fp8", **options, **emulated_gpus(devices))

    assert output.adapter_bytes() == in_fp8.adapter_bytes() != reference


@pytest.mark.parametrize("quant", ["nf4", "fp8", "none"])
def test_fp8_follows_the_cpu_from_every_kind_of_base(nibble, job, quant):
    one_step = {**job, "quant": quant, "max_steps": 1}

    (exact,) = nibble.train(**one_step, device="cpu").metrics()
    (rounded,) = nibble.train(**one_step, precision="fp8", **emulated_gpus(1)).metrics()

    assert rounded["loss"] == pytest.approx(exact["loss"], rel=0.02)
    assert rounded["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.1)


def test_fp8_evaluates_and_generates(nibble, job, in_fp8):
    options = {"model": job["model"], "adapter": in_fp8.folder, **emulated_gpus(1)}

    losses = [nibble.evaluate(data=job["data"], precision=p, **options) for p in ("fp8", "bf16")]
    answer = nibble.run("generate", prompt="The moon", max_new_tokens=4, precision="fp8", **options)

    assert 0 < abs(losses[0]["loss"] / losses[1]["loss"] - 1) < 0.02
    assert answer.stdout.strip()


def test_fp8_is_refused_by_name_where_it_is_lacking(nibble, tmp_path, job):
    emulate(nibble, card="a100")
    narrow = Checkpoint({**CONFIG, "intermediate_size": 72}).write(tmp_path / "narrow")

    on_a100 = refusal(nibble, tmp_path, job, precision="fp8", **emulated_gpus(1))
    on_cpu = refusal(nibble, tmp_path, job, precision="fp8", device="cpu")
    emulate(nibble, card="4090")
    odd = refusal(nibble, tmp_path, {**job, "model": narrow}, precision="fp8", **emulated_gpus(1))

    assert re.search("A100, is sm_80 and has no FP8.*sm_89.*--precision bf16", on_a100)
    assert re.search(r"\(cpu .*\) has no --precision fp8; use a GPU of sm_89", on_cpu)
    assert re.search("multiples of 16, but a weight is 72 x.*--precision bf16", odd)


# -- Sharing a card --


def test_workers_on_one_card_divide_its_memory_while_they_have_yet_to_take_it(nibble, job):
    emulate(nibble, host=os.getpid(), memory_mib=4096)

    def log_of_a_job(name):
        return nibble.run("train", output=name, **job, max_steps=1, **emulated_gpus(1)).stderr

    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        server = f"127.0.0.1:{nobody.getsockname()[1]}"
        other = nibble.start("worker", server=server, insecure=True, **emulated_gpus(1))
        other.wait_until(lambda: server in other.stderr)
        beside_it = log_of_a_job("shared")
        other.kill()

    assert "of the 2.0 GiB free for each of 2 workers" in beside_it
    assert "of the 4.0 GiB free: replicated, 2 of 2 layers kept decoded" in log_of_a_job("alone")


# -- NCCL --


@pytest.mark.parametrize(
    ("nccl", "cause"),
    [
        ("no-start", "NCCL failed in starting"),
        ("zeros", "a known sum between the devices came out wrong"),
        ("hang:0", "NCCL did not finish starting within"),
        ("no-connect", "NCCL did not finish a sum within"),
        ("hang:1", "NCCL did not finish a sum within"),
    ],
)
def test_broken_nccl_gives_way_to_host_memory(nibble, tmp_path, job, reference, nccl, cause):
    emulate(nibble, nccl=nccl)
    timeout_s = 0.5 if "within" in cause else None

    adapter, log = train(nibble, tmp_path, job, nccl_timeout=timeout_s, **emulated_gpus(2))

    assert adapter == reference
    assert re.search(f"NCCL is unusable here: {cause}.*NCCL_P2P_DISABLE=1", log)
    assert "summing through host memory" in log


def test_worker_whose_sum_hangs_leaves_its_work_to_another(nibble, job, reference):
    server = nibble.serve(**job)
    # After the known sum and broadcast, four shards and the first step's sum.
    emulate(nibble, nccl="hang:8")
    join = {"join": server.output.join_file}

    left = nibble.run("worker", status=os.EX_TEMPFAIL, nccl_timeout=2, **join, **emulated_gpus(2))
    nibble.run("worker", **join, **emulated_gpus(1))

    assert "summing the devices' gradients: NCCL did not finish a sum within 2 s" in left.stderr
    assert final_adapter(server) == reference


# -- Workers that cannot train --


def test_worker_that_cannot_fit_leaves_with_the_figures(nibble, job, reference):
    server = nibble.serve(**job)
    join = {"join": server.output.join_file, **emulated_gpus(1)}

    emulate(nibble, memory_mib=RESERVED_MIB)
    small = nibble.run("worker", status=1, **join)
    emulate(nibble, memory_mib=RESERVED_MIB + 128)
    nibble.run("worker", **join)

    assert re.search(
        r"device 0 .* would need [\d.]+ MiB of memory \([\d.]+ KiB for the base, .*\), "
        r"but 512 MiB is free; .*--model",
        small.stderr,
    )
    assert final_adapter(server) == reference


def test_card_without_bf16_is_refused_by_name(nibble, tmp_path, job):
    emulate(nibble, card="t4")

    log = refusal(nibble, tmp_path, job, **emulated_gpus(1))

    assert "T4, is sm_75 and has no bf16" in log


def test_worker_with_a_broken_kernel_does_not_train(nibble, tmp_path, job):
    emulate(nibble, wrong_kernel="glu_backward")

    log = refusal(nibble, tmp_path, job, **emulated_gpus(1))

    assert re.search(r"device 0 \(.*\) failed the self-check .*kernel glu_backward gave", log)
    assert "gave up" in log
    assert "--max-length" not in log


@pytest.mark.parametrize("token_count", [1793, 1999])
def test_worker_whose_cublas_drops_a_term_of_a_long_sum_does_not_train(
    nibble, tmp_path, job, token_count
):
    """At the size of the job's micro-batches, and at one that the library is known to get wrong."""
    rows = [{"input_ids": [5] * length} for length in [50] * 39 + [49]]
    long = {"data": write_rows(tmp_path / "long.jsonl", rows), "lora_dropout": 0}
    emulate(nibble, short_sum=token_count)

    log = refusal(
        nibble,
        tmp_path,
        job | long | {"batch_size": 40, "micro_batch_tokens": 1999},
        **emulated_gpus(1),
    )

    assert re.search(f"failed the self-check .* at {token_count} tokens: .* gave a_gradient", log)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_worker_is_restarted_until_the_fabric_manager_is_ready(nibble, device):
    emulate(nibble, driver="not-ready")
    options = {**emulated_gpus(1), "device": device}

    result = nibble.run(
        "worker", status=os.EX_TEMPFAIL, insecure=True, server="127.0.0.1:1", **options
    )

    assert "start the nvidia-fabricmanager service" in result.stderr


def test_head_size_that_cuda_lacks_is_refused(nibble, tmp_path, model, data):
    log = refusal(nibble, tmp_path, {"model": model, "data": data}, **emulated_gpus(1))

    assert re.search("16.*64.*128.*--device cpu", log)


# -- The choice of device --


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"driver": "none"}, "no NVIDIA driver was found; install"),
        ({"driver": "old"}, "install driver version"),
        ({"devices": 0}, "shows no GPU"),
        ({"devices": 1}, "--devices is 2, but this machine shows 1 GPU"),
    ],
)
def test_nothing_falls_back_to_the_cpu(nibble, tmp_path, job, device, settings, words):
    emulate(nibble, **settings)

    assert words in refusal(nibble, tmp_path, job, **{**emulated_gpus(2), "device": device})


def test_fp32_is_refused_on_a_gpu(nibble, tmp_path, job):
    assert "has no --precision fp32" in refusal(
        nibble, tmp_path, job, precision="fp32", **emulated_gpus(1)
    )


def test_auto_takes_every_gpu_and_says_what_they_are(nibble, job):
    emulate(nibble, devices=2)
    options = {**emulated_gpus(None), "device": "auto"}

    log = nibble.run("eval", model=job["model"], data=job["data"], **options).stderr

    assert "--device auto chose CUDA" in log
    assert "is the CUDA emulator" in log
    assert "2 devices passed the self-check" in log


def test_cpu_never_loads_the_module(nibble, job):
    nibble.environment["LD_DEBUG"] = "files"
    options = {**emulated_gpus(1), "device": "cpu"}

    log = nibble.run("eval", model=job["model"], data=job["data"], **options).stderr

    assert "libc.so" in log
    assert "libnibble-cuda" not in log


def test_bench_gives_device_memory_and_a_time_for_each_kernel(nibble, job):
    options = {"max_length": 32, "batch_size": 2, "max_steps": 1, **emulated_gpus(1)}

    report = json.loads(nibble.run("bench", model=job["model"], json=True, **options).stdout)

    calls = {kernel["name"]: kernel["calls"] for kernel in report["kernels"]}
    layer_count = CONFIG["num_hidden_layers"]
    backward = sum(count for name, count in calls.items() if name.endswith("linear_backward"))
    assert backward == 4 * layer_count
    assert calls["norm_linear"] == calls["linear"] == calls["mlp"] == layer_count
    assert calls["glu_linear_backward"] == calls["rope_attention_backward"] == layer_count
    assert calls["rope_attention"] == calls["accumulate"] == layer_count
    assert all(kernel["seconds"] > 0 for kernel in report["kernels"])
    assert report["device_memory_bytes"] > 32 << 20  # cuBLAS's workspace alone
    assert report["activations"] == "keeping all activations"
