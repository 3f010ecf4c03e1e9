"""Faults that other clients of agent servers have shipped, each staged as it was met."""

import time

import pytest

from tests.clients import PATIENCE, await_state, only, read_text, read_until, until
from tests.transcripts import edges_of, ending, tools_of
from turnsync import Skipped, TurnEnded, Unrecognised
from turnsync.client import link
from turnsync.testing import ScriptedServer

STREAM = "GET /global/event"


def reconnect(server, client):
    resyncs = client.connection.resyncs
    server.drop_connections()
    until(client, lambda: client.connection.resyncs > resyncs)


def await_frames(server, client):
    """Return once the client has read all that the stream has carried so far."""
    marker = server.create_session()
    until(client, lambda: marker in client.sessions)


# Stuck busy


def test_the_spinner_does_not_outlive_a_turn_that_ended_in_an_outage(server, session_id, connect):
    client, script = connect(server.url, recheck_after=3600), server.start_turn(session_id)
    await_state(client, session_id, "working")
    with server.outage():
        script.finish()
    assert await_state(client, session_id, "idle").started_at is None


def test_tool_timers_stop_when_the_server_has_died(server, client, session_id):
    turn = client.send(session_id, "Hello")
    server.next_turn().tool("bash", command="make")
    server.restart()
    assert turn.wait(PATIENCE).outcome == "interrupted"
    messages = client.messages(session_id)
    assert (messages[-1].interrupted, [call.state for call in tools_of(messages)]) == (True, ["interrupted"])


def test_a_stop_that_succeeds_ends_the_turn_once_as_aborted(server, client, session_id):
    events = client.events(session_id)
    server.start_turn(session_id).say("Working")
    await_state(client, session_id, "working")
    client.abort(session_id)
    assert client.sessions[session_id].state == "idle"
    await_frames(server, client)
    client.close()
    assert edges_of(events) == ["started", "aborted"]


# Missed or stale approvals


def test_pending_requests_are_listed_at_first_connect_and_at_each_reconnect(server, session_id, connect):
    script = server.start_turn(session_id)
    first = script.ask_permission("make")
    client = connect(server.url, recheck_after=3600)
    assert [request.id for request in client.sessions[session_id].requests] == [first.id]
    with server.swallowing():
        second = script.ask_question("Which?")
    reconnect(server, client)
    assert [request.id for request in client.sessions[session_id].requests] == [first.id, second.id]


@pytest.mark.parametrize("clicked", [True, False])
def test_a_request_that_was_settled_unseen_does_not_stay_clickable(server, client, session_id, clicked):
    asked = server.start_turn(session_id).ask_permission("make")
    [request] = await_state(client, session_id, "waiting").requests
    with server.swallowing():
        asked.approve()
    if clicked:
        assert client.approve(request) is False
    else:
        reconnect(server, client)
    assert client.sessions[session_id].state == "working"


def test_an_ask_suspends_the_turn_and_the_answer_lets_it_end(server, client, session_id):
    events, turn = client.events(session_id), client.send(session_id, "Hello")
    script = server.next_turn()
    script.ask_question("Which?", ["A"])
    session = await_state(client, session_id, "waiting")
    assert (session.working, turn.result) == (True, None)
    client.answer(session.requests[0], "A")
    script.finish()
    assert edges_of(read_until(events, TurnEnded)) == ["started", "completed"]
    assert client.sessions[session_id].state == "idle"


# Lost or duplicated text


def test_a_full_part_after_its_deltas_does_not_double_the_answer(server, client, session_id):
    turn = client.send(session_id, "Hello")
    script, stream = server.next_turn(), turn.text_stream
    script.say("ha ha ", pace=0)
    read_text(stream, "ha ha ")
    script.finish()
    assert (list(stream), turn.result.text) == ([], "ha ha ")


def test_deltas_and_snapshots_that_arrive_together_fold_in_order(server, client, session_id):
    turn = client.send(session_id, "Hello")
    script = server.next_turn()
    client.messages(session_id)
    script.say("a")
    part = server.messages(session_id)[-1]["parts"][-1]
    with server.delaying():
        script.say("b")
        server.emit({"type": "message.part.updated", "properties": {"part": {**part, "text": "ab"}}})
        script.say("c")
    read_text(turn.text_stream, "abc")
    assert client.messages(session_id)[-1].text == "abc"


