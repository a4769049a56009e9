"""The Slurm script, with a stand-in for srun that starts a task for each of two nodes."""

import os
import subprocess

from support.fleet import Trained
from support.processes import TIME_LIMIT_S
from support.program import ROOT, program_path

SCRIPT = ROOT / "deploy/slurm/add-workers.sh"
SRUN = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do echo "$1"; shift; done
"$@" & first=$!
"$@" && wait $first
"""


def test_the_script_adds_a_worker_for_each_node(nibble, fleet, undisturbed, tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(program_path().parent), os.environ["PATH"]])
    environment = {**nibble.environment, "PATH": path, "SLURM_CPUS_PER_TASK": "3"}
    fleet.serve()
    fleet.pause()

    command = [SCRIPT, fleet.output.join_file, "--device", "cpu", "--threads", "1"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as script:
        try:
            fleet.wait_until(lambda: len(fleet.states()) == 2)
        finally:
            fleet.control("resume")
        flags, _ = script.communicate(timeout=TIME_LIMIT_S)

    assert script.returncode == 0
    assert "--cpus-per-task=3" in flags.split()
    assert Trained.read(fleet.output) == undisturbed


def test_the_script_asks_for_the_join_file():
    result = subprocess.run([SCRIPT], capture_output=True, text=True)

    assert result.returncode == 2
    assert "join.json" in result.stderr
