"""A list that Python, NumPy or a JSON writer has printed into one cell."""

import ast
import json
import re
from typing import Any

_LITERAL = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# NumPy puts no commas between strings, so Python would read them as one.
_WITHOUT_COMMAS = re.compile(rf"\[\s*+(?:(?:{_LITERAL})\s++(?:\.\.\.\s++)?)++(?:{_LITERAL})\s*+\]")
_ENTRY = re.compile(rf"{_LITERAL}|\.\.\.")
_SQUAD = re.compile(rf"\{{.*?['\"]text['\"]: (?:array\()?(\[(?:{_LITERAL}|[\s,])*+\]).*\}}", re.S)


def written_list(text: str) -> list[Any] | None:
    """None if the text is no such list. One that NumPy has shortened holds an `Ellipsis`."""
    if not text.startswith(("[", "{")):
        return None
    if answers := _SQUAD.fullmatch(text):
        text = answers[1]
    if not (text.startswith("[") and text.endswith("]")):
        return None
    if _WITHOUT_COMMAS.fullmatch(text):
        text = f"[{','.join(_ENTRY.findall(text))}]"
    for load in (json.loads, ast.literal_eval):
        try:
            return list(load(text))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
