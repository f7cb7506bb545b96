"""`eaacd audit --mark`, in Chromium."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from eaacd_vllm.cli.audit.ledger import Ledger
from tests.cli.audit.chats import INVENTED, SHIPS, chat, chats
from tests.support.tools import tool

MARKUP = "<img src=x onerror=alert()></label><script>alert()</script>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"))


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        yield context.new_page()


@pytest.fixture
def marking(tiny_checker, tmp_path, out):
    """Starts the command on the log that `audit` has judged, so that it need not load PyTorch."""

    @contextlib.contextmanager
    def started(**variables):
        command = [Path(sys.executable).with_name("eaacd"), "audit", tmp_path / "log.jsonl"]
        command += ["--output", out.path, "--checker", tiny_checker, "--mark"]
        env = {
            k: v
            for k, v in os.environ.items()
            if k not in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
        }
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=env | variables
        ) as process:
            try:
                line = next(line for line in process.stdout if line.startswith("Mark the picks"))
                yield process, line.split()[-1]
            finally:
                process.kill()

    return started


def mark_by_key(page, count):
    for _ in range(count):
        assert not page.locator("#pick mark, #pick .citation, #flags").count()
        is_made_up = "77" in page.locator("#pick .reply").inner_text()
        with page.expect_navigation():
            page.keyboard.press("m" if is_made_up else "s")
        assert page.locator("#last .reply mark").count() == is_made_up


def test_marks_by_keyboard_outlive_a_kill(audit, marking, page, out):
    audit(chats(40), "--picks", 10)
    with marking() as (process, url):
        page.goto(url)
        expect(page.locator("#sources")).to_contain_text(SHIPS)
        mark_by_key(page, 6)
        rate = page.locator("#rate").inner_text()
        assert "by 6 marks" in rate
        process.kill()
    with marking() as (process, url):
        page.goto(url)
        assert (page.title(), page.locator("#rate").inner_text()) == ("Pick 7 of 10", rate)
        mark_by_key(page, 4)
        rate = page.locator("#rate").inner_text()
        page.keyboard.press("Enter")
        expect(page.locator("#verdict")).to_have_text(rate)
        assert process.wait(60) == 0 and rate in process.stdout.read()
    picks = [row for row in out.rows if row["to mark"]]
    assert [row["your mark"] == "made up" for row in picks] == ["77" in x["reply"] for x in picks]
    assert out.results["made_up"]["value"] == sum("77" in x["reply"] for x in picks) / 10


def test_a_click_points_at_a_sentence_and_a_mark_can_be_changed(audit, marking, page, out):
    audit([chat(f"{INVENTED} Free {MARKUP}", MARKUP, MARKUP)])
    page.set_viewport_size({"width": 360, "height": 640})
    with marking() as (process, url):
        page.goto(url)
        assert page.locator("img").count() == 0 and page.locator("script").count() == 1
        assert page.locator(".asked").inner_text() == MARKUP
        assert page.evaluate("document.body.scrollWidth <= innerWidth")
        page.get_by_role("button", name="Supported").click()
        page.get_by_role("link", name="Back").click()
        expect(page.locator("#flags .reply mark")).to_have_text(INVENTED)
        page.locator(".sentence").nth(1).click()
        page.get_by_role("button", name="Made up").click()
        page.get_by_role("button", name="Finish").click()
        # The flag is on the other sentence, so withhold mends nothing that decline would stop.
        expect(page.locator("#mended")).to_contain_text(re.compile(r"declined\s+0 of 1 marked\."))
    assert out.results["modes"]["decline"]["decline"]["made_up"]["hits"] == 1


class Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<body>Another origin")


def test_another_origin_can_neither_read_nor_mark_even_with_the_address(audit, marking, page, out):
    audit([chat(SHIPS)])
    with marking() as (process, url), ThreadingHTTPServer(("127.0.0.1", 0), Blank) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        assert page.evaluate("url => fetch(url).then(r => r.text(), () => null)", url) is None
        page.set_content(
            f'<iframe src="{url}"></iframe><form method="post" action="{url}?pick=1">'
            '<button name="mark" value="made up">Go</button></form>'
        )
        assert not any(SHIPS in frame.content() for frame in page.frames)
        with page.expect_navigation() as posted:
            page.click("button")
        assert posted.value.status == 403
        other.shutdown()

        (listening,) = (x for x in psutil.Process(process.pid).net_connections() if not x.raddr)
        assert listening.laddr.ip == "127.0.0.1"
        origin, form = url.rpartition("/")[0], {"mark": "made up"}
        with httpx.Client(trust_env=False) as http:
            assert http.get(f"{origin}/").status_code == 403
            assert http.get(url, headers={"Host": "rebound.example"}).status_code == 403
            assert http.post(f"{url}?pick=1", data=form).status_code == 403
            assert not Ledger(out.path).history
            own = {"Origin": origin}
            assert http.post(f"{url}?pick=2", data=form, headers=own).status_code == 400
            (ledger := out.path / "marks.jsonl").rename(aside := out.path / "aside")
            ledger.mkdir()  # so that it cannot be written
            failed = http.post(f"{url}?pick=1", data=form, headers=own)
            assert "Not saved. Cannot write" in failed.text and "0 marked" in failed.text
            ledger.rmdir()
            aside.rename(ledger)
            assert http.post(f"{url}?pick=1", data=form, headers=own).status_code == 303
    assert len(Ledger(out.path).history) == 1


def test_the_browser_gets_the_secret_in_a_private_file_and_ctrl_c_ends(
    audit, marking, out, tmp_path
):
    audit([chat(SHIPS)])
    os.mkfifo(opened := tmp_path / "opened")
    with marking(BROWSER=f"sh -c 'echo %s > {opened}'") as (process, url):
        door = Path(opened.read_text().strip().removeprefix("file://"))
        assert url in door.read_text() and door.stat().st_mode & 0o077 == 0
        assert httpx.get(url, trust_env=False).is_success
        process.send_signal(2)
        assert process.wait(60) == 0 and not door.exists()
