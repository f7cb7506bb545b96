import os

import pytest
import torch

from tests.support import interpreter

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
if INTERPRETING:
    interpreter.speed_up()


def pytest_ignore_collect(collection_path):
    """Triton picks its interpreter on import, so a process without it cannot run a kernel."""
    runs_kernels = INTERPRETING or torch.cuda.is_available()
    return runs_kernels == (collection_path.name == "test_interpreted.py") or None


@pytest.fixture(autouse=True)
def seeded_on_device():
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def close(dtype):
    tolerance = {torch.float32: 1e-4, torch.bfloat16: 3e-2}[dtype]

    def check(actual, expected):
        torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)

    return check
