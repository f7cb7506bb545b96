"""The comparison as one HTML file that loads nothing else."""

import base64
import hashlib
from importlib.resources import files

import jinja2

from eaacd_vllm.cli.common.client import printable
from eaacd_vllm.cli.explain.comparison import SHADES, Comparison, footnote, is_changed, shade

PAGE_VERSION = 1


def render(comparison: Comparison) -> str:
    def asset(name: str) -> str:
        return (files("eaacd_vllm.cli.explain") / name).read_text(encoding="utf-8")

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"printable": printable, "footnote": footnote, "shade": shade}
    environment.tests["changed"] = is_changed
    script = asset("page.js")
    steps = [
        step | {key: printable(step[key]) for key in ("token", "plain_token")}
        for step in comparison.contrasted["trace"]
    ]
    return environment.from_string(asset("page.html")).render(
        comparison=comparison,
        data={"version": PAGE_VERSION, "trace": steps},
        passage=comparison.passage,
        shades=SHADES,
        style=asset("page.css"),
        script=script,
        # A second line of defence behind the escaping: the browser runs this script and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
