"""The Agenta backend against a stand-in that has the real server's recorded habits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from attrs import evolve

import turnsync
from tests.clients import PATIENCE, await_state, only, read_text, read_until, until
from tests.rig.agenta import APPLICATION, KEY
from tests.rig.agenta_stand_in import Gate, StandIn
from tests.rig.proxy import FaultProxy
from turnsync.backends import agenta
from turnsync.backends.agenta import Agenta, prompts, watches
from turnsync.store import pauses


@pytest.fixture
def server():
    with StandIn() as server:
        server.next_script = lambda agent: agent.say("Hi.")
        yield server


@pytest.fixture
def client(server):
    with turnsync.connect(server.url, token=KEY, backend="agenta", recheck_after=0.1) as client:
        yield client


@pytest.fixture
def session_id(client):
    return client.create_session().id


@pytest.fixture
def gate(server):
    return Gate(server)


@pytest.fixture
def polls(monkeypatch):
    """Sets the seconds between polls, for clients that connect later."""
    return lambda seconds: monkeypatch.setattr(Agenta, "traits", evolve(Agenta.traits, poll_every=seconds))


@pytest.fixture
def in_background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def invoked(server):
    return [body for _, path, body in server.requests if path.endswith("/invoke")]


def is_invoke(request):
    return request.path.endswith("/invoke")


@pytest.mark.parametrize("token", [None, "wrong-key"])
def test_a_missing_or_wrong_key_is_an_auth_error_after_only_gets(server, token):
    with pytest.raises(turnsync.AuthError) as raised:
        turnsync.connect(server.url, token=token)
    assert "wrong-key" not in str(raised.value)
    assert {method for method, _, _ in server.requests} == {"GET"}


def test_the_api_url_and_a_key_with_its_scheme_will_do(server):
    with turnsync.connect(f"{server.url}/api", token=f"ApiKey {KEY}") as client:
        assert client.backend == "agenta"


def test_every_page_is_listed_and_sessions_at_rest_cost_no_request(server, monkeypatch):
    monkeypatch.setattr(agenta, "_SESSIONS_PER_PAGE", 4)
    for number in range(12):
        server.name(f"s{number}")
    server.skip(120)
    with turnsync.connect(server.url, token=KEY) as client:
        assert [session.state for session in client.sessions.values()] == ["idle"] * 12
    assert server.log_reads == 0


def test_a_session_that_began_elsewhere_is_found_by_polling_and_then_watched(server, polls, connect):
    polls(0.05)
    client = connect(server.url, token=KEY)
    server.next_script = lambda agent: agent.ask("touch a") and agent.say("Done.")
    server.prompt("elsewhere", "Write")
    [request] = await_state(client, "elsewhere", "waiting").requests
    server.wait(lambda: server.watchers.get("elsewhere"))
    turn = client.follow("elsewhere")
    assert request.title == "Bash: touch a"
    assert client.approve(request)
    assert turn.wait(PATIENCE).text == "Done."


def test_a_session_that_has_waited_for_days_reads_waiting_on_connect(server):
    server.next_script = lambda agent: agent.ask("touch a")
    server.prompt("old", "Write")
    server.wait(lambda: len(server.sessions["old"].records) == 4)
    server.skip(3 * 86400)
    with turnsync.connect(server.url, token=KEY) as client:
        assert client.sessions["old"].state == "waiting"


def test_watches_are_bounded_and_go_to_the_sessions_most_in_use(server, polls, monkeypatch):
    monkeypatch.setattr(watches, "MOST_WATCHES", 2)
    polls(0.05)
    for name in "abcd":
        server.name(name)

    def watched():
        return {name for name in "abcd" if server.watchers.get(name)}

    with turnsync.connect(server.url, token=KEY) as client, client.events("a"):
        for name in "bcd":
            client.messages(name)
        server.wait(lambda: watched() == {"a", "d"})
    server.wait(lambda: not any(server.watchers.values()))


def test_a_prompt_sends_only_itself_and_names_its_agent(server, client, session_id):
    for text in ("Same", "Same"):
        server.next_script = lambda agent: agent.say(f"Answer {len(invoked(server))}.")
        assert client.send(session_id, text).wait(PATIENCE).text == f"Answer {len(invoked(server))}."
    client.send(session_id, "Same", agent="lab-agent").wait(PATIENCE)
    data = {"inputs": {"messages": [{"role": "user", "content": "Same"}]}}
    own = {"id": APPLICATION["id"]}
    assert invoked(server) == [
        {"session_id": session_id, "references": references, "data": data}
        for references in ({"application": own}, {"workflow": own}, {"application": own})
    ]


def test_an_agent_is_never_guessed_among_several(server, client, session_id):
    server.applications = [APPLICATION, {"id": "other", "slug": "deployer"}]
    with pytest.raises(turnsync.TurnsyncError, match=r"agent=.*lab-agent, deployer"):
        client.send(session_id, "Hello")
    with pytest.raises(turnsync.TurnsyncError, match="no agent 'typo'"):
        client.send(session_id, "Hello", agent="typo")
    assert client.send(session_id, "Hello", agent="deployer").wait(PATIENCE).text == "Hi."


def test_a_refused_prompt_raises_with_the_servers_reason(server, client, session_id):
    client.send(session_id, "Hello").wait(PATIENCE)
    server.applications = []
    with pytest.raises(turnsync.TurnsyncError, match="No such application"):
        client.send(session_id, "Hello")
    assert client.sessions[session_id].state == "idle"


def test_a_reply_is_read_to_its_end_since_hanging_up_costs_the_sandbox(server, client, session_id, gate):
    hang_ups = []

    def script(agent):
        agent.reply.on_close = lambda: hang_ups.append(True)
        agent.say("Hi.")
        agent.emit(type="done")
        agent.wait(gate)

    server.next_script = script
    client.send(session_id, "Hello")
    client.messages(session_id)
    until(client, lambda: any(each.done and each.text == "Hi." for each in client.messages(session_id)))
    client.resync()
    assert not hang_ups


def test_text_comes_from_the_records_when_too_many_replies_are_open(client, session_id, monkeypatch):
    monkeypatch.setattr(prompts, "_MOST_REPLIES", 0)
    with client.events(session_id) as events:
        assert "".join(client.send(session_id, "Hello").text_stream) == "Hi."
        assert not only(read_until(events, turnsync.TurnEnded), turnsync.TextDelta)


def test_a_turn_ends_only_when_its_records_are_in(server, client, session_id):
    server.holds_records = True
    turn = client.send(session_id, "Hello")
    read_text(turn.text_stream, "Hi.")
    server.wait(lambda: not server.is_running(session_id))
    client.resync()
    assert (client.sessions[session_id].state, turn.result) == ("working", None)
    server.flush()
    assert turn.wait(PATIENCE).text == "Hi."


def test_a_prompt_is_held_for_a_turn_that_no_poll_has_shown_yet(server, polls, connect, gate):
    polls(3600)
    server.name("s")
    client = connect(server.url, token=KEY)
    server.scripts["Theirs"] = lambda agent: agent.wait(gate)
    server.prompt("s", "Theirs")
    with pytest.raises(turnsync.SessionBusy):
        client.send("s", "Not now", when_busy="reject")
    turn = client.send("s", "Ours")
    gate.release()
    assert (turn.wait(PATIENCE).text, server.lost) == ("Hi.", [])


def test_a_prompt_that_loses_the_race_to_another_client_is_reported(server, client, session_id, gate):
    server.scripts["Theirs"] = lambda agent: (agent.wait(gate), agent.say("For them."))
    invoke = server.invoke
    server.invoke = lambda body: server.prompt(session_id, "Theirs") or invoke(body)
    turn = client.send(session_id, "Ours")
    gate.release()
    result = turn.wait(PATIENCE)
    assert (result.outcome, result.error, result.text) == ("failed", pauses.PROMPT_DROPPED, "")


def test_an_answer_is_held_while_the_asking_turn_still_runs(server, connect, gate, in_background):
    client = connect(server.url, token=KEY)
    session_id = client.create_session().id
    server.next_script = lambda agent: (agent.request("touch a"), agent.wait(gate), agent.pause())
    turn = client.send(session_id, "Write")
    [request] = await_state(client, session_id, "waiting").requests
    approval = in_background(client.approve, request)
    client.resync()
    assert (server.count("/respond"), approval.done()) == (0, False)
    gate.release()
    assert approval.result(PATIENCE) is True
    assert (turn.wait(PATIENCE).outcome, server.lost) == ("completed", [])


def test_two_approvals_of_one_pause_are_answered_one_after_the_other(server, client, session_id):
    server.next_script = lambda agent: (agent.request("a"), agent.request("b"), agent.pause(), agent.pause())
    result = client.send(session_id, "Write", on_request=lambda _: True).wait(PATIENCE)
    assert [part.state for part in result.messages[-1].parts] == ["completed", "completed"]
    assert (result.outcome, server.lost) == ("completed", [])


def test_an_answer_that_never_resumes_fails_the_turn_and_the_session_goes_on(
    server, client, session_id, gate
):
    server.scripts["Write"] = lambda agent: agent.ask("touch a", gate)
    turn = client.send(session_id, "Write", on_request=lambda _: True)
    gate.wait_reached()
    client.resync()
    assert (client.sessions[session_id].state, turn.result) == ("working", None)
    server.skip(10)
    assert (turn.wait(PATIENCE).outcome, turn.result.error) == ("failed", pauses.ANSWER_LOST)
    assert [each.text for each in client.send(session_id, "Hello").wait(PATIENCE).messages] == [
        "Hello",
        "Hi.",
    ]


def test_aborting_a_paused_turn_withdraws_its_approval_for_everyone(server, connect):
    client = connect(server.url, token=KEY)
    session_id = client.create_session().id
    server.next_script = lambda agent: agent.ask("touch a")
    turn = client.send(session_id, "Write")
    [request] = await_state(client, session_id, "waiting").requests
    turn.abort()
    assert turn.wait(PATIENCE).outcome == "aborted"
    assert client.approve(request) is False
    cold = connect(server.url, token=KEY)
    assert cold.sessions[session_id].state == "idle"
    assert cold.messages(session_id) == client.messages(session_id)


def test_an_abort_just_after_an_answer_stops_the_resume(server, client, session_id, gate, in_background):
    server.next_script = lambda agent: (agent.ask("touch a", gate), agent.wait(Gate(server)))
    turn = client.send(session_id, "Write", on_request=lambda _: True)
    gate.wait_reached()
    aborting = in_background(turn.abort)
    client.resync()
    gate.release()
    aborting.result(PATIENCE)
    assert turn.wait(PATIENCE).outcome == "aborted"


def test_after_a_cancel_the_session_works_until_the_agent_stops(
    server, client, session_id, gate, in_background
):
    server.notices_cancels = False
    server.scripts["Work"] = lambda agent: (agent.call("sleep 60"), agent.wait(gate))
    turn = client.send(session_id, "Work")
    gate.wait_reached()
    in_background(turn.abort)
    server.wait(lambda: not server.is_running(session_id))
    following = client.send(session_id, "Hello")
    client.resync()
    assert (client.sessions[session_id].state, turn.result, len(invoked(server))) == ("working", None, 1)
    gate.release()
    assert (turn.wait(PATIENCE).outcome, following.wait(PATIENCE).text) == ("aborted", "Hi.")


@pytest.mark.parametrize("fault", ["lose_reply", "lose_request"])
def test_a_prompt_arrives_once_whichever_half_of_the_exchange_is_lost(server, fault):
    server.prompt("s", "Same")
    server.wait(lambda: len(server.sessions["s"].records) == 3)
    server.next_script = lambda agent: agent.say("The second.")
    with FaultProxy(server.url) as proxy, turnsync.connect(proxy.url, token=KEY) as client:
        rule = getattr(proxy, fault)(is_invoke)
        assert client.send("s", "Same").wait(PATIENCE).text == "The second."
    assert len(rule.hits) == len(invoked(server)) == 1


def test_a_malformed_frame_leaves_the_rest_of_the_text_to_the_records(server, client, session_id):
    server.next_script = lambda agent: (
        agent.say("One "),
        agent.frame(type="message_delta"),
        agent.say("two."),
    )
    assert "".join(client.send(session_id, "Count").text_stream) == "One two."


def test_a_prompt_that_fails_before_any_run_begins_has_its_error(server, client, session_id):
    def invoke(body):
        reply = server.stream("application/x-ndjson")
        reply.put('{"type": "error", "data": {"message": "The runner is down."}}\n')
        return reply

    server.invoke = invoke
    result = client.send(session_id, "Hello").wait(PATIENCE)
    assert (result.outcome, result.error) == ("failed", "The runner is down.")


def test_what_the_server_cannot_do_is_refused_and_leaves_the_request_open(server, client, session_id):
    server.next_script = lambda agent: (agent.request("a"), agent.request("b", "client_tool"), agent.pause())
    client.send(session_id, "Write")
    until(client, lambda: len(client.sessions[session_id].requests) == 2)
    permission, question = client.sessions[session_id].requests
    for attempt in (
        lambda: client.approve(permission, always=True),
        lambda: client.reject(permission, "Try another way."),
        lambda: client.answer(question, "Yes"),
        lambda: client.create_session(directory="/srv"),
        lambda: client.send(session_id, "Hello", model="a/b"),
        lambda: turnsync.connect(server.url, token=KEY, directory="/srv"),
    ):
        with pytest.raises(turnsync.Unsupported):
            attempt()
    assert client.sessions[session_id].requests == (permission, question)


@pytest.mark.parametrize("unknown", ["nobody", "a.b/../c"])
def test_an_unknown_or_impossible_id_is_not_found(client, unknown):
    with pytest.raises(turnsync.SessionNotFound):
        client.messages(unknown)


def test_a_killed_session_comes_back_when_a_prompt_revives_it(server, polls, gate):
    polls(0.05)
    server.next_script = lambda agent: agent.wait(gate)
    with turnsync.connect(server.url, token=KEY) as client:
        client.delete_session(session_id := client.create_session().id)
        server.prompt(session_id, "Again")
        assert await_state(client, session_id, "working").working
