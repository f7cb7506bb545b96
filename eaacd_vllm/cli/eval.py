"""`eaacd eval`: which decoding method helps this model?"""

import argparse
from pathlib import Path

from eaacd_vllm.cli import arguments
from eaacd_vllm.client import Client, printable
from eaacd_vllm.errors import UserError
from eaacd_vllm.evaluation.data.tasks import PAPER_METHODS, PAPER_TASKS, TASKS, Task
from eaacd_vllm.evaluation.run.contenders import Contender, parse_methods, split_list
from eaacd_vllm.evaluation.run.journal import Journal
from eaacd_vllm.risk import RiskModel

DEFAULT_METHODS = ("plain", "temper", "eaacd")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", nargs="+", help=f"{', '.join(TASKS)} (the default: your own --data)")
    add("--methods", nargs="+", help=f"{arguments.METHODS_HELP} (default: the first three)")
    add("--preset", choices=["paper"], help="the tasks, baselines and ablations of the paper")
    add("--output", type=Path, required=True, metavar="DIR", help="use it again to resume")
    add("--risk-model", type=Path, metavar="FILE", help="also evaluate one from `tune --risk`")
    arguments.add_shared_arguments(parser)


def run(args: argparse.Namespace) -> None:
    names = split_list(args.task or list(PAPER_TASKS if args.preset else ["custom"]))
    tasks = [arguments.configured_task(name, args) for name in names or ["custom"]]
    if len(tasks) > 1 and args.data and not args.data.is_dir():
        raise UserError(f"With several tasks, --data must be a folder, and {args.data} is not.")
    methods = parse_methods(args.methods or (PAPER_METHODS if args.preset else DEFAULT_METHODS))
    risk = RiskModel.load(args.risk_model) if args.risk_model else None
    with Client(args.url, args.api_key) as client:
        if risk and risk.model != client.info.model:
            raise UserError(
                f"{args.risk_model} was fitted on {risk.model!r}, not {client.info.model!r}."
            )
        if args.preset and not args.methods:
            client.require("eaacd")
        else:
            for method in methods:
                client.require(method.decoding)
        _evaluate(client, tasks, methods, risk, args)


def _evaluate(
    client: Client,
    tasks: list[Task],
    methods: list[Contender],
    risk: RiskModel | None,
    args: argparse.Namespace,
) -> None:
    from eaacd_vllm.evaluation.data import dataset
    from eaacd_vllm.evaluation.report import display, results
    from eaacd_vllm.evaluation.run.runner import Runner

    if absent := [method.label for method in methods if method.decoding not in client.info.methods]:
        display.warn(f"leaving out {', '.join(absent)}: not in the server's --decoding.")
        methods = [method for method in methods if method.label not in absent]
    if args.preset and args.data and not args.task:
        present = [task for task in tasks if dataset.files_in(args.data, task)] or tasks
        if absent := [task.name for task in tasks if task not in present]:
            display.warn(f"leaving out {', '.join(absent)}: not in {args.data}.")
        tasks = present
    datasets = [dataset.load(task, args.data, args.limit, args.seed) for task in tasks]
    if risk and all(data.multiple_choice for data in datasets):
        raise UserError("--risk-model judges generated answers, and this task is multiple choice.")
    for data in datasets:
        display.warn_of_cues(
            data, "It is reported as published and normalised; the verdict uses the latter."
        )
    runner = Runner(client, Journal(args.output), args.concurrency, args.chat, args.max_context)
    runner.check(methods)

    report = results.Report(
        model=client.info.model,
        settings=arguments.settings(args),
        methods={method.label: method.options_on(client) for method in methods},
        verdict="",
        tasks=[],
    )
    for data in datasets:
        for found in results.summarise(data, runner.run(data, methods, traced=bool(risk)), risk):
            display.show_task(found)
            report.tasks.append(found)
    report.verdict = results.verdict(report.tasks)
    display.save(report, args.output)
    print(f"\nVerdict: {printable(report.verdict)}")
