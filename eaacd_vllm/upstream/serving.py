"""The parts of vLLM's OpenAI server that our routes and hooks use."""

import uuid
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import validate_json_request, with_cancellation
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens

from eaacd_vllm.upstream.patching import changed, check, patch

BadRequest = VLLMValidationError  # becomes HTTP 400, in OpenAI's format
require_json = validate_json_request  # a route's dependency
until_disconnected = with_cancellation  # a route's decorator; it needs a `raw_request`
ChatBody, CompletionBody = ChatCompletionRequest, CompletionRequest

# What we read of a route, by its name in the app's state. Only its constructor sets these.
_ATTRIBUTES = {
    "openai_serving_chat": ("parser_cls", "enable_auto_tools", "renderer"),
    "openai_serving_responses": ("parser", "enable_auto_tools", "renderer", "use_harmony"),
}


def check_names() -> None:
    """Of the methods that we call and do not patch, so that a renamed one stops the start."""
    check("read_prompt", "find_adapter", "check_model", "render_written_chat")
    check("make_parser", "read_template_arguments", "parse_token", "parse_whole", "count_reasoning")
    patch(check_routes)


async def check_routes(build: Any, engine: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    await build(engine, state, *args, **kwargs)
    for route, names in _ATTRIBUTES.items():
        for name in (name for name in names if not hasattr(getattr(state, route, None), name)):
            raise changed(f"it has no {route}.{name}")


def parse_body(kind: Any, body: dict[str, Any]) -> Any:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise RequestValidationError(error.errors(include_url=False)) from None


async def complete(completion: Any, request: Request) -> Response | None:
    """What vLLM's own route answers; None when the client has gone."""
    chat = isinstance(completion, ChatCompletionRequest)
    return await (create_chat_completion if chat else create_completion)(completion, request)


class Rendered(NamedTuple):
    prompt: dict[str, Any]  # as the engine takes it
    tokens: list[int]
    adapter: Any


async def unknown_model(chat: ChatCompletionRequest, request: Request) -> Response | None:
    """The error that the chat route would answer, if it does not serve the chat's model."""
    error = await request.app.state.openai_serving_chat._check_model(chat)
    return error and JSONResponse(error.model_dump(), error.error.code)


async def render(chat: ChatCompletionRequest, request: Request) -> Rendered | Response:
    """The prompt that the chat route would run, or the error that it would answer."""
    route = request.app.state.openai_serving_chat
    result = await route.render_chat_request(chat)
    if not isinstance(result, tuple):
        return JSONResponse(result.model_dump(), result.error.code)
    _, (prompt,) = result
    return Rendered(prompt, prompt["prompt_token_ids"], route._maybe_get_adapters(chat))


async def run_prompt(rendered: Rendered, request: Request) -> None:
    """The engine runs no prompt without sampling, so one token is generated and thrown away."""
    params = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    engine, name = request.app.state.engine_client, f"ground-{uuid.uuid4().hex}"
    async for _ in engine.generate(rendered.prompt, params, name, lora_request=rendered.adapter):
        pass


class Engine:
    """The engine behind an app, from the app's `state`."""

    def __init__(self, state: Any) -> None:
        self._client = state.engine_client
        self.model_name: str = self._client.model_config.served_model_name

    async def call(self, method: str, *args: Any) -> Any:
        """Run a method of `DecodingWorker` on every rank, and return the first rank's result."""
        return (await self._client.collective_rpc(method, args=args))[0]

    def token_texts(self, ids: list[int]) -> list[str]:
        if (tokenizer := self._client.renderer.tokenizer) is None:  # --skip-tokenizer-init
            return [f"token_id:{token}" for token in ids]
        return convert_ids_list_to_tokens(tokenizer, ids)
