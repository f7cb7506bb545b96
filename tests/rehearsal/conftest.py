import functools
import subprocess

import pytest
from tabulate import tabulate

from tests.rehearsal.cases import JOBS
from tests.rehearsal.startup import processes, rehearse
from tests.support.forking import python
from tests.support.plugins import ROOT
from tests.support.server import INTERPRETER, environment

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


def pytest_collection_modifyitems(items):
    """The tests that wait for a start-up go last, so that the others run meanwhile."""
    items.sort(key=lambda test: not {"started", "endings"}.isdisjoint(test.fixturenames))


@pytest.fixture(scope="session", autouse=True)
def outcome(request, tmp_path_factory):
    """A case's report. The cases of the selected tests start at once."""
    folder, pool = tmp_path_factory.mktemp("startups"), processes(JOBS)
    submit = functools.cache(lambda case: pool.submit(rehearse, case, folder))
    for test in request.session.items:
        if hasattr(test, "callspec") and (case := test.callspec.params.get("case")):
            submit(case)
    yield lambda case: submit(case).result()
    pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="session", autouse=True)
def planting(request, checkpoint, tmp_path_factory):
    """The process of `plant.py` and its log. It too starts at once, if a selected test needs it."""
    if not any("endings" in test.fixturenames for test in request.session.items):
        yield None
        return
    command = [python(), "-m", "tests.rehearsal.plant", checkpoint("granite")]
    env = environment(INTERPRETER | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    path = tmp_path_factory.mktemp("planting") / "log"
    with (
        path.open("w") as log,
        subprocess.Popen(command, env=env, cwd=ROOT, stdout=log, stderr=log) as process,
    ):
        yield process, path
        process.kill()


@pytest.fixture(scope="session")
def started(outcome):
    """The same, for a case that must start and serve."""

    def report(case):
        if error := outcome(case).error:
            pytest.fail(f"{case} failed:\n{error}", pytrace=False)
        return outcome(case)

    return report
