from pathlib import Path

import pytest

from tests.cli.audit.chats import Folder, write_log
from tests.support.checker import checker_file
from tests.support.command import refusal_of, run


@pytest.fixture(scope="session")
def tiny_checker(tmp_path_factory):
    return checker_file(tmp_path_factory.mktemp("checker"))


@pytest.fixture
def out(tmp_path):
    return Folder(tmp_path / "out")


@pytest.fixture
def audit(tiny_checker, capsys, tmp_path, out):
    """Audits a file, or these rows."""

    def command(log, *flags):
        log = log if isinstance(log, Path) else write_log(tmp_path / "log.jsonl", log)
        return run(capsys, "audit", log, "--output", out.path, "--checker", tiny_checker, *flags)

    return command


@pytest.fixture
def refused(audit, capsys):
    return refusal_of(audit, capsys)
