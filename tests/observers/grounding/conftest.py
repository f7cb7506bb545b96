import json

import openai
import pytest
from transformers import AutoTokenizer

from tests.support import script
from tests.support.checkpoints import EOS, VOCAB, build_checkpoint
from tests.support.grounding import LAYER, grounding_file
from tests.support.plugins import plugged
from tests.support.risk import risk_file
from tests.support.server import serve

# As in real vocabularies, some tokens straddle the end of a sentence.
TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", ".\n", " It", " We", "。这"]
TEMPLATE = (
    "{% for doc in documents or [] if doc.title != 'hidden' %}{{ doc.text }}|{% endfor %}"
    "{% for message in messages %}{{ message.role }}>{{ message.content }}|{% endfor %}"
    "{% if add_generation_prompt %}assistant>{% endif %}"
)


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grounded")
    build_checkpoint("qwen-small", folder, vocab_size=VOCAB + len(TOKENS))
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    tokenizer.add_tokens(TOKENS)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="package")
def bot(tokenizer, tmp_path_factory):
    """It reports by default. It prefills in chunks of 64, and its KV cache holds 1,280 tokens."""
    folder, model = tmp_path_factory.mktemp("config"), tokenizer.name_or_path
    config = {"grounding_model": grounding_file(folder, model), "grounding": "report"}
    config |= {"risk_model": risk_file(folder, model, "plain"), "risk_layers": [0, LAYER]}
    config["passage_tag"] = "doc"
    with serve(
        model,
        *("--decoding", "plain,eaacd,cad", "--decoding-config", json.dumps(config)),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--reasoning-parser", "deepseek_v3", "--enable-prompt-tokens-details"),
        *("--max-num-seqs", 8, "--max-num-batched-tokens", 64, "--enable-scale-out"),
        *("--block-size", 16, "--num-gpu-blocks-override", 80, "--kv-cache-memory-bytes", 2**26),
        env=plugged(folder, script.ENTRY_POINTS) | {"OMP_NUM_THREADS": "1"},
    ) as running:
        yield running


@pytest.fixture(scope="package")
def client(bot):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{bot.url}/v1", api_key="none", http_client=http)


@pytest.fixture(scope="package")
def saying(tokenizer):
    """The options under which the bot generates this text, and then ends."""
    return lambda text, **options: {"script": [*tokenizer.encode(text), EOS], **options}
