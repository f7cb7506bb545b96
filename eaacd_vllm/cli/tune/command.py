"""`eaacd tune`: pick a method and its options, or fit a risk model or the checker."""

import argparse
import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.cli.eval import arguments
from eaacd_vllm.cli.eval.data.tasks import TASKS, Task
from eaacd_vllm.cli.eval.run.contenders import Contender, parse_method, parse_methods, split_list
from eaacd_vllm.errors import UserError

DEFAULT_ERROR_RATE = 0.2
DEFAULT_CONFIDENCE = 0.9
_CHECKER = (
    "Needs no server. --data is a copy of RAGTruth, and --limit the sources to take of each of its "
    "tasks (default: those of the shipped head)."
)
_NO_PROBE = (
    "No probe will be tried, though it can rank answers much better: for that, list a few middle "
    """layers in the server's --decoding-config, as in '{"risk_layers": [12, 16, 20]}'."""
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="FILE", help="use it again to resume")
    arguments.add_run_arguments(parser)
    add = parser.add_argument_group("to pick a method and its options (the default)").add_argument
    add("--task", default="custom", help=f"{', '.join(TASKS)} (the default: your own --data)")
    add("--methods", nargs="+", help="as for eval (default: a grid; with --risk, the server's)")
    add = parser.add_argument_group("to fit a risk model", "Takes the two above too.").add_argument
    add("--risk", action="store_true", help="fit the probability that an answer is wrong")
    add("--error-rate", type=float, help=f"wrong answers to allow (default: {DEFAULT_ERROR_RATE})")
    add("--confidence", type=float, help=f"that this rate holds (default: {DEFAULT_CONFIDENCE})")
    add("--held-out", type=Path, metavar="FILE", help="to certify on (default: half of --data)")
    add = parser.add_argument_group("to fit the checker of sentences", _CHECKER).add_argument
    add("--checker", nargs="?", const="", metavar="MODEL", help="an entailment model, if not ours")
    arguments.add_question_arguments(parser, ", for a method or a risk model")


def run(args: argparse.Namespace) -> None:
    _check_output(args.output)
    if args.checker is not None:
        return _tune_checker(args)
    task = arguments.configured_task(args.task, args)
    if args.error_rate is not None and not (args.risk and 0 < args.error_rate < 1):
        raise UserError("--error-rate goes with --risk, and is a share between 0 and 1, like 0.2.")
    if args.confidence is not None and not (args.risk and 0.5 <= args.confidence < 1):
        raise UserError("--confidence goes with --risk, and is from 0.5 to below 1, like 0.9.")
    if args.held_out and not args.risk:
        raise UserError("--held-out goes with --risk.")
    specs = split_list(args.methods or [])
    if any(parse_method(spec).endorse for spec in specs):
        raise UserError("endorse runs in a client, so no server file can hold it: use eaacd eval.")
    if args.risk and len(specs) > 1:
        raise UserError("A risk model is fitted on one method's answers: give --methods only one.")

    with Client(args.url, args.api_key) as client:
        if args.risk and not client.info.defaults:
            raise UserError(
                f"The server at {client.url} gives no traces: start it with --decoding."
            )
        _tune(client, task, specs, args)


def _tune_checker(args: argparse.Namespace) -> None:
    add_arguments(parser := argparse.ArgumentParser())
    for name, default in vars(parser.parse_args(["--output", "unused"])).items():
        if name not in ("checker", "output", "data", "limit") and getattr(args, name) != default:
            raise UserError(f"--{name.replace('_', '-')} does not go with --checker.")
    from eaacd_vllm.cli.tune.checker import command

    command.tune(args, _run_folder(args.output))


def _tune(client: Client, task: Task, specs: list[str], args: argparse.Namespace) -> None:
    from eaacd_vllm.cli.eval.data import dataset
    from eaacd_vllm.cli.eval.measuring import Measurement, conclude
    from eaacd_vllm.cli.eval.report import display
    from eaacd_vllm.cli.tune import search
    from eaacd_vllm.cli.tune.risk import calibration

    measurement = Measurement(client, args, _run_folder(args.output))
    data = measurement.load(task, "Tuning uses the normalised text.")
    # Both branches check that there are enough questions before they send a request.
    if args.risk:
        methods = [parse_method(specs[0] if specs else client.info.defaults["decoding"])]
        if args.held_out:
            unshot = replace(task, shots=0)
            other = dataset.load(unshot, args.held_out, args.limit, args.seed, measurement.warn)
            parts = calibration.pair(data, other.repeated(args.samples), measurement.warn)
        else:
            parts = calibration.split(data)
        if not client.info.risk_layers:
            print(_NO_PROBE, file=sys.stderr)
        targets = args.error_rate or DEFAULT_ERROR_RATE, args.confidence or DEFAULT_CONFIDENCE
        tuned = calibration.tune(measurement.runner(methods, *parts), *parts, methods[0], *targets)
    else:
        methods = parse_methods(specs or search.default_grid(client, data))
        search.halves(data)
        tuned = search.tune(measurement.runner(methods, data), data, methods)

    for found in tuned.tasks:
        display.show_task(found)
    latest, picked = tuned.tasks[-1:], [tuned.choice.label]
    report = measurement.save(methods, tuned.tasks, tuned.verdict, latest, picked)
    files.write(args.output, json.dumps(tuned.content, indent=2) + "\n")
    if args.risk and not tuned.content["threshold"]:
        print(printable(f"Wrote {args.output}, which gives risks but would decline every answer."))
    else:
        _say_how_to_serve(client, tuned.choice, args)
    conclude(report)


def _say_how_to_serve(client: Client, method: Contender, args: argparse.Namespace) -> None:
    config = str(args.output)
    if args.risk:  # its risks hold under the options that it was fitted with
        config = json.dumps(method.options_on(client) | {"risk_model": config})
    flags = f"--decoding {method.decoding} --decoding-config {shlex.quote(config)}"
    print(printable(f"Wrote {args.output}; serve it with {flags}"))
    if method.decoding == "cd":
        print("Add your cd_amateur to that configuration.")
    if method.needs_passage:
        print("Requests must mark their passage, or add a passage_tag to that configuration.")
    if args.risk:
        print('Then set "risk" to "report" or "decline", there or in a request\'s vllm_xargs.')


def _run_folder(output: Path) -> Path:
    return output.with_name(f"{output.stem}-run")


def _check_output(path: Path) -> None:
    """A mistyped --output must not replace someone's questions or hand-written settings."""
    if path.is_dir():
        raise UserError(f"--output names the file to write, and {path} is a folder.")
    if path.is_file() and not (_run_folder(path) / "journal.jsonl").exists():
        raise UserError(f"{path} exists and is not from eaacd tune: choose another --output.")
