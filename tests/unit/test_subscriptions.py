"""Events, callbacks and `wait_until`."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnsync
from tests.clients import PATIENCE, only, read_until, until
from turnsync import Overflowed, RequestAsked, SessionChanged, TextDelta, TurnEnded, TurnStarted
from turnsync.client import subscriptions


def one_turn(server, session_id, text="Hello there"):
    script = server.start_turn(session_id)
    script.say(text, pace=0)
    script.finish()


def drain(received):
    return iter(lambda: received.get(timeout=PATIENCE), None)


def test_events_start_at_the_call_and_end_with_the_client(server, client, session_id):
    events = client.events()
    one_turn(server, session_id)
    read = read_until(events, TurnEnded)
    assert "".join(delta.text for delta in only(read, TextDelta)) == "Hello there"
    client.close()
    assert list(events)[-1].connection.state == "closed"
    assert list(client.events()) == []


def test_one_sessions_events_are_its_own_and_its_subagents_requests(server, client, session_id):
    events = client.events(session_id)
    one_turn(server, server.create_session())
    child = server.start_turn(session_id).subagent()
    child.ask_permission("make")
    *own, asked = read_until(events, RequestAsked)
    assert {event.session_id for event in own} == {session_id}
    assert asked.session_id == child.session_id


def test_a_closed_subscription_gets_no_more(server, client, session_id):
    closed, witness = client.events(), client.events()
    closed.close()
    one_turn(server, session_id)
    read_until(witness, TurnEnded)
    assert list(closed) == []


@pytest.mark.parametrize("kind", ["plain", "async", "returns an awaitable"])
def test_a_callback_gets_each_event_in_order(server, client, session_id, kind):
    received = queue.Queue()

    async def later(event):
        await asyncio.sleep(0)
        received.put(event)

    events = client.events()
    client.subscribe({"plain": received.put, "async": later}.get(kind, lambda event: later(event)))
    one_turn(server, session_id)
    assert read_until(drain(received), TurnEnded) == read_until(events, TurnEnded)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_raising_callback_is_logged_and_stays_subscribed(server, client, session_id, caplog, is_async):
    received = queue.Queue()

    def plain(event):
        if isinstance(event, TurnStarted):
            raise RuntimeError("Oops")
        received.put(event)

    async def awaited(event):
        plain(event)

    client.subscribe(awaited if is_async else plain)
    one_turn(server, session_id)
    read_until(drain(received), TurnEnded)
    [record] = caplog.records
    assert "TurnStarted" in record.message
    assert "Oops" in caplog.text


def test_a_stuck_callback_harms_nobody_and_is_told_what_it_missed(server, client, session_id, monkeypatch):
    received, stuck, go = queue.Queue(), threading.Event(), threading.Event()

    def slow(event):
        stuck.set()
        go.wait(PATIENCE)
        received.put(event)

    monkeypatch.setattr(subscriptions, "QUEUE_SIZE", 20)
    client.subscribe(slow)
    server.rename_session(session_id, "First")
    assert stuck.wait(PATIENCE)
    turn = client.send(session_id, "Hello")
    script = server.next_turn()
    script.say("word " * 100, pace=0)
    script.finish()
    assert turn.wait(PATIENCE).text == "word " * 100
    go.set()
    first, overflow, *newest = read_until(drain(received), TurnEnded)
    assert (type(first), type(overflow)) == (SessionChanged, Overflowed)
    assert overflow.dropped > 80
    assert len(newest) <= 20


def test_a_callback_may_use_and_close_the_blocking_client(server, session_id):
    client, done = turnsync.connect(server.url), queue.Queue()

    def on_event(event):
        if isinstance(event, TurnEnded):
            text = client.messages(session_id)[-1].text
            client.close()
            done.put(text)

    client.subscribe(on_event)
    one_turn(server, session_id)
    assert done.get(timeout=PATIENCE) == "Hello there"


def test_wait_until_tries_its_predicate_only_on_a_change(server, client, session_id):
    tries = []
    with pytest.raises(TimeoutError, match=r"within 0\.1 s"):
        client.wait_until(lambda: tries.append(None), 0.1)
    assert len(tries) <= 3
    client.wait_until(lambda: True, 0)
    server.rename_session(session_id, "Renamed")
    until(client, lambda: client.sessions[session_id].title == "Renamed")


def test_wait_until_raises_what_its_predicate_raises(client):
    with pytest.raises(KeyError):
        until(client, lambda: client.sessions["absent"])


def test_closing_wakes_whoever_waits(client):
    waiting = threading.Event()
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(until, client, waiting.set)
        assert waiting.wait(PATIENCE)
        client.close()
        with pytest.raises(turnsync.TurnsyncError, match="closed"):
            waiter.result(PATIENCE)
