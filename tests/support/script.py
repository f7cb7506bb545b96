"""A vLLM plugin that lets a request dictate its answer, since a random model calls no tools.

A chat request may also name the parsers to read it with, as `"parsers": [tool, reasoning]`.
"""

import copy
import math
import time
from functools import partialmethod

ENTRY_POINTS = {"vllm.general_plugins": {"script": "tests.support.script:install"}}
PANIC = "PANIC"  # a reader that is shown this word raises what a Rust panic would
SEARCHED = "Searched a prompt for passages."


class Script:
    """Generates the tokens of a request's `script`, and waits `pause` seconds before each."""

    def __init__(self, states):
        self.requests, self.states = {}, states

    def add_request(self, req_idx, sampling_params):
        xargs = sampling_params.extra_args or {}
        self.requests[req_idx] = xargs.get("script", ()), xargs.get("pause", 0)
        return "script" in xargs

    def apply_staged_writes(self):
        pass

    def apply(self, logits, ctx):
        slots, positions = ctx.expanded_idx_mapping.tolist(), ctx.pos.tolist()
        prompt_lens = getattr(self.states.prompt_len, "np", self.states.prompt_len)
        for row, slot, position in zip(logits, slots, positions, strict=True):
            script, pause = self.requests[slot]
            time.sleep(pause)
            if 0 <= (place := position + 1 - int(prompt_lens[slot])) < len(script):
                token = script[place]
                row[:token] = row[token + 1 :] = -math.inf
        return logits


def install():
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat

    from eaacd_vllm.api.requests import passages
    from eaacd_vllm.engine.sampling import StockSampler
    from eaacd_vllm.observers.grounding import reader

    def with_script(self, runner, build=StockSampler.__init__):
        # The CPU runner has no flag for this.
        runner.sampler.logits_processors.append(Script(runner.req_states))
        build(self, runner)

    def logged(*args, find=passages.find, **kwargs):
        print(SEARCHED, flush=True)
        return find(*args, **kwargs)

    def panicking(text, sentence, *args, claim_of=reader.claim_of):
        if PANIC in text[sentence.start : sentence.end]:
            raise BaseException(PANIC)
        return claim_of(text, sentence, *args)

    reader.claim_of = panicking
    StockSampler.__init__, passages.find = with_script, logged
    chat = OpenAIServingChat
    chat._create_chat_completion = partialmethod(choose_parsers, chat._create_chat_completion)


def choose_parsers(self, create, request, *args):
    from vllm.parser import ParserManager

    if names := (request.vllm_xargs or {}).get("parsers"):
        self = copy.copy(self)
        self.parser_cls = ParserManager.get_parser(*(name or None for name in names), True)
    return create(self, request, *args)
