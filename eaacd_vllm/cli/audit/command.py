"""`eaacd audit`: judges a bot's logged replies, and estimates how many are made up."""

import argparse
from contextlib import nullcontext
from pathlib import Path

from eaacd_vllm.cli.audit import preview
from eaacd_vllm.cli.audit.judging import LocalJudge, ServerJudge, judge_all, requests_for
from eaacd_vllm.cli.audit.ledger import DEFAULT_PICKS, Ledger
from eaacd_vllm.cli.audit.logs import SYNONYMS, LogReader
from eaacd_vllm.cli.audit.report import Report
from eaacd_vllm.cli.audit.results import Surveyed
from eaacd_vllm.cli.audit.sheets import Sheets
from eaacd_vllm.cli.common import flags
from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.common.terminal import Warnings
from eaacd_vllm.errors import UserError
from eaacd_vllm.options import parse_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, share, at_least = parser.add_argument, flags.share, flags.at_least
    add("log", type=Path, nargs="+", help="chats, requests with responses, or a table of replies")
    add("--output", type=Path, required=True, metavar="DIR", help="use it again to resume")
    add("--mark", action="store_true", help="mark the picked replies in a browser")
    add = parser.add_argument_group("the log").add_argument
    add("--passage-tag", metavar="NAME", help="passages stand between <NAME> and </NAME>")
    roles = "whose messages are sources (default: system,developer,tool)"
    add("--grounding-roles", metavar="ROLES", help=roles)
    flags.add_table_arguments(add, SYNONYMS)
    add("--system", metavar="TEXT|@FILE", help="the bot's system prompt, where the log lacks it")
    add = parser.add_argument_group("marks and limits").add_argument
    picks = f"replies to mark (default: as in the last run, or {DEFAULT_PICKS})"
    add("--picks", type=at_least(10), metavar="N", help=picks)
    add("--seed", type=at_least(0), default=0, help="for replies new to --output (default: 0)")
    add("--marks", type=Path, metavar="FILE", help="a copy of items.csv with your marks in it")
    add("--show-flags", action="store_true", help="of unmarked picks too, which may sway a marker")
    add("--threshold", type=share, help="flag at this score (default: the checker's, or a better)")
    alarms = "of sound replies, that a threshold from the marks may flag (default: 10%%)"
    add("--max-false-alarms", type=share, default=0.1, metavar="SHARE", help=alarms)
    gate = "exit with 1 if the rate is higher, and with 2 if the marks cannot tell"
    add("--max-made-up", type=share, metavar="SHARE", help=gate)
    add = parser.add_argument_group("the checker").add_argument
    add("--checker", type=Path, metavar="FILE", help="from `eaacd tune --checker` (default: ours)")
    add("--url", help="use this server's checker, and load none")
    add("--api-key", help="of that server (default: $VLLM_API_KEY)")
    add("--concurrency", type=at_least(1), default=16, help="replies sent at once (default: 16)")


def run(args: argparse.Namespace) -> None:
    warn = Warnings()
    options = {"passage_tag": args.passage_tag, "grounding_roles": args.grounding_roles}
    options = {key: value for key, value in options.items() if value is not None}
    parse_options(options)
    if args.url and args.checker:
        raise UserError("--url uses the server's checker: leave out --checker, or --url.")
    system = args.system and flags.text_or_file("--system", args.system)
    log = LogReader(dict(args.column or ()), system, args.encoding, warn).read(args.log)
    with Client(args.url, args.api_key) if args.url else nullcontext() as client:
        judge = ServerJudge(client, args.concurrency) if client else LocalJudge(args.checker)
        requests = requests_for(log.replies, judge.config, options)
        no_source = preview.show(log, requests, warn)
        sheets = Sheets(Ledger(args.output), log.replies, warn)
        sheets.read(args.marks)
        judged = judge_all(judge, Journal(args.output, judge.origin, warn), requests)
    if all(each.fault for each in judged):
        raise UserError(f"No reply could be judged. {judged[0].logged.where}: {judged[0].fault}.")

    sheets.ledger.read()  # another command may have added marks meanwhile
    surveyed = Surveyed(judged, sheets.ledger, args.picks, args.seed)
    report = Report(args, judge, judge.config | options, log, no_source, surveyed, sheets, warn)
    report.save()
    if args.mark:
        from eaacd_vllm.cli.audit.marking import MarkingPage  # a web server is slow to import

        page = MarkingPage(surveyed, report.audit.threshold, report.save)
        print(f"Mark the picks at {page.url}\nEach mark is saved at once. Ctrl-C ends.", flush=True)
        page.serve(args.output)
        report.save()
    report.conclude()
