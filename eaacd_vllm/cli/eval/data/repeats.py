"""Items that share a question or a passage, and so are not independent of each other."""

from collections.abc import Sequence

from scipy.cluster.hierarchy import DisjointSet

from eaacd_vllm.cli.eval.data.item import PARTS, Item


def varying_parts(items: Sequence[Item]) -> list[str]:
    """What every row has is part of the prompt, like a system prompt, and links none of them."""
    return [part for part in PARTS if len({getattr(item, part) for item in items}) > 1]


def groups(items: Sequence[Item], sample: Sequence[int]) -> list[int]:
    """A number for each of `sample`, counted in order of appearance. Items have the same one if
    a chain of shared questions or passages links them."""
    linked = DisjointSet(sample)
    for part in varying_parts(items):
        first: dict[str, int] = {}
        for index in sample:
            if text := " ".join(getattr(items[index], part).casefold().split()).rstrip("?. "):
                linked.merge(index, first.setdefault(text, index))
    numbers: dict[int, int] = {}
    return [numbers.setdefault(linked[index], len(numbers)) for index in sample]
