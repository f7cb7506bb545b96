#!/usr/bin/env bash
# The table in docs/results/accuracy.md. It resumes if it is interrupted.
#
#   vllm serve ibm-granite/granite-3.1-1b-a400m-instruct --decoding eaacd,dola,end,scmoe
#   benchmarks/accuracy/accuracy.sh OUTPUT [--url URL] [--data FOLDER]
#
# Samples, contexts and shots are cut to what one CPU core can do in under three hours.
set -euo pipefail

output=${1:?usage: $0 OUTPUT [--url URL] [--data FOLDER]}
shift
shared=("$@")

run() {
  eaacd eval --task "$1" --output "$output/$1${suffix:-}" --limit 100 --concurrency 50 \
    "${@:2}" "${shared[@]}"
}

run strategyqa --methods temper eaacd dola end scmoe \
  eaacd:reliability={confidence,consistency,router} eaacd:shadow=none
run nq_open --concurrency 100
run mathqa
run truthfulqa
run gsm8k --limit 30 --shots 2
run hellaswag
run expert_factor --max-context 65
run news_factor --max-context 65 --concurrency 25
suffix=-endorse run nq_open --limit 20 --methods endorse:samples=3

python "$(dirname "$0")/accuracy_table.py" "$output"
