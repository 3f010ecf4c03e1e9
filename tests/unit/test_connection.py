"""The connection: what a reconnect corrects, and what happens when there is none to be had."""

from contextlib import contextmanager

import pytest

import turnsync
from tests.clients import PATIENCE, await_state, only, read_text, read_until, until
from tests.transcripts import edges_of, ending
from turnsync import ConnectionChanged, StatusChanged, TurnEnded
from turnsync.backends.opencode1 import Opencode1
from turnsync.client import link
from turnsync.store import reconcile
from turnsync.testing import ScriptedServer

STREAM = "GET /global/event"
NEVER = 3600


@contextmanager
def cut(server):
    with server.swallowing():
        yield
    server.drop_connections()


@contextmanager
def clean_close(server):
    with server.swallowing():
        yield
    server.drop_connections(cleanly=True)


@contextmanager
def gap(server):
    with server.swallowing():
        yield
    server.gap()


@contextmanager
def watchdog(server):
    with server.silence():
        with server.swallowing():
            yield
        server.wait_for_request(STREAM, 2)


@pytest.mark.parametrize("fault", [cut, clean_close, gap, watchdog])
def test_a_fault_bumps_the_resync_token_and_corrects_a_stale_idle_and_a_stale_busy(connect, fault):
    with ScriptedServer(manual=True, heartbeat=0.05) as server:
        finished, started = server.create_session(), server.create_session()
        old = server.start_turn(finished)
        client = connect(server.url, recheck_after=NEVER, stream_timeout=0.4 if fault is watchdog else None)
        assert [client.sessions[each].state for each in (finished, started)] == ["working", "idle"]
        assert client.connection.resyncs == 1
        with fault(server):
            old.finish()
            server.start_turn(started)
        until(client, lambda: client.connection.resyncs > 1)
        assert [client.sessions[each].state for each in (finished, started)] == ["idle", "working"]
        assert client.connection.state == "live"
        assert (len(server.requests_to(STREAM)) == 1) == (fault is gap)


def test_a_served_cursor_resumes_the_text_without_a_hole(connect):
    with ScriptedServer(manual=True, cursors=True) as server:
        client = connect(server.url)
        turn = client.send(server.create_session(), "Hello")
        script, stream = server.next_turn(), turn.text_stream
        script.say("One ")
        read_text(stream, "One ")
        with server.outage():
            script.say("two ")
        read_text(stream, "two ")
        assert server.requests_to(STREAM)[-1].headers["last-event-id"]
        script.say("three")
        script.finish()
        assert "".join(stream) == "three"


def test_a_cursor_that_cannot_be_served_falls_back_on_a_snapshot(connect):
    with ScriptedServer(manual=True, cursors=True, replay_limit=1) as server:
        client = connect(server.url, recheck_after=NEVER)
        turn = client.send(server.create_session(), "Hello")
        script = server.next_turn()
        with server.outage():
            script.say("One two", pace=0)
            script.finish()
        assert "".join(turn.text_stream) == "One two"


def test_behind_a_buffering_proxy_it_polls_until_the_stream_works(server, session_id, connect, monkeypatch):
    monkeypatch.setattr(Opencode1, "greeting_timeout", 0.2)
    monkeypatch.setattr(reconcile, "_POLL_EVERY", 0.05)
    with server.buffering():
        client = connect(server.url, recheck_after=NEVER)
        assert client.connection.state == "polling"
        assert "proxy" in str(client.connection.error)
        theirs = server.start_turn(session_id)
        asked = theirs.ask_permission("make")
        assert client.approve(await_state(client, session_id, "waiting").requests[0])
        assert asked.wait()
        theirs.finish()
        turn = client.send(session_id, "Hello")
        ours = server.next_turn()
        ours.say("Polled")
        ours.finish()
        assert ending(turn) == ("completed", "Polled")
        assert (client.connection.state, client.connection.resyncs) == ("polling", 1)
    until(client, lambda: client.connection.state == "live")
    assert client.connection.error is None


