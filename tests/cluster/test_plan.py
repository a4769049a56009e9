"""`nibble plan` answers from config.json alone, with the figures that a worker then finds."""

import json
import math

import pytest

from support.checkpoints import Checkpoint, tiny_config
from support.data import token_rows, write_rows
from support.emulator import emulated_gpus

MIB, GIB = 1 << 20, 1 << 30
LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
GPT_OSS = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
SHAPES = {
    "8b": tiny_config(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        **LLAMA_3,
    ),
    "70b": tiny_config(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        **LLAMA_3,
    ),
    # The families' defaults are the other sizes.
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128},
    "gpt-oss-20b": {**GPT_OSS, "num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": GPT_OSS,
}


@pytest.fixture
def config_of(tmp_path):
    def write(size):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(SHAPES[size]))
        return path

    return write


def plan(nibble, **options):
    return json.loads(nibble.run("plan", json=True, **options).stdout)


def test_8b_fits_in_7_gib(nibble, config_of):
    result = plan(nibble, model=config_of("8b"), devices=1, device_memory="7GiB")

    assert result["recommendation"] == result["fits"][0] == "replicated"
    assert result["placements"]["replicated"]["device_bytes"] + result["reserve_bytes"] <= 7 * GIB
    # As PEFT and transformers count them for this model.
    assert result["adapter_values"] == 41_943_040
    assert result["disk"]["download_bytes"] == pytest.approx(2 * 8_030_261_248, rel=1e-5)


@pytest.mark.parametrize(
    ("size", "memory"),
    [("Qwen3-30B-A3B", "24GiB"), ("gpt-oss-20b", "16GiB"), ("gpt-oss-120b", "80GiB")],
)
def test_experts_fit_one_card_at_2048_tokens(nibble, config_of, size, memory):
    lengths = {"max_length": 2048, "micro_batch_tokens": 2048}

    result = plan(nibble, model=config_of(size), devices=1, device_memory=memory, **lengths)

    assert result["recommendation"] == "replicated"


def test_dora_travels_in_fp32_and_lies_on_a_device_in_bf16(nibble, config_of):
    options = {"model": config_of("Qwen3-30B-A3B"), "device_memory": "80GiB", "dora": True}

    result = plan(nibble, **options)

    count = result["adapter_values"]
    assert result["step"]["down_bytes"] == 4 * count
    assert result["adapter_bytes"] == {"server": 39 * count, "device": 10 * count}


def test_adapter_on_experts_shows_its_cost(nibble, config_of):
    options = {"model": config_of("Qwen3-30B-A3B"), "device_memory": "80GiB"}
    usual = plan(nibble, **options)

    result = plan(nibble, target_modules="all-linear,experts", **options)

    added = 48 * 128 * 16 * ((2048 + 2 * 768) + (768 + 2048))
    count = usual["adapter_values"] + added
    assert result["adapter_values"] == count
    assert result["step"]["down_bytes"] == 2 * count
    assert result["adapter_bytes"] == {"server": 41 * count, "device": 10 * count}
    before, after = (r["placements"]["replicated"]["device_bytes"] for r in (usual, result))
    assert after - before == pytest.approx(10 * added, rel=0.1)
    # A token meets 8 experts of 128, so the arithmetic hardly grows.
    speeds = [r["fleet"]["device_tokens_per_second"] for r in (usual, result)]
    assert speeds[1] == pytest.approx(speeds[0], rel=0.05)


def test_dropout_on_experts_is_refused(nibble, config_of):
    options = {"target_modules": "experts", "lora_dropout": 0.1, "device_memory": "80GiB"}

    result = nibble.run("plan", status=None, model=config_of("Qwen3-30B-A3B"), **options)

    assert result.status != 0
    assert "set --lora-dropout to 0" in result.stderr


def test_70b_fits_one_card_with_offload(nibble, config_of):
    result = plan(nibble, model=config_of("70b"), devices=1, device_memory="24GiB")

    assert result["fits"] == ["offload"]
    assert not result["placements"]["offload"]["tight"]
    assert 35e9 < result["placements"]["offload"]["host_bytes"] <= 48e9


def test_70b_fits_four_cards_sharded(nibble, config_of):
    options = {"model": config_of("70b"), "devices": 4, "device_memory": "24GiB"}

    result = plan(nibble, **options)

    assert result["fits"] == ["sharded", "offload"]
    assert result["recommendation"] == "sharded"
    assert result["placements"]["sharded"]["host_bytes"] < 3 * GIB
    assert "Use --placement sharded" in nibble.run("plan", **options).stdout


def test_longest_context_is_the_last_that_fits_with_room(nibble, config_of):
    options = {"model": config_of("8b"), "device_memory": "12GiB"}
    longest = plan(nibble, **options)["placements"]["replicated"]["longest_context"]

    at, beyond = (plan(nibble, max_length=longest + more, **options) for more in (0, 1))

    assert at["recommendation"] == "replicated"
    assert beyond["recommendation"] == "offload"
    assert beyond["placements"]["replicated"]["tight"]


