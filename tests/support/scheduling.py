"""Divides the tests between xdist's workers by file, so that each file's servers start once."""

from xdist.scheduler import LoadFileScheduling

# One worker takes each of these files together with the file that it names.
TOGETHER = {
    "tests/rehearsal/test_compiling.py": "tests/rehearsal/test_startup.py",  # the same start-ups
    "tests/test_readme.py": "tests/models/test_real_granite.py",  # one Granite fits in memory
}


class ByFile(LoadFileScheduling):
    def _split_scope(self, nodeid):
        path = super()._split_scope(nodeid)
        return TOGETHER.get(path, path)


def put_long_files_first(tests):
    """The short ones then keep both workers busy until the end."""
    longest, ranks = {*TOGETHER, *TOGETHER.values()}, {}
    for test in tests:
        is_long = test.get_closest_marker("rehearsal") or test.get_closest_marker("slow")
        rank = 0 if test.nodeid.partition("::")[0] in longest else 1 if is_long else 2
        ranks[test.path] = min(rank, ranks.get(test.path, rank))
    tests.sort(key=lambda test: ranks[test.path])
