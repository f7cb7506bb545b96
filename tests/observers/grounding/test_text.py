"""A probe's file and its counts of words, with no server."""

import json
import unicodedata

import pytest

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.probe import GroundingModel, text_features
from eaacd_vllm.observers.grounding.words import terms

FILE = {"version": 1, "model": "m", "fingerprint": "f", "threshold": 0.5, "intercept": 0}
FILE["probe"] = {"layer": 1, "weights": [1.0]}


def test_forms_of_a_word_and_a_lists_number_are_not_new():
    prompt = terms(unicodedata.normalize("NFD", "The café returned 1,200 boxes."))
    features = text_features("3. The Café returns 1200 box", prompt)
    assert (features["new_word_share"], features["has_new_number"]) == (0, 0)
    assert text_features("It has 3.", prompt)["has_new_number"] == 1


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
    with pytest.raises(UserError, match=f"not a grounding model.*{cause}"):
        GroundingModel.load(path)


def test_a_file_is_tied_to_its_weights():
    with pytest.raises(UserError, match="other weights"):
        GroundingModel.model_validate(FILE).check_model("m", "g")
