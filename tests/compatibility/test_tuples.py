"""Callers unpack these, so they keep their fields."""

from eaacd_kernels import PagedKV
from eaacd_vllm.methods.base import Contrast


def test_public_tuples_keep_their_fields():
    assert list(PagedKV(1, 2, 3, 4, 5).having(6, 7, 8)) == [1, 2, 3, 4, 5]
    assert Contrast._fields == ("logits", "plain", "uncertainty", "decision")
