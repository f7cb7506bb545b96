"""A small HTTP client of a running server, for the `eaacd` commands."""

import argparse
import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import requests
from requests.adapters import HTTPAdapter, Retry

from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.errors import UserError

Json = dict[str, Any]

# Every route that we call is safe to repeat, and proxies drop connections at will.
_RETRIES = Retry(
    3, allowed_methods=None, status_forcelist=(502, 503), backoff_factor=0.2, raise_on_status=False
)


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)"
    )
    parser.add_argument("--api-key", help="default: $VLLM_API_KEY")


def _root(error: BaseException) -> BaseException:
    return _root(error.__context__) if error.__context__ else error


class ServerError(UserError):
    """The server answered with an HTTP error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ServerInfo:
    name: str  # what requests call the model
    model: str  # its checkpoint
    max_model_len: int
    methods: list[str]
    defaults: Json  # empty on a server started without --decoding
    dtype: str | None = None  # unknown without --decoding
    fingerprint: str | None = None  # of the checkpoint's weights
    amateur: str | None = None  # the second model of `cd`
    risk_layers: tuple[int, ...] = ()  # whose hidden states the explain route gives
    observers: dict[str, Json] = field(default_factory=dict, hash=False)  # on offer, by name


class Origin(NamedTuple):
    """What replies depend on, apart from the checkpoint's name and the request."""

    dtype: str | None
    build: str | None  # vLLM's `system_fingerprint`, a hash of its version and configuration
    weights: str | None = None  # the checkpoint's fingerprint
    amateur: str | None = None

    def stored(self) -> Json:
        """Under the keys of journals and results."""
        models = {"weights": self.weights, "amateur": self.amateur}
        return {"dtype": self.dtype, "fingerprint": self.build} | models


class Client:
    """Safe to share between threads."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        url = url.strip() if "://" in url else f"http://{url.strip()}"
        self.url = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        key = api_key or os.environ.get("VLLM_API_KEY")
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError("The API key holds characters that cannot be sent in a header.")
        self._http = requests.Session()
        self._http.headers["Content-Type"] = "application/json"
        if key:
            self._http.headers["Authorization"] = f"Bearer {key}"
        adapter = HTTPAdapter(pool_maxsize=1024, max_retries=_RETRIES)
        for scheme in ("http://", "https://"):
            self._http.mount(scheme, adapter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    @cached_property
    def info(self) -> ServerInfo:
        try:
            card = self.request("GET", "/v1/models")["data"][0]
            name, length = card["id"], card["max_model_len"]
        except (LookupError, TypeError):
            raise UserError(f"{self.url} does not look like a vLLM server.") from None
        try:
            offer = self.request("GET", "/v1/decoding")
        except ServerError as error:
            if error.status != requests.codes.not_found:
                raise
            return ServerInfo(name, card["root"], length, ["plain"], {})
        return ServerInfo(
            *(name, offer["model"], length, offer["methods"], offer["defaults"]),
            dtype=offer["dtype"],
            fingerprint=offer["fingerprint"],
            amateur=offer.get("cd_amateur"),
            risk_layers=tuple(offer["risk_layers"] or ()),
            observers=offer["observers"],
        )

    @cached_property
    def origin(self) -> Origin:
        reply = self.complete(prompt="Hi", max_tokens=1, vllm_xargs={"decoding": "plain"})
        info = self.info
        return Origin(info.dtype, reply.get("system_fingerprint"), info.fingerprint, info.amateur)

    def require(self, method: str) -> None:
        """Stock vLLM ignores unknown `vllm_xargs`: it would answer plainly under any name."""
        if method not in self.info.methods:
            raise UserError(
                f"The server at {self.url} offers {', '.join(self.info.methods)}, not {method}: "
                f"start it with --decoding {method}."
            )

    def tokenize(self, text: str, special_tokens: bool = True) -> list[int]:
        return self._post("/tokenize", prompt=text, add_special_tokens=special_tokens)["tokens"]

    def tokenize_chat(self, message: str, system: str | None = None) -> list[int]:
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": message})
        return self._post("/tokenize", messages=messages)["tokens"]

    def complete(self, **body: Any) -> Json:
        return self._post("/v1/completions", **self._unobserved(body))

    def chat(self, **body: Any) -> Json:
        """Decoded plainly, unless its `vllm_xargs` say otherwise."""
        body["vllm_xargs"] = {"decoding": "plain"} | body.get("vllm_xargs", {})
        return self._post("/v1/chat/completions", **self._unobserved(body))

    def ground(self, **body: Any) -> list[Json]:
        """The sentences of the last of its `messages`."""
        return self._post("/v1/decoding/ground", **body)["sentences"]

    def _unobserved(self, body: Json) -> Json:
        """Turns off a server's default observers: its risk model suits only one method, and a
        withheld answer cannot be graded."""
        defaults = self.info.defaults
        off = {key: "off" for key in ("risk", "grounding") if defaults.get(key, "off") != "off"}
        return body | {"vllm_xargs": off | body.get("vllm_xargs", {})} if off else body

    def explain(self, **body: Any) -> Json:
        """A completion, from `prompt` or `messages`, whose choices each carry a `trace`."""
        if not self.info.defaults:
            raise UserError(f"The server at {self.url} gives no traces: start it with --decoding.")
        return self._post("/v1/decoding/explain", **body)

    def _post(self, path: str, **body: Any) -> Json:
        return self.request("POST", path, {"model": self.info.name, **body})

    def request(self, verb: str, path: str, body: Json | None = None) -> Json:
        try:
            data = None if body is None else json.dumps(body, ensure_ascii=False).encode()
            # A loaded server may queue a request for any length of time.
            response = self._http.request(verb, self.url + path, data=data, timeout=(10, None))
        except requests.exceptions.InvalidURL as error:
            raise UserError(f"{self.url!r} is not a URL: {error}.") from None
        except requests.RequestException as error:
            raise UserError(
                f"No answer from {self.url} ({_root(error)}). Is the server up?"
            ) from None
        except UnicodeEncodeError:
            raise UserError("The text to send is not valid Unicode.") from None
        if not response.ok:
            raise ServerError(self._complaint(response, path), response.status_code)
        try:
            return response.json()
        except ValueError:
            raise UserError(f"{self.url} does not look like a vLLM server.") from None

    def _complaint(self, response: requests.Response, path: str) -> str:
        if response.status_code == requests.codes.unauthorized:
            return f"{self.url} wants a valid API key: pass --api-key or set VLLM_API_KEY."
        try:
            cause = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            cause = response.reason
        return f"{self.url}{path} answered {response.status_code}: {printable(str(cause))[:500]}"
