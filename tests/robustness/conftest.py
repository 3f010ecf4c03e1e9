import pytest

from tests.robustness.servers import serving
from turnsync.backends import BACKENDS


@pytest.fixture(params=BACKENDS)
def served(request, tmp_path):
    with serving(request.param, tmp_path) as served:
        yield served