def test_a_reconnect_waits_as_long_as_retry_after_says(server, connect, monkeypatch):
    pauses, choose = [], link._pause

    def record(attempts):
        pauses.append(choose(attempts))
        return 0

    monkeypatch.setattr(link, "_pause", record)
    client = connect(server.url)
    server.fail_next(STREAM, 503, headers={"Retry-After": "120"})
    server.drop_connections()
    until(client, lambda: client.connection.resyncs > 1)
    assert pauses == [120]


def test_an_outage_shows_on_the_connection_and_ends_nothing(server, client, session_id):
    server.start_turn(session_id)
    await_state(client, session_id, "working")
    events = client.events()
    with server.outage(502):
        until(client, lambda: "502" in str(client.connection.error))
        assert (client.connection.state, client.sessions[session_id].state) == ("reconnecting", "working")
    read = read_until(events, turnsync.Resynced)
    assert only(read, ConnectionChanged)[-1].connection.state == "live"
    assert edges_of(read) == []


def test_a_later_401_is_loud_loses_open_turns_and_is_not_retried(connect, caplog):
    with ScriptedServer(manual=True, password="old") as server:
        client, session_id = connect(server.url, password="old"), server.create_session()
        running, held = client.send(session_id, "One"), client.send(session_id, "Two")
        events = client.events()
        client.resync()
        server.password = "new"
        server.drop_connections(cleanly=True)
        assert edges_of(events) == ["lost"]
        assert client.connection.state == "failed"
        assert isinstance(client.connection.error, turnsync.AuthError)
        assert (running.wait(PATIENCE).outcome, "401" in running.result.error) == ("lost", True)
        for command in (held.wait, client.create_session, lambda: client.wait_until(lambda: False)):
            with pytest.raises(turnsync.AuthError):
                command()
        client.close()
        assert len(server.requests_to(STREAM)) == 2
    assert [record.levelname for record in caplog.records] == ["ERROR"]


def test_a_turn_with_no_sign_of_life_is_lost_and_its_session_unknown(server, session_id, connect):
    client = connect(server.url, turn_timeout=0.2)
    turn = client.send(session_id, "Hello")
    with server.outage():
        assert turn.wait(PATIENCE).outcome == "lost"
        assert client.sessions[session_id].state == "unknown"
    await_state(client, session_id, "working")


def test_status_changed_fires_on_the_real_idle_only(server, client, session_id):
    events, script = client.events(session_id), server.start_turn(session_id)
    script.tool("bash", command="make")
    server.stray_idle(session_id)
    server.wait_for_request("/session/status", 2)
    client.resync()
    assert client.sessions[session_id].working
    script.finish()
    read = read_until(events, TurnEnded)
    assert [event.status for event in only(read, StatusChanged)] == ["busy", "idle"]


def test_the_directory_view_agrees_with_the_main_view(server, client, session_id):
    view, there = client.sessions.in_directory("/other/"), server.create_session(directory="/other")
    script = server.start_turn(there)
    script.tool("bash", command="make")
    server.stray_idle(there)
    server.rename_session(there, "Marker")
    until(client, lambda: there in view and view[there].title == "Marker")
    assert view[there].state == client.sessions[there].state == "working"
    script.finish()
    await_state(client, there, "idle")
    client.resync()
    assert view[there] is client.sessions[there]
    assert (list(view), len(view), session_id in view) == ([there], 1, False)


def test_a_directory_that_matches_nothing_is_warned_of(server, session_id, connect, caplog):
    assert not connect(server.url, directory="project").sessions
    assert "No session is in the directory 'project'" in caplog.text


def test_an_old_directory_stays_unknown_until_it_is_used(server, connect):
    old = server.create_session(directory="/old", age=7 * 86400)
    client = connect(server.url)
    assert client.sessions[old].state == "unknown"
    client.messages(old)
    assert client.sessions[old].state == "idle"
