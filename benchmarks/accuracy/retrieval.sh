#!/usr/bin/env bash
# The tables on passages in docs/results/accuracy.md. It resumes if it is interrupted.
#
#   vllm serve ibm-granite/granite-3.1-1b-a400m-instruct --decoding eaacd,cad --dtype bfloat16
#   benchmarks/accuracy/retrieval.sh OUTPUT DATA [--url URL]
set -euo pipefail

output=${1:?usage: $0 OUTPUT DATA [--url URL]}
data=${2:?give a folder with nq_synth/ and squad2/}
shift 2

# Granite's chat format, with the reply begun so that no answer runs into the token limit.
turn() { printf '<|start_of_role|>%s<|end_of_role|>%s' "$1" "$2"; }
template=$(turn system 'You are a helpful AI assistant.<|end_of_text|>\n')
template+=$(turn user 'Passage: {passage}\nQuestion: {question}\nAnswer in a few words.')
template+='<|end_of_text|>\n'$(turn assistant 'The answer is "')
shared=(--template "$template" --stop '"' --max-tokens 48 --concurrency 110 "$@")
mkdir -p "$output"

eaacd tune --task nq_synth --data "$data" --output "$output/nq_synth.json" "${shared[@]}" \
  --methods eaacd cad:alpha={0.25,0.5}:plausibility=0 cad:alpha={0.5,1}:plausibility=0.2

# The comparison reuses the tuning's replies.
methods=(--methods eaacd cad:alpha=0.5:plausibility=0)
mkdir -p "$output/nq_synth"
[[ -e $output/nq_synth/journal.jsonl ]] || cp "$output/nq_synth-run/journal.jsonl" "$output/nq_synth"
eaacd eval --task nq_synth --data "$data" --output "$output/nq_synth" "${methods[@]}" "${shared[@]}"

python "$(dirname "$0")/squad_answerable.py" "$data" 1000 > "$output/squad2.jsonl"
eaacd eval --data "$output/squad2.jsonl" --output "$output/squad2" --grader match \
  "${methods[@]}" "${shared[@]}"

python "$(dirname "$0")/retrieval_table.py" "$output"/{nq_synth,squad2,nq_synth-run}
