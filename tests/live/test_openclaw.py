"""What the real Gateway does beyond the contract that all servers share."""

import re

import pytest

import turnsync
from tests.chaos import run as chaos
from tests.clients import PATIENCE, await_state, only, read_text, until
from tests.contract.servers.openclaw import OpenClawHarness
from tests.rig import scripts
from tests.rig.openclaw import OTHER_MODEL, Gateway
from tests.transcripts import prompts_of, tools_of
from turnsync import FilePart, ReasoningPart, TurnEnded

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def _harness():
    with OpenClawHarness() as harness:
        yield harness


@pytest.fixture
def harness(_harness):
    yield _harness
    _harness.reset()


@pytest.fixture
def gateway(harness):
    return harness.server


@pytest.fixture
def client(harness, connect):
    return connect(harness.url.replace("http", "ws"), **harness.options)


@pytest.fixture
def one_client(harness):
    with turnsync.connect(harness.url, **harness.options) as client:
        yield client


def test_a_wrong_token_is_refused_and_not_repeated(harness, connect):
    with pytest.raises(turnsync.AuthError, match="token=") as refusal:
        connect(harness.url, **harness.options | {"token": "not-the-token"})
    assert "not-the-token" not in str(refusal.value)


def test_a_prompt_takes_a_model_and_an_attachment(client, gateway, tmp_path):
    (note := tmp_path / "note.txt").write_text("The attached words")
    prompt = scripts.reasoning()
    result = client.ask(prompt, model=OTHER_MODEL, attachments=[note])
    asked, answered = result.messages
    assert [part.name for part in asked.parts if isinstance(part, FilePart)] == ["note.txt"]
    assert [each.text for each in answered.parts if isinstance(each, ReasoningPart)] == [
        scripts.thought(prompt)
    ]
    assert (answered.model, result.text) == (OTHER_MODEL, scripts.answer(prompt))
    assert client.connection.server_version == "2026.9.6"


def test_a_question_is_answered_after_a_reconnect(harness, client):
    session_id, prompt = client.create_session().id, scripts.question()
    turn = client.send(session_id, prompt)
    [request] = await_state(client, session_id, "waiting").requests
    assert [(each.text, each.options) for each in request.questions] == [(scripts.QUESTION, scripts.OPTIONS)]
    harness.proxy.cut()
    until(client, lambda: client.connection.resyncs > 1)
    assert (client.answer(request, "blue"), client.answer(request, "red")) == (True, False)
    [call] = tools_of(turn.wait(PATIENCE).messages)
    assert call.output.startswith("Colour: Blue")


def test_a_later_run_with_the_same_key_file_can_approve(harness, client, connect):
    case, session_id = harness.case("approval"), client.create_session().id
    client.send(session_id, case.prompt)
    await_state(client, session_id, "waiting")
    client.close()
    later = connect(harness.url, **harness.options)
    result = later.follow(session_id, on_request=lambda _: True).wait(PATIENCE)
    assert (result.outcome, result.text, case.has_run()) == ("completed", case.answer, True)


def test_text_before_a_tool_call_is_streamed_once_and_a_late_joiner_gets_it(
    harness, gateway, client, connect
):
    session_id, prompt = (
        client.create_session().id,
        scripts.prefaced("Let me look. ", "preface", "touch seen"),
    )
    turn = client.send(session_id, prompt, on_request=lambda _: False)
    stream = turn.text_stream
    head = read_text(stream, "Let me look.")
    late = connect(harness.url, **harness.options).follow(session_id).text_stream
    read_text(late, head)
    gateway.model.gate("preface").release()
    assert "".join(stream) == "".join(late) == f"\n\n{scripts.answer(prompt)}"
    assert [call.state for call in tools_of(turn.wait(PATIENCE).messages)] == ["rejected"]


