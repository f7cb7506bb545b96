import numpy as np
from scipy.special import log_softmax

from tests.support.compare import TOLERANCE, generated_logprobs, prompt_logprobs
from tests.support.risk import events


def assert_toy_is_served(server, reference, prompt, weight, rank):
    options = {"decoding": "toy", "toy_weight": weight, "toy_rank": rank}
    (choice,) = server.complete(prompt, options, max_tokens=2, logprobs=5, prompt_logprobs=5)
    tokens, model = prompt + choice["token_ids"][:-1], reference.model
    main, weak = model.run(tokens), model.run(tokens, rank=rank)
    logits = main.logits + weight * (model.head(main.streams[1]) - weak.logits)
    served = prompt_logprobs(choice) + generated_logprobs(choice)
    for top, expected in zip(served, log_softmax(logits.numpy(), -1), strict=True):
        assert max(abs(value - expected[token]) for token, value in top.items()) < TOLERANCE


def assert_gauge_is_streamed(server, reference, prompt, max_tokens):
    for method in ("plain", "eaacd"):
        body = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "vllm_xargs": {"decoding": method, "gauge": "report"}}
        tokens = []
        for event in events(server, "/v1/completions", prompt=prompt, **body):
            (choice,) = event["choices"]
            tokens += choice["token_ids"]
            assert len(choice["gauge"]) == len(tokens)
        run = reference.model.run(prompt + tokens[:-1])
        expected = np.stack([run.logits.amax(-1), run.streams[1].norm(dim=-1)], 1)
        np.testing.assert_allclose(choice["gauge"], expected[-max_tokens:], rtol=1e-3)
