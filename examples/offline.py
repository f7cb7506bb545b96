"""EAACD without a server.

python examples/offline.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import sys

from vllm import LLM, SamplingParams

import eaacd_vllm

if __name__ == "__main__":  # vLLM's engine process imports this file again
    eaacd_vllm.register()
    llm = LLM(sys.argv[1], decoding="eaacd", decoding_config={"eaacd_beta": 3.0})

    prompt = "The longest river that flows entirely within the borders of Spain is the"
    for method in ("plain", "eaacd"):
        params = SamplingParams(temperature=0, max_tokens=12, extra_args={"decoding": method})
        (result,) = llm.generate(prompt, params, use_tqdm=False)
        print(f"{method}: {result.outputs[0].text!r}")
