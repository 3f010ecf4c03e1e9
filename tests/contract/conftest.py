import importlib
import pkgutil
from contextlib import ExitStack

import pytest

from tests.contract import servers

HARNESSES = [
    harness
    for module in pkgutil.iter_modules(servers.__path__)
    for harness in importlib.import_module(f"{servers.__name__}.{module.name}").HARNESSES
]


def pytest_generate_tests(metafunc):
    needed = {feature for mark in metafunc.definition.iter_markers("needs") for feature in mark.args}
    able = [harness for harness in HARNESSES if not needed & harness.lacks]
    params = [pytest.param(each, id=each.name, marks=[pytest.mark.live] * each.live) for each in able]
    metafunc.parametrize("harness", params, indirect=True)


@pytest.fixture(scope="package")
def _started():
    with ExitStack() as stack:
        started = {}
        yield lambda kind: started.get(kind) or started.setdefault(kind, stack.enter_context(kind()))


@pytest.fixture
def harness(request, _started):
    harness = _started(request.param)
    yield harness
    harness.reset()


@pytest.fixture
def client(harness, connect):
    return connect(harness.url, **harness.options)


@pytest.fixture
def session_id(client):
    return client.create_session(title="Contract").id
