"""A probe whose flags a test can steer, and the reference for its scores."""

import json
from types import SimpleNamespace

import numpy as np
import torch.nn.functional as F

from eaacd_vllm.models.identity import weights_fingerprint
from tests.support.checker import checker_file
from tests.support.checkpoints import HIDDEN

LAYER = 1
WEIGHTS = np.random.default_rng(1).normal(size=HIDDEN) / 8
INTERCEPT, NEW_NUMBER = -4, 8  # so a sentence is flagged if it has a number that the prompt lacks


def grounding_fields(model, weights=WEIGHTS, layer=LAYER):
    config = SimpleNamespace(model=str(model), revision=None, hf_token=None, model_weights="")
    return {
        **{
            "version": 1,
            "model": str(model),
            "fingerprint": weights_fingerprint(config),
            "threshold": 0.5,
        },
        **{"intercept": INTERCEPT, "terms": {"has_new_number": NEW_NUMBER}},
        "probe": {"layer": layer, "weights": weights.tolist()},
    }


def probe_config(folder, model, weights=WEIGHTS, layer=LAYER):
    """The checker beside it flags nothing, so a sentence's score is the probe's."""
    path = folder / "grounding.json"
    path.write_text(json.dumps(grounding_fields(model, weights, layer)))
    return {"grounding_model": str(path), "grounding_checker": checker_file(folder, flags=False)}


def expected_score(reference, tokens, start, end, has_new_number=False):
    """Of a sentence that is `tokens[start:end]`."""
    stream = reference.model.run(tokens[:end]).streams[LAYER][start:]
    probe = float((F.rms_norm(stream, (HIDDEN,), eps=1e-6).numpy() @ WEIGHTS).mean())
    return 1 / (1 + np.exp(-(INTERCEPT + probe + NEW_NUMBER * has_new_number)))
