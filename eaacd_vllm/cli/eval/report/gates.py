"""`--fail-under` and `--max-made-up`: limits that decide the exit status."""

from collections.abc import Collection, Sequence

from eaacd_vllm.cli.eval.report.results import Gate, TaskResult


def judge(
    tasks: Sequence[TaskResult],
    methods: Collection[str],
    fail_under: float | None,
    max_made_up: float | None,
) -> list[Gate]:
    """On the measured shares, not their intervals, so that anyone can check them by counting."""
    return [
        Gate(task=task.title, method=method.method, flag=flag, limit=limit, value=found.value)
        for task in tasks
        for method in task.methods
        for flag, limit, found in (
            ("--fail-under", fail_under, method.accuracy[task.metric]),
            ("--max-made-up", max_made_up, method.made_up),
        )
        if limit is not None and found and method.method in methods and not task.leaks
    ]
