"""Search on one half of the items, then confirm the winner on the other.

The best of many candidates looks better than it is on the half that chose it. One test on fresh
items does not share that bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.client import Client, Json
from eaacd_vllm.cli.eval.data.dataset import Dataset
from eaacd_vllm.cli.eval.report.results import TaskResult
from eaacd_vllm.cli.eval.report.summary import summarise
from eaacd_vllm.cli.eval.report.verdict import cut_caveat
from eaacd_vllm.cli.eval.run.contenders import PLAIN, Contender
from eaacd_vllm.cli.eval.run.runner import TaskRunner
from eaacd_vllm.declarations import declarations
from eaacd_vllm.errors import UserError
from eaacd_vllm.options import CONFIG_VERSION

# Below this, even a candidate that fixed every item of the second half could not be confirmed.
_MIN_ITEMS = 12


@dataclass(frozen=True)
class Tuned:
    choice: Contender
    content: Json  # of the file to write
    verdict: str
    tasks: list[TaskResult]  # the search, and the confirmation if there was a winner to confirm


def default_grid(client: Client, data: Dataset) -> list[str]:
    if client.info.methods == ["plain"]:
        raise UserError(
            f"The server at {client.url} has nothing to tune: start it with --decoding."
        )
    known = declarations()  # the server may have a method that is not installed here
    offered = (known[name] for name in client.info.methods if name in known)
    return [spec for one in offered if data.has_passages or not one.passage for spec in one.grid]


def halves(data: Dataset) -> tuple[list[int], list[int]]:
    """Items that share a question or a passage stay on one side, or the second half would not be
    fresh."""
    if (count := len(set(data.groups))) < _MIN_ITEMS:
        raise UserError(
            f"Tuning needs at least {_MIN_ITEMS} different questions, not {count}; those that "
            "share a passage count as one."
        )
    parts: tuple[list[int], list[int]] = ([], [])
    for index, group in zip(data.sample, data.groups, strict=True):
        parts[group % 2].append(index)
    return parts


def tune(runner: TaskRunner, data: Dataset, methods: Sequence[Contender]) -> Tuned:
    def measure(sample: list[int], contenders: Sequence[Contender], name: str) -> TaskResult:
        part = data.fair(sample)
        (found,) = summarise(part, runner.run(part, contenders))
        return found.model_copy(update={"task": f"{found.task}, {name}", "cues": []})

    def pick(method: Contender, reason: str, *tasks: TaskResult) -> Tuned:
        # With the defaults that it was measured under, since this file replaces theirs.
        config = {"version": CONFIG_VERSION} | method.options_on(runner.client)
        return Tuned(method, config, f"{reason}, so {method.label} is picked.", list(tasks))

    search_half, confirm_half = halves(data)
    metric = data.task.metric
    searched = measure(search_half, methods, "search")
    accuracies = [found.accuracy[metric].value for found in searched.methods]
    winner = methods[accuracies.index(max(accuracies))]  # plain is first, so it wins ties
    if winner == PLAIN:
        return pick(PLAIN, "Nothing beat plain in the search", searched)

    confirmation = measure(confirm_half, [PLAIN, winner], "confirmation")
    test = confirmation.methods[1].versus_plain[metric]
    evidence = f"on {confirmation.n} held-out items ({metric} {test.difference.points} points)"
    if test.difference.value > 0 and test.p_value < stats.ALPHA:
        reason = f"The search's winner beats plain {evidence}"
        caveat = cut_caveat(confirmation, confirmation.methods[1])
        return pick(winner, reason + caveat, searched, confirmation)
    reason = f"Nothing beat plain {evidence}, not even the search's winner, {winner.label}"
    return pick(PLAIN, reason, searched, confirmation)
