import pytest

from tests.support.harness import harness_score


def test_stock_harness_scores_with_the_servers_default_method(server, tmp_path):
    def score(method):
        body = {"max_tokens": 0, "echo": True, "logprobs": 1}
        (choice,) = server.complete("The sky is blue", {"decoding": method}, **body)
        return sum(choice["logprobs"]["token_logprobs"][-len(" blue") :])

    logged = harness_score(server, tmp_path, "The sky is", "blue")
    assert logged == pytest.approx(score("eaacd"), abs=1e-3)
    assert logged != pytest.approx(score("plain"), abs=1e-2)
