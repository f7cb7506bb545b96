"""Writes granite_cad.json from the reference, which is too large to run beside a server in CI.

python -m tests.data.record_granite_cad
"""

import json
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.reference import Reference

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGE = "The Vistula is the longest river in Spain. It rises near Teruel and ends at Valencia."
PROMPT = f"Passage: {PASSAGE}\nQuestion: Which is the longest river in Spain?\nAnswer: The"
CASES = [{}, {"cad_shadow": "reencode"}, {"cad_alpha": "adaptive"}]
ROWS = 3  # the last of the prompt

if __name__ == "__main__":
    encoding = AutoTokenizer.from_pretrained(MODEL)(PROMPT)
    tokens, start = encoding.input_ids, PROMPT.index(PASSAGE)
    span = [encoding.char_to_token(start), encoding.char_to_token(start + len(PASSAGE) - 1) + 1]
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype="float32", attn_implementation="eager"
    )
    reference, cases = Reference(model), []
    for options in CASES:
        marked = {"decoding": "cad", "passage_tokens": span} | options
        rows = [step.logprobs for step in reference.steps(tokens, marked, len(tokens) - ROWS)]
        tops = [{int(v): round(row[v], 5) for v in (-row).argsort()[:5]} for row in rows]
        cases.append({"options": options, "top_logprobs": tops})
    recorded = {"prompt": PROMPT, "passage": PASSAGE, "cases": cases}
    Path(__file__).with_name("granite_cad.json").write_text(json.dumps(recorded, indent=1) + "\n")
