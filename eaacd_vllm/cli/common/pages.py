"""Fills the templates of the commands' pages. Each page is one file that loads nothing else."""

import base64
import hashlib
import json
import operator
import re
from typing import Any

import jinja2

_UNSEEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """With control characters spelled out. Other spaces and joiners are part of the text."""
    return _UNSEEN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("eaacd_vllm.cli", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: visible(value) if type(value) is str else value,
)
_TEMPLATES.filters["json"] = lambda value: json.dumps(value, ensure_ascii=False)
_TEMPLATES.tests["has"] = operator.contains


def render(template: str, script: str | None = None, **values: Any) -> str:
    """Both names are relative to `cli/`. A page that extends `common/frame.html` runs its `script`
    and no other, as a second defence behind the escaping."""
    if script:
        code = values["script"] = _TEMPLATES.get_template(script).render()
        values["script_hash"] = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    return _TEMPLATES.get_template(template).render(values)
