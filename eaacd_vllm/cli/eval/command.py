"""`eaacd eval`: which decoding method helps this model?"""

import argparse
from pathlib import Path

from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.eval import arguments
from eaacd_vllm.cli.eval.data.tasks import PAPER_METHODS, PAPER_TASKS, TASKS, Task
from eaacd_vllm.cli.eval.run.contenders import Contender, parse_methods, split_list
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.risk.model import RiskModel
from eaacd_vllm.options import parse_options

DEFAULT_METHODS = ("plain", "temper", "eaacd")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", nargs="+", help=f"{', '.join(TASKS)} (the default: your own --data)")
    add("--methods", nargs="+", help=f"{arguments.METHODS_HELP} (default: the first three)")
    add("--preset", choices=["paper"], help="the tasks, baselines and ablations of the paper")
    add("--output", type=Path, required=True, metavar="DIR", help="use it again to resume")
    add("--risk-model", type=Path, metavar="FILE", help="also evaluate one from `tune --risk`")
    arguments.add_run_arguments(parser)
    arguments.add_question_arguments(parser)


def run(args: argparse.Namespace) -> None:
    names = split_list(args.task or list(PAPER_TASKS if args.preset else ["custom"]))
    tasks = [arguments.configured_task(name, args) for name in names or ["custom"]]
    if len(tasks) > 1 and args.data and not args.data.is_dir():
        raise UserError(f"With several tasks, --data must be a folder, and {args.data} is not.")
    methods = parse_methods(args.methods or (PAPER_METHODS if args.preset else DEFAULT_METHODS))
    risk = RiskModel.load(args.risk_model) if args.risk_model else None
    with Client(args.url, args.api_key) as client:
        if risk:
            _check_risk_model(risk, client)
        if args.preset and not args.methods:
            client.require("eaacd")
        else:
            for method in methods:
                client.require(method.decoding)
        _evaluate(client, tasks, methods, risk, args)


def _check_risk_model(risk: RiskModel, client: Client) -> None:
    risk.check_model(client.info.model, client.info.fingerprint)
    if risk.probe and risk.probe.layer not in client.info.risk_layers:
        raise UserError(
            "The risk model's probe needs hidden states: add "
            f'"risk_layers": [{risk.probe.layer}] to the server\'s --decoding-config.'
        )


def _evaluate(
    client: Client,
    tasks: list[Task],
    methods: list[Contender],
    risk: RiskModel | None,
    args: argparse.Namespace,
) -> None:
    from eaacd_vllm.cli.eval.data import dataset
    from eaacd_vllm.cli.eval.measuring import Measurement, conclude
    from eaacd_vllm.cli.eval.report import display
    from eaacd_vllm.cli.eval.report.summary import summarise
    from eaacd_vllm.cli.eval.report.verdict import verdict

    measurement = Measurement(client, args, args.output)
    if absent := [method.label for method in methods if method.decoding not in client.info.methods]:
        measurement.warn(f"leaving out {', '.join(absent)}: not in the server's --decoding.")
        methods = [method for method in methods if method.label not in absent]
    if args.preset and args.data and not args.task:
        present = [task for task in tasks if dataset.files_in(args.data, task)] or tasks
        if absent := [task.name for task in tasks if task not in present]:
            measurement.warn(f"leaving out {', '.join(absent)}: not in {args.data}.")
        tasks = present
    use_of_cues = "It is reported as published and normalised; the verdict uses the latter."
    datasets = [measurement.load(task, use_of_cues) for task in tasks]
    if risk and all(data.multiple_choice for data in datasets):
        raise UserError("--risk-model judges generated answers, and this task is multiple choice.")
    for method in methods:
        options = parse_options(method.options_on(client))
        if risk and not method.endorse and (mismatch := risk.mismatch(options)):
            measurement.warn(f"the risks of {method.label} may not hold. {mismatch}")
    if risk and (outside := risk.outside_fit(args.temperature, truncates=False, tokens=0)):
        measurement.warn(f"the risks may not hold. {outside}")
    runner = measurement.runner(methods, *datasets)
    layers = [risk.probe.layer] if risk and risk.probe else []

    results = []
    for data in datasets:
        for found in summarise(data, runner.run(data, methods, bool(risk), layers), risk):
            display.show_task(found)
            results.append(found)
    # Plain always runs, but is held to the limits only if it was asked for.
    limited = split_list(args.methods or []) or [method.label for method in methods]
    conclude(measurement.save(methods, results, verdict(results), results, limited))
