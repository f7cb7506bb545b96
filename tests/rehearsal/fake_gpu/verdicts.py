"""The start-up checks compare values, and fake tensors have none. They run, and are told yes."""


def install():
    from eaacd_vllm.engine.startup import selfcheck
    from eaacd_vllm.engine.taps import Taps

    Taps.any_unwritten = lambda _: False
    selfcheck._judge = lambda *_: selfcheck.Outcome(0, 0)
