"""The bound behind the exact skip, against the worst that any experts could do."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from eaacd_kernels import Sampling, contrast, skippable
from eaacd_vllm.methods.cad import ContextAware
from eaacd_vllm.methods.head import Head
from eaacd_vllm.options import Options

ROWS = 200


def test_no_state_changes_the_top_token_of_a_certain_row():
    seen = {"certain": 0, "certain under cad": 0, "certain samples": 0, "changed": 0}

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(
        st.integers(0, 2**31),
        st.integers(2, 60),
        st.integers(2, 16),
        st.floats(0.1, 8),
        st.sampled_from([torch.float32, torch.bfloat16]),
    )
    def check(seed, vocab, size, scale, dtype):
        noise = torch.Generator().manual_seed(seed)

        def drawn(*shape):
            return torch.randn(shape, generator=noise)

        weight, gamma = (drawn(vocab, size) + drawn(size)).to(dtype), 1 + drawn(size) / 2
        head = Head(weight, scale)
        hidden = F.rms_norm(drawn(ROWS, size), [size], gamma)
        z, ones = head.project(hidden), torch.ones(ROWS)
        certain = (
            skippable(z, torch.arange(ROWS), ones, 0 * ones, 0 * ones, head.skip_bound(gamma)) >= 0
        )

        # For each rival, the high state leans wholly to it, and the low one wholly away.
        towards = (weight[None].float() - weight[z.argmax(-1), None].float()) * gamma  # [R, V, D]
        high = F.rms_norm(towards, [size], gamma)
        mixed = torch.stack([hidden[:, None].expand_as(high), high, 0 * high, -2 * high], 2)
        projected = head.project(mixed.flatten(0, 1))
        one_group, off = torch.ones(len(projected), dtype=torch.int32), torch.zeros(len(projected))
        logits = contrast(projected, one_group, off, off).logits
        changed = (logits.argmax(-1).view(ROWS, vocab) != z.argmax(-1, keepdim=True)).any(-1)
        assert not (certain & changed).any()
        seen["certain"] += int(certain.sum())

        # Sampled, it must win with the row's noise too: from z, and from any contrast.
        gumbel = -(-torch.rand(ROWS, vocab, generator=noise).log()).log()
        heat, unflattened = 2 * torch.rand(ROWS, generator=noise), (drawn(ROWS) > 0).float()
        args = z, torch.arange(ROWS), ones, 0 * ones, 0 * ones, head.skip_bound(gamma)
        drawn_for_sure = skippable(*args, Sampling(gumbel, heat, unflattened)) >= 0
        logits = contrast(projected, one_group, off, unflattened.repeat_interleave(vocab)).logits
        every = torch.cat([logits.view(ROWS, vocab, vocab), z[:, None].float()], 1)
        samples = (every / heat[:, None, None] + gumbel[:, None]).argmax(-1)
        assert (samples == z.argmax(-1, keepdim=True))[drawn_for_sure].all()
        assert certain[drawn_for_sure].all()  # so top-k, top-p and min-p keep it
        seen["certain samples"] += int(drawn_for_sure.sum())

        # Under cad, the state without the passage leans wholly away from the rival.
        blind = head.project(-high).float()
        for alpha in (0.05, 0.5):
            fixed = ContextAware(None, None).skip(Options(cad_alpha=alpha)).weight * ones
            sure = (
                skippable(z, torch.arange(ROWS), ones, 0 * ones, fixed, head.skip_bound(gamma)) >= 0
            )
            tops = ((1 + alpha) * z[:, None].float() - alpha * blind).argmax(-1)
            assert (tops == z.argmax(-1, keepdim=True))[sure].all()
            seen["certain under cad"] += int(sure.sum())
        seen["changed"] += int(changed.sum())

    check()
    assert min(seen.values()) > 1000
