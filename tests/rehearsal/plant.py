"""Starts an engine once for each fault that only a graph shows, and prints how each start ended."""

import json
import sys
from unittest.mock import patch

import eaacd_vllm
from eaacd_vllm.errors import UserError
from tests.rehearsal import replay


def faults():
    from eaacd_vllm.engine import jobs, method_inputs
    from eaacd_vllm.engine.startup import warmup

    attention, contrast, capture = (
        method_inputs.MethodInputs.attention,
        jobs.Jobs.contrast,
        warmup.capture,
    )

    def reads_on_the_host(self):
        self.length = int(self.positions.max()) + 1
        return attention(self)

    def bakes_in_a_token(self, batch, planned, length=0):
        job, last = contrast(self, batch, planned, length), max(row.token for row in planned)

        def compute(table):
            table = table.clone()
            table[0].clamp_(max=last)
            return job.compute(table)

        return job._replace(compute=compute)

    def moves_a_buffer(runner, decoder, stream):
        size = capture(runner, decoder, stream)
        runner.input_buffers.input_ids = runner.input_buffers.input_ids.clone()
        return size

    return {
        "host read": patch.object(method_inputs.MethodInputs, "attention", reads_on_the_host),
        "baked-in value": patch.object(jobs.Jobs, "contrast", bakes_in_a_token),
        "stale pointer": patch.object(warmup, "capture", moves_a_buffer),
    }


def main(model):
    eaacd_vllm.register()
    replay.install()
    from vllm import LLM

    endings = {}
    for name, fault in faults().items():
        try:
            with fault:
                LLM(
                    model,
                    decoding="eaacd",
                    decoding_config={"max_groups": 2},
                    dtype="float32",
                    max_model_len=16,
                    max_num_seqs=1,
                    max_num_batched_tokens=3,
                    kv_cache_memory_bytes=2**20,
                )
            endings[name] = "started"
        except (RuntimeError, UserError) as error:
            endings[name] = str(error)
    print("ENDINGS", json.dumps(endings))


if __name__ == "__main__":
    main(sys.argv[1])
