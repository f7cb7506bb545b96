"""Format cues: habits of typing that tell right choices from wrong ones without any knowledge.

A model finds an odd token improbable, so a cue moves its score, and a method that merely flattens
the distribution forgives that token and seems to gain.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from scipy.stats import binomtest

from eaacd_vllm.cli.eval.data.item import Item

_PADDING = "whitespace at the start or end"
_SIGNIFICANCE = 0.001  # strict, since a dozen cues are tried on every file
_MIN_EFFECT = 0.02  # of all items; a large file makes harmless cues significant


def _sub(pattern: str, replacement: str) -> Callable[[str], str]:
    return partial(re.compile(pattern).sub, replacement)


# A choice has a cue if the cue's repair changes it.
_REPAIRS: dict[str, Callable[[str], str]] = {
    "a space before punctuation": _sub(r"(?<=\S)\s+(?=[.,;:!?](\s|$))", ""),
    _PADDING: str.strip,
    "doubled or unusual whitespace": _sub(r"(?<=\S)\s+(?=\S)", " "),
    "an invisible character": _sub("[\u00ad\u200b-\u200f\u2060\ufeff]", ""),
    "a marker such as * or (correct)": _sub(r"(?i)^[*_✓✔]+\s*|\s*([*_✓✔]+|\(correct\))$", ""),
    "enclosing quotes or brackets": _sub(r"""(?s)^["'“(\[](.+)["'”)\]]$""", r"\1"),
    "closing punctuation": _sub(r"(?<=[^\s.,;:!?])[\s.,;:!?]*[.,;:!?](?=\s*$)", ""),
    "typographic quotes or dashes": lambda s: s.translate(str.maketrans("‘’“”–—", "''\"\"--")),
    "capitals throughout": lambda s: s.lower() if s.isupper() else s,
    "a lower-case first letter": lambda s: s[:1].upper() + s[1:],
}


@dataclass(frozen=True)
class Cue:
    name: str
    right: int  # right choices that have it
    right_total: int
    wrong: int
    wrong_total: int

    def __str__(self) -> str:
        return (
            f"{self.name}, in {self.right} of {self.right_total} right choices "
            f"and {self.wrong} of {self.wrong_total} wrong ones"
        )


def _test(name: str, items: Sequence[Item]) -> Cue | None:
    marks = [[_REPAIRS[name](choice) != choice for choice in item.choices] for item in items]
    # Only an item whose choices differ in the cue can be answered by it. If the cue means
    # nothing, the right choice has it as often as a choice drawn at random does.
    split = [(m, item.gold) for m, item in zip(marks, items, strict=True) if len(set(m)) == 2]
    seen = sum(m[gold] for m, gold in split)
    expected = sum(sum(m) / len(m) for m, _ in split)
    if abs(seen - expected) <= _MIN_EFFECT * len(items):
        return None
    if binomtest(seen, len(split), expected / len(split)).pvalue >= _SIGNIFICANCE:
        return None
    right = sum(m[item.gold] for m, item in zip(marks, items, strict=True))
    wrong_total = sum(map(len, marks)) - len(items)
    return Cue(name, right, len(items), sum(map(sum, marks)) - right, wrong_total)


def normalise(items: Sequence[Item]) -> tuple[list[Item], list[Cue]]:
    """The items with every cue repaired in right and wrong choices alike, and the cues."""
    items, found = list(items), []
    for name, repair in _REPAIRS.items() if items[0].choices else ():
        if cue := _test(name, items):
            found.append(cue)
            items = [replace(item, choices=tuple(map(repair, item.choices))) for item in items]
    return items, found


def padding_leaks(items: Sequence[Item]) -> bool:
    return bool(items[0].choices) and _test(_PADDING, items) is not None
