"""Flags the sentences that the passages do not support, cites the rest, and may withhold them."""

import hashlib
import math
from collections import deque
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from numpy.typing import NDArray
from torch import Tensor

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers import metrics
from eaacd_vllm.observers.base import (
    Asked,
    Ending,
    Observer,
    ObserverSetup,
    Reader,
    Residuals,
    normed_residual,
)
from eaacd_vllm.observers.grounding.by_sentence import SentenceReader
from eaacd_vllm.observers.grounding.citations import Citation, CitationIndex
from eaacd_vllm.observers.grounding.probe import GroundingModel
from eaacd_vllm.observers.grounding.redaction import Redactor
from eaacd_vllm.observers.grounding.sentences import Sentence
from eaacd_vllm.observers.grounding.words import sentence_terms, terms, text_features
from eaacd_vllm.observers.spans import Spans
from eaacd_vllm.options import Options, ServerOptions


class Grounding(Observer):
    """Its one number is the probe's score of the token that a row has read."""

    reads_passages = needs_passage = reads_text = True

    def __init__(self, name: str, setup: ObserverSetup) -> None:
        super().__init__(name, setup)
        self.model = GroundingModel.model_validate(setup.files[name])
        self._weights: Tensor | None = None
        # The samples of `n` share an index, which lives only as long as an answer uses it.
        self._indexes: WeakValueDictionary[tuple[str, ...], CitationIndex] = WeakValueDictionary()

    @classmethod
    def load(cls, server: ServerOptions) -> Any:
        return GroundingModel.load(server.startup.grounding_model).model_dump(mode="json")

    def residual_layers(self) -> Sequence[int]:
        return [self.model.probe.layer]

    def check_server(self) -> None:
        setup = self.setup
        self.model.check_model(setup.checkpoint, setup.fingerprint())
        self.model.probe.check_shape(self.name, setup.checkpoint, setup.layers, setup.hidden_size)

    def describe(self) -> dict[str, Any]:
        digest = hashlib.sha256(self.model.model_dump_json().encode()).hexdigest()[:16]
        file = self.setup.server.startup.grounding_model
        threshold = self.threshold(self.setup.server.defaults)
        return {"file": file, "digest": digest, "threshold": threshold}

    def threshold(self, options: Options) -> float:
        chosen = options.grounding_threshold
        return self.model.threshold if chosen is None else chosen

    def may_hold(self, asked: Asked) -> bool:
        return asked.options.grounding == "withhold" and asked.is_traffic

    def check(self, asked: Asked) -> None:
        if self.may_hold(asked) and asked.structured:
            raise UserError(
                "grounding=withhold would break structured output by dropping parts of it; "
                "use grounding=report."
            )

    def watch(self, rows: Residuals) -> Tensor:
        stream = normed_residual(rows, self.model.probe.layer)
        if self._weights is None:  # during start-up's rehearsal
            self._weights = torch.tensor(self.model.probe.weights, device=stream.device)[:, None]
        return stream @ self._weights

    def reader(self, asked: Asked) -> Reader:
        texts = tuple(passage.text for passage in asked.passages)
        index = self._indexes[texts] = self._indexes.get(texts) or CitationIndex(texts)
        return _Judging(self, asked, index)


class _Judging(SentenceReader):
    def __init__(self, observer: Grounding, asked: Asked, index: CitationIndex) -> None:
        self._redactor = Redactor()
        super().__init__(self._redactor)
        self._model, self._asked, self._index = observer.model, asked, index
        self._labels = observer.setup.served_name, asked.options.decoding
        self._prompt_terms = terms(asked.prompt_text()) if self._model.terms else set()
        self._threshold = observer.threshold(asked.options)
        self._sentences = Spans()
        self.edits = observer.may_hold(asked)
        self.dropped = self._redactor.dropped
        self._unplaced: deque[tuple[Sentence, dict[str, Any]]] = deque()

    def settled(self) -> int:
        return self._redactor.settled

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"sentences": self._sentences}
        if adapter := self._asked.adapter:
            fields["grounding_warning"] = (
                f"The grounding model was fitted on the base model, not with {adapter}. "
                "Its scores may not hold for this answer."
            )
        return fields

    def judge(self, sentence: Sentence, text: str, mean: NDArray | None) -> None:
        if sentence.kind == "code":
            self._redactor.decide(keep=True)
            return
        own = sentence_terms(text)
        score = math.nan if mean is None else float(mean[0])
        unsupported = self._model.unsupported(score, text_features(own, self._prompt_terms))
        flagged = unsupported >= self._threshold
        self._count("judged_sentences")
        if flagged:
            self._count("flagged_sentences")
        if flagged and self.edits:
            self._count("withheld_sentences")
        citations = [] if flagged else [*map(self._cited, self._index.cite(own))]
        values = {"unsupported": unsupported, "flagged": flagged, "citations": citations}
        self._unplaced.append((sentence, values))
        self._redactor.decide(not (flagged and self.edits))
        self._place_settled()

    def finish(self, ending: Ending) -> str | None:
        super().finish(ending)
        self._place_settled()
        if self._asked.adapter:
            self._count("grounding_outside_fit")
        if not self.dropped or ending.calls_tools:
            return None
        edges = [0, *(edge for span in self.dropped for edge in span), len(self.content)]
        kept = (self.content[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        if any(character.isalnum() for part in kept for character in part):
            return None
        self._count("unsupported_answers")
        return self._asked.options.decline_text

    def withdraw(self) -> None:
        self._sentences.blank(citations=[])

    def _place_settled(self) -> None:
        while self._unplaced and self._unplaced[0][0].end <= self._redactor.settled:
            sentence, values = self._unplaced.popleft()
            start, end = self._redactor.span_left(sentence)
            text = self.content[sentence.start : sentence.start + end - start]
            self._sentences.add(start, text, **values)

    def _cited(self, citation: Citation) -> dict[str, Any]:
        passage, start, end = self._asked.passages[citation.passage], citation.start, citation.end
        named = passage.model_dump(include={"title", "url"}, exclude_none=True)
        place = {"start": start, "end": end, "text": passage.text[start:end]}
        return {"passage": passage.index, "id": passage.id} | named | place

    def _count(self, name: str) -> None:
        if self._asked.is_traffic:
            metrics.counter(name, *self._labels).inc()
