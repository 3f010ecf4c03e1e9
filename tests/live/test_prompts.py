"""Prompts on the real servers: their options, their order, and their way through faults."""

import base64
from pathlib import Path

import pytest

import turnsync
from tests.clients import PATIENCE, await_state, only, read_text, read_until
from tests.rig import scripts
from tests.rig.process import wait_for
from tests.transcripts import edges_of, ending, parts_of, prompts_of, tools_of
from turnsync import FilePart, SessionChanged, StallRecovered, StallRecovery, TurnEnded

pytestmark = pytest.mark.live


@pytest.fixture
def client(connect, server, proxy):
    return connect(proxy.url, password=server.password, recheck_after=0.3)


@pytest.fixture
def session_id(client):
    return client.create_session(title="Prompts").id


def answered(prompt):
    return "completed", scripts.answer(prompt)


def is_prompt(request):
    return request.method == "POST" and request.path.endswith(("/prompt", "/prompt_async"))


def test_three_queued_prompts_with_a_failing_one_between_get_three_right_results(server, client, session_id):
    prompts = [scripts.gated("first"), scripts.error(), scripts.text()]
    first, middle, last = (client.send(session_id, prompt) for prompt in prompts)
    server.model.gate("first").release()
    assert ending(first) == answered(prompts[0])
    assert ending(middle) == ("failed", "")
    assert scripts.ERROR_MESSAGE in middle.result.error
    assert ending(last) == answered(prompts[2])
    assert [prompts_of(turn.result.messages) for turn in (first, middle, last)] == [[p] for p in prompts]
    assert [turn.outcome for turn in client.turns(session_id)] == ["completed", "failed", "completed"]


def test_a_prompt_straight_after_someone_elses_abort_outlives_the_old_idle(server, client, session_id):
    for _ in range(3):
        tool, prompt = server.gated_command(), scripts.text()
        old = client.send(session_id, scripts.shell(tool.command))
        tool.wait_reached()
        server.abort(session_id)
        assert ending(client.send(session_id, prompt)) == answered(prompt)
        assert old.result.outcome == "aborted"


def test_an_abort_straight_after_the_prompt_stops_it(client, session_id):
    turn = client.send(session_id, scripts.stall())
    turn.abort()
    assert turn.result.outcome == "aborted"
    assert client.sessions[session_id].state == "idle"
    prompt = scripts.text()
    assert ending(client.send(session_id, prompt)) == answered(prompt)


def test_a_steering_prompt_shares_the_end_and_has_the_text_that_follows_it(server, client, session_id):
    events, prompt, steer = client.events(session_id), scripts.gated("steered"), scripts.text()
    turn = client.send(session_id, prompt)
    read_text(turn.text_stream, scripts.head(prompt))
    steering = client.send(session_id, steer, when_busy="steer")
    server.model.gate("steered").release()
    assert "".join(steering.text_stream) == scripts.answer(steer)
    assert ending(steering) == answered(steer)
    assert ending(turn) == ("completed", f"{scripts.answer(prompt)}\n\n{scripts.answer(steer)}")
    client.close()
    assert edges_of(events) == ["started", "completed"]


def test_an_aborted_steering_prompt_is_not_answered_later(server, client, session_id):
    prompt, steer, later = scripts.gated("never"), scripts.text(), scripts.text()
    turn = client.send(session_id, prompt)
    read_text(turn.text_stream, scripts.head(prompt))
    steering = client.send(session_id, steer, when_busy="steer")
    client.abort(session_id)
    assert (turn.result.outcome, ending(steering)) == ("aborted", ("aborted", ""))
    assert ending(client.send(session_id, later)) == answered(later)
    assert not server.model.calls(steer)


def test_the_chosen_model_and_agent_answer(server, client, session_id):
    prompt = scripts.text()
    assert ending(client.send(session_id, prompt, model="rig/other")) == answered(prompt)
    assert [call.model for call in server.model.calls(prompt)] == ["other"]
    # opencode 2.x adds a message of its own for this agent, which the model may answer instead.
    result = client.send(session_id, scripts.text(), agent="plan").wait(PATIENCE)
    assert result.outcome == "completed"
    assert (result.messages[-1].model, result.messages[-1].agent) == ("rig/other", "plan")


