"""A prompt with columns in braces."""

import re
from collections.abc import Mapping
from functools import lru_cache

# It opens with a letter or a digit, so that an example of JSON in a prompt is no placeholder.
_PLACEHOLDER = re.compile(r"\{(\w[^{}\n\"]*)\}")


@lru_cache(maxsize=4096)  # every row of a JSON file repeats its keys
def column_name(header: str) -> str:
    """The same for "Correct Answer:", "correct-answer" and "correctAnswer"."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|\d)", "_", header).casefold()
    return re.sub(r"[\W_]+", "_", words).strip("_")


def placeholders(template: str) -> dict[str, str]:
    """Each as it is written, by the column that it names."""
    return {column_name(match[1]): match[0] for match in _PLACEHOLDER.finditer(template)}


def fill(template: str, values: Mapping[str, str]) -> str:
    """In one pass, so that braces in a value stay text."""
    return _PLACEHOLDER.sub(lambda match: values.get(column_name(match[1]), match[0]), template)
