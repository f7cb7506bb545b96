"""Turns a sentence of an answer into a claim: its plain text, and the context that it leans on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import regex

from eaacd_vllm.observers.grounding.sentences import Sentence

_LONGEST_PART = 500  # characters of a claim that the model reads at once
_LONGEST_CONTEXT = 240

# These lists cover English, Spanish and German. In other languages a sentence stands by itself.
_PRONOUNS = (
    "it|its|they|their|them|this|that|these|those|he|she|his|her|both|otherwise"
    "|esto|eso|estos|estas|ella|ellos|ellas|ambos|er|dies|diese|dieser|dieses|beide"
)
_YES_OR_NO = (
    "yes|yeah|yep|no|nope|not|correct|incorrect|right|wrong|true|false|exactly|indeed|absolutely"
    "|definitely|sí|correcto|cierto|exacto|así|efectivamente|ja|nein|nicht|doch|genau|richtig"
    "|stimmt|korrekt"
)
_FILLERS = (
    "that|this|it|you|we|they|i|he|she|there|s|re|m|t|is|are|am|was|were|can|cannot|could|do|does"
    "|did|will|would|may|must|should|have|has|isn|aren|don|doesn|won|one|so|the|case|of|course"
    "|sure|certainly|quite|unfortunately|sorry|afraid|but|possible|allowed|included|available"
    "|es|eso|lo|se|usted|está|puede|puedes|posible|claro|que|por|supuesto|siento|lamentablemente"
    "|das|ist|sie|du|können|kannst|geht|möglich|leider|natürlich|haben|hast|recht|der|fall"
)
_OPENS_WITH_PRONOUN = regex.compile(rf"(?i)(?:\w+, )?(?:{_PRONOUNS})\b")
_ONLY_FILLERS = regex.compile(rf"(?i)(?:\W*+(?:{_YES_OR_NO}|{_FILLERS})\b){{1,10}}\W*+")
_HAS_YES_OR_NO = regex.compile(rf"(?i)\b(?:{_YES_OR_NO}|can|cannot|do|does|is)\b")
_OF_COURSE = regex.compile(r"(?i)\b(?:course|sure|certainly|claro|supuesto|natürlich)\b")
_ASKS_FOR_MORE = regex.compile(
    r"(?i)\b(?:how|what|when|where|which|who|why|help|tell|explain|please|cómo|qué|cuá\w+|dónde"
    r"|ayuda\w*|wie|was|wann|wo|welche\w*|warum|helfen|bitte)\b"
)
_MARKERS = regex.compile(r"^\s*+(?:(?:[-*+•>]|#{1,6}+|\d{1,3}[.)])\s++)++")
_MARKUP = regex.compile(r"\*\*++|__++|`|\[\d\d?\]")


@dataclass(frozen=True)
class Claim:
    text: str
    context: str = ""  # the model reads it before `text`, as part of the claim and not as evidence

    def parts(self) -> list["Claim"]:
        """A long claim is judged in parts, and is as unsupported as the worst of them."""
        spans = cut(self.text, 0, len(self.text), _LONGEST_PART)
        return [replace(self, text=self.text[start:end]) for start, end in spans]


def claim_of(answer: str, sentence: Sentence, previous: Sentence | None, question: str) -> Claim:
    """`question` is the customer's last message. Only a bare yes or no is judged with it."""
    written = answer[sentence.start if sentence.has_figure else sentence.body : sentence.end]
    lead = answer[sentence.lead[0] : sentence.lead[1]] if sentence.lead else ""
    if sentence.kind == "row":
        return Claim(row_with_header(written, lead))
    text, context = _without_markup(written), lead
    if not lead and _is_bare_reply(text, question):
        context = question
    elif previous and _OPENS_WITH_PRONOUN.match(text):
        context = answer[previous.start : previous.end]
    if len(context) > _LONGEST_CONTEXT:
        context = context[-_LONGEST_CONTEXT:].split(" ", 1)[-1]
    return Claim(text, plain(context))


def claims_of(
    answer: str, sentences: Sequence[Sentence], question: str
) -> Iterator[tuple[Sentence, Claim]]:
    """Of a whole answer. Code makes no claim."""
    for previous, sentence in zip([None, *sentences], sentences, strict=False):
        if sentence.kind != "code":
            yield sentence, claim_of(answer, sentence, previous, question)


def _is_bare_reply(text: str, question: str) -> bool:
    """An "Of course!" means yes only to a closed question. Otherwise it is a courtesy."""
    if not _ONLY_FILLERS.fullmatch(text):
        return False
    is_closed = "?" in question and not _ASKS_FOR_MORE.search(question[-_LONGEST_CONTEXT:])
    return bool(_HAS_YES_OR_NO.search(text) or (is_closed and _OF_COURSE.search(text)))


def plain(text: str) -> str:
    """Without list markers, emphasis and footnote numbers, which claim nothing."""
    return _without_markup(_MARKERS.sub("", text))


def _without_markup(text: str) -> str:
    encodable = text.encode(errors="replace").decode()  # a tokenizer refuses lone surrogates
    return " ".join(_MARKUP.sub("", encodable).split())


def row_with_header(row: str, header: str) -> str:
    """A table's row as "Plan: Basic, Price: $5."."""
    cells, names = (
        [*map(_without_markup, line.strip().strip("|").split("|"))] for line in (row, header)
    )
    names += [""] * len(cells)
    named = (
        f"{name[:60]}: {cell}" if name else cell for name, cell in zip(names, cells, strict=False)
    )
    return ", ".join(named) + "."


def cut(text: str, start: int, end: int, longest: int) -> Iterator[tuple[int, int]]:
    """Spans of about equal length that cover text[start:end], divided at spaces if it has any."""
    while end - start > longest:
        size = min(longest, (end - start) * 3 // 5)
        space = text.rfind(" ", start + size // 2, start + size)
        yield start, space if space > 0 else start + size
        start = space + 1 if space > 0 else start + size
    yield start, end
