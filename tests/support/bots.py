"""A support bot whose answers a test dictates.

A conftest defines the fixtures `tokenizer` and `bot` with the two functions here, and takes the
fixtures `client` and `saying` as they are.
"""

import json

import openai
import pytest
from transformers import AutoTokenizer

from tests.support import script
from tests.support.checkpoints import CHAT_TEMPLATE, EOS, VOCAB, build_checkpoint
from tests.support.plugins import plugged
from tests.support.server import serve


def tokenizer_with(tokens, folder, chat_template=CHAT_TEMPLATE):
    """Writes a tiny model that also has these tokens to `folder`, and returns its tokenizer."""
    build_checkpoint("qwen-small", folder, vocab_size=VOCAB + len(tokens))
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=chat_template)
    tokenizer.add_tokens(tokens)
    tokenizer.save_pretrained(folder)
    return tokenizer


def serve_bot(tokenizer, folder, decoding, config, *flags):
    """Serves the model of `tokenizer`. `folder` is for the plugin that takes dictation."""
    return serve(
        tokenizer.name_or_path,
        *("--decoding", decoding, "--decoding-config", json.dumps(config)),
        *("--kv-cache-memory-bytes", 2**26, *flags),
        env=plugged(folder, script.ENTRY_POINTS),
    )


@pytest.fixture(scope="package")
def client(bot):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{bot.url}/v1", api_key="none", http_client=http)


@pytest.fixture(scope="package")
def saying(tokenizer):
    """The options under which the bot generates this text, and then ends."""
    return lambda text, **options: {"script": [*tokenizer.encode(text), EOS], **options}
