"""Logging in to Hermes Studio, and what its socket can and cannot carry."""

import asyncio
import logging
import sys

import pytest
from aiohttp import web

import turnsync
from tests.clients import PATIENCE, await_state, read_until, until
from tests.rig import scripts
from tests.rig.hermes import PASSWORD, TOKEN, USERNAME, Studio
from tests.rig.hermes_agent import ScriptedStudio
from tests.rig.proxy import FaultProxy
from turnsync.backends import wire
from turnsync.events import ConnectionChanged, Unrecognised


@pytest.fixture
def studio():
    with ScriptedStudio() as studio:
        yield studio


@pytest.mark.parametrize(
    "login",
    [
        {"username": USERNAME, "password": PASSWORD},
        {"token": TOKEN},
        {"headers": {"authorization": f"Bearer {TOKEN}"}},
    ],
)
def test_each_way_to_log_in_works_and_logs_no_secret(studio, login, caplog):
    caplog.set_level(logging.DEBUG)
    for library in ("socketio.client", "engineio.client"):
        caplog.set_level(logging.DEBUG, library)
    with turnsync.connect(studio.url, **login) as client:
        assert client.ask(scripts.text("Hello")).text == "Hello"
        assert client.connection.server_version == "0.6.23"
    assert TOKEN not in caplog.text + str(studio.requests)
    assert PASSWORD not in caplog.text + str(studio.requests)


@pytest.mark.parametrize(
    ("login", "cure"),
    [
        ({}, "Pass username="),
        ({"password": "wrong"}, "username and password"),
        ({"token": "wrong"}, "or token"),
    ],
)
def test_a_refused_login_names_the_cure(studio, login, cure):
    with pytest.raises(turnsync.AuthError, match=cure):
        turnsync.connect(studio.url, **login)


def test_a_token_that_stops_working_fails_the_client_and_loses_its_turn(studio):
    with turnsync.connect(studio.url, token=TOKEN) as client:
        turn = client.send(client.create_session().id, scripts.gated("never"))
        studio.token = "another"
        studio.cut()
        assert turn.wait(PATIENCE).outcome == "lost"
        assert isinstance(client.connection.error, turnsync.AuthError)


@pytest.mark.parametrize(
    "health", [lambda: web.Response(text="<p>Hi"), lambda: web.json_response({"platform": "hermes-agent"})]
)
def test_a_web_page_or_the_bare_agent_is_not_taken_for_the_studio(studio, health):
    studio.routes["/health"] = health
    with pytest.raises(turnsync.ProtocolError):
        turnsync.connect(studio.url, backend="hermes", password=PASSWORD)
    assert studio.requests == [("GET", "/health")]


def test_a_missing_extra_is_named(studio, monkeypatch):
    monkeypatch.delitem(sys.modules, "turnsync.backends.hermes.connection", raising=False)
    monkeypatch.setitem(sys.modules, "socketio", None)
    with pytest.raises(turnsync.Unsupported, match=r"turnsync\[hermes\]"):
        turnsync.connect(studio.url, token=TOKEN)


def test_a_server_under_a_path_works():
    with ScriptedStudio("/studio") as studio, turnsync.connect(studio.url, token=TOKEN) as client:
        assert client.ask(scripts.text("Hello")).text == "Hello"


def test_the_socket_follows_no_redirect(studio):
    with Studio() as elsewhere:
        moved = {"Location": f"{elsewhere.url}/socket.io/?EIO=4&transport=websocket"}
        studio.routes["/socket.io/"] = lambda: web.Response(status=307, headers=moved)
        with pytest.raises(turnsync.ConnectError, match="redirects"):
            turnsync.connect(studio.url, token=TOKEN)
        assert elsewhere.requests == []


def test_a_proxy_that_passes_no_websocket_is_named(studio):
    studio.routes["/socket.io/"] = lambda: web.Response(text="<p>Hi")
    with pytest.raises(turnsync.ConnectError, match="passes WebSockets on"):
        turnsync.connect(studio.url, token=TOKEN)


def test_a_silent_socket_is_dropped(studio):
    with (
        FaultProxy(studio.url) as proxy,
        turnsync.connect(proxy.url, token=TOKEN, stream_timeout=0.5) as client,
    ):
        events = client.events()
        proxy.black_hole()
        assert "sent nothing" in str(read_until(events, ConnectionChanged)[-1].connection.error)


def test_closing_leaves_no_task_behind(studio):
    async def main():
        async with turnsync.aconnect(studio.url, token=TOKEN) as client:
            await client.ask(scripts.text())
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert asyncio.run(main()) == set()


def test_a_snapshot_beyond_the_librarys_own_limit_arrives(studio):
    studio.add_session("big", turns=[("Go", "x" * 5_000_000)])
    with turnsync.connect(studio.url, token=TOKEN) as client:
        assert (client.sessions["big"].state, client.connection.error) == ("idle", None)
    assert len(studio.commands("resume")) == 1


def test_a_snapshot_beyond_our_limit_is_refused_and_spares_the_other_sessions(studio, monkeypatch, caplog):
    monkeypatch.setattr(wire, "MAX_EVENT_BYTES", 2**20)
    for session_id, size in [("before", 1), ("big", 2**20), ("after", 1)]:
        studio.add_session(session_id, turns=[("Go", "x" * size)])
    with turnsync.connect(studio.url, token=TOKEN) as client:
        assert client.send("after", scripts.text("Hello")).wait(PATIENCE).text == "Hello"
        assert len(client.messages("big")[-1].text) == 2**20
        assert [client.sessions[each].state for each in ("before", "big")] == ["idle", "unknown"]
        assert "more than 1 MiB" in str(client.connection.error)
    assert len(studio.commands("resume", "big")) == 2
    assert "session 'big' is too large" in caplog.text


@pytest.mark.parametrize(
    "packet",
    [
        '2/chat-run,["message.delta",{"de',
        "2/chat-run,7",
        '2/chat-run,["message.delta",{"session_id":"s","delta":1}]',
    ],
)
def test_a_malformed_frame_is_a_gap_that_is_mended(studio, packet, caplog):
    conversation = studio.add_session("s")
    with turnsync.connect(studio.url, token=TOKEN) as client:
        studio.prompt("s", "Go")
        studio.publish("s", "run.started")
        studio.publish("s", "message.delta", delta="one ")
        await_state(client, "s", "working")
        stream = client.follow("s").text_stream
        assert next(stream) == "one "
        studio.do(lambda: (conversation.note("message.delta", {"delta": "two "}), studio.inject(packet)))
        assert next(stream) == "two "
        studio.publish("s", "message.delta", delta="three")
        assert next(stream) == "three"
        until(client, lambda: client.connection.resyncs == 2)
    assert "malformed frame" in caplog.text


def test_an_unknown_event_is_passed_on(studio):
    studio.add_session("s")
    with turnsync.connect(studio.url, token=TOKEN) as client:
        events = client.events()
        studio.publish("s", "subagent.progress", goal="Look")
        assert read_until(events, Unrecognised, type="subagent.progress")[-1].data["goal"] == "Look"
        assert client.connection.resyncs == 1