def test_an_unknown_model_or_agent_is_refused_by_name_and_spoils_nothing(client, session_id):
    with pytest.raises(turnsync.TurnsyncError, match=r"no model 'rig/othr'\. Try: rig/other"):
        client.send(session_id, "Refused", model="rig/othr")
    with pytest.raises(turnsync.TurnsyncError, match=r"no agent 'plna'\. Try: plan"):
        client.send(session_id, "Refused", agent="plna")
    prompt = scripts.text()
    assert ending(client.send(session_id, prompt)) == answered(prompt)
    assert prompts_of(client.messages(session_id)) == [prompt]


@pytest.mark.parametrize("bad", [{"model": "rig/nonesuch"}, {"agent": "nonesuch"}], ids=["model", "agent"])
def test_an_unknown_name_that_reaches_the_server_fails_the_turn(server, proxy, client, session_id, bad):
    proxy.lose_request(
        lambda r: r.method == "GET" and r.path.endswith(("/providers", "/model", "/agent")), None
    )
    refused, prompt = scripts.text(), scripts.text()
    result = client.send(session_id, refused, **bad).wait(PATIENCE)
    assert result.outcome == "failed"
    assert "nonesuch" in result.error
    assert client.sessions[session_id].state == "idle"
    assert ending(client.send(session_id, prompt, model="rig/m", agent="build")) == answered(prompt)
    assert not server.model.calls(refused)


def test_attachments_reach_the_model_and_the_transcript(server, client, session_id, tmp_path):
    notes, prompt = tmp_path / "notes.md", scripts.text()
    notes.write_text("The heron stands still.")
    inline = f"data:text/plain;base64,{base64.b64encode(b'The otter swims.').decode()}"
    turn = client.send(session_id, prompt, attachments=[notes, FilePart("a", "a.txt", "text/plain", inline)])
    assert ending(turn) == answered(prompt)
    [call] = server.model.calls(prompt)
    assert "The heron stands still." in str(call.messages)
    assert "The otter swims." in str(call.messages)
    assert prompts_of(turn.result.messages) == [prompt]
    assert [file.name for file in parts_of(turn.result.messages, FilePart)] == ["notes.md", "a.txt"]


def test_a_turn_wholly_inside_an_outage_ends_with_its_text(server, proxy, client, session_id):
    events, prompt = client.events(session_id), scripts.stall(gate="outage", then=scripts.shell("echo hi"))
    proxy.swallow(bool)
    turn = client.send(session_id, prompt)
    proxy.refuse()
    server.model.gate("outage").release()
    server.model.wait_called(prompt)
    wait_for(lambda: not server.busy(session_id))
    proxy.restore()
    assert "".join(turn.text_stream) == scripts.answer(prompt)
    assert ending(turn) == answered(prompt)
    assert edges_of(read_until(events, TurnEnded)) == ["started", "completed"]


@pytest.mark.parametrize("fault", ["lose_reply", "lose_request"])
def test_a_lost_prompt_request_or_reply_causes_one_model_call(server, proxy, client, session_id, fault):
    prompt, lost = scripts.text(), getattr(proxy, fault)(is_prompt)
    proxy.swallow(bool)
    assert ending(client.send(session_id, prompt)) == answered(prompt)
    assert len(lost.hits) == len(server.model.calls(prompt)) == 1
    assert len(list(filter(is_prompt, proxy.requests))) == {"lose_reply": 1, "lose_request": 2}[fault]
    assert prompts_of(client.messages(session_id)) == [prompt]


def test_a_prompt_sent_in_an_outage_waits_for_a_turn_that_began_unseen(server, proxy, client, session_id):
    theirs, ours = scripts.gated("theirs"), scripts.text()
    proxy.refuse()
    turn = client.send(session_id, ours)
    server.prompt(session_id, theirs)
    server.model.gate("theirs").wait_reached()
    proxy.restore()
    await_state(client, session_id, "working")
    server.model.gate("theirs").release()
    assert ending(turn) == answered(ours)
    assert [each.text for each in client.turns(session_id)] == [scripts.answer(theirs), scripts.answer(ours)]


