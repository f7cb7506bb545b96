"""From claims and their sources to verdicts, in this process."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.fitted import logistic
from eaacd_vllm.observers.grounding.checker.claims import Claim
from eaacd_vllm.observers.grounding.checker.evidence import Index, Quote
from eaacd_vllm.observers.grounding.checker.file import CheckerFile

EVIDENCE_TOKENS = 130  # the model's time grows in step with this


@dataclass(frozen=True)
class Verdict:
    """Show `citations` only if the sentence is not flagged, and `conflicts` only if it is."""

    unsupported: float
    contradicted: bool
    citations: list[Quote]
    conflicts: list[Quote]
    makes_claim: bool = True  # false for a greeting or an apology
    entailment: float = field(default=0.0, compare=False)  # the model's own, without the head

    @classmethod
    def of_parts(cls, parts: Sequence["Verdict"]) -> "Verdict":
        worst = max(parts, key=lambda part: (part.unsupported, part.contradicted))
        quotes = [quote for part in parts for quote in part.citations]
        citations = [*dict.fromkeys(quotes)] if all(part.citations for part in parts) else []
        makes_claim = any(part.makes_claim for part in parts)
        entailment = min(part.entailment for part in parts)
        return replace(worst, citations=citations, makes_claim=makes_claim, entailment=entailment)


class Checker:
    def __init__(self, file: CheckerFile, device: str = "cpu", dtype: str | None = None) -> None:
        from eaacd_vllm.observers.grounding.checker.model import EntailmentModel

        self.model = EntailmentModel(file.model, file.revision, device, dtype)
        lines = file.head.unsupported, file.head.contradicted, file.head.makes_claim
        if {len(line.weights) for line in lines} != {self.model.width}:
            raise UserError(
                f"The checker's head was not fitted on {file.model}, whose states have another "
                "size: fit one with `eaacd tune --checker`."
            )
        self._weights = np.array([line.weights for line in lines])
        self._intercepts = np.array([line.intercept for line in lines])

    def judge(self, items: Sequence[tuple[Sequence[str], Claim]]) -> list[Verdict]:
        """The first of each pair is the texts of the claim's sources."""
        index = functools.cache(Index)
        return self.judge_indexed([(index(tuple(sources)), claim) for sources, claim in items])

    def judge_indexed(self, items: Sequence[tuple[Index, Claim]]) -> list[Verdict]:
        parts = [
            [(index, small) for part in claim.parts() for small in self.model.fitting(part)]
            for index, claim in items
        ]
        verdicts = iter(self._judge_parts([part for each in parts for part in each]))
        return [Verdict.of_parts([*islice(verdicts, len(each))]) for each in parts]

    def _judge_parts(self, items: list[tuple[Index, Claim]]) -> list[Verdict]:
        claims = [claim for _, claim in items]
        found = [index.find(claim, EVIDENCE_TOKENS, self.model.count) for index, claim in items]
        outputs = self.model.read([(e.text, c) for e, c in zip(found, claims, strict=True)])
        verdicts, citing = [], []
        for place, (evidence, output) in enumerate(zip(found, outputs, strict=True)):
            log_odds = self._weights @ output.features + self._intercepts
            if np.isnan(log_odds).any():
                raise FloatingPointError("The checker's model gave a state that is not a number.")
            unsupported, conflicting, makes_claim = log_odds.tolist()
            contradicted = conflicting > 0 and bool(evidence.text)
            conflicts = evidence.quotes if contradicted else []
            score, own = logistic(unsupported), logistic(output.entailment)
            verdicts.append(Verdict(score, contradicted, [], conflicts, makes_claim > 0, own))
            if makes_claim > 0 and output.entailment > 0 and evidence.quotes:
                citing.append(place)
        # The quotes must entail the claim by themselves, so the model reads them alone.
        again = [place for place in citing if found[place].quoted != found[place].text]
        alone = self.model.read([(found[place].quoted, claims[place]) for place in again])
        refused = {n for n, output in zip(again, alone, strict=True) if output.entailment <= 0}
        for place in set(citing) - refused:
            verdicts[place].citations.extend(found[place].quotes)
        return verdicts
