"""pip, in a minimal Debian that has only Python, as docs/guides/install.md says."""

import json
import os
import re
import shutil
import subprocess

import pyarrow.parquet as pq
import pytest

from support import debian, deployed
from support.data import read_rows
from support.data_sets import table_of
from support.fleet import ONE_THREAD, Trained
from support.program import ROOT, Output

# Asks for NVIDIA's libraries as the CUDA module does, which itself gets that far only on a GPU.
PROBE = """
#include <stdio.h>
#include "kernels/nvidia_library.h"
int main(int count, char **words)
{
    nb_error err;
    return puts(nb_open_nvidia_library(words[count - 1], &err) ? "loaded" : err.message) < 0;
}
"""


@pytest.fixture(scope="module")
def wheel():
    wheels = list((ROOT / "build").glob("*.whl"))
    assert len(wheels) == 1, "run make wheel"
    return wheels[0]


@pytest.fixture
def root(tmp_path, small_job):
    """It has /srv/env, whose pip has this machine's index, and a job whose data is in Parquet."""
    with debian.clean_root(tmp_path / "root") as root:
        root.install("python3-venv")
        root.run("python3 -m venv /srv/env")
        settings = ["[global]"]
        if index := os.environ.get("PIP_INDEX_URL"):
            settings.append(f"index-url = {index}")
        if certificates := os.environ.get("PIP_CERT"):
            shutil.copy(certificates, root / "etc/pip.pem")
            settings.append("cert = /etc/pip.pem")
        (root / "etc/pip.conf").write_text("\n".join(settings))

        job = deployed.carry(small_job, root / "srv/job", "/srv/job")
        pq.write_table(table_of(read_rows(small_job["data"])), root / "srv/rows.parquet")
        job = {**job, **ONE_THREAD, "data": "/srv/rows.parquet"}
        (root / "srv/job.yaml").write_text(json.dumps(job))
        yield root


def finetune(root):
    """Without the environment being active, and then without any Python."""
    root.run("/srv/env/bin/python -c 'import nibble'; rm /usr/bin/python3*")
    root.run("/srv/env/bin/nibble train --config /srv/job.yaml --workers 2 --output /srv/output")
    return Trained.read(Output(root / "srv/output"))


def test_the_wheel_finetunes_on_parquet_to_the_bytes_of_the_build(root, wheel, undisturbed):
    shutil.copy(wheel, root / "tmp")
    root.run(f"/srv/env/bin/pip install /tmp/{wheel.name}; ! command -v cc", online=True)

    loaded = re.findall(r"(\S+)\.so\S* => (\S+)", root.run("ldd /srv/env/bin/nibble"))
    hosts = {name for name, path in loaded if not path.startswith("/srv/env/")}
    assert hosts == {"libc", "libm", "libresolv", "libgcc_s", "libstdc++"}
    assert re.fullmatch(r"nibble_finetune-[\d.]+-py3-none-manylinux_2_\d+_\w+\.whl", wheel.name)
    assert finetune(root) == undisturbed


def test_the_extra_brings_what_the_cuda_module_looks_for(root, wheel):
    includes = [f"-I{folder}" for folder in (ROOT, ROOT / "lib")]
    sources = [ROOT / "kernels/host/nvidia_library.c", ROOT / "lib/base/error.c", "-xc", "-"]
    command = ["cc", "-D_GNU_SOURCE", *includes, *sources, "-o", root / "srv/env/bin/probe"]
    subprocess.run(command, input=PROBE, text=True, check=True)
    assert "no nvidia/ folder" in root.run("/srv/env/bin/probe libcublasLt.so.13")

    shutil.copy(wheel, root / "tmp")
    root.run(f"/srv/env/bin/pip install '/tmp/{wheel.name}[cuda]'", online=True)

    for library in "libcublasLt.so.13", "libnccl.so.2":
        assert library.encode() in (root / "srv/env/lib/nibble/libnibble-cuda.so").read_bytes()
        assert root.run(f"/srv/env/bin/probe {library}") == "loaded\n"
    selftest = root.run("/srv/env/bin/nibble selftest --device cuda 2>&1 || true")
    assert "no NVIDIA driver was found" in selftest


def test_a_git_url_names_the_missing_packages_and_then_finetunes(root, undisturbed):
    repository = root / "srv/nibble.git"
    subprocess.run(["git", "clone", "-q", "--bare", ROOT.as_uri(), repository], check=True)
    root.install("git")
    install = "/srv/env/bin/pip install git+file:///srv/nibble.git"

    log = root.run(f"! {install} 2>&1", online=True)
    remedy = re.search(r"As root, run: apt-get install (.+)", log)
    assert remedy, log
    root.install(*remedy[1].split())
    root.run(f"{install}; rm -r /srv/nibble.git", online=True)

    assert finetune(root) == undisturbed
