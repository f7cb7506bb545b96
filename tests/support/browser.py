"""A page as headless Chromium has it once it has loaded."""

import html
import json
import os
import re
import subprocess

import lxml.html
import pypdf

from tests.support.tools import tool


def _chromium(path, *arguments):
    command = [tool("chromium"), "--headless", "--disable-gpu", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []  # it refuses root otherwise
    command += [f"--user-data-dir={path.parent}/profile", *arguments]
    return subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()


def dump_dom(path, fragment=""):
    return lxml.html.fromstring(_chromium(path, "--dump-dom", path.as_uri() + fragment))


def measured(page, folder, script, width, height):
    """What the body of a JavaScript function returns in the page, on a screen of this size.

    A frame sets the size, since Chromium's windows are never as narrow as a phone. The page's own
    policy would forbid the script, so this copy lacks it.
    """
    probe = f"<script>parent.document.title = JSON.stringify((() => {{ {script} }})())</script>"
    inner = html.escape(re.sub("<meta http-equiv[^>]*>", "", page) + probe)
    frame = f'<iframe width={width} height={height} srcdoc="{inner}"></iframe>'
    (path := folder / "frame.html").write_text(f"<meta charset=utf-8>{frame}", encoding="utf-8")
    return json.loads(dump_dom(path).findtext(".//title"))


def printed(path):
    """The text of each sheet of paper."""
    pdf = path.with_suffix(".pdf")
    _chromium(path, "--no-pdf-header-footer", f"--print-to-pdf={pdf}", path.as_uri())
    return [" ".join(sheet.extract_text().split()) for sheet in pypdf.PdfReader(pdf).pages]
