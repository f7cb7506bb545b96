"""Writes an audit's files, and prints its result."""

import json
import re
import shlex
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime

from eaacd_vllm.cli.audit import views
from eaacd_vllm.cli.audit.judging import Judge
from eaacd_vllm.cli.audit.logs import Log
from eaacd_vllm.cli.audit.results import Audit, Surveyed
from eaacd_vllm.cli.audit.sheets import Sheets
from eaacd_vllm.cli.common import files, pages
from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.cli.common.terminal import Warnings, printable
from eaacd_vllm.errors import UserError

PAGE_VERSION = 1
MOST_LISTED = 300  # on the page, of the worst replies and of the picks; the sheet has them all
_MOST_CAUSES = 8  # of replies that were not judged
_SHOWN_FLAGS = (  # with which the report's command repeats this audit; never the key
    *("output", "passage_tag", "grounding_roles", "system", "encoding", "checker", "url"),
    *("threshold", "max_made_up"),
)


@dataclass
class Report:
    args: Namespace
    judge: Judge
    config: Json  # with which a server would judge as this audit did
    log: Log
    no_source: int
    surveyed: Surveyed
    sheets: Sheets
    warn: Warnings
    audit: Audit = field(init=False)

    def save(self) -> str:
        """Returns the page."""
        surveyed, folder = self.surveyed, self.args.output
        surveyed.ledger.read()
        self.sheets.read()  # it may have been saved while the command ran
        audit = self.audit = self._audit()
        # A person who sees a flag tends to agree with it, and the rate rests on the marks.
        blind = set() if self.args.show_flags else surveyed.unmarked
        picks = dict.fromkeys(surveyed.queue[:MOST_LISTED])
        ranked = (at for at in surveyed.worst_first if at not in blind)
        listed = [at for n, at in enumerate(ranked) if n < MOST_LISTED or at in picks]
        page = pages.render(
            "audit/report.html",
            audit=audit,
            surveyed=surveyed,
            listed=listed + [at for at in picks if at in blind],
            blind=blind,
            views=views,
            page_version=PAGE_VERSION,
        )
        self.sheets.write(surveyed, audit.threshold, blind)
        files.write(folder / "results.json", audit.model_dump_json(indent=1))
        files.write(folder / "report.html", page)
        return page

    def conclude(self) -> None:
        audit = self.audit
        lines = [f"Wrote report.html, items.csv and results.json in {self.args.output}"]
        lines += [
            f"{count:,} not judged, but in the rate: {cause}."
            for cause, count in audit.not_judged.items()
        ]
        withhold, decline = audit.modes["withhold"], audit.modes["decline"]
        lines += [
            f"\n{audit.verdict}",
            f"At the threshold {audit.threshold} ({audit.chosen_by}), withhold would have "
            f"shortened {withhold['shorten'].replies:,} of the replies and declined "
            f"{withhold['decline'].replies:,}; decline would have declined "
            f"{decline['decline'].replies:,}.",
        ]
        if caught := audit.chosen.caught:
            mended = audit.share_mended
            lines += [f"Of the made-up replies, decline stops {caught}; withhold mends {mended}."]
        if alarms := audit.chosen.false_alarms:
            lines += [f"Of the sound replies, either mode changes {alarms}."]
        if audit.marked < audit.picked:
            lines += [
                "To mark the picks, run this command again with --mark. Or type 'supported' or "
                "'made up' under 'your mark' in items.csv, where 'to mark' says yes, and run it "
                "again."
            ]
        if audit.serve_with:
            lines += [f"Serve it with {audit.serve_with}"]
        print(printable("\n".join(lines)))
        if audit.max_made_up is not None:
            self._gate(audit.max_made_up)

    def _gate(self, limit: float) -> None:
        audit, surveyed, flag = self.audit, self.surveyed, f"--max-made-up {100 * limit:g}%"
        if audit.passed is not None:
            print(f"{'Passed' if audit.passed else 'Failed'} {flag}.")
            if not audit.passed:
                sys.exit(1)
            return
        needed = surveyed.sample.picks_to_decide(surveyed.made_up, limit)
        left = audit.picked - audit.marked
        advice = f"Mark the other {left} picks." if audit.marked else f"Mark the {left} picks."
        if needed > audit.picked:
            advice = (
                f"About {needed:,} marks in all could decide it"
                f"{'' if audit.marked else ', if none is made up'}: add --picks {needed} --mark."
            )
        raise UserError(f"{audit.marked} marks cannot decide {flag}. {advice}")

    def _audit(self) -> Audit:
        args, surveyed, default = self.args, self.surveyed, self.judge.threshold
        picked = {surveyed.keys[at] for at in surveyed.queue}
        marked, present = surveyed.ledger.history.keys(), set(surveyed.keys)
        for count, which in (
            (len(marked & present - picked), "were not picked"),
            (len(marked - present), "are not in this log"),
        ):
            if count:
                self.warn(
                    f"{count:,} marks are of replies that {which}: kept, but not in the rate."
                )
        threshold, chosen_by = args.threshold, "from --threshold"
        if threshold is None:
            better = surveyed.better_than(default, args.max_false_alarms)
            threshold, chosen_by = (
                (better, "from the marks") if better else (default, "the default")
            )
        rate, limit = surveyed.sample.rate(surveyed.made_up), args.max_made_up
        config = {"grounding": "report", "grounding_threshold": threshold} | self.config
        flags = "--decoding", "plain", "--decoding-config", json.dumps(config)
        is_backed = rate is not None or args.threshold is not None
        faults = Counter(each.fault for each in surveyed.judged if each.fault)
        causes = dict(faults.most_common(_MOST_CAUSES))
        if others := faults.total() - sum(causes.values()):
            causes["other causes, which items.csv gives"] = others
        return Audit(
            model=self.judge.model,
            log=printable(", ".join(path.name for path in args.log)),
            date=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            command=printable(_command(args)),
            options=self.config,
            judged=int(surveyed.is_judged.sum()),
            not_judged=causes,
            no_source=self.no_source,
            no_reply=len(self.log.silent),
            picked=len(surveyed.queue),
            marked=surveyed.marked,
            made_up=rate,
            verdict=surveyed.verdict(),
            threshold=threshold,
            chosen_by=chosen_by,
            thresholds=surveyed.thresholds(default, threshold),
            modes=surveyed.modes(threshold),
            mended=surveyed.mended(threshold),
            serve_with=shlex.join(flags) if is_backed else "",
            max_made_up=args.max_made_up,
            passed=None if limit is None else surveyed.sample.is_within(surveyed.made_up, limit),
            warnings=self.warn,
        )


def _command(args: Namespace) -> str:
    words = ["eaacd", "audit", *map(str, args.log)]
    for name in _SHOWN_FLAGS:
        if (value := getattr(args, name)) is not None:
            shown = re.sub("[^/]*@", "", value) if name == "url" else str(value)  # nor a password
            words += [f"--{name.replace('_', '-')}", shown]
    words += [word for pair in args.column or () for word in ("--column", "=".join(pair))]
    return shlex.join(words)
