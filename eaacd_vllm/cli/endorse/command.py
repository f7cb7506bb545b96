"""`eaacd endorse`: answer a question with Self-Endorsement."""

import argparse
import json
import sys
from dataclasses import asdict
from multiprocessing.pool import ThreadPool

from eaacd_vllm.cli.common.client import Client, add_server_arguments
from eaacd_vllm.cli.common.flags import at_least, read_prompt
from eaacd_vllm.cli.common.prompts import Prompts
from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.cli.endorse.endorsement import EndorseOptions, Endorser, parse_endorse_options

_CONCURRENCY = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", help="the question, or - to read it from standard input")
    add_server_arguments(parser)
    add("--chat", action="store_true", help="send the prompt through the chat template")
    add("--max-tokens", type=at_least(1), default=128, help="of an answer (default: 128)")
    add("--json", action="store_true", help="print every sample, fact and score as JSON")
    for name, field in EndorseOptions.model_fields.items():
        add(f"--{name}", default=field.default, help=f"{field.description} (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    options = parse_endorse_options(
        {name: vars(args)[name] for name in EndorseOptions.model_fields}
    )
    prompt = read_prompt(args.prompt)
    with Client(args.url, args.api_key) as client, ThreadPool(_CONCURRENCY) as pool:
        endorser = Endorser(Prompts(client, args.chat), options, args.max_tokens, map=pool.map)
        answer, candidates = endorser.answer(prompt, prompt)

    if args.json:
        samples = [asdict(candidate) | {"support": candidate.support} for candidate in candidates]
        print(json.dumps({"version": 1, "answer": answer, "samples": samples}, indent=2))
        return
    # The working goes to standard error, so that a pipe gets the answer alone.
    for number, candidate in enumerate(candidates, 1):
        print(f"Sample {number}, support {candidate.support:.2f}", file=sys.stderr)
        for fact in candidate.facts:
            mark = "+" if fact.support >= options.threshold else "-"
            print(f"  {mark} {fact.support:.2f}  {printable(fact.text)}", file=sys.stderr)
    print(printable(answer))
