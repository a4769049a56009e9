"""`make gpu-bundle`: gathers one folder that checks nibble on a GPU host."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from bench import gpu_shapes
from compare.mathematics import outcome
from compare.mathematics.cases import CUDA_CASES, Case
from support import adapters
from support.checkpoints import Checkpoint, save_tensors, tiny_config
from support.data import read_rows, write_rows
from support.program import ROOT

HERE = Path(__file__).parent
PROGRAMS = ("nibble", "compare-runs", "time-sampling")
SIZE_LIMIT_BYTES = 50_000_000
# There is no room for these two. What they add is the engine's choice of layers, and no kernel's.
CASES = [case for case in CUDA_CASES if case.name not in ("gemma4-upper", "qwen3_5-upper")]
# The host's driver and NCCL are loaded into the same process, and were chosen to suit its own.
HOST_LIBRARIES = re.compile(r"(libc|libm|libresolv|libgcc_s|libstdc\+\+)\.so")

SHAPES = {name: shape.config for name, shape in gpu_shapes.SHAPES.items()}
SHAPES |= {
    # A ninth of the layers and of the head, so each keeps its share of the time.
    "qwen3-8b-short": SHAPES["qwen3-8b"] | {"num_hidden_layers": 4, "vocab_size": 16896},
    "tiny": tiny_config("qwen3", head_dim=128),
}


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def copy_binaries(bundle: Path, build: Path, module: Path) -> None:
    (bundle / "bin").mkdir()
    (bundle / "lib/nibble").mkdir(parents=True)
    output_of("strip", "--strip-unneeded", module, "-o", bundle / "lib/nibble/libnibble-cuda.so")
    for name in PROGRAMS:
        output_of("strip", "--strip-unneeded", build / name, "-o", bundle / "bin" / name)
        for library, path in re.findall(r"(\S+) => (/\S+)", output_of("ldd", build / name)):
            if not HOST_LIBRARIES.match(library):
                shutil.copyfile(path, bundle / "lib" / library)


def describe_needs(bundle: Path) -> str:
    """What the binaries ask of the host."""
    binaries = [path for path in bundle.glob("[bl]i[nb]/**/*") if path.is_file()]
    headers = output_of("objdump", "--private-headers", *binaries)
    glibc = max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", headers))
    needed = set(re.findall(r"NEEDED\s+(\S+)", headers)) - {path.name for path in binaries}
    return f"Needs glibc 2.{glibc} or later, {', '.join(sorted(needed))} and cuBLAS."


def write_case(folder: Path, case: Case) -> None:
    """The job, its settings as a job file, and what the Python stack made of it."""
    job = case.write(folder)
    stored = outcome.load(case.name, job)
    settings = {key: value for key, value in asdict(job.settings).items() if value is not None}
    (folder / "job.yaml").write_text("".join(f"{key}: {settings[key]}\n" for key in settings))

    expected = Path(shutil.copytree(job.adapter, folder / "expected"))
    initial = adapters.read_tensors(job.adapter)
    trained = {name: values + stored.change[name] for name, values in initial.items()}
    save_tensors(expected / adapters.WEIGHTS_FILE, trained)
    steps = [asdict(step) for step in stored.steps]
    (expected / "outcome.json").write_text(
        json.dumps({"steps": steps, "tolerances": outcome.BF16_TOLERANCES}, indent=2)
    )


def write_text_job(folder: Path) -> None:
    """A small random model, and the demo's chats as plain text for it to learn."""
    Checkpoint(SHAPES["tiny"]).write(folder / "model")
    for name in ("train.jsonl", "held-out.jsonl"):
        chats = [row["messages"] for row in read_rows(ROOT / "examples/demo" / name)]
        texts = ["\n".join(message["content"] for message in chat) for chat in chats]
        write_rows(folder / name, [{"text": text} for text in texts])


def link_equal_files(folder: Path) -> None:
    """Several cases have the same model, and tar stores a file with many names once."""
    first_paths: dict[bytes, Path] = {}
    for path in sorted(folder.rglob("*.safetensors")):
        first = first_paths.setdefault(path.read_bytes(), path)
        if first != path:
            path.unlink()
            path.hardlink_to(first)


def write_contents(folder: Path, build: Path, module: Path) -> None:
    copy_binaries(folder, build, module)
    for case in CASES:
        write_case(folder / "cases" / case.name, case)
    write_text_job(folder / "text")
    link_equal_files(folder)
    for name, config in SHAPES.items():
        (folder / "shapes" / name).mkdir(parents=True)
        (folder / "shapes" / name / "config.json").write_text(json.dumps(config, indent=2))


def assemble(bundle: Path, build: Path, module: Path) -> str:
    """Returns what it needs of the host."""
    bundle.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as contents:
        write_contents(Path(contents), build, module)
        needs = describe_needs(Path(contents))
        shutil.make_archive(str(bundle / "contents"), "gztar", contents)
    for path in (HERE / "run.sh", HERE / "peft_bench.py", ROOT / "LICENSE"):
        shutil.copy(path, bundle)
    version = output_of(build / "nibble", "--version").strip()
    (bundle / "ABOUT").write_text(f"{version}, to be checked by run.sh. {needs}\n")
    for path in bundle.iterdir():  # for whichever user runs it there
        path.chmod(path.stat().st_mode | 0o444)
    return needs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--module", type=Path, help="by default, the build's real CUDA module")
    parser.add_argument("--output", type=Path, required=True, help="a folder that does not exist")
    arguments = parser.parse_args()
    module = arguments.module or arguments.build / "libnibble-cuda.so"
    if not module.is_file():
        sys.exit(
            f"{module} does not exist; install the CUDA Toolkit (12 or 13), and run make again"
        )
    if arguments.output.exists():
        sys.exit(f"{arguments.output} exists already; remove it or choose another --output")

    needs = assemble(arguments.output, arguments.build, module)
    size_bytes = sum(path.stat().st_size for path in arguments.output.rglob("*"))
    print(f"{arguments.output}: {size_bytes / 1e6:.1f} MB. {needs}")
    if size_bytes > SIZE_LIMIT_BYTES:
        sys.exit(f"That is over the limit of {SIZE_LIMIT_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
