"""Stall recovery, and each guard that must hold it back."""

import pytest

from tests.clients import PATIENCE, await_state, only, read_until
from tests.transcripts import ending, prompts_of
from turnsync import StallRecovered, StallRecovery

SOON = StallRecovery(after=0.05)
ABORT = "POST /session/*/abort"
MESSAGES = "GET /session/*/message"


def compact(server, session_id):
    script = server.start_turn(session_id)
    script.compact()
    script.finish()
    return session_id


@pytest.fixture
def session_id(server):
    return compact(server, server.create_session("Old", directory="/elsewhere"))


def assert_left_alone(server, turn, script):
    """Long after the stall time, the turn is still the server's to finish."""
    with pytest.raises(TimeoutError):
        turn.wait(4 * SOON.after)
    assert not server.requests_to(ABORT)
    assert not server.requests_to("POST /session")
    script.abort()
    assert turn.wait(PATIENCE).session_id == script.session_id


def test_a_stalled_prompt_gets_one_reply_in_a_fresh_session(server, client, session_id, caplog):
    events = client.events()
    turn = client.send(session_id, "Hello", recover=SOON, on_request=lambda _: True)
    stalled, fresh = server.next_turn(), server.next_turn()
    assert fresh.ask_permission("make").wait()
    fresh.say("Recovered")
    fresh.finish()
    assert "".join(turn.text_stream) == "Recovered"
    assert (stalled.outcome, turn.result.outcome, turn.result.error) == ("aborted", "completed", None)
    assert turn.session_id == turn.result.session_id == fresh.session_id
    assert read_until(events, StallRecovered)[-1] == StallRecovered(session_id, fresh.session_id)
    assert prompts_of(client.messages(fresh.session_id)) == ["Hello"]
    moved = client.sessions[fresh.session_id]
    assert (moved.title, moved.directory, client.sessions[session_id].state) == ("Old", "/elsewhere", "idle")
    [warning] = caplog.messages
    assert session_id in warning and fresh.session_id in warning


def test_the_fresh_session_keeps_the_model_and_agent_that_stalled(server, client, session_id):
    client.send(session_id, "Hello", recover=SOON)
    server.next_turn(), server.next_turn()
    again = server.prompts[-1].body
    assert (again["agent"], again["model"]["modelID"]) == ("build", "scripted")


def test_the_old_session_is_free_once_the_turn_has_moved(server, client, session_id):
    turn = client.send(session_id, "Hello", recover=SOON)
    _, fresh = server.next_turn(), server.next_turn()
    client.send(session_id, "Other", when_busy="reject")
    assert server.next_turn().session_id == session_id
    client.abort(session_id)
    assert fresh.outcome is None
    turn.abort()
    assert (fresh.outcome, turn.result.outcome) == ("aborted", "aborted")


def test_a_turn_is_recovered_only_once(server, client, session_id):
    events = client.events()
    turn = client.send(session_id, "Hello", recover=StallRecovery(SOON.after, compacted_only=False))
    _, fresh = server.next_turn(), server.next_turn()
    server.requests.clear()
    assert_left_alone(server, turn, fresh)
    client.close()
    assert len(only(events, StallRecovered)) == 1


def test_without_the_option_nothing_is_recovered(server, client, session_id):
    assert_left_alone(server, client.send(session_id, "Hello"), server.next_turn())


def test_a_session_that_was_never_compacted_is_recovered_only_on_request(server, client):
    session_id = server.create_session()
    assert_left_alone(server, client.send(session_id, "Hello", recover=SOON), server.next_turn())
    client.send(session_id, "Hello", recover=StallRecovery(SOON.after, compacted_only=False))
    assert [server.next_turn().session_id == session_id for _ in range(2)] == [True, False]


def test_a_subagents_session_is_not_recovered(server, client, session_id):
    child = compact(server, server.create_session(parent_id=session_id))
    client.resync()
    assert_left_alone(server, client.send(child, "Hello", recover=SOON), server.next_turn())


SIGNS_OF_LIFE = {
    "text": lambda script: script.say("A"),
    "reasoning": lambda script: script.think("Hmm"),
    "a running tool": lambda script: script.tool("bash", command="make"),
    "a finished tool": lambda script: script.tool("bash", command="make").finish(),
    "a permission": lambda script: script.ask_permission("make"),
    "a question": lambda script: script.ask_question("Which?"),
    "a subagent": lambda script: script.subagent(),
    "a provider retry": lambda script: script.retrying(),
    "a compaction": lambda script: script.compact(),
}


@pytest.mark.parametrize("seen", [True, False], ids=["seen", "still on its way"])
@pytest.mark.parametrize("sign", SIGNS_OF_LIFE)
def test_a_sign_of_life_holds_recovery_back(server, client, session_id, sign, seen):
    with server.fail_next(MESSAGES, 503, times=None):
        turn, script = client.send(session_id, "Hello", recover=SOON), server.next_turn()
        with server.swallowing("nothing" if seen else "*"):
            SIGNS_OF_LIFE[sign](script)
    assert_left_alone(server, turn, script)


def test_a_steered_turn_is_not_recovered(server, client, session_id):
    with server.fail_next(MESSAGES, 503, times=None):
        turn, script = client.send(session_id, "Hello", recover=SOON), server.next_turn()
        client.send(session_id, "And this", when_busy="steer")
    assert_left_alone(server, turn, script)


def test_output_that_turns_up_during_the_abort_is_not_asked_for_again(
    server, client, session_id, monkeypatch
):
    with server.fail_next(MESSAGES, 503, times=None):
        turn, script = client.send(session_id, "Hello", recover=SOON), server.next_turn()
        stop = script.abort
        monkeypatch.setattr(script, "abort", lambda: (script.say("Just in time"), stop()))
    assert ending(turn) == ("aborted", "Just in time")
    assert len(server.prompts) == 1


def test_a_turn_that_its_caller_aborts_meanwhile_is_not_sent_again(server, client, session_id):
    with server.hold_next("POST /session") as creating:
        turn = client.send(session_id, "Hello", recover=SOON)
        creating.wait_until_reached()
        turn.abort()
    assert (turn.wait(PATIENCE).outcome, len(server.prompts)) == ("aborted", 1)


def test_an_outage_is_no_stall(server, client, session_id):
    with server.fail_next(MESSAGES, 503, times=None):
        turn, script = client.send(session_id, "Hello", recover=SOON), server.next_turn()
        with server.outage():
            server.wait_for_request(MESSAGES, len(server.requests_to(MESSAGES)) + 1)
            script.say("Unseen")
            script.finish()
    assert (ending(turn), len(server.prompts)) == (("completed", "Unseen"), 1)


def test_a_transcript_that_cannot_be_read_leaves_the_turn_running(server, client, session_id, caplog):
    with server.fail_next(MESSAGES, 200, times=None, body=b"<html>") as broken:
        turn, script = client.send(session_id, "Hello", recover=SOON), server.next_turn()
        broken.wait_until_reached(4)
    await_state(client, session_id, "working")
    assert_left_alone(server, turn, script)
    assert "could not be recovered" in caplog.text


def test_when_no_fresh_session_can_be_had_the_log_says_so(server, client, session_id, caplog):
    server.fail_next("POST /session", 400)
    assert client.send(session_id, "Hello", recover=SOON).wait(PATIENCE).outcome == "aborted"
    assert "could not be recovered" in caplog.text
