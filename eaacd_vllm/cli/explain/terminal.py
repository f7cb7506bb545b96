"""The comparison as two columns of text.

Everything from a prompt, a model or a server goes through `printable` into a `Text`, which rich
never reads as markup.
"""

import math

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.cli.explain.comparison import (
    SHADES,
    Comparison,
    footnote,
    is_changed,
    reliance,
    shade,
)

CHANGED = "bold black on yellow"
FLAGGED = "bold white on red"
RELIANCE = ("", "black on light_cyan1", "black on sky_blue1", "white on dodger_blue2")  # by shade


def show(comparison: Comparison, console: Console) -> None:
    choices = (comparison.plain, comparison.contrasted)
    answers = Table(box=box.ROUNDED, expand=True, show_footer=True, footer_style="dim")
    for name, choice in zip(("plain", comparison.method), choices, strict=True):
        answers.add_column(_text(name), _text(footnote(choice)), ratio=1, overflow="fold")
    answers.add_row(*(_answer(choice["trace"]) for choice in choices))
    console.print(answers)
    console.print(_text(comparison.summary))
    if comparison.has_reliance:
        console.print(_reliance(comparison.contrasted["trace"]))
    elif any(map(is_changed, comparison.contrasted["trace"])):
        console.print(_changes(comparison))
    if comparison.sentences:
        console.print(_sentences(comparison))


def _text(text: str) -> Text:
    return Text(printable(text))


def _table(*headings: str, caption: str | None = None) -> Table:
    columns = (Column(heading, overflow="fold") for heading in headings)
    look: Json = {"box": box.SIMPLE_HEAD, "show_edge": False, "caption_justify": "left"}
    return Table(*columns, caption=caption, **look)


def _answer(trace: list[Json]) -> Text:
    text = Text()
    for step in trace:
        token = printable(step["token"])
        if is_changed(step):
            # Brackets as well as colour, so that the mark survives a pipe.
            text.append(f"⟦{token}⟧", CHANGED)
        else:
            text.append(token, RELIANCE[shade(step)])
    return text


def _changes(comparison: Comparison) -> Table:
    context = [*comparison.contrasted["prompt_tokens"]]
    context += [step["token"] for step in comparison.contrasted["trace"]]
    table = _table("#", "chosen", "its plain p", "instead of", "λ", "masked context")
    for index, step in enumerate(comparison.contrasted["trace"]):
        if is_changed(step):
            table.add_row(
                str(index),
                Text(repr(step["token"])),
                f"{math.exp(step['plain_logprob']):.3f}",
                Text(repr(step["plain_token"])),
                f"{step['lambda']:.2f}",
                Text(_listed([context[position] for position in step["masked_positions"]])),
            )
    return table


def _reliance(trace: list[Json]) -> Table:
    """The shaded tokens and the changed ones, in numbers that survive a pipe."""
    caption = (
        "Reliance is how far the passage raised a token's log-probability, not whether it "
        f"supports it. Shades start at {', '.join(f'{times}×' for times in SHADES)}."
    )
    table = _table(
        "#",
        "chosen",
        "its plain p",
        "without the passage",
        "reliance",
        "instead of",
        caption=caption,
    )
    for index, step in enumerate(trace):
        if shade(step) or is_changed(step):
            table.add_row(
                str(index),
                Text(repr(step["token"])),
                *(f"{math.exp(step[k]):.3f}" for k in ("plain_logprob", "logprob_without_passage")),
                Text(f"{reliance(step):.1f}", RELIANCE[shade(step)]),
                Text(repr(step["plain_token"]) if is_changed(step) else ""),
            )
    return table


def _sentences(comparison: Comparison) -> Table:
    table = _table("answer", "sentence", "chance unsupported", "sources")
    for method, sentences in comparison.sentences.items():
        for each in sentences:
            verdict = Text(printable(each.verdict), FLAGGED if each.flagged else "")
            table.add_row(_text(method), _text(each.text), verdict, _text("\n".join(each.quotes)))
        table.add_section()
    return table


def _listed(tokens: list[str], most: int = 8) -> str:
    rest = f" and {len(tokens) - most} more" if len(tokens) > most else ""
    return " ".join(map(repr, tokens[:most])) + rest
