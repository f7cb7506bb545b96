"""A vLLM plugin that lets a request dictate its drafts. Other requests keep the ngram drafter's."""

import torch

ENTRY_POINTS = {"drafter": "tests.rehearsal.drafter:install"}


def install():
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

    scripts = {}  # by slot: the draft for each position of the sequence

    def add_request(self, slot, *args, add=Sampler.add_request, **kwargs):
        params = next(arg for arg in (*args, *kwargs.values()) if hasattr(arg, "extra_args"))
        scripts[slot] = (params.extra_args or {}).get("scripted")
        add(self, slot, *args, **kwargs)

    def propose(self, input_batch, *args, stock=NgramGPUSpeculator.propose, **kwargs):
        drafts = stock(self, input_batch, *args, **kwargs)
        for row, slot in zip(drafts, input_batch.idx_mapping_np, strict=False):
            if script := scripts.get(slot):
                start = int(self.req_states.total_len.gpu[slot])
                row.copy_(torch.tensor([*script, *[0] * 32][start : start + len(row)]))
        return drafts

    Sampler.add_request, NgramGPUSpeculator.propose = add_request, propose
