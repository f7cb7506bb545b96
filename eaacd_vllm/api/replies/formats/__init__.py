"""Writes the fields of an `ObservedOutput` into the replies of vLLM's routes."""

from eaacd_vllm.api.replies.formats import chat, completions, messages, responses
from eaacd_vllm.upstream.patching import patch


def patch_replies() -> None:
    patch(completions.write_completion)
    patch(completions.write_completion_stream)
    patch(chat.write_chat)
    patch(chat.write_chat_batch)
    patch(chat.write_chat_stream)
    patch(messages.write_message)
    patch(messages.write_message_stream)
    patch(responses.keep_last_turn)
    patch(responses.write_response)
    patch(responses.write_response_stream)
