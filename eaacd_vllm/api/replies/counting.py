"""Adds each step's table of counts to /metrics. No request needs a reader for that."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eaacd_vllm.observers import metrics
from eaacd_vllm.observers.channel import COUNTED, COUNTS_ID
from eaacd_vllm.upstream.patching import check, patch


def count_steps(processor: Any, model: str, methods: Sequence[str]) -> None:
    """Of this `OutputProcessor`. Only here is it known which tokens come before a stop string."""
    emitted: list[int] = []  # for each output of the step so far: vLLM passes a step in slices

    def count_emitted_tokens(process: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        states = processor.request_states
        # vLLM ignores an aborted request, and cuts the others' lists at a stop string in place.
        tokens = [each.new_token_ids if each.request_id in states else () for each in outputs]
        result = process(outputs, *args, **kwargs)
        emitted.extend(map(len, tokens))
        if outputs and outputs[-1].request_id == COUNTS_ID:
            table = outputs[-1].prompt_token_id_logprobs.numpy()
            _add_up(table, np.array(emitted[-1 - len(table) : -1]), model, methods)
            emitted.clear()
        return result

    check("hook_scheduler", "forward_counts")  # these act in the engine's process
    metrics.start_at_zero(model, methods)
    patch(count_emitted_tokens, on=processor)


def _add_up(table: NDArray, emitted: NDArray, model: str, methods: Sequence[str]) -> None:
    """`table` is [outputs, most tokens, `COUNTED`], and `emitted` is [outputs]."""
    lines = table[np.arange(table.shape[1]) < emitted[:, None]]
    for number, method in enumerate(methods):
        if len(own := lines[lines[:, 0] == number, 1:]):
            metrics.counter("tokens", model, method).inc(len(own))
            for name, count in zip(COUNTED[1:], own.sum(0, float).tolist(), strict=True):
                if count > 0:
                    metrics.counter(name, model, method).inc(count)
