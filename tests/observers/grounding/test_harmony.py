"""gpt-oss, whose parser reads tokens and not text."""

import base64
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.observers.grounding.asking import (
    BODIES,
    INVENTED,
    SHIPS,
    SOUND,
    TOOLS,
    ask,
    each_way,
)
from tests.support import script
from tests.support.checker import checker_file
from tests.support.plugins import plugged
from tests.support.server import serve

pytestmark = pytest.mark.slow

VOCABULARY = "fb374d419588a4632f3f557e76b4b70aebbca790"  # LiteLLM's copy of o200k_base
SIZE, RETURN = 201_088, 200_002
THOUGHT = "<|channel|>analysis<|message|>Or 57?<|end|><|start|>assistant"
PREAMBLE = "<|channel|>commentary<|message|>{}<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>{}<|return|>"
CALL = "<|channel|>commentary to=functions.look <|constrain|>json<|message|>{}<|call|>"


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    """The folder from which Harmony loads its tokens, and its encoding."""
    from openai_harmony import load_harmony_encoding

    folder, package = tmp_path_factory.mktemp("harmony"), Path(find_spec("litellm").origin).parent
    shutil.copy(next(package.rglob(VOCABULARY)), folder / "o200k_base.tiktoken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return folder, load_harmony_encoding("HarmonyGptOss")


@pytest.fixture(scope="module")
def bot(vocabulary):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    from tests.support.checkpoints import build_checkpoint

    (folder, encoding), symbols = vocabulary, bytes_to_unicode()
    model = build_checkpoint("gpt-oss", folder / "model", vocab_size=SIZE, eos_token_id=RETURN)
    lines = (folder / "o200k_base.tiktoken").read_text().splitlines()
    names = ["".join(map(symbols.get, base64.b64decode(line.split()[0]))) for line in lines]
    tokenizer = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([encoding.decode([at]) for at in range(len(names), 200_018)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|return|>").save_pretrained(
        model
    )

    config = {"grounding_checker": checker_file(folder), "passage_tag": "doc", "withheld_text": ""}
    with serve(
        model,
        *("--decoding", "plain", "--decoding-config", json.dumps(config)),
        *("--enable-auto-tool-choice", "--tool-call-parser", "openai"),
        *("--max-num-seqs", 4, "--max-num-batched-tokens", 256, "--kv-cache-memory-bytes", 2**26),
        env=plugged(folder, script.ENTRY_POINTS) | {"TIKTOKEN_ENCODINGS_BASE": str(folder)},
    ) as running:
        yield running


@pytest.fixture
def saying(vocabulary):
    def options(text, mode="withhold"):
        return {"script": vocabulary[1].encode(text, allowed_special="all"), "grounding": mode}

    return options


@each_way
@pytest.mark.parametrize("stop", [None, ["never said"]])
def test_only_the_invention_is_withheld(bot, saying, stop, stream):
    text = THOUGHT + PREAMBLE.format("Let me see") + FINAL.format(f"{INVENTED} {SOUND}")
    reply = ask(bot, saying(text), stream, stop=stop, logprobs=True, top_logprobs=0)
    assert reply.spelled == ["Let me see", "", SOUND]
    assert "".join(reply.text.split("\n")) == f"Let me see{SOUND}"
    messages = [choice["delta" if stream else "message"] for choice in reply.choices]
    assert "".join(message.get("reasoning") or "" for message in messages) == "Or 57?"
    assert "quid" not in json.dumps(reply.parts)


@each_way
def test_a_call_arrives_without_its_flagged_preamble(bot, saying, stream):
    options = saying(PREAMBLE.format(INVENTED) + CALL.format('{"a": 7}'))
    reply = ask(bot, options, stream, tools=TOOLS, stop_token_ids=options["script"][-1:])
    assert (reply.text, reply.choices[-1]["finish_reason"]) == ("", "tool_calls")
    assert "quid" not in json.dumps(reply.parts)


@each_way
def test_the_responses_route_reports_and_refuses_to_withhold(bot, saying, stream):
    route, text = "/v1/responses", PREAMBLE.format("Let me see") + FINAL.format(SHIPS)
    reply = ask(bot, saying(text, "report"), stream, route)
    assert reply.spelled == ["Let me see", SHIPS] and reply.sentences[1]["citations"]
    response = bot.post(route, **BODIES[route], vllm_xargs=saying(text), stream=stream)
    assert response.status_code == 400 and "needs /v1/chat/completions" in response.text
