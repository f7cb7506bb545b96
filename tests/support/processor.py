"""A custom logits processor, for `--logits-processors`."""

import math

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class OnlyOneToken(LogitsProcessor):
    """Masks every token but a request's `only_token`."""

    def __init__(self, vllm_config, req_states):
        self.tokens = {}

    def add_request(self, req_idx, sampling_params):
        self.tokens[req_idx] = (sampling_params.extra_args or {}).get("only_token")
        return self.tokens[req_idx] is not None

    def apply(self, logits, ctx):
        for row, slot in zip(logits, ctx.idx_mapping_np, strict=True):
            if (token := self.tokens.get(slot)) is not None:
                row[:token] = row[token + 1 :] = -math.inf
        return logits
