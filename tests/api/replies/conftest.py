import json

import pytest

from tests.support import bots
from tests.support.call_formats import MARKERS
from tests.support.risk import risk_fields

client, saying = bots.client, bots.saying


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    """Of a tiny model that also has the tokens of every tool parser."""
    return bots.tokenizer_with(MARKERS, tmp_path_factory.mktemp("bot"))


@pytest.fixture(scope="package")
def bot(tokenizer, tmp_path_factory):
    """As a support bot runs it: it declines by default, and by its threshold always."""
    folder, model = tmp_path_factory.mktemp("config"), tokenizer.name_or_path
    fit = {"version": 3, "threshold": 0, "longest_answer": 20}
    (folder / "risk.json").write_text(json.dumps(risk_fields(model) | fit))
    config = {"risk_model": str(folder / "risk.json"), "risk": "decline", "passage_tag": "doc"}
    config["risk_threshold"] = 0
    flags = ("--enable-auto-tool-choice", "--tool-call-parser", "deepseek_v3")
    flags += ("--sse-keep-alive-interval", 1, "--max-num-seqs", 16)
    with bots.serve_bot(tokenizer, folder, "plain,cad", config, *flags) as running:
        yield running