def failed_before_a_long_tool(server, client, session_id):
    tool = server.gated_command()
    prompt = scripts.fail_then(scripts.shell(tool.command))
    assert client.send(session_id, prompt).wait(PATIENCE).outcome == "failed"
    return prompt, tool


def test_a_retry_with_a_long_tool_works_throughout_for_all_and_ends_once(
    server, proxy, connect, client, session_id
):
    prompt, tool = failed_before_a_long_tool(server, client, session_id)
    other = connect(server.url, password=server.password, recheck_after=0.1)
    logs = [each.events(session_id) for each in (client, other)]
    turn = client.retry(session_id)
    assert client.sessions[session_id].working
    tool.wait_reached()
    for each in (client, other):
        each.resync()
        assert each.sessions[session_id].state == "working"
        with pytest.raises(turnsync.SessionBusy):
            each.retry(session_id)
    tool.release()
    assert ending(turn) == answered(prompt)
    assert prompts_of(client.messages(session_id)) == [prompt]
    for each, log in zip((client, other), logs, strict=True):
        events = read_until(log, TurnEnded)
        each.resync()
        each.close()
        events += log
        assert edges_of(events) == ["started", "completed"]
        working = "".join("w" if e.session.working else " " for e in only(events, SessionChanged))
        assert len(working.split()) == 1


def test_a_retry_can_be_aborted(server, client, session_id):
    _, tool = failed_before_a_long_tool(server, client, session_id)
    turn = client.retry(session_id)
    tool.wait_reached()
    turn.abort()
    assert turn.wait(PATIENCE).outcome == "aborted"
    assert all(call.done for call in tools_of(client.messages(session_id)))
    assert not server.busy(session_id)


@pytest.fixture
def compacted(server, client, session_id):
    client.send(session_id, scripts.text()).wait(PATIENCE)
    server.compact(session_id)
    client.resync()
    await_state(client, session_id, "idle")
    return session_id


def test_a_stalled_model_call_is_recovered_once_with_one_reply(server, client, compacted):
    events, prompt = client.events(), scripts.stall(once=True)
    turn = client.send(compacted, prompt, model="rig/other", recover=StallRecovery(after=2))
    assert "".join(turn.text_stream) == scripts.answer(prompt)
    assert ending(turn) == answered(prompt)
    assert read_until(events, StallRecovered)[-1] == StallRecovered(compacted, turn.session_id)
    assert turn.result.session_id == turn.session_id != compacted
    assert turnsync.to_chat_messages(client.messages(turn.session_id)) == [
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": scripts.answer(prompt)},
    ]
    assert [call.model for call in server.model.calls(prompt)] == ["other", "other"]
    assert client.sessions[compacted].state == "idle"


def test_stall_recovery_leaves_a_running_tool_alone(server, proxy, client, compacted):
    tool = server.gated_command()
    prompt = scripts.shell(tool.command)
    turn = client.send(compacted, prompt, recover=StallRecovery(after=2))
    tool.wait_reached()
    with pytest.raises(TimeoutError):
        turn.wait(2.5)
    tool.release()
    assert ending(turn) == answered(prompt)
    assert turn.session_id == compacted
    assert proxy.count("POST", "/abort") == proxy.count("POST", "/interrupt") == 0


def test_the_diff_is_the_latest_turns_also_after_a_retry_or_a_compaction(server, connect):
    directory = server.make_directory()
    client = connect(server.url, password=server.password, directory=directory)
    result = client.ask(scripts.write(Path(directory, "new.txt"), "one\ntwo\n"), timeout=PATIENCE)
    assert result.outcome == "completed"
    [diff] = client.diff(result.session_id)
    assert (diff.path, diff.additions, diff.deletions) == ("new.txt", 2, 0)
    assert "+two" in diff.patch

    session_id = result.session_id
    client.send(session_id, scripts.fail_then(scripts.write(Path(directory, "retried.txt")))).wait(PATIENCE)
    client.retry(session_id).wait(PATIENCE)
    assert [each.path for each in client.diff(session_id)] == ["retried.txt"]
    client.send(session_id, scripts.overflow(scripts.write(Path(directory, "compacted.txt")))).wait(PATIENCE)
    assert [each.path for each in client.diff(session_id)] == ["compacted.txt"]
