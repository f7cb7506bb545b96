"""The parts of vLLM's OpenAI server that our routes use."""

import uuid
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from numpy.typing import NDArray
from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens

BadRequest = VLLMValidationError  # becomes HTTP 400, in OpenAI's format
require_json = validate_json_request  # a route's dependency


def parse_completion(body: dict[str, Any], chat: bool) -> Any:
    try:
        return (ChatCompletionRequest if chat else CompletionRequest).model_validate(body)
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


async def render(chat: ChatCompletionRequest, request: Request) -> Rendered | Response:
    """The prompt that the chat route would run, or the error that it would answer."""
    route = request.app.state.openai_serving_chat
    result = await route.render_chat_request(chat)
    if not isinstance(result, tuple):
        return JSONResponse(result.model_dump(), result.error.code)
    _, (prompt,) = result
    return Rendered(prompt, prompt["prompt_token_ids"], route._maybe_get_adapters(chat))


async def read_back(rendered: Rendered, span: tuple[int, int], request: Request) -> NDArray:
    """The numbers of the message that is admitted with the prompt, and has these tokens."""
    params = SamplingParams(
        max_tokens=1,  # the engine runs no prompt without sampling; the token is thrown away
        temperature=0,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    engine, name = request.app.state.engine_client, f"ground-{uuid.uuid4().hex}"
    results = engine.generate(rendered.prompt, params, name, lora_request=rendered.adapter)
    *_, result = [each async for each in results]
    numbers = getattr(result.outputs[0], "numbers", None)
    if numbers is None or len(numbers) != span[1] - span[0]:
        raise RuntimeError("The engine did not read the whole message.")
    return numbers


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
