"""What must hold on every server that has the feature, through both clients."""

import pytest

import turnsync
from tests.clients import PATIENCE, await_state, only, read_text, read_until, until
from tests.transcripts import prompts_of, tools_of
from turnsync import TurnEnded, TurnStarted

needs = pytest.mark.needs


def test_the_backend_is_detected(harness, client):
    assert client.backend == harness.name
    assert (client.connection.state, client.connection.resyncs) == ("live", 1)


def test_a_text_turn_streams_its_answer_and_starts_and_ends_once(harness, client, session_id):
    case, events = harness.case("text"), client.events(session_id)
    turn = client.send(session_id, case.prompt)
    assert "".join(turn.text_stream) == case.answer
    result = turn.wait(PATIENCE)
    assert (result.outcome, result.text, result.error) == ("completed", case.answer, None)
    assert client.sessions[session_id].state == "idle"
    assert turnsync.to_chat_messages(client.messages(session_id)) == [
        {"role": "user", "content": case.prompt},
        {"role": "assistant", "content": case.answer},
    ]
    client.resync()
    client.close()
    edges = [type(event) for event in events if isinstance(event, TurnStarted | TurnEnded)]
    assert edges == [TurnStarted, TurnEnded]


def test_a_new_client_that_repeats_a_prompt_gets_a_new_answer(harness, client, connect, session_id):
    prompt = harness.case("text").prompt
    first = client.send(session_id, prompt).wait(PATIENCE)
    second = connect(harness.url, **harness.options).send(session_id, prompt).wait(PATIENCE)
    assert (second.outcome, second.text) == ("completed", first.text)
    assert {each.id for each in first.messages}.isdisjoint(each.id for each in second.messages)


@needs("tool")
def test_a_tool_call_is_in_the_result_and_in_a_cold_load(harness, client, connect, session_id):
    case = harness.case("tool")
    result = client.send(session_id, case.prompt, on_request=lambda _: True).wait(PATIENCE)
    assert (result.outcome, result.text) == ("completed", case.answer)
    [call] = tools_of(result.messages)
    assert call.state == "completed"
    assert call.name and call.input and call.output
    cold = connect(harness.url, **harness.options).messages(session_id)
    assert turnsync.to_chat_messages(cold) == turnsync.to_chat_messages(client.messages(session_id))


@needs("empty")
def test_an_empty_turn_ends(harness, client, session_id):
    result = client.send(session_id, harness.case("empty").prompt).wait(PATIENCE)
    assert (result.outcome, result.text) == (harness.empty_outcome, "")
    assert client.sessions[session_id].state == "idle"


@needs("failed")
def test_a_failed_turn_ends_with_its_error(harness, client, session_id):
    result = client.send(session_id, harness.case("failed").prompt).wait(PATIENCE)
    assert result.outcome == "failed"
    assert result.error
    assert client.sessions[session_id].state == "idle"


@needs("aborted")
def test_an_aborted_turn_keeps_its_text_and_the_next_prompt_is_answered(harness, client, session_id):
    case, following = harness.case("gated"), harness.case("text")
    turn = client.send(session_id, case.prompt)
    read_text(turn.text_stream, case.head)
    turn.abort()
    after = client.send(session_id, following.prompt)
    result = turn.wait(PATIENCE)
    assert (result.outcome, result.text.strip()) == ("aborted", case.head.strip())
    assert (after.wait(PATIENCE).outcome, after.result.text) == ("completed", following.answer)


@needs("approval")
def test_an_approval_waits_and_is_answered_once(harness, client, session_id):
    case = harness.case("approval")
    turn = client.send(session_id, case.prompt)
    [request] = await_state(client, session_id, "waiting").requests
    assert request.kind == "permission"
    assert request.title
    assert not case.has_run()
    assert client.approve(request) is True
    assert client.approve(request) is False
    result = turn.wait(PATIENCE)
    assert (result.outcome, result.text) == ("completed", case.answer)
    assert case.has_run()
    assert prompts_of(client.messages(session_id)) == [case.prompt]


