"""Self-Endorsement (Wang et al. 2024): trust the facts that other samples agree with.

Sample several answers, split each into facts, and have the model check each fact against every
other answer. Then select the best-supported answer, or regenerate from the supported facts.
The prompts are ours, written as plain completions so that base models can follow them.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from eaacd_vllm.cli.common import stops
from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.common.prompts import Prompts, token_logprobs
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.sentences import split

_PLAIN = {"decoding": "plain"}
_SPLIT = """Rewrite each text as a list of short facts.

Text: Oslo, the capital of Norway, lies on a fjord.
Facts:
- Oslo is the capital of Norway.
- Oslo lies on a fjord.

Text: {answer}
Facts:
-"""
_CHECK = """Say whether the reference supports the claim.

Topic: Where is Oslo?
Reference: In Norway.
Claim: Sweden
Supported: no

Topic: Who wrote Emma?
Reference: Jane Austen wrote it.
Claim: Austen
Supported: yes

Topic: {topic}
Reference: {reference}
Claim: {claim}
Supported:"""


class EndorseOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    samples: int = Field(default=5, ge=2, le=64, description="answers to sample")
    mode: Literal["select", "regenerate"] = Field(
        default="select", description="select or regenerate"
    )
    split: Literal["model", "sentences"] = Field(
        default="model", description="into facts: model or sentences"
    )
    threshold: float = Field(default=0.5, ge=0, le=1, description="the support that a fact needs")
    temperature: float = Field(default=1.0, gt=0, le=2, description="for sampling")
    seed: int = Field(default=0, ge=0, lt=2**63, description="for sampling")


def parse_endorse_options(values: Mapping[str, Any]) -> EndorseOptions:
    try:
        return EndorseOptions.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"Self-Endorsement's option {first['loc'][0]}: {first['msg']}.") from None


@dataclass(frozen=True)
class Fact:
    text: str
    support: float  # the model's probability that another answer supports it, averaged


@dataclass(frozen=True)
class Candidate:
    text: str
    facts: list[Fact]

    @property
    def support(self) -> float:
        return fmean(fact.support for fact in self.facts) if self.facts else 0.0


def sentences(text: str) -> list[str]:
    return [text[sentence.start : sentence.end] for sentence in split(text)]


def bullets(text: str) -> list[str]:
    return re.findall(r"(?m)^- *(\S.*)", text)


def supported_facts(candidates: Sequence[Candidate], threshold: float) -> list[str]:
    facts = (fact for candidate in candidates for fact in candidate.facts)
    return list(dict.fromkeys(fact.text for fact in facts if fact.support >= threshold))


def with_facts(prompt: str, question: str, facts: Sequence[str]) -> str:
    """The prompt with the facts just above its question, so after any few-shot examples."""
    if not facts:
        return prompt
    at = prompt.rfind("\n", 0, max(0, prompt.rfind(question))) + 1
    return f"{prompt[:at]}Known facts: {' '.join(f'{fact};' for fact in facts)}\n{prompt[at:]}"


@dataclass
class Endorser:
    prompts: Prompts
    options: EndorseOptions
    max_tokens: int
    stop: Sequence[str] = ()
    map: Callable[..., Iterable[Any]] = map  # or a thread pool's

    def __post_init__(self) -> None:
        self._client: Client = self.prompts.client
        self._plain_prompts = Prompts(self._client)  # never through a chat template
        self.cut: set[str] = set()  # the answers that `max_tokens` ended

    def answer(self, prompt: str, question: str) -> tuple[str, list[Candidate]]:
        candidates = self.candidates(prompt, question)
        if self.options.mode == "select":
            return max(candidates, key=lambda candidate: candidate.support).text, candidates
        prompt = with_facts(prompt, question, supported_facts(candidates, self.options.threshold))
        return self._generate(prompt, temperature=0)[0], candidates

    def candidates(self, prompt: str, question: str) -> list[Candidate]:
        options = self.options
        answers = self._generate(
            prompt, n=options.samples, temperature=options.temperature, seed=options.seed
        )
        distinct = list(dict.fromkeys(answers))  # short answers often repeat
        facts = dict(zip(distinct, self.map(self._split, distinct), strict=True))
        others = [answers[:i] + answers[i + 1 :] for i in range(len(answers))]
        pairs = [
            (other, fact)
            for answer, rest in zip(answers, others, strict=True)
            for other in rest
            for fact in facts[answer]
        ]
        pairs = list(dict.fromkeys(pairs))
        checks = self.map(lambda pair: self._check(question, *pair), pairs)
        support = dict(zip(pairs, checks, strict=True))
        return [
            Candidate(answer, [Fact(f, fmean(support[o, f] for o in rest)) for f in facts[answer]])
            for answer, rest in zip(answers, others, strict=True)
        ]

    def _generate(self, prompt: str, **sampling: Any) -> list[str]:
        def texts(stop: Sequence[str]) -> list[str]:
            reply = self._client.complete(
                prompt=self.prompts.encode(prompt, self.max_tokens),
                max_tokens=self.max_tokens,
                stop=list(stop),
                vllm_xargs=_PLAIN,
                **sampling,
            )
            cut = (c["text"] for c in reply["choices"] if stops.is_cut(c, self.stop))
            self.cut.update(text.strip() for text in cut)
            return [choice["text"] for choice in reply["choices"]]

        answers = texts(self.stop)
        if any(stops.may_have_stopped_early(answer, self.stop) for answer in answers):
            answers = texts(())  # seeded or greedy, so the others stay as they were
        return [stops.first_answer(answer, self.stop).strip() for answer in answers]

    def _split(self, answer: str) -> list[str]:
        facts = sentences(answer)
        # A few words are one fact already, and a model asked to split them invents more.
        if self.options.split == "model" and len(answer.split()) > 5:
            new_tokens = min(2 * self.max_tokens, self._client.info.max_model_len // 2)
            reply = self._client.complete(
                prompt=self._plain_prompts.encode(_SPLIT.format(answer=_line(answer)), new_tokens),
                max_tokens=new_tokens,
                temperature=0,
                stop=["\n\n", "Text:"],
                vllm_xargs=_PLAIN,
            )
            facts = bullets("-" + reply["choices"][0]["text"]) or facts
        return list(dict.fromkeys(fact.strip() for fact in facts if fact.strip()))

    def _check(self, topic: str, reference: str, claim: str) -> float:
        """P(yes) against P(no): one forward pass, and no reply to parse."""
        if not reference:
            return 0.0
        prompt = _CHECK.format(topic=_line(topic), reference=_line(reference), claim=claim)
        context, endings = self._plain_prompts.encode_choices(prompt, [" yes", " no"])
        yes, no = (
            sum(token_logprobs(self._client, _PLAIN, context + ending, len(context)))
            for ending in endings
        )
        return 0.5 * (1 + math.tanh((yes - no) / 2))


def _line(text: str) -> str:
    return " ".join(text.split())
