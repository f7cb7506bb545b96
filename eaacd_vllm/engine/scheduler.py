"""The one hook in vLLM's scheduler: it sends a step's counts to each API process as one output.

An array for each request would cost the engine and the API process milliseconds in a large step.
"""

from typing import Any

import torch
from vllm.v1.engine import EngineCoreOutput

from eaacd_vllm.observers.channel import COUNTS_ID, StepCounts


def forward_counts(update: Any, self: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
    counts = StepCounts.pop_from(model_runner_output.prompt_token_id_logprobs_dict)
    by_client = update(self, scheduler_output, model_runner_output)
    if counts is None:
        return by_client
    table = counts.whole_table()
    place = {name: index for index, name in enumerate(model_runner_output.req_ids)}
    for outputs in (client.outputs for client in by_client.values() if client.outputs):
        # A request that is not in the batch has no new token, so any line will do for it.
        own = torch.from_numpy(table.take([place.get(one.request_id, 0) for one in outputs], 0))
        # Last, since vLLM finds an output's log-probabilities by its place in this list.
        outputs.append(EngineCoreOutput(COUNTS_ID, [], prompt_token_id_logprobs=own))
    return by_client
