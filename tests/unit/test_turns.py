"""A turn: its text, its place in the queue, and the ways it can end."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnsync
from tests.clients import PATIENCE, await_state, read_text, until
from tests.transcripts import ending
from turnsync.client import stopping
from turnsync.testing import ScriptedServer

ABORT = "POST /session/*/abort"


def answer_next(server, text):
    script = server.next_turn()
    script.say(text)
    script.finish()
    return script.prompt


def sent(server):
    return [prompt.text for prompt in server.prompts]


def test_the_text_has_a_blank_line_between_steps_and_no_reasoning_or_summary(server, client, session_id):
    turn = client.send(session_id, "Hello")
    script, stream = server.next_turn(), turn.text_stream
    script.think("Hmm")
    script.say("Before")
    read_text(stream, "Before")
    script.tool("bash", command="make").finish()
    script.compact()
    script.say("After")
    read_text(stream, "\n\nAfter")
    script.finish()
    assert list(stream) == []
    assert "".join(turn.text_stream) == turn.result.text == "Before\n\nAfter"


def test_the_stream_waits_at_a_hole_and_then_gives_the_rest(server, client, session_id):
    turn = client.send(session_id, "Hello")
    script, stream = server.next_turn(), turn.text_stream
    script.say("One ")
    read_text(stream, "One ")
    with server.outage():
        script.say("two ")
    until(client, lambda: client.connection.resyncs > 1)
    script.say("three")
    script.finish()
    assert "".join(stream) == "two three"


def test_updates_hold_back_within_the_interval_and_never_repeat(server, client, session_id):
    turn = client.send(session_id, "Hello")
    script, updates = server.next_turn(), turn.updates(min_interval=3600)
    script.say("All")
    assert next(updates) == "All"
    script.finish()
    assert list(updates) == []


def test_updates_skip_to_the_newest_text_and_end_with_the_final_one(server, client, session_id):
    turn = client.send(session_id, "Hello")
    script, updates = server.next_turn(), turn.updates(min_interval=0.01)
    script.say("One ")
    assert next(updates) == "One "
    script.say("two three", pace=0)
    script.finish()
    turn.wait(PATIENCE)
    assert list(updates) == ["One two three"]


def test_text_that_a_provider_retry_discards_is_not_in_the_result(server, client, session_id):
    turn = client.send(session_id, "Hello")
    script, updates = server.next_turn(), turn.updates(0)
    script.say("False start")
    assert next(updates) == "False start"
    script.retrying()
    script.say("Answer")
    script.finish()
    assert list(updates)[-1] == turn.result.text == "Answer"


def test_a_timeout_in_wait_leaves_the_turn_running(server, client, session_id):
    turn = client.send(session_id, "Hello")
    with pytest.raises(TimeoutError, match=session_id):
        turn.wait(0.01)
    assert (turn.result, client.sessions[session_id].working) == (None, True)
    answer_next(server, "Late")
    assert ending(turn) == ("completed", "Late")


def test_follow_gives_the_running_turn_whoever_started_it(server, client, session_id):
    assert client.follow(session_id) is None
    script = server.start_turn(session_id)
    script.say("Theirs")
    await_state(client, session_id, "working")
    turn = client.follow(session_id)
    read_text(turn.text_stream, "Theirs")
    turn.abort()
    assert (script.outcome, ending(turn)) == ("aborted", ("aborted", "Theirs"))


def test_queued_prompts_wait_behind_anyones_turn_and_go_one_at_a_time(server, client, session_id):
    theirs = server.start_turn(session_id)
    await_state(client, session_id, "working")
    turns = [client.send(session_id, text) for text in "abc"]
    assert sent(server) == []
    theirs.finish()
    for count, turn in enumerate(turns, 1):
        script = server.next_turn()
        assert sent(server) == list("abc"[:count])
        script.say(script.prompt.upper())
        script.finish()
        assert ending(turn) == ("completed", script.prompt.upper())


def test_no_prompt_goes_out_between_an_idle_and_the_closing_of_the_last_message(server, client, session_id):
    failing, following = client.send(session_id, "One"), client.send(session_id, "Two")
    with server.next_turn().failing("Broken"):
        await_state(client, session_id, "idle")
        client.resync()
        assert sent(server) == ["One"]
    answer_next(server, "Fine")
    assert (failing.wait(PATIENCE).error, ending(following)) == ("Broken", ("completed", "Fine"))


def test_a_steering_prompt_passes_the_queue_and_shares_the_end(server, client, session_id):
    first = client.send(session_id, "One")
    script = server.next_turn()
    client.send(session_id, "Held")
    steering = client.send(session_id, "Steer", when_busy="steer")
    assert sent(server) == ["One", "Steer"]
    script.say("A")
    script.finish()
    answer_next(server, "B")
    assert (ending(first), ending(steering)) == (("completed", "A\n\nB"), ("completed", "B"))
    assert server.next_turn().prompt == "Held"


@pytest.mark.parametrize("when_busy", ["steer", "reject"])
def test_an_idle_session_takes_a_prompt_in_any_mode(server, client, session_id, when_busy):
    turn = client.send(session_id, "Hello", when_busy=when_busy)
    with pytest.raises(turnsync.SessionBusy, match="queue the prompt"):
        client.send(session_id, "Again", when_busy="reject")
    answer_next(server, "Hi")
    assert (ending(turn), sent(server)) == (("completed", "Hi"), ["Hello"])


def test_prompts_from_many_threads_each_get_their_own_answer(connect):
    with ScriptedServer() as server, ThreadPoolExecutor(8) as pool:
        client, session_id = connect(server.url), server.create_session()
        answers = pool.map(lambda n: client.send(session_id, str(n)).wait(PATIENCE).text, range(8))
        assert list(answers) == [f"You said: {n}" for n in range(8)]


def test_a_session_is_free_in_the_very_step_in_which_its_turn_ends():
    async def main(server):
        async with turnsync.aconnect(server.url) as client:
            session_id = (await client.ask("fail")).session_id
            await (await client.retry(session_id)).wait()
            await client.send(session_id, "Again", when_busy="reject")
            assert len(server.prompts) == 3

    with ScriptedServer(lambda turn: turn.fail() if turn.prompt == "fail" else None) as server:
        asyncio.run(main(server))


def test_aborting_a_held_turn_withdraws_only_its_own_prompt(server, client, session_id):
    running, withdrawn, kept = (client.send(session_id, text) for text in "abc")
    withdrawn.abort()
    assert withdrawn.result.outcome == "aborted"
    assert not server.requests_to(ABORT)
    server.next_turn()
    running.abort()
    answer_next(server, "Kept")
    assert (running.result.outcome, ending(kept)) == ("aborted", ("completed", "Kept"))
    assert sent(server) == ["a", "c"]


def test_aborting_the_session_aborts_its_held_prompts_too(server, client, session_id):
    turns = [client.send(session_id, text) for text in "abc"]
    client.abort(session_id)
    assert [turn.result.outcome for turn in turns] == ["aborted"] * 3
    assert (client.sessions[session_id].state, sent(server)) == ("idle", ["a"])


def test_aborting_a_turn_that_has_ended_stops_no_other(server, client, session_id):
    old = client.send(session_id, "One")
    answer_next(server, "Done")
    old.wait(PATIENCE)
    client.send(session_id, "Two")
    old.abort()
    assert (old.result.outcome, server.requests_to(ABORT)) == ("completed", [])


@pytest.mark.usefixtures("short_pauses")
def test_an_abort_is_repeated_until_it_arrives(server, client, session_id):
    turn = client.send(session_id, "Hello")
    server.lose_request(ABORT, times=2)
    turn.abort()
    assert (turn.result.outcome, len(server.requests_to(ABORT))) == ("aborted", 3)


@pytest.mark.usefixtures("short_pauses")
def test_an_abort_that_never_arrives_raises_and_the_turn_goes_on(server, client, session_id, monkeypatch):
    monkeypatch.setattr(stopping, "_STOPPING_TIME", 0.05)
    turn = client.send(session_id, "Hello", on_request=lambda _: True)
    server.lose_request(ABORT, times=None)
    with pytest.raises(turnsync.ConnectError):
        turn.abort()
    script = server.next_turn()
    assert script.ask_permission("make").wait()
    script.finish()
    assert turn.wait(PATIENCE).outcome == "completed"


def test_on_close_running_turns_are_lost_and_held_prompts_raise(server, client, session_id):
    running, held = client.send(session_id, "One"), client.send(session_id, "Two")
    script = server.next_turn()
    script.say("So far")
    read_text(running.text_stream, "So far")
    client.close()
    assert (ending(running), script.outcome) == (("lost", "So far"), None)
    for call in (held.wait, lambda: list(held.text_stream), lambda: client.send(session_id, "Three")):
        with pytest.raises(turnsync.TurnsyncError, match="closed"):
            call()
    held.abort()
    client.close()
    assert sent(server) == ["One"]


@pytest.mark.parametrize("by_us", [True, False])
def test_deleting_a_session_aborts_its_running_and_held_turns(server, client, session_id, by_us):
    turns = [client.send(session_id, text) for text in "ab"]
    (client if by_us else server).delete_session(session_id)
    assert [turn.wait(PATIENCE).outcome for turn in turns] == ["aborted", "aborted"]
    assert (session_id in client.sessions, sent(server)) == (False, ["a"])


def test_an_evicted_session_loses_its_turns_and_comes_back_when_used(server, client, session_id):
    running, held = (client.send(session_id, text) for text in "ab")
    client.resync()
    client.evict(session_id)
    assert running.wait(PATIENCE).outcome == "lost"
    assert "evicted" in held.wait(PATIENCE).error
    assert client.messages(session_id)[0].text == "a"
    assert client.sessions[session_id].state == "working"


def test_a_retry_keeps_the_agent_and_is_marked_synthetic(server, client, session_id):
    turn = client.send(session_id, "Hello", agent="plan")
    turn.abort()
    client.retry(session_id)
    assert (server.prompts[-1].synthetic, server.prompts[-1].body["agent"]) == (True, "plan")
    with pytest.raises(turnsync.SessionBusy):
        client.retry(session_id)


def test_there_is_nothing_to_retry_without_a_failure(server, client, session_id):
    with pytest.raises(turnsync.TurnsyncError, match="did not fail"):
        client.retry(session_id)
    turn = client.send(session_id, "Hello")
    answer_next(server, "Fine")
    turn.wait(PATIENCE)
    with pytest.raises(turnsync.TurnsyncError, match="did not fail"):
        client.retry(session_id)
