import pytest

from eaacd_vllm.observers.grounding.checker import CheckerFile
from tests.support.checker import checker_file


@pytest.fixture(scope="package")
def steered(tmp_path_factory):
    """It flags a sentence that holds a 7."""
    return CheckerFile.load(checker_file(tmp_path_factory.mktemp("checker")))
