import functools

import pytest
from tabulate import tabulate

from tests.rehearsal.cases import JOBS
from tests.rehearsal.startup import processes, rehearse

_TABLES = pytest.StashKey[dict]()


@pytest.fixture(scope="session")
def show(pytestconfig):
    """Adds a row to a table that is printed after the tests."""
    tables = pytestconfig.stash.setdefault(_TABLES, {})
    return lambda title, row: tables.setdefault(title, []).append(row)


def pytest_terminal_summary(terminalreporter, config):
    for title, rows in config.stash.get(_TABLES, {}).items():
        terminalreporter.section(title)
        terminalreporter.line(tabulate(rows, "keys", "github", intfmt=","))


@pytest.fixture(scope="session")
def outcome(request, tmp_path_factory):
    """A case's report. The cases of the selected tests start at once."""
    folder, pool = tmp_path_factory.mktemp("startups"), processes(JOBS)
    submit = functools.cache(lambda case: pool.submit(rehearse, case, folder))
    for test in request.session.items:
        if "outcome" in test.fixturenames and "case" in test.fixturenames:
            submit(test.callspec.params["case"])
    yield lambda case: submit(case).result()
    pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="session")
def started(outcome):
    """The same, for a case that must start and serve."""

    def report(case):
        if error := outcome(case).error:
            pytest.fail(f"{case} failed:\n{error}", pytrace=False)
        return outcome(case)

    return report
