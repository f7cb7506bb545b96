"""Serves the page on which a person marks the picks, to that person alone.

Any program or web page on this machine can reach 127.0.0.1. So the address holds a secret, and a
request must name this host and come from this origin.
"""

import os
import secrets
import socket
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast
from urllib.parse import parse_qs

import uvicorn
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from eaacd_vllm.cli.audit import views
from eaacd_vllm.cli.audit.ledger import Mark, Verdict
from eaacd_vllm.cli.audit.results import Surveyed
from eaacd_vllm.cli.common import files, pages
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.sentences import split

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'; form-action 'self'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class MarkingPage:
    """An ASGI app. `finish` writes the report, and returns its page."""

    def __init__(self, surveyed: Surveyed, threshold: float, finish: Callable[[], str]) -> None:
        self._surveyed, self._threshold, self._finish = surveyed, threshold, finish
        # A chat that the log holds twice is marked once.
        self._picks = [*{surveyed.keys[at]: surveyed.judged[at] for at in surveyed.queue}.values()]
        self._socket = socket.create_server(("127.0.0.1", 0))
        port = self._socket.getsockname()[1]
        self._hosts = f"127.0.0.1:{port}", f"localhost:{port}"
        self._path = secrets.token_urlsafe()
        self.url = f"http://{self._hosts[0]}/{self._path}"
        config = uvicorn.Config(self, log_level="error", lifespan="off", ws="none")
        self._server = uvicorn.Server(config)

    def serve(self, folder: Path) -> None:
        """Until the person finishes, or presses Ctrl-C."""
        # Other users can read a browser's command line, so it gets a private file that redirects.
        door = folder.resolve() / f".mark-{os.getpid()}.html"
        if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
            with files.writing(door):
                door.unlink(missing_ok=True)
                door.touch(0o600)
                door.write_text(f'<meta http-equiv="refresh" content="0; url={self.url}">')
            threading.Thread(target=webbrowser.open, args=[door.as_uri()], daemon=True).start()
        with suppress(KeyboardInterrupt), self._socket:
            self._server.run([self._socket])
        door.unlink(missing_ok=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._respond(Request(scope, receive))
        response.headers.update(_HEADERS)
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        host, is_post = request.headers.get("host"), request.method == "POST"
        origin = request.headers.get("origin", None if is_post else f"http://{host}")
        has_secret = secrets.compare_digest(request.scope["raw_path"], f"/{self._path}".encode())
        if not (has_secret and host in self._hosts and origin == f"http://{host}"):
            return PlainTextResponse("Open the address that `eaacd audit --mark` printed.", 403)
        places = {str(place + 1): place for place in range(len(self._picks))}
        place, last = (places.get(request.query_params.get(name, "")) for name in ("pick", "last"))
        if not is_post:
            return HTMLResponse(self._page(self._next(last) if place is None else place, last))
        form = parse_qs((await request.body()).decode(errors="replace"))
        try:
            if "finish" in form:
                report = self._finish()
                self._server.should_exit = True
                return HTMLResponse(report)
            if place is None or form.get("mark") not in (["supported"], ["made up"]):
                return PlainTextResponse("That is no mark of a pick.", 400)
            self._mark(place, cast(Verdict, form["mark"][0]), form.get("sentence", []))
        except UserError as error:
            what = "The report was not written." if "finish" in form else "Not saved."
            return HTMLResponse(self._page(place, None, f"{what} {error}"), 507)
        return RedirectResponse(f"?last={place + 1}", 303)

    def _mark(self, place: int, mark: Verdict, chosen: list[str]) -> None:
        logged = self._picks[place].logged
        sentences = enumerate(split(logged.reply) if mark == "made up" else [], 1)
        spans = [(each.start, each.end) for number, each in sentences if str(number) in chosen]
        self._surveyed.ledger.add(Mark(key=logged.key, mark=mark, by="page", spans=spans))

    def _next(self, last: int | None) -> int | None:
        """The first unmarked pick after that one, or None if all are marked."""
        start, count = 0 if last is None else last + 1, len(self._picks)
        places = (place % count for place in range(start, start + count))
        mark_of = self._surveyed.ledger.mark_of
        return next((at for at in places if not mark_of(self._picks[at].logged.key)), None)

    def _page(self, place: int | None, last: int | None, error: str = "") -> str:
        surveyed = self._surveyed
        return pages.render(
            "audit/marking.html",
            "audit/marking.js",
            picks=self._picks,
            marks=[surveyed.ledger.mark_of(each.logged.key) for each in self._picks],
            place=place,
            last=last,
            error=error,
            verdict=surveyed.verdict(),
            interval=surveyed.sample.interval(surveyed.made_up),
            threshold=self._threshold,
            views=views,
            split=split,
        )
