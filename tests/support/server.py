"""Starts and stops real `vllm serve` processes on the loopback interface."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support import forking

VLLM = Path(sys.executable).with_name("vllm")
INTERPRETER = forking.INTERPRETER
# Taken at import: configuring vLLM in this process changes the environment.
INHERITED = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}


@dataclass
class Server:
    url: str
    model: str
    process: subprocess.Popen
    log_path: Path
    http: httpx.Client

    def post(self, route, **body):
        return self.http.post(route, json={"model": self.model, **body})

    def complete(self, prompt, xargs=None, route="/v1/completions", **body):
        """The choices of a greedy completion, with token ids in place of token texts."""
        defaults = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
        # With `return_token_ids`, vLLM 0.36 echoes no prompt.
        ids = {"return_token_ids": not body.get("echo"), "return_tokens_as_token_ids": True}
        response = self.post(route, prompt=prompt, vllm_xargs=xargs, **(defaults | ids | body))
        assert response.status_code == 200, f"{response.text}\n{self.errors()}"
        return response.json()["choices"]

    def metric(self, name, **labels):
        """The sum of the samples called `name` that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.errors()
            time.sleep(0.01)

    def log(self):
        return self.log_path.read_text(errors="replace")

    def errors(self):
        """The engine's traceback if there is one: the API server's only says that it died."""
        lines = self.log().splitlines()
        return "\n".join([line for line in lines if " ERROR " in line][:120] or lines[-60:])


def environment(extra=None):
    # Without a folder of its own, gpt-oss's chat format would download its vocabulary.
    offline = {"VLLM_NO_USAGE_STATS": "1", "TIKTOKEN_ENCODINGS_BASE": tempfile.gettempdir()}
    merged = INHERITED | offline | (extra or {})
    return {key: value for key, value in merged.items() if value is not None}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def serve(model, *flags, env=None, vllm=None, api_key=None, timeout=600):
    """`vllm` is an executable to start in the ordinary way. Without it, the server is a fork."""
    port = free_port()
    command = [vllm] if vllm else [forking.python(), VLLM]
    command += ["serve", model, *flags, "--host", "127.0.0.1", "--port", port]
    command += ["--api-key", api_key] if api_key else []
    return started(command, port, str(model), env, api_key, timeout)


@contextlib.contextmanager
def started(command, port, model=None, env=None, api_key=None, timeout=600):
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryDirectory() as folder,
        open(Path(folder, "server.log"), "w") as log,
        httpx.Client(base_url=url, timeout=timeout, headers=headers, trust_env=False) as http,
    ):
        process = subprocess.Popen(
            [str(part) for part in command],
            env=environment(env),
            cwd=folder,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        server = Server(url, model, process, Path(log.name), http)
        try:
            _wait_until_healthy(server, timeout)
            yield server
        finally:
            _kill_tree(process)


def _kill_tree(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
    process.wait()


def _wait_until_healthy(server, timeout):
    deadline = time.monotonic() + timeout
    while server.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if server.http.get("/health").is_success:
                return
        time.sleep(0.1)
    raise RuntimeError(f"The server did not start:\n{server.errors()}")
