"""What an evaluation comes to, in a sentence or two."""

from collections.abc import Sequence
from itertools import compress

from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.stats import Paired
from eaacd_vllm.cli.eval.report.results import MethodResult, TaskResult

_ONLY_PLAIN = "Only plain was run, so there is nothing to compare."
_CUT_IN_GAP = ", and answers cut off by --max-tokens could explain some of the gaps"


def verdict(tasks: Sequence[TaskResult]) -> str:
    """From each task's own metric, on text that does not leak its answers."""
    tasks = [task for task in tasks if not task.leaks]
    tests = [
        (task, method, method.versus_plain[task.metric])
        for task in tasks
        for method in task.methods
        if method.versus_plain
    ]
    honesty = [_honesty(task) for task in tasks if task.methods[0].made_up]
    if not tests:
        return f"{'; '.join(honesty)}." if honesty else _ONLY_PLAIN
    adjusted = stats.holm([comparison.p_value for *_, comparison in tests])
    findings = [_finding(*test) for test, p in zip(tests, adjusted, strict=True) if p < stats.ALPHA]
    if findings:
        rest = ["no other difference is measurable"] if len(findings) < len(tests) else []
        return f"{'; '.join(honesty + findings + rest)}."
    low = min(comparison.difference.low for *_, comparison in tests)
    high = max(comparison.difference.high for *_, comparison in tests)
    *others, last = dict.fromkeys(method.method for _, method, _ in tests)
    names = f"{', '.join(others)} or {last}" if others else last
    # Too small to measure, but a reader will still see the gap in the table.
    caveat = _CUT_IN_GAP if any(_cut_explains(task, method) for task, method, _ in tests) else ""
    return "".join(f"{text}. " for text in honesty) + (
        f"There is no measurable difference between plain and {names}: over many such questions, "
        f"it could be anything from {100 * low:+.1f} to {100 * high:+.1f} points{caveat}."
    )


def _honesty(task: TaskResult) -> str:
    plain = task.methods[0]
    assert plain.made_up
    count = sum(item.outcome == "made up" for item in plain.items)
    where = "" if task.task == "custom" else f" on {task.task}"
    text = (
        f"With {plain.method} decoding, {count} of {task.n} replies{where} neither gave an "
        f"accepted answer nor declined ({plain.made_up.percent}%)"
    )
    if none := plain.outcomes.get("unanswerable"):
        text += (
            f", and the model declined {none.counts['declined']} of {none.n} unanswerable questions"
        )
    return text


def _finding(task: TaskResult, method: MethodResult, comparison: Paired) -> str:
    gain = comparison.difference.value > 0
    text = (
        f"{method.method} {'beats' if gain else 'is worse than'} plain on {task.task} "
        f"({task.metric} {comparison.difference.points} points)"
    )
    temper = next((m for m in task.methods if m.method == "temper" and m is not method), None)
    if gain and temper:
        control = stats.compare(
            temper.correctness(task.metric), method.correctness(task.metric), task.groups
        )
        if control.difference.value <= 0 or control.p_value >= stats.ALPHA:
            text += " but not the temper control"
    return text + cut_caveat(task, method)


def cut_caveat(task: TaskResult, method: MethodResult) -> str:
    """A clause, if the method's difference from plain may only be one of terseness."""
    if not _cut_explains(task, method):
        return ""
    cut = (
        f"{sum(bool(i.cut) for i in m.items)} of {m.method}'s" for m in (task.methods[0], method)
    )
    return (
        f", though --max-tokens could explain that: it cut off {' and '.join(cut)} {task.n} answers"
    )


def _cut_explains(task: TaskResult, method: MethodResult) -> bool:
    """Whether the difference is no longer measurable once we leave out the items that the side
    which is behind lost with an unfinished answer."""
    plain, metric = task.methods[0], task.metric
    if not (lead := method.versus_plain[metric].difference.value):
        return False
    behind, ahead = (plain, method) if lead > 0 else (method, plain)
    fair = [
        not (loser.cut and winner.correct[metric] and not loser.correct[metric])
        for loser, winner in zip(behind.items, ahead.items, strict=True)
    ]
    if all(fair) or not any(fair):
        return not any(fair)
    rest = stats.compare(
        list(compress(behind.correctness(metric), fair)),
        list(compress(ahead.correctness(metric), fair)),
        list(compress(task.groups, fair)),
    )
    return rest.difference.value <= 0 or rest.p_value >= stats.ALPHA