def test_a_steering_prompt_shares_the_end_of_the_running_turn(harness, client):
    case, steering = harness.case("gated"), harness.case("text")
    session_id = client.create_session().id
    events, turn = client.events(session_id), client.send(session_id, case.prompt)
    read_text(turn.text_stream, case.head)
    steered = client.send(session_id, steering.prompt, when_busy="steer")
    case.release()
    assert steered.wait(PATIENCE).text == steering.answer
    assert turn.wait(PATIENCE).text.startswith(case.answer)
    assert prompts_of(client.messages(session_id)) == [case.prompt, steering.prompt]
    client.close()
    assert {event.outcome for event in only(events, TurnEnded)} == {"completed"}


def test_a_long_text_and_a_long_history_arrive_whole(harness, gateway, one_client):
    prompt, session_id = scripts.words(2000), one_client.create_session().id
    turn = one_client.send(session_id, prompt)
    assert "".join(turn.text_stream) == turn.wait(PATIENCE).text == scripts.answer(prompt)
    one_client.messages(session_id)
    notes = [f"Note {n}" for n in range(25)]
    with harness.outage():
        for note in notes:
            gateway.call("chat.inject", sessionKey=session_id, message=note)
    until(one_client, lambda: one_client.connection.state == "live")
    one_client.resync()
    assert [each.text for each in one_client.messages(session_id)] == [prompt, scripts.answer(prompt), *notes]


def test_a_reset_and_a_deletion_by_someone_else_are_mirrored(gateway, one_client):
    session_id = one_client.ask(scripts.text()).session_id
    assert len(one_client.messages(session_id)) == 2
    gateway.call("sessions.reset", key=session_id)
    until(one_client, lambda: [each.role for each in one_client.messages(session_id)] == ["system"])
    gateway.call("sessions.delete", key=session_id)
    until(one_client, lambda: session_id not in one_client.sessions)


def test_what_the_gateway_does_not_run_is_an_error_that_says_so(one_client):
    session_id = one_client.create_session().id
    with pytest.raises(turnsync.TurnsyncError, match="stop command"):
        one_client.send(session_id, "Stop")
    with pytest.raises(turnsync.TurnsyncError, match="nowhere"):
        one_client.send(session_id, "Hello", model="nowhere/none")
    with pytest.raises(turnsync.SessionNotFound):
        one_client.send("agent:main:none", "Hello")
    assert (one_client.sessions[session_id].state, one_client.messages(session_id)) == ("idle", ())


def test_only_the_sending_device_can_abort_and_history_keeps_that_turn_apart(harness, one_client, tmp_path):
    session_id, case = one_client.create_session().id, harness.case("approval")
    turn = one_client.send(session_id, case.prompt)
    [request] = await_state(one_client, session_id, "waiting").requests
    with turnsync.connect(harness.url, **harness.options | {"key_file": tmp_path / "other"}) as other:
        with pytest.raises(turnsync.TurnsyncError, match="only the device that sent"):
            other.abort(session_id)
        assert other.sessions[session_id].state == "working"
    turn.abort()
    assert (turn.wait(PATIENCE).outcome, one_client.approve(request)) == ("aborted", False)
    one_client.send(session_id, scripts.text()).wait(PATIENCE)
    assert [each.outcome for each in one_client.turns(session_id)] == ["aborted", "completed"]
    with turnsync.connect(harness.url, **harness.options) as cold:
        assert [each.outcome for each in cold.turns(session_id)] == ["interrupted", "completed"]
    assert not case.has_run()


def test_no_turn_goes_wrong_while_the_network_fails(harness):
    tally = chaos.run(harness, turns=14, seed=1)
    assert (len(tally.turns), tally.mistakes) == (14, []), tally
    assert tally.faults


def test_a_starting_gateway_is_waited_for_and_its_pairing_is_explained():
    with Gateway(pairing=True, wait=False) as gateway:
        with pytest.raises(turnsync.AuthError, match="openclaw devices approve") as refusal:
            turnsync.connect(gateway.url, **gateway.options)
        gateway.call("device.pair.approve", requestId=re.search(r"approve (\S+) and", str(refusal.value))[1])
        with turnsync.connect(gateway.url, **gateway.options) as client:
            assert client.create_session(title="Paired").title == "Paired"
