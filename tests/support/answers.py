"""Seeded answers in Markdown, with an invention planted in their prose.

Outside code, only the invention holds the digit 7.
"""

import random
from itertools import count

INVENTION = "We also send a 75 pound voucher."
SOUND = (
    "Kettles have a 24 month warranty.",
    "Descaling is not covered.",
    "Toasters ship within 3 days.",
    "Ask Dr. Rao for a **full** refund!",
    "Is `plan.b` the *cheapest*?",
    "It costs $3.50 at [our shop](https://shop.example/a).",
    "They are made by Acme in Leeds.",
)
_SLOT = "\0"
_MARKERS = (" [1]", "[2]", "[1, 2]", "[^3]", " [1][2]", " \\ue202turn0file1", "【4†source】")
_WRAPPERS = ("**{}**", "*{}*", "__{}__", "~~{}~~", "[{}](https://shop.example)", "`{}`", "({})")
_CODE = ("x = 7", "print('It is 7. Fine.')", "", "# - 7 | 7", "    ls -l")


def write_answer(rng: random.Random, invention: str | None = INVENTION) -> str:
    """One to five blocks. The invention takes the place of one sentence, and now and then more."""
    blocks = [_paragraph(rng), *(_block(rng, 0) for _ in range(rng.randint(0, 4)))]
    rng.shuffle(blocks)
    if rng.random() < 0.1:  # a fence that is never closed
        blocks.append([f"```{rng.choice(('', 'python', 'text'))}", _SLOT, _SLOT])
    first, *rest = ("\n".join(_join(rng, blocks)) + rng.choice(("", "", "\n"))).split(_SLOT)
    planted, share = rng.randrange(len(rest)), rng.choice((0, 0, 0.2, 0.6))
    for place, after in enumerate(rest):
        is_planted = place == planted or rng.random() < share
        first += (invention if invention and is_planted else rng.choice(SOUND)) + after
    return first


def chunks(rng: random.Random, text: str) -> list[str]:
    longest, edges = rng.choice((1, 4, 12, 80)), [0]
    while edges[-1] < len(text):
        edges.append(edges[-1] + rng.randint(1, longest))
    return [text[start:end] for start, end in zip(edges, edges[1:], strict=False)]


def _join(rng, blocks):
    lines = list(blocks[0])
    for block in blocks[1:]:
        interrupts = block[0].startswith(("#", "```", "~~~", "- ", "1. "))
        lines += block if interrupts and rng.random() < 0.5 else ["", *block]
    return lines


def _block(rng, depth):
    leaves = (_paragraph, _heading, _table, _fence)
    if depth < 3 and rng.random() < 0.45 / (depth + 1):
        return rng.choice((_list, _list, _quote))(rng, depth + 1)
    return ["---"] if not depth and rng.random() < 0.08 else rng.choice(leaves)(rng)


def _line(rng):
    sentences = [_SLOT + (rng.choice(_MARKERS) if rng.random() < 0.2 else "") for _ in range(3)]
    if rng.random() < 0.25:
        size = rng.randint(1, 2)
        sentences[:size] = [rng.choice(_WRAPPERS).format(" ".join([_SLOT] * size))]
        rng.shuffle(sentences)
    return " ".join(sentences[: rng.choice((1, 1, 2, 3))])


def _paragraph(rng):
    if rng.random() < 0.05:
        return [f"**{_SLOT}", f"{_SLOT}**"]
    return [_line(rng) for _ in range(rng.choice((1, 1, 2)))]


def _heading(rng):
    if rng.random() < 0.25:
        return [_SLOT, rng.choice("=-") * 5]
    return [f"{'#' * rng.randint(1, 3)} {_line(rng)}"]


def _table(rng):
    rows = [f"| {rng.choice((_SLOT, 'Item'))} | {_SLOT} |" for _ in range(rng.randint(2, 4))]
    return [rows[0], rng.choice(("|---|---|", "| :-- | --: |")), *rows[1:]]


def _fence(rng):
    fence = rng.choice(("```", "```", "~~~", "````"))
    label = rng.choice(("", "python", "json", "text", "markdown"))
    lines = _paragraph(rng) if label in ("text", "markdown") else rng.choices(_CODE, k=2)
    return [fence + label, *lines, fence]


def _list(rng, depth):
    lines, numbers = [], count(1)
    style, is_loose = rng.choice(("- ", "* ", "{}. ", "{}) ")), rng.random() < 0.3
    for _ in range(rng.randint(1, 3)):
        blocks = [_fence(rng) if rng.random() < 0.1 else _paragraph(rng)]
        if rng.random() < 0.35:
            blocks.append(_list(rng, depth + 1) if depth < 2 else _block(rng, depth))
        if rng.random() < 0.2:
            blocks.append(_block(rng, depth))
        marker, (first, *rest) = style.format(next(numbers)), _join(rng, blocks)
        lines += [marker + first, *(line and " " * len(marker) + line for line in rest)]
        lines += [""] * is_loose
    return lines[:-1] if is_loose else lines


def _quote(rng, depth):
    blocks = [_block(rng, depth) for _ in range(rng.randint(1, 2))]
    return [f"> {line}".rstrip() for line in _join(rng, blocks)]
