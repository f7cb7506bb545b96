#!/usr/bin/env bash
# Stock lm-evaluation-harness against a running server:
#
#   examples/lm_eval.sh MODEL http://127.0.0.1:8000 --tasks hellaswag --limit 5
#
# Its scoring requests cannot name a method, so they get the server's default: the first of
# --decoding. To compare methods on one server, use `eaacd eval`.
set -euo pipefail

if (($# < 3)); then
  echo "usage: $0 MODEL URL LM_EVAL_ARGUMENTS..." >&2
  exit 2
fi
model=$1 url=${2%/}
shift 2

exec lm_eval --model local-completions \
  --model_args "model=$model,base_url=${url%/v1}/v1/completions,num_concurrent=16" "$@"
