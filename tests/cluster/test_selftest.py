"""`nibble selftest`, on the CPU and on emulated GPUs."""

import re

from support.emulator import emulated_gpus


def test_cpu_devices_pass(nibble):
    lines = nibble.run("selftest", device="cpu", devices=2, threads=2).stdout.splitlines()

    assert lines[-2] == "ok      a known sum between 2 devices, through host memory"
    assert lines[-1].startswith("passed on 2 devices (cpu")


def test_emulated_gpus_pass(nibble):
    result = nibble.run("selftest", **emulated_gpus(2))

    shares = [int(share) for share in re.findall(r"(\d+)% of the allowed error", result.stdout)]
    # A real GPU rounds a little differently, so it needs some room; much more would hide faults.
    assert 40 <= max(shares) <= 70
    assert result.stdout.count("device 0") == result.stdout.count("device 1") == len(shares) / 2
    assert "a known sum between 2 devices, over NCCL" in result.stdout


def test_emulated_geforce_passes_in_fp8(nibble):
    nibble.environment["CUDA_EMULATOR_CARD"] = "4090"

    result = nibble.run("selftest", precision="fp8", **emulated_gpus(1))

    assert "passed on 1 device (emulated cuda fp8 sm_89" in result.stdout


def test_broken_kernel_is_named_with_its_device_and_error(nibble):
    nibble.environment["CUDA_EMULATOR_WRONG_KERNEL"] = "glu_backward"

    result = nibble.run("selftest", status=1, **emulated_gpus(1))

    failures = [line for line in result.stdout.splitlines() if not line.startswith("ok")]
    pattern = r"device 0 \(emulated .*\) failed .*: kernel glu_\w*backward gave \w+\[.*, not "
    assert failures
    assert all(re.search(pattern, line) for line in failures)
    assert re.search(f"{len(failures)} of \\d+ checks failed; the first: {pattern}", result.stderr)
