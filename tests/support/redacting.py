"""Runs a `Redactor` that drops each sentence with a 7, and checks what must always hold."""

from collections import deque

from markdown_it import MarkdownIt

from eaacd_vllm.observers.grounding.redaction import Redactor

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def less(text, dropped):
    edges = [0, *(edge for span in dropped for edge in span), len(text)]
    assert edges == sorted(edges)
    return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def sent(redactor):
    return less(redactor.text[: redactor.settled], redactor.dropped)


def redact(chunks, lag=0):
    """The redactor and its sentences. Each decision comes `lag` sentences late."""
    redactor, sentences, waiting, so_far = Redactor(), [], deque(), ""
    for chunk in (*chunks, None):
        found = redactor.finish() if chunk is None else redactor.feed(chunk)
        sentences += found
        waiting += found
        while len(waiting) > (0 if chunk is None else lag):
            start, end, *_ = waiting.popleft()
            redactor.decide("7" not in redactor.text[start:end])
        assert not waiting or redactor.settled <= waiting[0].start
        assert sent(redactor).startswith(so_far)
        so_far = sent(redactor)
    assert redactor.settled == len(redactor.text)
    return redactor, sentences


def left(text):
    return sent(redact([text])[0])