def test_resuming_does_not_clone_the_previous_answer(server, session_id, connect):
    earlier = server.start_turn(session_id, "One")
    earlier.say("First answer")
    earlier.finish()
    script, client = server.start_turn(session_id, "Two"), connect(server.url)
    client.messages(session_id)
    turn = client.follow(session_id)
    script.say("Second answer")
    script.finish()
    assert "".join(turn.text_stream) == "Second answer"
    assert [each.text for each in client.messages(session_id)] == [
        "One",
        "First answer",
        "Two",
        "Second answer",
    ]


def test_at_the_end_of_a_turn_fetched_state_wins_over_streamed(server, client, session_id):
    turn = client.send(session_id, "Hello")
    script = server.next_turn()
    script.say("Half")
    read_text(turn.text_stream, "Half")
    with server.swallowing("message.part.*"):
        script.say(" and the rest")
        script.finish()
    assert turn.wait(PATIENCE).text == client.messages(session_id)[-1].text == "Half and the rest"


# Subagents


def test_a_childs_approval_shows_on_the_root_and_on_no_other_session(server, client, session_id):
    other, child = server.create_session(), server.start_turn(session_id).subagent()
    child.ask_permission("make")
    assert await_state(client, session_id, "waiting").requests[0].session_id == child.session_id
    assert client.sessions[other].requests == ()


def test_a_grandchilds_approval_shows_on_the_whole_chain(server, session_id, connect):
    child = server.start_turn(session_id).subagent()
    asked = child.subagent().ask_permission("make")
    sessions = connect(server.url).sessions.values()
    assert [[request.id for request in each.requests] for each in sessions] == [[asked.id]] * 3


def test_a_continuation_after_the_turn_has_closed_ends_too(server, client, session_id):
    turn = client.send(session_id, "Hello")
    server.next_turn().finish()
    turn.wait(PATIENCE)
    events, continuation = client.events(session_id), server.start_turn(session_id, "The job is done")
    await_state(client, session_id, "working")
    continuation.finish()
    assert edges_of(read_until(events, TurnEnded)) == ["started", "completed"]
    assert client.sessions[session_id].state == "idle"


def test_a_parent_is_not_done_while_a_background_child_works(server, client, session_id):
    parent, child = (
        server.start_turn(session_id),
        server.start_turn(server.create_session(parent_id=session_id)),
    )
    parent.finish()
    await_frames(server, client)
    session = client.sessions[session_id]
    assert (session.working, session.tree_working, session.state) == (False, True, "working")
    child.finish()
    await_state(client, session_id, "idle")


# Protocol drift between server versions


def test_both_spellings_of_an_approval_are_understood(server, client, session_id):
    server.start_turn(session_id)
    older = {"id": "per_1", "sessionID": session_id, "type": "bash", "pattern": "make"}
    server.emit({"type": "permission.updated", "properties": older})
    assert await_state(client, session_id, "waiting").requests[0].title == "bash: make"
    reply = {"sessionID": session_id, "permissionID": "per_1", "response": "once"}
    server.emit({"type": "permission.replied", "properties": reply})
    await_frames(server, client)
    assert client.sessions[session_id].requests == ()


def test_an_approval_under_an_unknown_name_is_found_in_the_pending_list(server, session_id, connect):
    client = connect(server.url, recheck_after=0.05)
    with server.swallowing("permission.*"):
        asked = server.start_turn(session_id).ask_permission("make")
    assert await_state(client, session_id, "waiting").requests[0].id == asked.id


def test_unknown_events_are_exposed_and_an_unconfirmed_session_is_not_idle(server, connect):
    old = server.create_session(directory="/old", age=7 * 86400)
    client = connect(server.url)
    events = client.events()
    server.emit({"type": "session.renamed.busy", "properties": {"sessionID": old}})
    assert read_until(events, Unrecognised)[-1] == Unrecognised("session.renamed.busy", {"sessionID": old})
    assert client.sessions[old].state == "unknown"


