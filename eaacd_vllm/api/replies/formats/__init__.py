"""Writes the fields of an `ObservedOutput` into the replies of vLLM's routes."""

from eaacd_vllm.api.replies.formats import chat, completions, messages, responses
from eaacd_vllm.upstream.patching import patch


def patch_replies() -> None:
    patch(completions.write_completion, completions.write_completion_stream)
    patch(chat.write_chat, chat.write_chat_batch, chat.write_chat_stream)
    patch(messages.write_message, messages.write_message_stream)
    patch(responses.keep_last_turn, responses.write_response, responses.write_response_stream)
