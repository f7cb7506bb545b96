"""What `eaacd eval` and `eaacd tune` do before the first request and after the last."""

import argparse
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.common.flags import text_or_file
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.common.prompts import Prompts
from eaacd_vllm.cli.common.terminal import Warnings, printable
from eaacd_vllm.cli.eval import arguments
from eaacd_vllm.cli.eval.data import dataset
from eaacd_vllm.cli.eval.data.dataset import Dataset
from eaacd_vllm.cli.eval.data.tasks import Task
from eaacd_vllm.cli.eval.report import display
from eaacd_vllm.cli.eval.report.results import LimitCheck, Report, TaskResult
from eaacd_vllm.cli.eval.run.asker import Sampling
from eaacd_vllm.cli.eval.run.contenders import Contender
from eaacd_vllm.cli.eval.run.entailment import Entailment
from eaacd_vllm.cli.eval.run.grading import Grader
from eaacd_vllm.cli.eval.run.judge import Judge
from eaacd_vllm.cli.eval.run.runner import TaskRunner
from eaacd_vllm.cli.tables import sheet
from eaacd_vllm.errors import UserError


class Measurement:
    def __init__(self, client: Client, args: argparse.Namespace, folder: Path) -> None:
        self.client, self.args, self.folder = client, args, folder
        self.warn = Warnings()
        self.system = None if args.system is None else text_or_file("--system", args.system)
        self.marks = sheet.load_marks(folder, args.marks)
        self.judge = args.judge and Judge(args.judge, args.judge_model, args.judge_api_key)
        self.graders: dict[str, Grader] = {}  # by task; the text of the others is matched

    def load(self, task: Task, use_of_cues: str) -> Dataset:
        data = dataset.load(task, self.args.data, self.args.limit, self.args.seed, self.warn)
        used = {"unanswerable": task.unanswerable, "temperature": self.args.temperature}
        for flag, is_set in (used | {"judge": self.judge}).items():
            if is_set and data.multiple_choice:
                raise UserError(f"--{flag} needs open questions, and {task.name} has choices.")
        if data.cues:
            cues = "; ".join(map(str, data.cues))
            self.warn(f"{task.name} gives answers away by a format cue: {cues}. {use_of_cues}")
        usual = "entailment" if task.name == "custom" else "match"
        if self.judge or ((self.args.grader or usual) == "entailment" and not data.multiple_choice):
            self.graders[task.name] = self.judge or Entailment(task)
        return data.repeated(self.args.samples)

    def runner(self, methods: Sequence[Contender], *datasets: Dataset) -> TaskRunner:
        needy = [method.label for method in methods if method.needs_passage]
        for data in datasets if needy else ():
            if not data.has_passages:
                raise UserError(
                    f"{needy[0]} needs passages, and {data.task.name} has none: use squad2, "
                    "nq_synth, or a file with a passage column."
                )
            if bare := sum(not data.items[index].passage for index in set(data.sample)):
                self.warn(f"{bare} items have no passage, so {needy[0]} answers them plainly.")
        self.journal = Journal(self.folder, self.client.origin, self.warn)
        args, sampling = self.args, Sampling(self.args.temperature, self.args.seed)
        prompts = Prompts(self.client, arguments.is_chat(args), args.max_context, self.system)
        runner = TaskRunner(
            prompts, self.journal, args.concurrency, self.marks, sampling, self.graders
        )
        runner.check(methods)
        return runner

    def save(
        self,
        methods: Sequence[Contender],
        tasks: list[TaskResult],
        verdict: str,
        limited_tasks: Sequence[TaskResult],
        limited_methods: Collection[str],
    ) -> Report:
        used = set().union(*(task.marked_replies for task in tasks))
        if unused := len(self.marks.keys() - used):
            self.warn(f"{unused} of {len(self.marks)} marks are for replies that this run lacks.")
        limits = {"--fail-under": self.args.fail_under, "--max-made-up": self.args.max_made_up}
        report = Report(
            model=self.client.info.model,
            **self.journal.origin.stored(),
            settings=arguments.settings(self.args) | {"system": self.system},
            methods={method.label: method.options_on(self.client) for method in methods},
            judge=self.judge.model if self.judge else None,
            entailment=next((x.model for x in self.graders.values() if x != self.judge), None),
            verdict=verdict,
            gates=[
                LimitCheck.of(task, method, flag, limit)
                for task in limited_tasks
                for method in task.methods
                for flag, limit in limits.items()
                if limit is not None and method.method in limited_methods and not task.leaks
            ],
            warnings=self.warn,
            tasks=tasks,
        )
        display.save(report, self.folder)
        return report


def conclude(report: Report) -> None:
    """Exit status 1 is a limit that was missed; 2 is a refusal, or a limit left undecided."""
    print(printable("\n".join(["", *report.counts, f"Verdict: {report.verdict}", report.grading])))
    for check in report.gates:
        print(printable(str(check)))
    if any(check.passed is False for check in report.gates):
        sys.exit(1)
    if any(check.passed is None for check in report.gates):
        raise UserError(
            f"Replies without a grade could tip a limit. Mark the ungraded ones in {sheet.NAME} or "
            "give --judge, and make room for any prompt that is too long. Then run this again."
        )
