"""Permissions and questions on the real servers."""

from pathlib import Path

import pytest

from tests.clients import PATIENCE, await_state
from tests.rig import scripts
from tests.rig.process import wait_for
from tests.transcripts import ending, tools_of

pytestmark = pytest.mark.live


@pytest.fixture
def client(connect, server, proxy):
    return connect(proxy.url, password=server.password)


@pytest.fixture
def session_id(client):
    return client.create_session(title="Requests").id


def test_a_question_shows_its_options_and_the_answer_reaches_the_model(server, client, session_id):
    prompt = scripts.question()
    turn = client.send(session_id, prompt)
    [request] = await_state(client, session_id, "waiting").requests
    [question] = request.questions
    assert (request.kind, question.text, question.options) == ("question", scripts.QUESTION, scripts.OPTIONS)
    assert client.answer(request, "blue") is True
    assert client.answer(request, "Red") is False
    assert ending(turn) == ("completed", scripts.answer(prompt))
    assert "Blue" in str(server.model.calls(prompt)[-1].messages[-1])


def test_a_handler_can_answer_in_its_own_words(server, client):
    async def answer(request):
        return "Mauve"

    prompt = scripts.question()
    assert client.ask(prompt, on_request=answer, timeout=PATIENCE).outcome == "completed"
    assert "Mauve" in str(server.model.calls(prompt)[-1].messages[-1])


@pytest.mark.parametrize("kind", ["question", "permission"])
def test_a_bare_rejection_aborts_the_turn(client, tmp_path, kind):
    prompt = scripts.question() if kind == "question" else scripts.approval(tmp_path / "file")
    result = client.ask(prompt, on_request=lambda _: False, timeout=PATIENCE)
    assert result.outcome == "aborted"
    assert [call.state for call in tools_of(result.messages)] == ["rejected"]
    assert client.sessions[result.session_id].state == "idle"


def test_a_rejection_with_a_message_lets_the_turn_go_on(server, client, session_id, tmp_path):
    prompt = scripts.approval(tmp_path / "file")
    turn = client.send(session_id, prompt)
    [request] = await_state(client, session_id, "waiting").requests
    assert client.reject(request, "Use mkdir instead") is True
    assert ending(turn) == ("completed", scripts.answer(prompt))
    assert "Use mkdir instead" in str(server.model.calls(prompt)[-1].messages[-1])
    assert not (tmp_path / "file").exists()


def test_two_requests_at_once_each_go_to_the_handler_once(client, tmp_path):
    files, asked = [tmp_path / "a", tmp_path / "b"], []
    result = client.ask(scripts.approval(*files), on_request=lambda r: not asked.append(r), timeout=PATIENCE)
    assert result.outcome == "completed"
    assert sorted(request.targets for request in asked) == [(f"touch {file}",) for file in files]
    assert all(file.exists() for file in files)


def test_always_spares_the_next_request(server, client):
    directory = server.make_directory()
    session_id = client.create_session("Always", directory).id
    turn = client.send(session_id, scripts.approval("first"))
    [request] = await_state(client, session_id, "waiting").requests
    assert request.always == ("touch *",)
    assert client.approve(request, always=True)
    turn.wait(PATIENCE)
    result = client.send(session_id, scripts.approval("second"), on_request=lambda _: False).wait(PATIENCE)
    assert result.outcome == "completed"
    assert Path(directory, "second").exists()


def test_a_request_from_a_subagent_at_depth_shows_on_every_ancestor(client, session_id, tmp_path):
    prompt = scripts.subagent(scripts.subagent(scripts.approval(tmp_path / "deep")))
    bystander, turn = client.create_session("Bystander").id, client.send(session_id, prompt)
    [request] = await_state(client, session_id, "waiting").requests
    child = client.sessions[client.sessions[request.session_id].parent_id]
    assert (child.parent_id, child.state, child.requests) == (session_id, "waiting", (request,))
    assert client.sessions[bystander].requests == ()
    assert client.approve(request)
    assert ending(turn) == ("completed", scripts.answer(prompt))
    assert [call.child_session_id for call in tools_of(turn.result.messages)] == [child.id]
    assert (tmp_path / "deep").exists()
    assert client.sessions[session_id].state == "idle"


def test_a_childs_approval_asked_in_an_outage_shows_on_the_root_and_is_answered_once(
    server, proxy, connect, client, session_id, tmp_path
):
    prompt = scripts.stall(gate="outage", then=scripts.subagent(scripts.approval(tmp_path / "file")))
    witness, turn = connect(server.url, password=server.password), client.send(session_id, prompt)
    proxy.refuse()
    server.model.gate("outage").release()
    [seen] = await_state(witness, session_id, "waiting").requests
    proxy.restore()
    [request] = await_state(client, session_id, "waiting").requests
    assert request == seen
    assert request.session_id != session_id
    assert [client.approve(request), client.approve(request), witness.approve(seen)] == [True, False, False]
    assert ending(turn) == ("completed", scripts.answer(prompt))
    assert (tmp_path / "file").exists()


def test_aborting_the_root_ends_a_waiting_subagent(client, session_id, tmp_path):
    turn = client.send(session_id, scripts.subagent(scripts.approval(tmp_path / "file")))
    [request] = await_state(client, session_id, "waiting").requests
    turn.abort()
    assert client.approve(request) is False
    # 1.x cancels the subagent first, and an instant model can finish the parent before its own abort lands.
    finished_first = not (turn.result.messages[-1].error or turn.result.messages[-1].interrupted)
    answered = finished_first and turn.result.text
    assert turn.result.outcome == ("completed" if answered else "aborted")
    await_state(client, session_id, "idle")
    assert not (tmp_path / "file").exists()


def test_an_aborted_command_never_runs_whatever_is_approved_afterwards(server, proxy, connect):
    """25 tries through each client. `always` outlasts a session, so those tries get a project each."""
    deaf = connect(proxy.url, password=server.password)
    other, aborted = connect(server.url, password=server.password), []
    for attempt in range(25):
        with_always = attempt % 5 == 0
        directory = server.make_directory() if with_always else server.directory
        session_id = other.create_session("Dead", directory).id
        aborted.append(Path(directory, f"aborted-{session_id}"))
        turn = other.send(session_id, scripts.approval(aborted[-1]))
        [dead] = await_state(other, session_id, "waiting").requests
        await_state(deaf, session_id, "waiting")
        unheard = proxy.swallow(bool)
        turn.abort() if attempt % 2 else server.abort(session_id)
        assert [other.approve(dead), deaf.approve(dead)] == [False, False]
        unheard.remove()
        assert turn.wait(PATIENCE).outcome == "aborted"
        if with_always:
            later = scripts.approval("later")
            server.prompt(session_id, later) if attempt % 2 else other.send(session_id, later)
            [live] = await_state(other, session_id, "waiting").requests
            assert other.approve(live, always=True)
            wait_for(Path(directory, "later").exists)
            await_state(other, session_id, "idle")
    assert not [path for path in aborted if path.exists()]
