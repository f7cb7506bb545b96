"""The command-line options that `eaacd eval` and `eaacd tune` share."""

import argparse
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from eaacd_vllm.cli.common.client import add_server_arguments
from eaacd_vllm.cli.common.flags import add_table_arguments, at_least, share
from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.cli.eval.data.tasks import TASKS, Task
from eaacd_vllm.cli.tables.columns import SYNONYMS
from eaacd_vllm.cli.tables.template import placeholders
from eaacd_vllm.errors import UserError
from eaacd_vllm.options import METHOD_NAMES

METHODS_HELP = f"{', '.join(METHOD_NAMES)} or endorse; options as in eaacd:beta=2"


def _temperature(text: str) -> float:
    with suppress(ValueError):
        if float(text) == 0 or 0.01 <= float(text) <= 2:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not 0 or a number from 0.01 to 2")


def _unescaped(text: str) -> str:
    return text.replace(r"\n", "\n")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    add = parser.add_argument
    add("--data", type=Path, help="a file, or a folder of tasks' files (default: download)")
    add("--limit", type=at_least(1), metavar="N", help="use a random sample of N items")
    add("--seed", type=at_least(0), default=0, help="of items and of answers (default: 0)")
    add("--concurrency", type=at_least(1), default=64, help="items in flight (default: 64)")


def add_question_arguments(parser: argparse.ArgumentParser, scope: str = "") -> None:
    """`scope` ends the title of each group."""
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add = parser.add_argument_group(f"your own file of questions{scope}").add_argument
    add_table_arguments(add, SYNONYMS)
    add("--answer-separator", type=_unescaped, metavar="TEXT", help="in a cell (default: |)")
    add = parser.add_argument_group(f"prompts{scope}", "Each task has its defaults.").add_argument
    add("--temperature", type=_temperature, default=0.0, help="of answers (default: 0, greedy)")
    add("--samples", type=at_least(1), default=1, metavar="N", help="answers to each question")
    add("--shots", type=at_least(0), help="solved examples before each question")
    add("--template", help=r"any column goes in braces, as in '{passage}\nQ: {question}\nA:'")
    add("--system", metavar="TEXT|@FILE", help="a system prompt; implies --chat")
    add("--chat", action="store_true", help="send the prompt through the chat template")
    add("--max-context", type=at_least(2), metavar="N", help="keep a prompt's last N tokens")
    add("--max-tokens", type=at_least(1), metavar="N", help="the longest answer to generate")
    add(
        "--stop", type=_unescaped, metavar="TEXT", help=r"ends an answer: '\n'; '' for none", **many
    )
    add = parser.add_argument_group(f"grading{scope}").add_argument
    add("--unanswerable", action="store_true", help="a row with no answer should be declined")
    add("--decline", metavar="PHRASE", help="also counts as declining", **many)
    add("--grader", choices=["entailment", "match"], help="default: entailment for your own file")
    add("--judge", metavar="URL", help="an OpenAI-compatible API, to grade in place of those")
    add("--judge-model", metavar="NAME", help="needed if that API has several")
    add("--judge-api-key", metavar="KEY", help="default: $EAACD_JUDGE_API_KEY")
    add("--marks", type=Path, metavar="FILE", help="a copy of items.csv with your marks in it")
    add("--fail-under", type=share, metavar="SHARE", help="exit with 1 if fewer are correct")
    add("--max-made-up", type=share, metavar="SHARE", help="exit with 1 if more are made up")


def is_chat(args: argparse.Namespace) -> bool:
    return args.chat or args.system is not None


def configured_task(name: str, args: argparse.Namespace) -> Task:
    if name not in TASKS:
        raise UserError(
            f"Unknown task {name!r}: choose from {', '.join(TASKS)}. "
            "For questions of your own, give only --data FILE."
        )
    task = TASKS[name]
    if name == "custom":
        if is_chat(args):
            with_passage = "Passage: {passage}\nQuestion: {question}"
            task = replace(task, template="{question}", passage_template=with_passage)
        if args.system is not None:  # a bot's whole reply, not its first line
            task = replace(task, stop=(), max_tokens=256)
    elif args.column or args.answer_separator:
        raise UserError(f"--column and --answer-separator are for a file of your own, not {name}.")
    if args.template is not None:
        task = replace(task, template=_unescaped(args.template), passage_template=None)
        if not placeholders(task.template):
            raise UserError("--template must contain {question}.")
    if is_chat(args) and args.max_context:
        raise UserError(
            "--max-context would cut into the chat template: drop it, or --chat and --system."
        )
    if args.answer_separator == "":
        raise UserError("--answer-separator is empty; a ; or | needs quotes in a shell.")
    if args.samples > 1 and not args.temperature:
        raise UserError("--samples needs a --temperature above 0, or every answer is the same.")
    if not args.judge and (args.judge_model or args.judge_api_key):
        raise UserError("--judge-model and --judge-api-key go with --judge.")
    if args.judge and (args.decline or args.grader):
        raise UserError("--judge grades by itself, so --decline and --grader do not go with it.")
    unanswerable = task.unanswerable or args.unanswerable
    if not unanswerable and (args.decline or args.max_made_up is not None):
        raise UserError(f"--decline and --max-made-up need --unanswerable, for {name}.")
    return replace(
        task,
        shots=task.shots if args.shots is None else args.shots,
        max_tokens=args.max_tokens or task.max_tokens,
        stop=task.stop if args.stop is None else tuple(filter(None, args.stop)),
        unanswerable=unanswerable,
        declines=tuple(args.decline or ()),
        columns=dict(args.column or ()),
        answer_separator=args.answer_separator,
        encoding=args.encoding,
    )


def settings(args: argparse.Namespace) -> dict[str, object]:
    """What a result depends on, to store with it. Never the URL or the key."""
    names = (
        *("limit", "seed", "shots", "template", "max_context", "max_tokens", "concurrency"),
        *("stop", "answer_separator", "encoding", "unanswerable", "decline"),
        *("temperature", "samples"),
    )
    return {name: getattr(args, name) for name in names} | {
        "chat": is_chat(args),
        "column": dict(args.column or ()),
        "data": args.data and printable(args.data.name),
    }
