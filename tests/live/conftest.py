"""Real opencode servers. A test that takes `server`, `own_server` or `proxy` runs once for each version."""

import pytest

from tests.rig.opencode import SERVERS, Opencode1, Opencode2
from tests.rig.proxy import FaultProxy


@pytest.fixture(scope="session")
def _shared_opencode1():
    with Opencode1() as server:
        yield server


@pytest.fixture(scope="session")
def _shared_opencode2():
    with Opencode2() as server:
        yield server


@pytest.fixture
def opencode1(_shared_opencode1):
    """The shared 1.x server, for what only that version does."""
    yield _shared_opencode1
    _shared_opencode1.release_gates()


@pytest.fixture
def opencode2(_shared_opencode2):
    """The shared 2.x server, for what only that version does."""
    yield _shared_opencode2
    _shared_opencode2.release_gates()


@pytest.fixture(params=list(SERVERS))
def backend(request):
    return request.param


@pytest.fixture
def server(request, backend):
    """A server shared with other tests: it holds their sessions too, and must stay up."""
    return request.getfixturevalue(backend)


@pytest.fixture
def own_server(backend):
    """A new, private server that the test may kill and restart."""
    with SERVERS[backend]() as server:
        yield server


@pytest.fixture
def proxy(server):
    with FaultProxy(server.url) as proxy:
        yield proxy