# False idle, finished too early


def test_empty_status_maps_before_generation_starts_do_not_close_the_turn(server, client, session_id):
    with server.delaying(), server.fail_next("/session/status", 200, times=None, body=b"{}"):
        turn = client.send(session_id, "Hello")
        for _ in range(2):
            client.resync()
            assert (turn.result, client.sessions[session_id].working) == (None, True)
    script = server.next_turn()
    script.say("Late")
    script.finish()
    assert ending(turn) == ("completed", "Late")


def test_an_accepted_prompt_reads_working_before_the_server_says_so(server, client, session_id):
    server.fail_next("POST /session/*/prompt_async", 204, body=b"")
    client.send(session_id, "Hello")
    client.resync()
    assert (server.running_turn(session_id), client.sessions[session_id].state) == (None, "working")


def test_a_reopened_tab_shows_a_running_session_as_running(server, session_id, connect):
    server.start_turn(session_id)
    assert connect(server.url).sessions[session_id].state == "working"


# Zombie sockets, sleep and wake


def test_a_dead_socket_is_found_by_its_silence_in_bytes(connect):
    with ScriptedServer(heartbeat=None) as server:
        client = connect(server.url, stream_timeout=0.5)
        for _ in range(14):
            server.send_raw(b": heartbeat\n\n")
            with pytest.raises(TimeoutError):
                client.wait_until(lambda: client.connection.state != "live", 0.05)
        assert len(server.requests_to(STREAM)) == 1
        with server.silence():
            unheard = server.create_session()
            until(client, lambda: unheard in client.sessions)


def test_waking_from_sleep_resyncs_without_waiting_for_the_watchdog(server, connect, monkeypatch):
    monkeypatch.setattr(link, "_CLOCK_CHECK", 0.01)
    client, wall_clock = connect(server.url, stream_timeout=3600), time.time
    with server.silence():
        unheard = server.create_session()
        monkeypatch.setattr(time, "time", lambda: wall_clock() + 600)
        until(client, lambda: unheard in client.sessions)


# Memory growth


def test_transcripts_beyond_the_budget_are_dropped_and_reloaded_on_demand(server, connect):
    watched, *others = (server.create_session() for _ in range(5))
    for session_id in (watched, *others):
        script = server.start_turn(session_id)
        script.say("x" * 40_000)
        script.finish()
    client = connect(server.url, transcript_budget=100_000)
    with client.events(watched):
        first = [client.messages(each) for each in (watched, *others)][1]
        assert client.loaded_messages(watched) is not None
    assert client.loaded_messages(others[0]) is None
    assert client.messages(others[0]) == first


def test_the_stream_is_drained_though_nobody_reads_and_closed_when_abandoned(server, client, session_id):
    unread, turn = client.events(), client.send(session_id, "Hello")
    script = server.next_turn()
    script.say("x" * 4_000_000)
    await_frames(server, client)
    assert turn.result is None
    with server.silence():
        unread.close()
        client.close()
        server.wait_until(lambda: server.open_streams == 0)


# Directory scoping


def test_work_and_approvals_in_a_subdirectory_are_seen(server, session_id, connect):
    below = server.create_session(directory="/project/packages/api")
    asked, client = server.start_turn(below).ask_permission("make"), connect(server.url)
    assert [client.sessions[each].state for each in (session_id, below)] == ["idle", "waiting"]
    assert client.approve(client.sessions[below].requests[0])
    assert asked.reply == "once"


# Sequence gaps


def test_a_counter_that_restarts_with_the_connection_raises_no_alarm(connect):
    with ScriptedServer(manual=True, status_seq=True) as server:
        session_id, client = server.create_session(), connect(server.url, recheck_after=3600)
        events = client.events()
        server.start_turn(session_id).finish()
        read_until(events, TurnEnded)
        server.restart()
        until(client, lambda: client.connection.resyncs == 2)
        server.start_turn(session_id).finish()
        read = read_until(events, TurnEnded)
        assert (edges_of(read), only(read, Skipped)) == (["started", "completed"], [])
        assert client.connection.resyncs == 2
