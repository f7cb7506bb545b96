"""Every link in a Markdown file leads to a file, and to a heading that exists."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
FOLDERS = ("benchmarks", "deploy", "docs", "eaacd_vllm", "examples", "kernels", "tests")


def files(*suffixes):
    paths = [*ROOT.iterdir(), *(path for name in FOLDERS for path in (ROOT / name).rglob("*"))]
    return sorted(path for path in paths if path.is_file() and path.suffix in suffixes)


def parsed(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    inline = (child for token in parsed(page) for child in token.children or ())
    targets = (each.attrGet("href") or each.attrGet("src") for each in inline)
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    tokens = parsed(page)
    titles = (tokens[at + 1].content for at, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def is_dead(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


@pytest.mark.parametrize("page", files(".md"), ids=lambda page: str(page.relative_to(ROOT)))
def test_no_link_is_dead(page):
    assert [link for link in links(page) if is_dead(page, link)] == []


def test_a_dead_link_is_seen(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `top`\n\n|a|\n|-|\n|[ok](#the-top) [no](#end) ![no](gone.png)|\n")
    assert [link for link in links(page) if is_dead(page, link)] == ["#end", "gone.png"]


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")} <= listed


def test_pages_that_the_code_names_exist():
    sources = files("", ".py", ".sh", ".yaml", ".toml", ".html")
    texts = (path.read_text(encoding="utf-8", errors="replace") for path in sources)
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", text)}
    assert named and [name for name in named if is_dead(ROOT / "README.md", name)] == []


def test_modules_that_the_manual_names_exist():
    """A page may give only the end of a path."""
    modules = [path.as_posix() for path in files(".py")]
    text = "".join(page.read_text(encoding="utf-8") for page in files(".md"))
    named = set(re.findall(r"`([\w/]+\.py)`", text)) - {"_cpu_ops.py"}  # that one is vLLM's
    missing = [name for name in named if not any(each.endswith(f"/{name}") for each in modules)]
    assert named and missing == []
