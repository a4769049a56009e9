"""Checks what nvcc made of the kernels, for each architecture. It needs no GPU.

Usage: machine_code.py NVCC FOLDER ARCHITECTURE...
FOLDER holds the PTX that the module's build kept. An architecture is as in CMake, like 90a-real.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parents[1] / "kernels" / "cuda"


@dataclass(frozen=True)
class Kernel:
    name: str  # mangled
    instructions: frozenset[str]  # of its PTX, such as "st.global.v4.u32"
    registers: int
    stack_bytes: int
    spill_bytes: int
    is_serialized: bool  # ptxas waits after each wgmma, as it cannot prove the code safe

    def has(self, pattern: str) -> bool:
        return any(re.match(pattern, instruction) for instruction in self.instructions)


@dataclass(frozen=True)
class Rule:
    fault: str
    is_broken_by: Callable[[Kernel], bool]
    examples: tuple[str, ...]  # kernels of faulty_kernels.cu that break it
    subjects: tuple[str, ...] = ("",)  # patterns for the names that it applies to
    architectures: str = ".*"  # a pattern, as for the subjects


RULES = (
    # Not only those on floats: a float atomic may be built from an integer compare-and-swap.
    Rule(
        "uses atomics",
        lambda kernel: kernel.has(r"(atom|red)\."),
        examples=("adds_floats_atomically", "adds_bf16_atomically"),
    ),
    Rule("spills registers", lambda kernel: kernel.spill_bytes > 0, examples=("spills",)),
    Rule(
        "uses local memory",
        lambda kernel: kernel.stack_bytes > 0,
        examples=("keeps_an_array_in_memory",),
    ),
    Rule(
        "does not use the tensor cores",
        lambda kernel: not kernel.has(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.bf16"),
        examples=("has_no_tensor_cores_or_wide_stores",),
        subjects=(
            "addends_kernel",
            "attention_forward.*warp_tiling",
            "attention_dq.*warp_tiling",
            "attention_dk_dv.*warp_tiling",
            "delta_(factors|scan|gradients)",
            "du_and_db_kernel",
            "few_rows_kernel",
            "grouped_(product|gradient)_kernel",
            "input_kernel",
        ),
    ),
    Rule(
        "does not overlap its products with other work",
        lambda kernel: not kernel.has(r"wgmma\.mma_async") or kernel.is_serialized,
        examples=("has_no_tensor_cores_or_wide_stores", "reads_a_sum_too_early"),
        architectures="90a",
        subjects=("warpgroup_tiling",),
    ),
    Rule(
        "does not store 16 bytes at a time",
        lambda kernel: not kernel.has(r"st\.global\.(\w+\.)?(v4\.[ubf]32|v2\.[ub]64)"),
        examples=("has_no_tensor_cores_or_wide_stores",),
        subjects=(
            "accumulate_kernel",
            "addends_kernel.*(to_bf16|through_glu)",
            "add_gated_(backward_)?kernel",
            "convolve_(backward_)?kernel",
            "cross_entropy_kernel",
            "delta_(factors|scan|gradients)",
            "grouped_product_kernel",
            "sum_choices_kernel",
            "decode_kernel",
            "dora_(backward_)?kernel",
            "drop(out)?_kernel",
            "input_kernel.*(normed|gated)",
            "move_rows_kernel",
            "rearrange_kernel",
            "rms_norm_(backward_)?kernel",
            "rope_(backward_)?kernel",
            "(scale|add)_rows_kernel",
            "zip_kernel",
            "glu_(backward_)?kernel",
            "transpose_kernel",
        ),
    ),
    Rule(
        "does not round to E4M3 in one instruction",
        lambda kernel: not kernel.has(r"cvt\.rn\.satfinite\.e4m3x2"),
        examples=("has_no_tensor_cores_or_wide_stores",),
        architectures="(?!80).*",
        subjects=("decode_kernel", "encode_rows_kernel", "input_kernel", "transpose_kernel"),
    ),
)

USAGE = re.compile(
    r"Function properties for (?P<name>\w+)\s+(?P<stack>\d+) bytes stack frame, "
    r"(?P<spill>\d+) bytes spill stores.*?Used (?P<registers>\d+) registers",
    re.DOTALL,
)
INSTRUCTION = re.compile(r"\b[a-z][a-z0-9]*(?:\.[\w:]+)+")


def rules_for(architecture: str) -> list[Rule]:
    return [rule for rule in RULES if re.fullmatch(rule.architectures, architecture)]


def run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed: {result.stderr}")
    return result.stdout + result.stderr


def kernels_in(ptx: Path, architecture: str, nvcc: Path, work: Path) -> list[Kernel]:
    text = ptx.read_text()
    if re.search(r"\.func\b", text):
        sys.exit(f"{ptx} has a function that is not inlined, which these checks would not see")
    bodies = {body.split("(")[0]: body for body in text.split(".entry ")[1:]}
    if not bodies:
        return []
    report = run(nvcc, f"-arch=sm_{architecture}", "-Xptxas=-v", "-cubin", ptx, "-o", work / "out")
    usages = {usage["name"]: usage for usage in USAGE.finditer(report)}
    return [
        Kernel(
            name,
            frozenset(INSTRUCTION.findall(body)),
            int(usages[name]["registers"]),
            int(usages[name]["stack"]),
            int(usages[name]["spill"]),
            bool(re.search(f"wgmma.*serialized.*'{name}'", report)),
        )
        for name, body in bodies.items()
    ]


def faults_missed(architecture: str, nvcc: Path, work: Path) -> list[str]:
    ptx = work / "faulty.ptx"
    run(
        nvcc,
        f"-arch=compute_{architecture}",
        "-I",
        SOURCES.parents[1],
        "-ptx",
        HERE / "faulty_kernels.cu",
        "-o",
        ptx,
    )
    faulty = {kernel.name: kernel for kernel in kernels_in(ptx, architecture, nvcc, work)}
    return [
        f"the check does not notice that {name} {rule.fault}"
        for rule in rules_for(architecture)
        for name in rule.examples
        if not rule.is_broken_by(faulty[name])
    ]


def faults_found(architecture: str, kernels: list[Kernel]) -> list[str]:
    faults = []
    for rule in rules_for(architecture):
        for pattern in rule.subjects:
            subjects = [kernel for kernel in kernels if re.search(pattern, kernel.name)]
            if not subjects:
                faults.append(f'no kernel is named like "{pattern}"')
            faults += [f"{each.name} {rule.fault}" for each in subjects if rule.is_broken_by(each)]
    return faults


def check(architecture: str, nvcc: Path, folder: Path, work: Path) -> list[str]:
    files = [folder / f"{cu.stem}.compute_{architecture}.ptx" for cu in SOURCES.rglob("*.cu")]
    kernels = [kernel for ptx in files for kernel in kernels_in(ptx, architecture, nvcc, work)]
    most_registers = max(kernel.registers for kernel in kernels)
    print(f"sm_{architecture}: {len(kernels)} kernels, with at most {most_registers} registers")
    faults = faults_missed(architecture, nvcc, work) + faults_found(architecture, kernels)
    return [f"sm_{architecture}: {fault}" for fault in faults]


def main() -> None:
    nvcc, folder = map(Path, sys.argv[1:3])
    architectures = [word.partition("-")[0] for word in sys.argv[3:]]
    if not architectures:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as work:
        faults = [
            fault for each in architectures for fault in check(each, nvcc, folder, Path(work))
        ]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
