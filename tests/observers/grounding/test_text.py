"""Sentences, words and citations, with no server."""

import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.citations import CitationIndex
from eaacd_vllm.observers.grounding.probe import GroundingModel
from eaacd_vllm.observers.grounding.sentences import Splitter, split
from eaacd_vllm.observers.grounding.words import sentence_terms, terms, text_features

FILE = {"version": 1, "model": "m", "fingerprint": "f", "threshold": 0.5, "intercept": 0}
FILE["probe"] = {"layer": 1, "weights": [1.0]}


@pytest.mark.parametrize(
    "sentences",
    [
        ["It costs $3.50 at shop.example.com.", " ", "Ask Dr. Rao, e.g. at 5 p.m. today!"],
        ["Do this:", "\n\n", "1. Open it.", " ", "Then wait.", "\n", "2. Close it", "\n"],
        ["- apples", "\n  ", "* pears", "\n", "a. plums", "\n---\n", "### 2. Next steps"],
        ["**1. Sign in.**", " ", "Use *your* name.", " ", "`x.y` works."],
        ['He said "go."', " ", '"Why?" she asked.', " ", "(It is late.)", " ", "Fine."],
        ["你好。", "他说：“可以退货！”", "价格是3.5元？", "好"],
        ["यह ठीक है।", " ", "वह नहीं।"],
        ["Run it:", "\n```py\nx = 1. Y\n\n```\n", "Done.", "\r\n", "Bye.", "\n~~~\nnever closed."],
        ["It is big.[1]", " ", "It is red [2].", " ", "Yes.", "\n", "```a``` is inline."],
    ],
)
def test_sentences_come_out_as_a_reader_expects(sentences):
    text = "".join(sentences)
    expected = [part for part in sentences if not part[0].isspace()]
    assert [text[start:end] for start, end, *_ in split(text)] == expected


PARTS = [*'. ! \n\n`~*"[]1aB。好-', "```", "Dr.", "1. ", "It is", " ", "\r\n", "..."]


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PARTS), max_size=30).map("".join), st.integers(1, 5))
def test_chunks_change_nothing(text, size):
    splitter, found = Splitter(), []
    for start in range(0, len(text), size):
        settled, new = splitter.settled, splitter.feed(text[start : start + size])
        assert all(sentence.before >= settled for sentence in new)
        found += new
    assert found + splitter.finish() == split(text)


def cited(passages, sentence):
    found = CitationIndex(passages).cite(sentence_terms(sentence))
    return [passages[place][start:end] for place, start, end in found]


@pytest.mark.parametrize(
    ("passages", "sentence", "expected"),
    [
        (["The shop is shut. Refunds take 9 days."], "A refund takes 9 days.", [(0, 18, 38)]),
        (["Parcels ship on\nevery Monday. Hi."], "We ship parcels on Monday.", [(0, 0, 29)]),
        (["商店周一休息。退款需要九天时间。"], "退款要九天。", [(0, 7, 16)]),
        (["Refunds take a week.", "Post is free."], "Refunds take a week and post is free.", None),
        (["The shop is shut on the first day."], "I do not know the answer.", []),
        (["", " "], "Anything.", []),
    ],
)
def test_citations(passages, sentence, expected):
    texts = passages if expected is None else [passages[p][a:b] for p, a, b in expected]
    assert cited(passages, sentence) == texts


def test_forms_of_a_word_and_a_lists_number_are_not_new():
    prompt = terms(unicodedata.normalize("NFD", "The café returned 1,200 boxes."))
    features = text_features(sentence_terms("3. The Café returns 1200 box"), prompt)
    assert (features["new_word_share"], features["has_new_number"]) == (0, 0)
    assert text_features(sentence_terms("It has 3."), prompt)["has_new_number"] == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version"),
        ({"threshold": 3}, "threshold"),
        ({"terms": {"x": 1}}, "terms"),
        ({"probe": {"layer": 1, "weights": []}}, "weights"),
    ],
)
def test_a_bad_file_is_refused_by_its_field(tmp_path, change, cause):
    (path := tmp_path / "g.json").write_text(json.dumps(FILE | change))
    with pytest.raises(UserError, match=f"tune --grounding.*{cause}"):
        GroundingModel.load(path)


def test_a_file_is_tied_to_its_weights():
    with pytest.raises(UserError, match="other weights"):
        GroundingModel.model_validate(FILE).check_model("m", "g")
