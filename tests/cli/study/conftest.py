import functools

import pytest

from eaacd_vllm.cli.study.subject import load
from tests.support.reference import Reference


@pytest.fixture(scope="session")
def pair(checkpoint):
    """A tiny model as the studies load it, and the independent reference for it."""
    return functools.cache(
        lambda name: (load(str(checkpoint(name)), "float32"), Reference(checkpoint(name)))
    )
