"""A request's sources, and the checker's verdicts on its claims, which all of its answers share."""

from collections.abc import Mapping
from concurrent.futures import Future

from eaacd_vllm.errors import Unavailable
from eaacd_vllm.observers import metrics
from eaacd_vllm.observers.base import Asked
from eaacd_vllm.observers.grounding.checker import CheckerProcess, Claim, Verdict
from eaacd_vllm.observers.grounding.sources import gather, question_of


class Verdicts:
    def __init__(self, checker: CheckerProcess, asked: Asked, served_name: str) -> None:
        """Raises `UserError` if the sources are past a limit."""
        options = asked.options
        # A chat's messages show its passages, unless they are marked by token.
        passages = () if asked.messages and not options.passage_tokens else asked.passages
        self.sources = gather(asked.messages, options, [*passages, *asked.documents])
        self.question = question_of(asked.messages)
        self._labels, self._is_traffic = (served_name, options.decoding), asked.is_traffic
        self._session = checker.open([source.text for source in self.sources])
        self._futures: dict[Claim, Future[Verdict]] = {}
        if not checker.is_up:
            raise self._failure("The checker is restarting.")

    def of(self, claim: Claim) -> Future[Verdict]:
        if claim not in self._futures:
            future = self._futures[claim] = self._session.judge(claim)
            queue = metrics.checker_queue().labels(self._labels[0])
            queue.inc()
            future.add_done_callback(lambda _: queue.dec())
        return self._futures[claim]

    def result(self, future: Future[Verdict]) -> Verdict:
        try:
            return future.result()
        except Unavailable as error:
            raise self._failure(str(error)) from None

    def count(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items() if self._is_traffic else ():
            metrics.counter(name, *self._labels).inc(count)

    def close(self) -> None:
        self._session.close()

    def _failure(self, cause: str) -> Unavailable:
        metrics.counter("checker_failures", *self._labels).inc()
        return Unavailable(f"{cause} No text passes unjudged, so try again.")
