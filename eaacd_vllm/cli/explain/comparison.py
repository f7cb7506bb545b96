"""Ask a server for both answers, with their traces."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from eaacd_vllm.cli.common.client import Client, Json
from eaacd_vllm.options import MARKS

SHADES = (2, 10, 100)  # times as likely with the passage as without
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LONGEST_RUN = 16  # bounds the work on bytes that never become text


@dataclass(frozen=True)
class Comparison:
    """`plain` and `contrasted` are choices of the explain route."""

    model: str
    method: str
    options: Json
    plain: Json
    contrasted: Json

    @property
    def summary(self) -> str:
        trace = self.contrasted["trace"]
        return f"{self.method} changed {sum(map(is_changed, trace))} of {len(trace)} tokens"

    @property
    def first_change(self) -> int | None:
        """The place of the first token at which the two answers part."""
        pairs = zip(self.plain["trace"], self.contrasted["trace"], strict=False)
        return next((at for at, (a, b) in enumerate(pairs) if a["token_id"] != b["token_id"]), None)

    @property
    def sentences(self) -> dict[str, list["SentenceRow"]]:
        """By method, where there are any."""
        sides = {"plain": self.plain, self.method: self.contrasted}
        return {
            name: found for name, choice in sides.items() if (found := judged_sentences(choice))
        }

    @property
    def passage(self) -> set[int]:
        """The marked positions of the prompt."""
        edges = self.contrasted.get("passage_tokens", [])
        return {at for span in zip(edges[::2], edges[1::2], strict=True) for at in range(*span)}

    @property
    def has_reliance(self) -> bool:
        return any(reliance(step) is not None for step in self.contrasted["trace"])

    @property
    def has_groups(self) -> bool:
        return any(step["high_group"] for step in self.contrasted["trace"])

    @property
    def settings(self) -> Json:
        """The options, less a passage's text, which the prompt shows."""
        return {key: value for key, value in self.options.items() if key != "passage"}


def reliance(step: Json) -> float | None:
    """How far the passage raised the token's log-probability; None for other methods than cad."""
    without = step.get("logprob_without_passage")
    return None if without is None else step["plain_logprob"] - without


def shade(step: Json) -> int:
    """How many of `SHADES` the token's reliance reaches."""
    return sum((reliance(step) or 0) >= math.log(times) for times in SHADES)


def is_changed(step: Json) -> bool:
    """Whether plain decoding would have chosen otherwise, given the same text so far."""
    return step["token_id"] != step["plain_token_id"]


def footnote(choice: Json) -> str:
    """Why the answer ended, and its risk where the server has a risk model."""
    notes = ["cut off by --max-tokens" if choice["finish_reason"] == "length" else "finished"]
    if choice.get("risk") is not None:
        notes.append(f"risk {choice['risk']:.0%}" + (": abstain" if choice["abstain"] else ""))
    return ", ".join(notes)


class SentenceRow(NamedTuple):
    """A judged sentence, in words that the terminal and the page share."""

    text: str
    flagged: bool
    verdict: str
    quotes: list[str]


def judged_sentences(choice: Json) -> list[SentenceRow]:
    """There are none unless the server judged them."""
    holder = choice.get("message", choice)
    text = holder.get("content", holder.get("text"))
    return [
        SentenceRow(
            text[each["start"] : each["end"]], each["flagged"], _verdict(each), _quotes(each)
        )
        for each in holder.get("sentences", ())
    ]


def _verdict(sentence: Json) -> str:
    if sentence.get("code"):
        return "code, not judged"
    flag = f", flagged as {sentence.get('reason') or 'unsupported'}" if sentence["flagged"] else ""
    return f"{sentence['unsupported']:.0%}{flag}"


def _quotes(sentence: Json) -> list[str]:
    def source(quote: Json) -> str:
        if "message" in quote:
            return f"{quote['role']} message {quote['message']}"
        return quote["id"] or f"passage {quote['passage']}"

    return [
        f"{relation} [{source(quote)}] {quote['text']}"
        for key, relation in (("citations", "cites"), ("conflicts", "conflicts with"))
        for quote in sentence.get(key, ())
    ]


def compare(
    client: Client, prompt: str, *, chat: bool, method: str, options: Json, max_tokens: int
) -> Comparison:
    client.require(method)
    text: Json = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}

    def ask(xargs: Json) -> Json:
        # Greedy and unpenalised, so that every difference is the method's doing.
        response = client.explain(
            **text, max_tokens=max_tokens, temperature=0, repetition_penalty=1, vllm_xargs=xargs
        )
        choice = response["choices"][0]
        prompt_ids = choice.get("prompt_token_ids") or response["prompt_token_ids"]
        choice["prompt_tokens"] = _mend(client, prompt_ids, choice["prompt_tokens"])
        texts = [step["token"] for step in choice["trace"]]
        ids = [step["token_id"] for step in choice["trace"]]
        for step, token in zip(choice["trace"], _mend(client, ids, texts), strict=True):
            step["token"] = token
        return choice

    shared: Json = {}
    if "grounding" in client.info.observers and options.keys() & {*MARKS, "grounding"}:
        keys = (key for key in options if key in MARKS or key.startswith("grounding"))
        shared = {"grounding": "report"} | {key: options[key] for key in keys}
    contrasted = ask(shared | options | {"decoding": method})  # first: its options may be refused
    plain = ask(shared | {"decoding": "plain"})
    return Comparison(client.info.name, method, options, plain, contrasted)


def _mend(client: Client, ids: list[int], texts: list[str]) -> list[str]:
    """Show a character that is split over several tokens on the last of them."""
    texts, start = list(texts), 0
    for index, text in enumerate(texts):
        if _BROKEN not in text or index - start >= _LONGEST_RUN:
            start = index + 1
        elif index > start:
            body = {"model": client.info.name, "tokens": ids[start : index + 1]}
            whole = client.request("POST", "/detokenize", body)["prompt"]
            if not whole.endswith(_BROKEN):
                texts[start : index + 1] = [""] * (index - start) + [whole]
                start = index + 1
    return texts
