import json

import openai
import pytest
from transformers import AutoTokenizer

from tests.api.replies.formats import MARKERS
from tests.support import script
from tests.support.checkpoints import EOS, VOCAB, build_checkpoint
from tests.support.plugins import plugged
from tests.support.risk import risk_fields
from tests.support.server import serve


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    """Of a tiny model that also has the tokens of every tool parser."""
    folder = tmp_path_factory.mktemp("bot")
    build_checkpoint("qwen-small", folder, vocab_size=VOCAB + len(MARKERS))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(MARKERS)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="package")
def bot(tokenizer, tmp_path_factory):
    """As a support bot runs it: it declines by default, and by its threshold always."""
    folder, model = tmp_path_factory.mktemp("config"), tokenizer.name_or_path
    fit = {"version": 3, "threshold": 0, "longest_answer": 20}
    (folder / "risk.json").write_text(json.dumps(risk_fields(model) | fit))
    config = {"risk_model": str(folder / "risk.json"), "risk": "decline", "passage_tag": "doc"}
    config["risk_threshold"] = 0
    with serve(
        model,
        *("--decoding", "plain,cad", "--decoding-config", json.dumps(config)),
        *("--enable-auto-tool-choice", "--tool-call-parser", "deepseek_v3"),
        *("--sse-keep-alive-interval", 1),
        *("--max-num-seqs", 16, "--kv-cache-memory-bytes", 2**26),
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
    return lambda text: {"script": [*tokenizer.encode(text), EOS]}
