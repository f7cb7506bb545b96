"""The parts of vLLM's OpenAI server that our routes use."""

from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.exceptions import VLLMValidationError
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
