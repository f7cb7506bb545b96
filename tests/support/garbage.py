"""Keeps garbage collection cheap in a process that starts many engines.

vLLM collects garbage eight times as an engine starts and ends, and each time walks the million
objects that its imports made. So we freeze what outlives a test, and vLLM may not thaw it.
"""

import gc

_freeze = gc.freeze


def take_over_freezing():
    gc.freeze = gc.unfreeze = lambda: None


def freeze_survivors():
    gc.collect()
    _freeze()
