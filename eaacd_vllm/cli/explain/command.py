"""`eaacd explain`: a plain and a contrasted answer, side by side."""

import argparse
import json
import sys
from pathlib import Path

from rich.console import Console

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.client import Client, Json, add_server_arguments
from eaacd_vllm.cli.common.flags import at_least, read_prompt, text_or_file
from eaacd_vllm.cli.explain import page, terminal
from eaacd_vllm.cli.explain.comparison import compare
from eaacd_vllm.errors import UserError
from eaacd_vllm.options import METHOD_NAMES, parse_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", help="the text to continue, or - to read it from standard input")
    add_server_arguments(parser)
    add("--chat", action="store_true", help="send the prompt as a user's message")
    add("--max-tokens", type=at_least(1), default=64, help="default: %(default)s")
    method = "what to set beside plain decoding (default: eaacd, or cad with --passage)"
    add("--method", choices=[name for name in METHOD_NAMES if name != "plain"], help=method)
    passage = "retrieved text to mark; put before the prompt unless it is in it. May be repeated"
    add("--passage", action="append", metavar="TEXT|@FILE", help=passage)
    add("--options", default="{}", metavar="JSON", help="for the method: '{\"eaacd_beta\": 2}'")
    html = "also write a page where each token shows why it was chosen (default: %(const)s)"
    add("--html", type=Path, nargs="?", const=Path("explain.html"), metavar="FILE", help=html)


def run(args: argparse.Namespace) -> None:
    options = _options(args.options)
    if args.html and (args.html.is_dir() or not args.html.parent.is_dir()):
        raise UserError(f"--html must name a file in a folder that exists, not {args.html}.")
    prompt = read_prompt(args.prompt)

    method = args.method or ("cad" if args.passage else "eaacd")
    if args.passage:
        passages = [text_or_file("--passage", given) for given in args.passage]
        prompt = "\n\n".join([*(text for text in passages if text not in prompt), prompt])
        options["passage"] = passages

    with Client(args.url, args.api_key) as client, Console(stderr=True).status("Generating"):
        comparison = compare(
            client,
            prompt,
            chat=args.chat,
            method=method,
            options=options,
            max_tokens=args.max_tokens,
        )
    terminal.show(comparison, Console())
    if args.html:
        files.write(args.html, page.render(comparison))
        print(f"Wrote {args.html}", file=sys.stderr)


def _options(text: str) -> Json:
    try:
        options = json.loads(text)
    except ValueError as error:
        raise UserError(f"--options must be a JSON object: {error}.") from None
    if not isinstance(options, dict):
        raise UserError("--options must be a JSON object.")
    if "decoding" in options:
        raise UserError("Choose the method with --method, not in --options.")
    parse_options(options)  # the server would ignore a key that it does not know as ours
    return options
