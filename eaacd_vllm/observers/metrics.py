"""`eaacd_*` on vLLM's /metrics. None exists before first use, so a stock server shows none."""

import functools
from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram

_LABELS = ("model_name", "method")
_COUNTERS = {
    "requests": "Requests, counting each prompt.",
    "requests_without_passage": "Requests decoded plainly, since this default needs a passage.",
    "declined": "Answers withheld for their risk.",
    "judged_sentences": "Generated sentences that were checked against the sources.",
    "flagged_sentences": "Judged sentences that the sources do not seem to support.",
    "contradicted_sentences": "Flagged sentences that the sources seem to contradict.",
    "cited_sentences": "Judged sentences that cite a source.",
    "withheld_sentences": "Judged sentences that were dropped from the answer.",
    "unsupported_answers": "Answers that were declined for their flagged sentences.",
    "checker_failures": "Requests that failed, since the checker was down or overloaded.",
    "outside_fit": "Answers unlike those that the risk model was fitted on.",
    "grounding_outside_fit": "Answers that a probe judged under a LoRA adapter.",
    "tokens": "Generated tokens.",
    "skipped_tokens": "Generated tokens that took the plain logits, with no contrast computed.",
    "changed_tokens": "Generated tokens whose top choice is not the plain one.",
    "lambda": "Sum of lambda, the normalised entropy, over generated tokens.",
    "masked_tokens": "Context positions masked, summed over generated tokens not skipped.",
    "masked_rows": "Generated tokens whose mask was not empty.",
    "entropy_tokens": "Generated tokens that needed the per-expert entropies.",
    "shadow_tokens": "Tokens run through a second forward pass.",
}


@functools.cache
def _family(name: str) -> Counter:
    return Counter(f"eaacd_{name}", _COUNTERS[name], _LABELS)


@functools.cache
def counter(name: str, model: str, method: str) -> Counter:
    return _family(name).labels(model, method)


def start_at_zero(model: str, methods: Iterable[str]) -> None:
    """Prometheus would miss the first increase of a series that began above 0."""
    for method in methods:
        for name in _COUNTERS:
            counter(name, model, method)


@functools.cache
def risks() -> Histogram:
    buckets = [step / 20 for step in range(1, 21)]
    return Histogram("eaacd_risk", "The risk of each finished answer.", _LABELS, buckets=buckets)


@functools.cache
def checker_queue() -> Gauge:
    text = "Sentences that are waiting for the checker's verdict."
    return Gauge("eaacd_checker_queue", text, ["model_name"], multiprocess_mode="livesum")


@functools.cache
def self_check_failed() -> Gauge:
    text = "1 if the server runs under self_check=warn although its self-check failed."
    return Gauge("eaacd_self_check_failed", text, ["model_name"], multiprocess_mode="max")
