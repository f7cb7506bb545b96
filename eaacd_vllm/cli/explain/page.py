"""The comparison as one HTML file that loads nothing else."""

from eaacd_vllm.cli.common import pages
from eaacd_vllm.cli.explain import comparison as facts

PAGE_VERSION = 1


def render(comparison: facts.Comparison) -> str:
    steps = [
        step | {key: pages.visible(step[key]) for key in ("token", "plain_token")}
        for step in comparison.contrasted["trace"]
    ]
    data = {"version": PAGE_VERSION, "trace": steps}
    return pages.render(
        "explain/page.html", "explain/page.js", comparison=comparison, facts=facts, data=data
    )
