"""Words and citations, with no server."""

import json
import unicodedata

import pytest

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.citations import CitationIndex
from eaacd_vllm.observers.grounding.probe import GroundingModel
from eaacd_vllm.observers.grounding.words import sentence_terms, terms, text_features

FILE = {"version": 1, "model": "m", "fingerprint": "f", "threshold": 0.5, "intercept": 0}
FILE["probe"] = {"layer": 1, "weights": [1.0]}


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
