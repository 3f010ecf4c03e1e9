"""A scripted server whose turns the test drives, and either client on it."""

import pytest

from turnsync.client import delivery
from turnsync.testing import ScriptedServer


@pytest.fixture
def server():
    with ScriptedServer(manual=True) as server:
        yield server


@pytest.fixture
def session_id(server):
    return server.create_session("Test")


@pytest.fixture
def client(server, session_id, connect):
    return connect(server.url)


@pytest.fixture
def short_pauses(monkeypatch):
    """Commands that failed are tried again almost at once."""
    monkeypatch.setattr(delivery, "_RETRY_PAUSE", 0.01)
    monkeypatch.setattr(delivery, "_STORING_TIME", 0.02)
