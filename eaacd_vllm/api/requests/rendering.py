"""Notes, on each prompt that vLLM renders, what its tokens no longer show: the request that it came
from, its messages, and whether it was cut."""

from typing import Any

from eaacd_vllm.api.requests.state import ApiRequest


def _noting_cut(prompt: Any, limits: Any, tokenizer: Any) -> Any:
    """A tokenizer may have cut the text already, so a prompt at the limit counts as cut."""
    tokens = prompt.get("prompt_token_ids")
    if limits and tokens and (kept := limits._truncation_slice(tokenizer, len(tokens) + 1)):
        ApiRequest.on(prompt).lost = "head" if kept.start < 0 else "tail"
    return prompt


def note_cut(process: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    return _noting_cut(process(self, *args, **kwargs), kwargs.get("tok_params"), self.tokenizer)


async def note_cut_async(process: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    prompt = await process(self, *args, **kwargs)
    return _noting_cut(prompt, kwargs.get("tok_params"), self.tokenizer)


def _note(prompt: Any, body: Any, messages: Any = ()) -> None:
    request = ApiRequest.on(prompt)
    request.body, request.messages = body, messages


def note_offline_chat(render: Any, self: Any, conversations: Any, *args: Any, **kwargs: Any) -> Any:
    result = render(self, conversations, *args, **kwargs)
    for messages, prompt in zip(conversations, result[1], strict=True):
        _note(prompt, None, messages)
    return result


async def note_completion(render: Any, self: Any, body: Any, **kwargs: Any) -> Any:
    result = await render(self, body, **kwargs)
    for prompt in result if isinstance(result, list) else ():  # else it is an error
        _note(prompt, body)
    return result


async def note_chat(render: Any, self: Any, body: Any, **kwargs: Any) -> Any:
    result = await render(self, body, **kwargs)
    for prompt in result[1] if isinstance(result, tuple) else ():
        _note(prompt, body, body.messages)
    return result


async def note_chat_batch(render: Any, self: Any, batch: Any) -> Any:
    result = await render(self, batch)
    if isinstance(result, tuple):
        for body, _, prompt in zip(*result, strict=True):
            _note(prompt, body, body.messages)
    return result


async def note_response(render: Any, self: Any, body: Any, **kwargs: Any) -> Any:
    result = await render(self, body, **kwargs)
    if (prompt := getattr(result, "engine_input", None)) is not None:
        _note(prompt, body, [*map(_as_chat_message, result.messages)])
        if self.use_harmony:  # which passes through no renderer
            _noting_cut(prompt, body.build_tok_params(self.model_config), self.renderer.tokenizer)
    return result


def _as_chat_message(message: Any) -> Any:
    if not hasattr(message, "author"):
        return message
    parts = (getattr(part, "text", getattr(part, "instructions", None)) for part in message.content)
    return {"role": message.author.role.value, "content": [*parts]}
