"""Reads the code that a page of the manual shows."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
DEFAULT_URL = "http://127.0.0.1:8000"


def blocks(page):
    """Each fenced block's language and text."""
    tokens = MarkdownIt().parse((ROOT / page).read_text(encoding="utf-8"))
    return [(token.info, token.content) for token in tokens if token.type == "fence"]


def shell_blocks(page):
    return [text for language, text in blocks(page) if language == "bash"]
