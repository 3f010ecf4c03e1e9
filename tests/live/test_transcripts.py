"""Transcripts on the real servers: the live view must equal what a cold load finds."""

import pytest

import turnsync
from tests.clients import PATIENCE, await_state, read_text, until
from tests.rig import scripts
from tests.rig.opencode import SERVERS
from tests.transcripts import edges_of, ending, parts_of, prompts_of
from turnsync import CompactionPart, ReasoningPart, Todo

pytestmark = pytest.mark.live


@pytest.fixture
def client(connect, server):
    return connect(server.url, password=server.password)


@pytest.fixture
def session_id(client):
    session_id = client.create_session(title="Transcripts").id
    assert client.messages(session_id) == ()
    return session_id


@pytest.fixture
def cold(connect, server):
    return lambda session_id: connect(server.url, password=server.password).messages(session_id)


def outline(messages):
    return [(each.id, each.role, each.text, each.done, each.error, len(each.parts)) for each in messages]


def test_reasoning_is_in_the_transcript_and_not_in_the_text(client, session_id, cold):
    prompt = scripts.reasoning()
    turn = client.send(session_id, prompt)
    assert "".join(turn.text_stream) == scripts.answer(prompt)
    assert [part.text for part in parts_of(turn.result.messages, ReasoningPart)] == [scripts.thought(prompt)]
    assert outline(client.messages(session_id)) == outline(cold(session_id))


def test_tokens_add_up_from_messages_to_the_session(client, session_id):
    result = client.send(session_id, scripts.shell("true")).wait(PATIENCE)
    assert [(each.tokens.input, each.tokens.output) for each in result.messages[1:]] == [(100, 10)] * 2
    until(client, lambda: client.sessions[session_id].tokens == turnsync.Tokens(200, 20))


def test_a_priced_model_gives_the_turn_and_the_session_a_cost(connect, priced_server):
    client = connect(priced_server.url, password=priced_server.password)
    result = client.ask(scripts.text(), timeout=PATIENCE)
    assert result.cost == pytest.approx((100 * 3 + 10 * 15) / 1e6)
    until(client, lambda: client.sessions[result.session_id].cost == pytest.approx(result.cost))


@pytest.fixture(scope="module", params=list(SERVERS))
def priced_server(request):
    class Priced(SERVERS[request.param]):
        def _config(self):
            config = super()._config()
            provider = (config.get("provider") or config["providers"])["rig"]
            priced = provider["models"]["m"] | {"cost": {"input": 3, "output": 15}}
            provider["models"] = {"m": priced}
            return config

    with Priced() as priced:
        yield priced


def test_todos_are_live_and_found_by_a_later_client(connect, opencode1):
    client = connect(opencode1.url, password=opencode1.password)
    session_id = client.ask(scripts.todos("Read", "Write"), timeout=PATIENCE).session_id
    todos = (Todo("Read", "pending", "high"), Todo("Write", "pending", "high"))
    assert client.sessions[session_id].todos == todos
    later = connect(opencode1.url, password=opencode1.password)
    later.messages(session_id)
    assert later.sessions[session_id].todos == todos


def test_a_context_overflow_compacts_within_one_turn(client, session_id, cold):
    client.send(session_id, scripts.text()).wait(PATIENCE)
    events, prompt = client.events(session_id), scripts.overflow()
    turn = client.send(session_id, prompt)
    assert "".join(turn.text_stream) == scripts.answer(prompt)
    assert ending(turn) == ("completed", scripts.answer(prompt))
    messages = client.messages(session_id)
    assert [part.automatic for part in parts_of(messages, CompactionPart)] == [True]
    assert "Scripted summary" not in str(turnsync.to_chat_messages(messages))
    assert outline(messages) == outline(cold(session_id))
    client.close()
    assert edges_of(events) == ["started", "completed"]


def test_a_provider_retry_shows_and_the_turn_goes_on(client, session_id):
    prompt = scripts.flaky(retry_after=1)
    turn = client.send(session_id, prompt)
    retry = await_state(client, session_id, "retrying").retry
    assert retry.attempt and retry.reason and retry.next_at
    assert ending(turn) == ("completed", scripts.answer(prompt))
    assert client.sessions[session_id].retry is None


def test_a_revert_removes_messages(server, client, session_id, cold):
    kept, undone, after = scripts.text(), scripts.text(), scripts.text()
    client.send(session_id, kept).wait(PATIENCE)
    target = {"messageID": client.send(session_id, undone).wait(PATIENCE).messages[0].id}
    if server.backend == "opencode1":
        server.call("POST", f"/session/{session_id}/revert", target)
    else:
        server.call("POST", f"/api/session/{session_id}/revert/stage", target)
    assert ending(client.send(session_id, after)) == ("completed", scripts.answer(after))
    assert prompts_of(client.messages(session_id)) == [kept, after]
    assert outline(client.messages(session_id)) == outline(cold(session_id))


def test_a_history_of_many_pages_loads_whole_and_in_order(server, client, session_id, cold, monkeypatch):
    monkeypatch.setattr("turnsync.backends.opencode._LATER_PAGES", 3)
    prompts = [scripts.text() for _ in range(6)]
    [client.send(session_id, prompt) for prompt in prompts][-1].wait(PATIENCE)
    messages = cold(session_id)
    assert [each.text for each in messages] == [text for p in prompts for text in (p, scripts.answer(p))]
    assert outline(messages) == outline(client.messages(session_id))


def test_updates_grow_to_the_final_text(server, client, session_id):
    prompt = scripts.gated("updates")
    turn = client.send(session_id, prompt)
    read_text(turn.text_stream, scripts.head(prompt))
    updates = turn.updates(0.05)
    assert next(updates) == scripts.head(prompt)
    server.model.gate("updates").release()
    assert list(updates)[-1] == scripts.answer(prompt)
