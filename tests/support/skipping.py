"""Holds seeded samples with the exact skip against the same samples without it."""

from hypothesis import given, settings
from hypothesis import strategies as st

SAMPLING = st.fixed_dictionaries(
    {"temperature": st.floats(0.1, 2), "seed": st.integers(0, 2**31), "n": st.integers(1, 2)},
    optional={
        "top_k": st.integers(1, 20),
        "top_p": st.floats(0.1, 1),
        "min_p": st.floats(0, 0.5),
    },
)


def assert_skipping_changes_no_sample(server, prompts, max_tokens, examples):
    @settings(max_examples=examples, derandomize=True, database=None, deadline=None)
    @given(SAMPLING, st.sampled_from(["auto", "on"]))
    def check(sampling, flatten):
        def samples(**options):
            options["eaacd_flatten"] = flatten
            choices = server.complete(prompts, options, max_tokens=max_tokens, **sampling)
            return [choice["token_ids"] for choice in choices]

        assert samples() == samples(eaacd_skip="off")

    names = "eaacd_skipped_tokens_total", "eaacd_tokens_total"
    before = [server.metric(name) for name in names]
    check()
    skipped, tokens = (server.metric(name) - old for name, old in zip(names, before, strict=True))
    assert 0.05 < skipped / (tokens / 2) < 0.95
