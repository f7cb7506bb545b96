from scipy.special import log_softmax

from tests.support.compare import TOLERANCE, generated_logprobs, prompt_logprobs


def assert_toy_is_served(server, reference, prompt, weight, rank):
    options = {"decoding": "toy", "toy_weight": weight, "toy_rank": rank}
    (choice,) = server.complete(prompt, options, max_tokens=2, logprobs=5, prompt_logprobs=5)
    tokens, model = prompt + choice["token_ids"][:-1], reference.model
    main, weak = model.run(tokens), model.run(tokens, rank=rank)
    logits = main.logits + weight * (model.head(main.streams[1]) - weak.logits)
    served = prompt_logprobs(choice) + generated_logprobs(choice)
    for top, expected in zip(served, log_softmax(logits.numpy(), -1), strict=True):
        assert max(abs(value - expected[token]) for token, value in top.items()) < TOLERANCE
