"""Fills the templates of the reports, which load nothing else and run no script."""

import json
import operator
from typing import Any

import jinja2

from eaacd_vllm.cli.eval.report import sheet

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("eaacd_vllm.cli", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: sheet.visible(value) if type(value) is str else value,
)
_TEMPLATES.filters |= {
    "expected": sheet.expected,
    "first_word": lambda label: label.partition(":")[0],
    "json": lambda value: json.dumps(value, ensure_ascii=False),
}
_TEMPLATES.tests["has"] = operator.contains


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
