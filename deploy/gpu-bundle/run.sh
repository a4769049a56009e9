#!/usr/bin/env bash
# Checks and times nibble on this machine's GPUs, and writes one report.
#
#   run.sh [--tiny] [--only checks|speed] [REPORT]
#
# Each of the two parts takes under 10 minutes. --tiny times a two-layer model in place of each real
# shape. REPORT is by default nibble-gpu-report.txt. PYTHON names the interpreter that has PyTorch
# or NVIDIA's wheels, if python3 does not.
set -uo pipefail

here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
readonly SKIPPED=77 TIMED_OUT=124 GRACE_SECONDS=2

# -- The stages. Each runs in a shell of its own, which stops at the first failure. --

# Only our own programs get the bundle's libraries. They look for cuBLAS and NCCL in PYTHONPATH
# too.
bundled() {
    PYTHONPATH=$python_path \
        LD_LIBRARY_PATH="$bundle/lib:${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64" "$@"
}

nibble() {
    bundled "$bundle/bin/nibble" "$@" --device cuda --cache-dir "$scratch/cache"
}

# train CASE OUTPUT [OPTION...] shows the log only if the job fails, and else its warnings.
train() {
    local job=$1 output=$2
    nibble train --model "$job/model" --data "$job/data.jsonl" --init-adapter "$job/adapter" \
        --output "$output" --config "$job/job.yaml" "${@:3}" 2>"$output.log" || {
        cat "$output.log"
        return 1
    }
    grep -o 'warning: .*' "$output.log" | sort -u || true
}

skip() {
    echo "$1"
    exit "$SKIPPED"
}

stage_machine() {
    cat "$here/ABOUT"
    uname -srm
    echo "$(nproc) cores"
    command -v nvidia-smi >/dev/null || skip "nvidia-smi is not on PATH"
    nvidia-smi
    nvidia-smi topo --matrix || true
}

stage_selftest() {
    nibble selftest
}

# Ends the stage as skipped on a card that nibble refuses for FP8, and on no other failure.
require_fp8() {
    local message
    message=$(nibble bench --model "$bundle/shapes/tiny" --devices 1 --precision fp8 \
        --batch-size 1 --max-length 32 --max-steps 1 2>&1) && return
    [[ $message != *"has no FP8 tensor cores"* ]] || skip "${message##*error: }"
    echo "$message"
    return 1
}

stage_fp8_selftest() {
    require_fp8
    nibble selftest --precision fp8 --devices 1
}

sanitize() {
    local tool
    tool=$(PATH="$PATH:/usr/local/cuda/bin" command -v compute-sanitizer) ||
        skip "compute-sanitizer is not on PATH"
    # Only nibble's kernels: the tool reports reads within cuBLAS that are no faults.
    bundled "$tool" --tool "$1" --kernel-name kns=_ZN2nb --error-exitcode 1 --print-limit 20 \
        "$bundle/bin/nibble" selftest --device cuda --devices 1 | grep --line-buffered -v '^ok '
}

stage_memcheck() {
    sanitize memcheck
}

stage_racecheck() {
    sanitize racecheck
}

stage_peft_results() {
    local job status=0
    for job in "$bundle"/cases/*; do
        echo "${job##*/}"
        train "$job" "$scratch/${job##*/}" --no-shuffle --devices 1 &&
            bundled "$bundle/bin/compare-runs" "$job" "$scratch/${job##*/}" || status=1
    done
    return "$status"
}

# same_bytes NAME FLEET... trains once with each fleet's options, and demands one adapter.
same_bytes() {
    local name=$1 fleet options output number=0
    for fleet in "${@:2}"; do
        read -ra options <<<"$fleet"
        output=$scratch/$name-$((++number))
        train "$bundle/cases/qwen3" "$output" "${options[@]}"
        echo "$(sha256sum <"$output/adapter_model.safetensors") $fleet"
        cmp "$scratch/$name-1/adapter_model.safetensors" "$output/adapter_model.safetensors"
    done
}

stage_same_bytes() {
    local dropout="--lora-dropout 0.1"
    same_bytes fleet "$dropout --devices 1" "$dropout --devices 1 --workers 2" \
        "$dropout --activations recompute"
    echo "steps that both workers had a part in:"
    grep -cE '"workers": ?2' "$scratch/fleet-2/metrics.jsonl"
}

