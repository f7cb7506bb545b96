"""Ask a running server the same question with and without EAACD.

python examples/openai_client.py http://127.0.0.1:8000
"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("VLLM_API_KEY", "unused"))
model = client.models.list().data[0].id

for options in ({"decoding": "plain"}, {"decoding": "eaacd", "eaacd_beta": 3.0}):
    reply = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Which element did Marie Curie name first?"}],
        temperature=0,
        max_tokens=24,
        extra_body={"vllm_xargs": options},
    )
    print(f"{options['decoding']}: {reply.choices[0].message.content!r}")
