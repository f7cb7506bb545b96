"""Real Granite takes half of a small machine's memory, so test processes take turns with it."""

from filelock import FileLock


def only_granite(tmp_path_factory):
    return FileLock(tmp_path_factory.getbasetemp().parent / "granite.lock")
