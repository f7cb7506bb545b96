"""What our routes and hooks read or call of vLLM's server, beyond its public classes."""

from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from eaacd_vllm.upstream.patching import changed, check, patch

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
