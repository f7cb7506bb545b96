#!/usr/bin/env bash
# Checks correctness on a GPU, then holds each speed and memory target against its figure.
# Needs no network and no weights. Usage: benchmarks/gpu_check.sh [OUTPUT_FOLDER]
set -uo pipefail
output=$(realpath -m "${1:-results/gpu}")
cd "$(dirname "$0")/.." || exit
export HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1

if ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "gpu_check.sh needs a GPU; docs/performance.md has the commands for a CPU." >&2
    exit 2
fi

# The steps' limits add up to under 8 minutes. STRETCH=3 triples them, for a slow host.
status=0
step() {
    timeout $(($1 * ${STRETCH:-1})) python -m "${@:2}" || {
        echo "FAILED or out of time: ${*:2}" >&2
        status=1
    }
}

step 140 benchmarks.correctness
step 30 benchmarks.kernels --output "$output/kernels.json"
# Each spread is meant to leave about a tenth of the rows needing entropies.
for pair in qwen1.5-moe:10 llama-moe:4; do
    shape=${pair%:*}
    step 150 benchmarks.load "benchmarks/shapes/$shape" --random-weights --output "$output/$shape" \
        --spread "${pair#*:}" \
        --variants plain query none never-skip --prompt-tokens 256 --new-tokens 64 \
        --flags "-cc '{\"mode\": 0, \"cudagraph_mode\": \"FULL_DECODE_ONLY\"}'"
done
exit $status
