"""The checker in this process, on the model that flags the digit 7."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.checker import Checker, CheckerFile, Claim, Quote, speed
from eaacd_vllm.observers.grounding.checker.evidence import MAX_QUOTE

SOURCES = ["We open at nine.", "Shoes can be returned. Refunds take five days."]


@pytest.fixture(scope="module")
def checker(steered):
    return Checker(steered)


def judge(checker, text, sources=SOURCES, context=""):
    return checker.judge([(sources, Claim(text, context))])[0]


def test_a_sound_claim_cites_and_a_contradiction_names_its_conflict(checker):
    texts = "Refunds take a week.", "Refunds take 7 days.", "Refunds take 777 days.", "Hello!"
    sound, invented, wrong, greeting = checker.judge([(SOURCES, Claim(t)) for t in texts])
    assert sound.unsupported < 0.1 and sound.citations == [Quote(1, 23, 46)]
    assert invented.unsupported > 0.9 and not invented.contradicted and not invented.conflicts
    assert wrong.unsupported > 0.9 and wrong.contradicted and wrong.conflicts == [Quote(1, 23, 46)]
    assert greeting.unsupported < 0.1 and greeting.citations == []


def test_only_the_claims_own_tokens_are_pooled(checker):
    assert judge(checker, "Yes.", ["It takes 777 days."], "Does it take 7 days?").unsupported < 0.1


def test_nothing_is_cited_or_contradicted_without_sources(checker):
    for sources in ([], [""], [" \n"]):
        assert judge(checker, "Refunds take days.", sources).citations == []
        verdict = judge(checker, "Refunds take 777 days.", sources)
        assert verdict.unsupported > 0.9 and not verdict.contradicted


@pytest.mark.parametrize("filler", ["word ", "a ", "字"])
@pytest.mark.parametrize("before", [0, 1500, 3000])
def test_a_sentence_longer_than_the_window_is_judged_whole(checker, filler, before):
    assert judge(checker, f"{filler * before}7{filler * (3000 - before)}").unsupported > 0.9


def test_a_claim_of_many_tokens_is_divided_until_it_fits(checker):
    parts = list(checker.model.fitting(Claim("7" * 1000 + " end", "7 " * 200)))
    assert "".join(part.text for part in parts) == "7" * 1000 + " end"
    assert max(checker.model.count(f"{part.context} {part.text}") for part in parts) <= 256


def test_a_passage_with_no_full_stop_is_quoted_in_part(checker):
    passage = "lorem ipsum " * 4500 + "refunds take five days " + "dolor sit " * 5400
    (quote,) = judge(checker, "Refunds take five days.", [passage]).citations[:1]
    assert quote.end - quote.start <= MAX_QUOTE and "take" in passage[quote.start : quote.end]


def test_lone_surrogates_and_special_tokens_are_only_text(checker):
    sources = ["Refunds \ud800 [SEP] take days.", '{"refunds": "\\ud800"}']
    assert judge(checker, "Refunds [SEP] take days.", sources).citations[0].source == 0


def test_a_model_that_cannot_load_or_suits_no_head_is_refused(steered, tmp_path):
    with pytest.raises(UserError, match="Cannot load the checker's model"):
        Checker(steered.model_copy(update={"model": str(tmp_path)}))
    with pytest.raises(UserError, match="head was not fitted on"):
        Checker(steered.model_copy(update={"head": CheckerFile.load(None).head}))


def test_a_file_of_another_version_is_refused(steered, tmp_path):
    (path := tmp_path / "checker.json").write_text(
        json.dumps(steered.model_dump() | {"version": 2})
    )
    with pytest.raises(UserError, match="tune --checker.*version"):
        CheckerFile.load(path)


def test_the_interface_imports_no_model_library():
    code = "import sys, eaacd_vllm.observers.grounding.checker; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "vllm"} & set(loaded)


@pytest.mark.parametrize("length", [5, 40])
def test_the_quickened_deberta_gives_the_same_states(length):
    torch.manual_seed(0)
    config = DebertaV2Config(
        **{"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "position_buckets": 8, "max_position_embeddings": 64},
        **{"relative_attention": True, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]},
        **{"norm_rel_ebd": "layer_norm", "initializer_range": 0.3},
    )
    model = DebertaV2ForSequenceClassification(config).eval().requires_grad_(False)
    ids, mask = torch.randint(50, (2, length)), torch.ones(2, length)
    mask[1, -2:] = 0
    before = model.deberta(ids, mask)[0]
    after = speed.quickened(model).deberta(ids, mask)[0]
    assert "_Attention" in repr(model)
    torch.testing.assert_close(after[mask > 0], before[mask > 0], atol=1e-4, rtol=0)
