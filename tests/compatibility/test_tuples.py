"""Callers unpack these, so they keep their fields."""

from eaacd_kernels import PagedKV
from eaacd_vllm.methods.base import Contrast


def test_public_tuples_keep_their_fields():
    assert list(PagedKV(1, 2, 3, 4, 5).having(6, 7, 8)) == [1, 2, 3, 4, 5]
    assert Contrast._fields == ("logits", "plain", "uncertainty", "decision")


def test_replacing_a_field_keeps_the_sinks_and_scales():
    cache = PagedKV(1, 2, 3, 4, 5).having(6, 7, 8)._replace(window=9)
    assert (*cache, cache.sinks, cache.key_scale, cache.value_scale) == (1, 2, 3, 4, 9, 6, 7, 8)
