"""When the checker or a reader fails, no text passes and no other request notices."""

import json
import re
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from tests.observers.grounding.asking import (
    ANSWER,
    BODIES,
    CHAT,
    GROUND,
    MESSAGES,
    SHIPS,
    SOUND,
    ask,
    each_way,
    every_route,
)
from tests.support.script import PANIC

WRITTEN = [*MESSAGES, {"role": "assistant", "content": SHIPS}]


def checker_of(server):
    api_process = int(re.search(r"Started server process \[(\d+)", server.log())[1])
    children = psutil.Process(api_process).children()
    (checker,) = (child for child in children if "checker.child" in " ".join(child.cmdline()))
    return checker


@each_way
@every_route
def test_a_readers_exception_fails_its_request_alone(bot, saying, route, stream):
    options = saying(f"{SOUND} {PANIC} {SHIPS}", grounding="decline")
    response = bot.post(route, **BODIES[route], stream=stream, vllm_xargs=options)
    assert response.status_code == (200 if stream else 500)
    assert "Could not read the answer" in response.text and "Return shoes" not in response.text
    assert ask(bot, saying(SHIPS)).spelled == [SHIPS]


def test_a_killed_checker_gives_503s_and_comes_back(bot, saying):
    checker, options = checker_of(bot), saying(ANSWER, grounding="withhold")
    checker.suspend()
    body = {"model": bot.model, "messages": MESSAGES, "vllm_xargs": options, "stream": True}
    with bot.http.stream("POST", CHAT, json=body) as stream:
        bot.wait_for(lambda: bot.metric("eaacd_checker_queue") == 3)
        checker.kill()
        said = stream.read().decode()
    assert '"code":503' in said.replace(" ", "") and "Return shoes" not in said

    for route, body in BODIES.items():
        assert bot.post(route, **body, vllm_xargs=options, stream=True).status_code == 503
    assert bot.post(GROUND, messages=WRITTEN).status_code == 503
    assert ask(bot, saying(ANSWER, grounding="off")).text == ANSWER
    assert bot.metric("eaacd_checker_failures_total") == 2 + len(BODIES)
    bot.wait_for(lambda: bot.post(GROUND, messages=WRITTEN).is_success)
    assert ask(bot, options).spelled == [SOUND, "", SHIPS]


@pytest.mark.parametrize("route", [GROUND, CHAT])
def test_a_client_that_hangs_up_leaves_no_work(bot, saying, route):
    body = {"model": bot.model, "messages": WRITTEN if route == GROUND else MESSAGES}
    sent = json.dumps(body | {"vllm_xargs": saying(SHIPS)}).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    checker, address = checker_of(bot), urlsplit(bot.url)
    checker.suspend()
    try:
        with socket.create_connection((address.hostname, address.port)) as connection:
            connection.sendall(f"{head}Content-Length: {len(sent)}\r\n\r\n".encode() + sent)
            bot.wait_for(lambda: bot.metric("eaacd_checker_queue") == 1)
        bot.wait_for(lambda: bot.metric("eaacd_checker_queue") == 0)
    finally:
        checker.resume()
