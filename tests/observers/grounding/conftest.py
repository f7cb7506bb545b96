import pytest

from tests.support import bots
from tests.support.call_formats import MARKERS, REASONING_MARKERS
from tests.support.checker import checker_file
from tests.support.grounding import LAYER
from tests.support.risk import risk_file

client, saying = bots.client, bots.saying

# As in real vocabularies, some tokens straddle the end of a sentence.
STRADDLING = [".\n", " It", " We", "。这"]
# The other tokens are single bytes, so these make the common answers quicker to generate.
PHRASES = ["Return", " shoes", " within", " days", " costs", " quid", " ship", " Monday", " more"]
TOKENS = [*dict.fromkeys([*STRADDLING, *PHRASES, *REASONING_MARKERS, *MARKERS])]
TEMPLATE = (
    "{% for doc in documents or [] if doc.title != 'hidden' %}{{ doc.text }}|{% endfor %}"
    "{% for message in messages %}{{ message.role }}>{{ message.content }}|{% endfor %}"
    "{% if add_generation_prompt %}assistant>{% endif %}"
)


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    return bots.tokenizer_with(TOKENS, tmp_path_factory.mktemp("grounded"), TEMPLATE)


@pytest.fixture(scope="package")
def bot(tokenizer, tmp_path_factory):
    """It reports by default. A sentence is flagged if it holds a 7."""
    folder, model = tmp_path_factory.mktemp("config"), tokenizer.name_or_path
    config = {"grounding_checker": checker_file(folder), "grounding": "report"}
    config |= {"risk_model": risk_file(folder, model, "plain"), "risk_layers": [0, LAYER]}
    config["passage_tag"] = "doc"
    flags = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    flags += ("--reasoning-parser", "deepseek_v3", "--enable-prompt-tokens-details")
    flags += ("--max-num-seqs", 32, "--enable-scale-out")
    with bots.serve_bot(tokenizer, folder, "plain,eaacd,cad", config, *flags) as running:
        yield running
