"""`eaacd audit`: judges a bot's logged replies, and estimates how many are made up."""

import argparse
import json
import shlex
import sys
from collections import Counter
from pathlib import Path

from eaacd_vllm.cli.audit import output
from eaacd_vllm.cli.audit.judging import NO_PASSAGE, Judged, judge_all
from eaacd_vllm.cli.audit.logs import SYNONYMS, LogReader
from eaacd_vllm.cli.audit.results import Audit, Surveyed
from eaacd_vllm.cli.audit.survey import rate
from eaacd_vllm.cli.common import flags
from eaacd_vllm.cli.common.client import Client, Origin, add_server_arguments
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.common.terminal import Warnings, printable
from eaacd_vllm.cli.tables import sheet
from eaacd_vllm.errors import UserError
from eaacd_vllm.options import parse_options

_MOST_CAUSES = 8  # of replies that were not judged, in the summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, share, at_least = parser.add_argument, flags.share, flags.at_least
    add("log", type=Path, help="chats, requests with their responses, or a table of replies")
    add("--output", type=Path, required=True, metavar="DIR", help="use it again to resume")
    add_server_arguments(parser)
    add("--concurrency", type=at_least(1), default=64, help="replies in flight (default: 64)")
    add = parser.add_argument_group("the log").add_argument
    add("--passage-tag", metavar="NAME", help="passages stand between <NAME> and </NAME>")
    add(
        "--column",
        type=flags.column_of(SYNONYMS),
        nargs="+",
        action="extend",
        metavar="ROLE=HEADER",
        help=", ".join(SYNONYMS),
    )
    add("--system", metavar="TEXT|@FILE", help="the bot's system prompt, for a table's rows")
    add("--encoding", type=flags.encoding, help="such as cp1251 (default: UTF-8)")
    add = parser.add_argument_group("marks and limits").add_argument
    add("--picks", type=at_least(10), default=50, metavar="N", help="to mark (default: 50)")
    add("--seed", type=at_least(0), default=0, help="of the picks (default: 0)")
    add("--marks", type=Path, metavar="FILE", help="a copy of items.csv with your marks in it")
    add("--threshold", type=share, help="flag at this score (default: chosen by the marks)")
    add(
        "--max-false-alarms",
        type=share,
        default=0.1,
        metavar="SHARE",
        help="of sound replies, that the chosen threshold may flag (default: 10%%)",
    )
    add("--max-made-up", type=share, metavar="SHARE", help="exit with 1 if the rate is higher")


def run(args: argparse.Namespace) -> None:
    warn = Warnings()
    parse_options({"passage_tag": args.passage_tag})
    system = args.system and flags.text_or_file("--system", args.system, warn)
    marks = sheet.load_marks(args.output, args.marks, output.SPELLINGS)
    reader = LogReader(dict(args.column or ()), args.passage_tag, system, args.encoding, warn)
    log = reader.read(args.log)
    with Client(args.url, args.api_key) as client:
        if (served := client.info.observers.get("grounding")) is None:
            raise UserError(
                f"The server at {client.url} cannot judge sentences: give it a grounding_model in "
                "--decoding-config. `eaacd tune --grounding` fits one."
            )
        setup = Origin(client.info.dtype, None, client.info.fingerprint)  # without generating
        journal = Journal(args.output, setup, warn)
        everything = judge_all(client, journal, log, args.concurrency)
    judged, left_out = ([x for x in everything if bool(x.fault) == side] for side in (False, True))
    if not judged:
        raise _nothing_judged(left_out)

    surveyed = Surveyed(judged, marks, args.picks, args.seed)
    picked = [row for row in surveyed.rows if row.weight]
    if unused := len(marks.keys() - {row.judged.logged.key for row in picked}):
        warn(f"{unused} marks are for replies that were not picked, so the rate leaves them out.")
    made_up = rate(surveyed.bands, surveyed.made_up)
    by_marks = surveyed.lowest_within(args.max_false_alarms) if made_up else None
    threshold = next(x for x in (args.threshold, by_marks, served["threshold"]) if x is not None)
    config = {"grounding_model": served["file"], "grounding": "report"}
    config |= {"grounding_threshold": threshold}
    config |= {"passage_tag": args.passage_tag} if args.passage_tag else {}
    audit = Audit(
        model=client.info.model,
        log=printable(args.log.name),
        judged=len(judged),
        not_judged=_causes(left_out),
        picked=len(picked),
        marked=sum(row.mark is not None for row in picked),
        made_up=made_up,
        threshold=threshold,
        thresholds=[*map(surveyed.at, sorted(surveyed.candidates() | {threshold}))],
        serve_with=f"--decoding-config {shlex.quote(json.dumps(config))}",
        max_made_up=args.max_made_up,
        warnings=warn,
    )
    audit.rows = surveyed.rows
    output.save(audit, left_out, args.output, warn)
    _conclude(audit, args.output)


def _causes(left_out: list[Judged]) -> dict[str, int]:
    common = dict(Counter(each.fault for each in left_out).most_common(_MOST_CAUSES))
    others = len(left_out) - sum(common.values())
    return common | ({"the server refused it for another cause": others} if others else {})


def _nothing_judged(left_out: list[Judged]) -> UserError:
    first = left_out[0]
    advice = " Give --passage-tag, or --column passage=HEADER." if first.fault == NO_PASSAGE else ""
    return UserError(f"No reply could be judged. {first.logged.where}: {first.fault}.{advice}")


def _conclude(audit: Audit, folder: Path) -> None:
    print(printable(f"Wrote report.html, {sheet.NAME} and results.json in {folder}"))
    for cause, count in audit.not_judged.items():
        print(printable(f"{count:,} not judged: {cause}."))
    print(f"\n{audit.verdict}")
    if audit.marked < audit.picked:
        print(
            f"In {sheet.NAME}, where 'to mark' says yes, type 'supported' or 'made up' under "
            "'your mark'. Then run this command again."
        )
    if (caught := audit.chosen.caught) and (alarms := audit.chosen.false_alarms):
        print(
            f"That threshold catches {caught.percent}% of the made-up replies, and flags "
            f"{alarms.percent}% of the sound ones."
        )
    print(printable(f"Serve it with {audit.serve_with}"))
    if audit.max_made_up is None:
        return
    if audit.passed is None:
        raise UserError(f"--max-made-up needs the marks of {audit.picked - audit.marked} picks.")
    print(f"{'Passed' if audit.passed else 'Failed'} --max-made-up {100 * audit.max_made_up:g}%.")
    if not audit.passed:
        sys.exit(1)