# The first job keeps its weights decoded, so nothing goes on beside its arithmetic.
stage_placements() {
    same_bytes placed "--devices 1" "--placement sharded" "--placement offload"
    same_bytes fp8 "--quant fp8 --devices 1" "--quant fp8 --placement offload"
    if cmp -s "$scratch"/{fp8,placed}-1/adapter_model.safetensors; then
        echo "--quant fp8 changed nothing"
        return 1
    fi
}

stage_fp8_same_bytes() {
    require_fp8
    local fp8="--precision fp8 --lora-dropout 0.1"
    same_bytes in-fp8 "$fp8 --devices 1" "$fp8 --activations recompute" "$fp8 --placement offload"
}

held_out_loss() {
    nibble eval --model "$bundle/text/model" --data "$bundle/text/held-out.jsonl" --devices 1 --json \
        "$@" 2>>"$scratch/finetune.log" | grep -oE '"loss": ?[0-9.]+' | grep -oE '[0-9.]+'
}

# finetune PRECISION: the loss on held-out text must fall by a tenth.
finetune() {
    local output=$scratch/finetune-$1 before after
    if ! before=$(held_out_loss --precision "$1") ||
        ! nibble train --model "$bundle/text/model" --data "$bundle/text/train.jsonl" --devices 1 \
            --precision "$1" --max-steps 20 --batch-size 4 --learning-rate 1e-2 \
            --output "$output" 2>>"$scratch/finetune.log" ||
        ! after=$(held_out_loss --precision "$1" --adapter "$output"); then
        cat "$scratch/finetune.log"
        return 1
    fi
    echo "in $1, the held-out loss went from $before to $after"
    awk "BEGIN { exit !($after < 0.9 * $before) }"
}

stage_finetune() {
    finetune bf16
}

stage_fp8_finetune() {
    require_fp8
    finetune fp8
}

stage_bench() {
    nibble bench --model "$bundle/shapes/${tiny:-$1}" --devices 1 --lora-r 16 --batch-size 1 \
        --max-length "$token_count" --max-steps 8 "${@:2}"
}

stage_fp8_bench() {
    require_fp8
    stage_bench "$1" --precision fp8
}

stage_sampling() {
    local sizes=(128 32 64) # the tokens of a prompt, the new ones, and the most texts
    [[ -z $tiny ]] || sizes=(8 2 8)
    bundled "$bundle/bin/time-sampling" "$bundle/shapes/${tiny:-$1}" "${sizes[@]}"
}

# speed NAME [OPTION...], whose options may overrule the batch size, prints tokens/s on a few layers
# of the shape, which start sooner than all.
speed() {
    local report
    report=$(NIBBLE_BATCH_SIZE=1 nibble bench --model "$bundle/shapes/${tiny:-qwen3-8b-short}" --devices 1 \
        --lora-r 16 --max-length "$token_count" --max-steps "$short_steps" --json "${@:2}" \
        2>"$scratch/speed.log") || {
        cat "$scratch/speed.log"
        return 1
    }
    report=$(grep -oE '"tokens_per_second": ?[0-9]+' <<<"$report")
    printf '%8d tokens/s  %s\n' "${report##*[: ]}" "$1"
}

# A --device-memory that holds the short shape, but none of it decoded.
memory_without_spare() {
    local plan figure total=0
    plan=$(bundled "$bundle/bin/nibble" plan --model "$bundle/shapes/${tiny:-qwen3-8b-short}" --lora-r 16 \
        --batch-size 1 --max-length "$token_count" --device-memory 1000GiB --json)
    for figure in device_bytes reserve_bytes; do
        total=$((total + $(grep -oE "\"$figure\": ?[0-9]+" <<<"$plan" | grep -m 1 -oE '[0-9]+')))
    done
    echo "$total"
}