def test_card_that_fits_nothing_gets_a_remedy(nibble, config_of):
    options = {"model": config_of("70b"), "device_memory": "8GiB"}

    result = plan(nibble, **options)

    assert (result["fits"], result["recommendation"]) == ([], None)
    longest = result["placements"]["offload"]["longest_context"]
    assert f"--micro-batch-tokens to {longest}." in nibble.run("plan", **options).stdout


def test_data_sets_the_micro_batches(nibble, tmp_path, model):
    data = write_rows(tmp_path / "data.jsonl", token_rows(16, shortest=20, longest=20))
    options = {"model": model, "data": data, "micro_batch_tokens": 80, "device_memory": "8GiB"}

    result = plan(nibble, **options)

    assert (result["micro_batch_tokens"], result["step"]["micro_batches"]) == (80, 4)
    assert "keeps 4 of 8 devices busy" in nibble.run("plan", devices=8, **options).stdout


def test_plan_loads_no_cuda_and_agrees_with_a_worker(nibble, tmp_path):
    config = tiny_config(num_attention_heads=1, num_key_value_heads=1, num_hidden_layers=3)
    options = {"model": Checkpoint(config).write(tmp_path / "model"), "json": True}
    options |= {"max_length": 32, "batch_size": 1}
    bench = nibble.run("bench", placement="offload", max_steps=1, **options, **emulated_gpus(1))
    nibble.environment["LD_DEBUG"] = "files"

    result = nibble.run("plan", device_memory="24GiB", **options)

    planned = json.loads(result.stdout)["placements"]["offload"]["device_bytes"]
    assert planned == json.loads(bench.stdout)["device_memory_bytes"]
    assert "libc.so" in result.stderr
    assert "libnibble-cuda" not in result.stderr


@pytest.mark.parametrize(("placement", "devices"), [("replicated", 1), ("sharded", 2)])
def test_a_worker_starts_with_the_memory_that_plan_names_and_no_less(
    nibble, tmp_path, placement, devices
):
    config = tiny_config(num_attention_heads=1, num_key_value_heads=1)
    job = {"model": Checkpoint(config).write(tmp_path / "model"), "max_length": 8, "batch_size": 1}
    roomy = plan(nibble, device_memory="24GiB", devices=devices, **job)
    least_mib = math.ceil(roomy["placements"][placement]["least_free_bytes"] / MIB)

    for mib, status in ((least_mib, 0), (least_mib - 1, 1)):
        nibble.environment["CUDA_EMULATOR_MEMORY_MIB"] = str(mib)
        gpus = emulated_gpus(devices)
        bench = nibble.run("bench", status=status, placement=placement, max_steps=1, **job, **gpus)
        planned = plan(nibble, device_memory=f"{mib}MiB", devices=devices, **job)

        assert placement in planned["fits"]
        assert planned["placements"][placement]["tight"] == ("would need" in bench.stderr)


def test_what_a_worker_would_refuse_is_never_recommended(nibble, config_of):
    options = {"model": config_of("70b")}
    roomy = plan(nibble, device_memory="24GiB", **options)
    least = roomy["placements"]["offload"]["least_free_bytes"]
    own = least - roomy["reserve_bytes"]

    results = [plan(nibble, device_memory=n, **options) for n in (least, least - 1, own, own - 1)]

    assert [result["recommendation"] for result in results] == ["offload", None, None, None]
    assert [result["fits"] for result in results] == [["offload"]] * 3 + [[]]
    assert "with room to spare" in nibble.run("plan", device_memory=own, **options).stdout


def fleet_plan(nibble, model, **options):
    usual = {"devices": 8, "device_memory": "80GiB", "device_speed": 8192}
    return plan(nibble, model=model, **{**usual, **options})["fleet"]


def test_a_slow_link_sets_the_pace(nibble, config_of):
    fleet = fleet_plan(nibble, config_of("8b"), nodes=8, link="500Mbit", batch_size=64)
    link_seconds = 8 * 41_943_040 * (16 + 28) / 500e6

    # Forward and backward, a quarter of a second, are all hidden behind the transfers.
    assert fleet["step_seconds"] == pytest.approx(link_seconds, rel=0.01)
    assert fleet["efficiency"] == pytest.approx(0.25 / link_seconds, rel=0.01)


def test_the_advised_batch_is_the_least_that_keeps_90_percent(nibble, config_of):
    options = {"model": config_of("8b"), "nodes": 4, "link": "10 Gbps"}
    usual = fleet_plan(nibble, **options)
    advised = usual["batch_size_for_90_percent"]

    assert (usual["busy_devices"], usual["devices"]) == (16, 32)
    assert fleet_plan(nibble, **options, batch_size=advised)["efficiency"] >= 0.9
    assert fleet_plan(nibble, **options, batch_size=advised - 32)["efficiency"] < 0.9


def test_short_examples_keep_few_devices_busy(nibble, config_of, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", token_rows(32, shortest=256, longest=256))

    assert fleet_plan(nibble, config_of("8b"), data=data, nodes=2, link=25)["busy_devices"] == 2


def test_a_link_in_bytes_is_not_taken_for_bits(nibble, config_of):
    options = {"model": config_of("8b"), "device_memory": "80GiB", "link": "10GB"}

    assert "such as 10Gbit" in nibble.run("plan", status=2, **options).stderr
