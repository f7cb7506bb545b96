"""EAACD and context-aware decoding without a server.

python examples/offline.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import sys

from vllm import LLM, SamplingParams

import eaacd_vllm

if __name__ == "__main__":  # vLLM's engine process imports this file again
    eaacd_vllm.register()
    llm = LLM(sys.argv[1], decoding="eaacd,cad", decoding_config={"eaacd_beta": 3.0})

    prompt = "The longest river that flows entirely within the borders of Spain is the"
    passage = "The Ebro flows 930 km through Spain alone."
    for text, options in [
        (prompt, {"decoding": "plain"}),
        (prompt, {"decoding": "eaacd"}),
        (f"{passage} {prompt}", {"decoding": "cad", "passage": passage}),
    ]:
        params = SamplingParams(temperature=0, max_tokens=12, extra_args=options)
        (result,) = llm.generate(text, params, use_tqdm=False)
        print(f"{options['decoding']}: {result.outputs[0].text!r}")