@needs("approval")
def test_a_rejected_command_does_not_run(harness, client, session_id):
    case = harness.case("approval")
    result = client.send(session_id, case.prompt, on_request=lambda _: False).wait(PATIENCE)
    assert result.outcome in ("aborted", "completed")
    assert not case.has_run()
    assert client.sessions[session_id].requests == ()


def test_queued_prompts_each_get_their_own_answer(harness, client, session_id):
    cases = [harness.case("gated"), harness.case("text"), harness.case("text")]
    turns = [client.send(session_id, case.prompt) for case in cases]
    cases[0].wait_reached()
    with pytest.raises(turnsync.SessionBusy):
        client.send(session_id, "Not now", when_busy="reject")
    cases[0].release()
    results = [turn.wait(PATIENCE) for turn in turns]
    assert [(each.outcome, each.text) for each in results] == [("completed", case.answer) for case in cases]
    assert prompts_of(client.messages(session_id)) == [case.prompt for case in cases]


@needs("late_join")
def test_a_late_joiner_sees_the_turn_and_gets_all_its_text(harness, client, connect, session_id):
    case = harness.case("gated")
    read_text(client.send(session_id, case.prompt).text_stream, case.head)
    late = connect(harness.url, **harness.options)
    session = late.sessions[session_id]
    assert session.state == "working"
    assert session.started_at is not None
    followed = late.follow(session_id)
    case.release()
    assert "".join(followed.text_stream) == case.answer
    assert followed.wait(PATIENCE).outcome == "completed"
    assert late.sessions[session_id].started_at is None


def test_text_is_exact_when_the_turn_ends_during_an_outage(harness, client, session_id):
    case, events = harness.case("gated"), client.events(session_id)
    turn = client.send(session_id, case.prompt)
    stream = turn.text_stream
    head = read_text(stream, case.head)
    with harness.outage():
        until(client, lambda: client.connection.state == "reconnecting")
        case.release()
        harness.wait_idle(session_id)
        assert client.sessions[session_id].working
    assert head + "".join(stream) == case.answer
    assert turn.wait(PATIENCE).outcome == "completed"
    assert len(only(read_until(events, TurnEnded), TurnStarted)) == 1
    assert client.sessions[session_id].state == "idle"


def test_text_is_exact_when_the_connection_is_cut_mid_text(harness, client, session_id):
    case = harness.case("gated")
    turn = client.send(session_id, case.prompt)
    stream = turn.text_stream
    head = read_text(stream, case.head)
    with harness.outage():
        until(client, lambda: client.connection.state == "reconnecting")
    until(client, lambda: client.connection.resyncs > 1)
    assert client.sessions[session_id].state == "working"
    case.release()
    assert head + "".join(stream) == case.answer == turn.wait(PATIENCE).text


@needs("kill9")
def test_nothing_stays_working_after_kill_9(harness, client, session_id):
    case = harness.case("gated")
    turn = client.send(session_id, case.prompt)
    read_text(turn.text_stream, case.head)
    harness.kill9_and_restart()
    case.release()
    assert turn.wait(2 * PATIENCE).outcome in harness.after_kill9
    await_state(client, session_id, "idle")
    assert all(call.done for call in tools_of(client.messages(session_id)))


@needs("retry")
def test_a_retry_continues_without_repeating_the_prompt(harness, client, session_id):
    case = harness.case("fails_once")
    assert client.send(session_id, case.prompt).wait(PATIENCE).outcome == "failed"
    result = client.retry(session_id).wait(PATIENCE)
    assert (result.outcome, result.text) == ("completed", case.answer)
    assert prompts_of(client.messages(session_id)) == [case.prompt]


@needs("delete")
def test_deleting_a_working_session_aborts_its_turn(harness, client, session_id):
    case = harness.case("gated")
    turn = client.send(session_id, case.prompt)
    case.wait_reached()
    client.delete_session(session_id)
    assert session_id not in client.sessions
    assert turn.wait(PATIENCE).outcome == "aborted"
    client.resync()
    assert session_id not in client.sessions