# The defaults come twice, so that the noise can be told from a difference.
stage_candidates() {
    local memory
    memory=$(memory_without_spare)
    speed "the defaults"
    speed "decoding in every pass" --device-memory "$memory"
    NB_CUDA_DECODE=in-turn speed "the same, NB_CUDA_DECODE=in-turn" --device-memory "$memory"
    NB_CUDA_LORA=apart speed NB_CUDA_LORA=apart
    NB_CUDA_ATTENTION=mma speed NB_CUDA_ATTENTION=mma
    speed "the defaults again"
    speed "--placement offload" --placement offload
    speed "twice the tokens" --batch-size 2 --micro-batch-tokens $((2 * token_count))
}

stage_peft_bench() {
    command -v "$python" >/dev/null || skip "there is no $python"
    HF_HUB_OFFLINE=1 "$python" "$here/peft_bench.py" "$bundle/shapes/${tiny:-$1}" --lora-r 16 \
        --tokens "$token_count" --steps 8
}

if [[ ${1:-} == --stage ]]; then
    set -e
    read -ra stage <<<"$2"
    "stage_${stage[0]}" "${stage[@]:1}"
    exit
fi

# -- The report --

export tiny='' token_count=2048 short_steps=32
parts=(checks speed)
if [[ ${1:-} == --tiny ]]; then
    tiny=tiny token_count=64 short_steps=1
    shift
fi
if [[ ${1:-} == --only && ${2:-} =~ ^(checks|speed)$ ]]; then
    parts=("$2")
    shift 2
fi
if (($# > 1)) || [[ ${1:-} == -* ]]; then
    echo "usage: run.sh [--tiny] [--only checks|speed] [REPORT]" >&2
    exit 2
fi
report=${1:-nibble-gpu-report.txt}
: >"$report" || exit 1
scratch=$(mktemp -d) || exit 1
python_path=$("$python" -c 'import sys; print(*sys.path, sep=":")' 2>/dev/null) ||
    python_path=${PYTHONPATH:-}
bundle=$scratch/contents
export scratch bundle python_path
trap 'rm -rf "$scratch"' EXIT
mkdir "$bundle" && tar --no-same-owner -xzf "$here/contents.tar.gz" -C "$bundle" || exit 1
# A stage has a process group of its own, which Ctrl-C does not reach.
trap 'jobs -p | xargs -r kill; wait; exit 130' INT TERM
# A job setting from the environment would change the jobs that are compared.
unset "${!NIBBLE_@}"

summary=()
failed=0

# run "NAME [SHAPE]" LIMIT_SECONDS [optional]: an optional stage may run out of time without failing.
run() {
    local limit=$(($2 * ${LIMIT_FACTOR:-1}))
    local verdict start=$SECONDS
    printf '\n== %s ==\n' "$1" | tee -a "$report"
    timeout --kill-after "$GRACE_SECONDS" "$limit" bash "$here/run.sh" --stage "$1" \
        >"$scratch/stage.log" 2>&1 &
    wait $!
    case $?,${3:-} in
    0,*) verdict=passed ;;
    "$SKIPPED",*) verdict=skipped ;;
    "$TIMED_OUT",optional) verdict="unfinished" ;;
    "$TIMED_OUT",) verdict="FAILED: out of time" failed=1 ;;
    *) verdict=FAILED failed=1 ;;
    esac
    tee -a "$report" <"$scratch/stage.log"
    summary+=("$(printf '%-24s %4d s  %s' "$1" $((SECONDS - start)) "$verdict")")
}

run machine 7 optional
if [[ ${parts[*]} == *checks* ]]; then
    run selftest 90
    run peft_results 150
    run same_bytes 30
    run placements 35
    run finetune 20
    run fp8_selftest 50
    run fp8_same_bytes 25
    run fp8_finetune 20
    run memcheck 30 optional
    run racecheck 30 optional
fi
if [[ ${parts[*]} == *speed* ]]; then
    run "bench qwen3-8b" 50
    run "fp8_bench qwen3-8b" 50
    run "bench qwen3.5-9b" 55
    run "bench gemma-4-12b" 70
    run "bench qwen3-30b-a3b" 120
    run "sampling qwen3-8b" 45
    run "peft_bench qwen3-8b" 55 optional
    run "peft_bench qwen3.5-9b" 55 optional
    run candidates 45 optional
fi

printf '%s\n' "" "== summary ==" "${summary[@]}" | tee -a "$report"
echo "The report is in $report"
((!failed))
