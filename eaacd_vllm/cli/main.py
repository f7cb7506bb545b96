"""Entry point of the `eaacd` command: one folder of this package for each subcommand."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from importlib.metadata import version

from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.errors import UserError

COMMANDS = {
    "eval": "measure which decoding method helps a served model",
    "tune": "pick a method and its options, or fit a risk model or the checker",
    "audit": "estimate how many of a bot's logged replies are made up",
    "explain": "show plain and EAACD answers side by side",
    "study": "run one of the paper's three studies on a model",
    "endorse": "answer a question with Self-Endorsement",
}
EVAL_EXTRA = {
    "datasets",
    "lm_eval",
    "matplotlib",
    "openpyxl",
    "pyarrow",
    "python_calamine",
    "scipy",
    "sklearn",
    "tabulate",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # models write more than an ASCII locale prints
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="eaacd", description="Tools for an EAACD server.")
    parser.add_argument("--version", action="version", version=version("eaacd-vllm"))
    commands = parser.add_subparsers(dest="command", required=True)
    try:
        for name, summary in COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary)
            if name in argv[:1]:  # the others may need packages that are not installed
                module = importlib.import_module(f"eaacd_vllm.cli.{name}.command")
                module.add_arguments(command)
                command.set_defaults(run=module.run)
        args = parser.parse_args(argv)
        args.run(args)
    except UserError as error:
        parser.exit(2, f"eaacd: {printable(str(error))}\n")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in EVAL_EXTRA:
            raise
        parser.exit(
            2, f'eaacd: {error.name} is missing; run `uv pip install ".[eval]"` in the checkout.\n'
        )
    except KeyboardInterrupt:
        parser.exit(130, "eaacd: interrupted.\n")
