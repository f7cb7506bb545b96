"""The command-line options that `eaacd eval` and `eaacd tune` share. Light to import."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from eaacd_vllm.client import add_server_arguments
from eaacd_vllm.errors import UserError
from eaacd_vllm.evaluation.data.tasks import TASKS, Task
from eaacd_vllm.options import METHOD_NAMES

METHODS_HELP = f"{', '.join(METHOD_NAMES)} or endorse; options as in eaacd:beta=2"


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {minimum} up")
        return int(text)

    return whole_number


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    add = parser.add_argument
    add("--data", type=Path, help="a file, or a folder of tasks' files (default: download)")
    add("--limit", type=at_least(1), metavar="N", help="use a random sample of N items")
    add("--seed", type=at_least(0), default=0, help="of the sample (default: 0)")
    add("--concurrency", type=at_least(1), default=64, help="items in flight (default: 64)")
    add = parser.add_argument_group("prompts (each task has its own defaults)").add_argument
    add("--shots", type=at_least(0), help="solved examples before each question")
    add("--template", help=r"a prompt around {question}, such as 'Q: {question}\nA:'")
    add("--chat", action="store_true", help="send the prompt through the chat template")
    add("--max-context", type=at_least(2), metavar="N", help="keep a prompt's last N tokens")
    add("--max-tokens", type=at_least(1), metavar="N", help="the longest answer to generate")


def configured_task(name: str, args: argparse.Namespace) -> Task:
    if name not in TASKS:
        raise UserError(
            f"Unknown task {name!r}: choose from {', '.join(TASKS)}. "
            "For questions of your own, give only --data FILE."
        )
    task = TASKS[name]
    if args.chat and name == "custom":
        task = replace(task, template="{question}")
    if args.template is not None:
        if "{question}" not in args.template:
            raise UserError("--template must contain {question}.")
        task = replace(task, template=args.template.replace(r"\n", "\n"))
    if args.chat and args.max_context:
        raise UserError("--max-context would cut into the chat template: drop it or --chat.")
    shots = task.shots if args.shots is None else args.shots
    return replace(task, shots=shots, max_tokens=args.max_tokens or task.max_tokens)


def settings(args: argparse.Namespace) -> dict[str, object]:
    """What a result depends on, to store with it. Never the URL or the key."""
    names = ("limit", "seed", "shots", "template", "chat", "max_context", "max_tokens")
    return {name: getattr(args, name) for name in (*names, "concurrency")}
