"""Answer from retrieved text: once in a message, and once as a tool's result.

vllm serve ibm-granite/granite-3.1-1b-a400m-instruct --decoding cad \
    --enable-auto-tool-choice --tool-call-parser granite
python examples/retrieval.py http://127.0.0.1:8000
"""

import json
import os
import sys
from functools import partial

from openai import OpenAI

ARTICLES = {
    "hire period": "A bike can be hired for up to 14 days. Helmets are free.",
    "opening hours": "The harbour shop opens at 8:00 on weekdays and at 10:00 on Sundays.",
}
TOPIC = {"type": "object", "properties": {"topic": {"enum": list(ARTICLES)}}, "required": ["topic"]}
LOOK_UP = {"name": "look_up", "description": "Fetch a help article.", "parameters": TOPIC}
SYSTEM = {"role": "system", "content": "You help a bike shop's customers. Answer in one sentence."}

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("VLLM_API_KEY", "unused"))
model = client.models.list().data[0].id
chat = partial(client.chat.completions.create, model=model, temperature=0, max_tokens=48)

passage = ARTICLES["opening hours"]
reply = chat(
    messages=[SYSTEM, {"role": "user", "content": f"{passage}\n\nWhen do you open on Sundays?"}],
    extra_body={"vllm_xargs": {"decoding": "cad", "passage": passage}},
)
print(f"message: {reply.choices[0].message.content!r}")

# The turn that calls the tool has no passage yet.
messages = [SYSTEM, {"role": "user", "content": "How long can I keep a hired bike?"}]
reply = chat(
    messages=messages,
    tools=[{"type": "function", "function": LOOK_UP}],
    tool_choice={"type": "function", "function": {"name": "look_up"}},
    extra_body={"vllm_xargs": {"decoding": "plain"}},
)
(call,) = reply.choices[0].message.tool_calls
arguments = json.loads(call.function.arguments)
passage = ARTICLES[arguments["topic"]]
# Granite's template prints no tool_calls, so spell the call out. Other models need no content.
spelled = "<|tool_call|>" + json.dumps([{"name": "look_up", "arguments": arguments}])
messages += [
    {"role": "assistant", "content": spelled, "tool_calls": [call]},
    {"role": "tool", "tool_call_id": call.id, "content": passage},
]
reply = chat(messages=messages, extra_body={"vllm_xargs": {"decoding": "cad", "passage": passage}})
print(f"tool: {reply.choices[0].message.content!r}")
