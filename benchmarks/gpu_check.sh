#!/usr/bin/env bash
# Checks that the server starts and is correct on this GPU, and what it costs. Needs no weights.
# The default run ends within eight minutes. --full runs every step, and holds each target against
# its figure. Writes OUTPUT_FOLDER/report.txt as it goes; attach that file to a report.
# Usage: [STEPS="default long"] [STRETCH=3] [ALLOW_CPU=1] benchmarks/gpu_check.sh [--full] [OUTPUT_FOLDER]
set -uo pipefail

# Most telling first: the command that a user runs, then the numbers, then the speed.
# To add a step, name it in one of these lists and give it a line in `step`. The quick ones start
# four servers and write four files in all.
quick=(default values cost checker)
full=(default reference quantised long two-ranks two-ranks-reference kernels qwen1.5-moe drafts
    llama-moe checker)
quick_seconds=480

step() {
    case $1 in
    default | quantised | two-ranks) within 600 benchmarks.gpu.first_run "$1" ;;
    values) within 300 benchmarks.gpu.correctness one ;;
    cost) cost ;;
    checker) within 300 benchmarks.speed.checker --random-weights --output "$output/checker.json" ;;
    reference) within 300 benchmarks.gpu.correctness short ;;
    long) within 300 benchmarks.gpu.correctness long ;;
    two-ranks-reference) within 300 benchmarks.gpu.correctness two-ranks ;;
    kernels) within 120 benchmarks.speed.kernels --output "$output/kernels.json" ;;
    qwen1.5-moe) load "$1" 10 ;;
    drafts) stretch=$((2 * stretch)) load qwen1.5-moe 10 --output "$output/drafts" \
        --variants query --concurrency 1 8 32 \
        --drafter '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}' ;;
    llama-moe) load "$1" 4 ;;
    esac
}

why_not() {
    case $gpus:$1 in
    0:quantised | 0:qwen1.5-moe | 0:drafts | 0:llama-moe) echo "needs a GPU" ;;
    1:two-ranks*) echo "needs two GPUs" ;;
    esac
}

# In a quick run a step may take all the time that is left, since earlier answers matter more.
within() {
    local seconds=$(($1 * stretch))
    if [[ $deadline ]]; then seconds=$((deadline - SECONDS)); fi
    ((seconds > 0)) || return 124
    timeout --kill-after 10 "$seconds" python -m "${@:2}"
}

# Each spread is meant to leave about a tenth of the rows needing entropies.
load() {
    within 400 benchmarks.speed.load "tests/data/shapes/$1" --random-weights --output "$output/$1" \
        --spread "$2" --variants plain query none never-skip --prompt-tokens 256 --new-tokens 64 \
        --flags "-cc '{\"mode\": 0, \"cudagraph_mode\": \"FULL_DECODE_ONLY\"}'" "${@:3}"
}

cost() {
    local brief=(--output "$output" --variants query --concurrency 1 8 32)
    if ((gpus > 0)); then
        load qwen1.5-moe 10 "${brief[@]}"
    else
        load tiny 10 "${brief[@]}" --prompt-tokens 16 --new-tokens 4 --flags=
    fi
}

check() {
    local name start verdict status=0 summary=()
    echo "gpu_check report, version 1, of commit $(git describe --always --dirty 2>/dev/null)"
    echo "$machine"
    if ((gpus > 0)); then
        nvidia-smi --query-gpu=name,driver_version,memory.total,memory.used --format=csv
    fi
    for name in "${steps[@]}"; do
        printf '\n== %s\n' "$name"
        start=$SECONDS verdict=$(why_not "$name")
        if [[ $verdict ]]; then
            verdict="not run: $verdict"
        else
            step "$name"
            case $? in
            0) verdict="passed in $((SECONDS - start)) s" ;;
            124) verdict="FAILED: out of time; STRETCH=3 triples the limits" status=1 ;;
            *) verdict=FAILED status=1 ;;
            esac
        fi
        echo "$verdict"
        summary+=("$name: $verdict")
    done
    printf '\n== summary\n'
    printf '%s\n' "${summary[@]}"
    return $status
}

refuse() {
    echo "$1" >&2
    exit 2
}

steps=("${quick[@]}") is_quick=1
if [[ ${1:-} == --full ]]; then
    steps=("${full[@]}") is_quick=
    shift
fi
if [[ $# -gt 1 || ${1:-} == -* ]]; then refuse "Usage: gpu_check.sh [--full] [OUTPUT_FOLDER]"; fi
if [[ ${STEPS:-} ]]; then
    read -ra steps <<<"$STEPS"
    is_quick=
fi
for name in "${steps[@]}"; do
    [[ " ${quick[*]} ${full[*]} " == *" $name "* ]] ||
        refuse "There is no step $name; STEPS takes any of: ${quick[*]} ${full[*]:1:${#full[@]}-2}."
done
[[ ${STRETCH:-1} =~ ^[1-9][0-9]*$ ]] || refuse "STRETCH must be a whole number from 1."

# The steps and their servers run in other folders, so the caller's relative paths are resolved here.
output=$(realpath -m "${1:-results/gpu}")
if [[ ${PYTHONPATH:-} ]]; then
    IFS=: read -ra folders <<<"$PYTHONPATH"
    PYTHONPATH=$(for folder in "${folders[@]}"; do realpath -m -- "${folder:-.}"; done | paste -sd:)
fi
cd "$(dirname "$0")/.." || exit
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 VLLM_NO_USAGE_STATS=1 PYTHONUNBUFFERED=1

found=$(python -c 'import torch; from benchmarks.harness import ON_GPU, machine
print(ON_GPU * torch.cuda.device_count(), machine())') || exit 2
read -r gpus machine <<<"${found##*$'\n'}"
if ((gpus == 0)) && [[ ${ALLOW_CPU:-} != 1 ]]; then
    refuse "gpu_check.sh needs a GPU; benchmarks/README.md has the commands for a CPU."
fi
stretch=$((${STRETCH:-1} * (gpus > 0 ? 1 : 3)))
deadline=${is_quick:+$((quick_seconds * stretch))}

mkdir -p "$output" || exit 2
check 2>&1 | tee "$output/report.txt"
status=$?
echo "Attach $output/report.txt to a report."
exit $status
