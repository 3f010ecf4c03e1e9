"""The mirror of the real servers: which sessions there are, which work, and what connecting says."""

import pytest

import turnsync
from tests.clients import PATIENCE, await_state, read_until, until
from tests.rig import scripts
from tests.transcripts import edges_of, ending, tools_of
from turnsync import TurnEnded

pytestmark = pytest.mark.live


def is_end(frame):
    return any(word in frame for word in ('"idle"', "session.idle", "execution.succeeded"))


def is_status_check(request):
    return request.path.endswith(("/session/status", "/session/active"))


def test_a_swallowed_end_is_corrected(server, proxy, connect):
    client = connect(proxy.url, password=server.password, recheck_after=0.3)
    session_id = server.create_session()
    events, lost = client.events(session_id), proxy.swallow(is_end)
    server.prompt(session_id, scripts.text())
    read = read_until(events, TurnEnded)
    assert lost.hits
    assert (edges_of(read), read[-1].reason) == (["started", "completed"], "snapshot")
    assert client.sessions[session_id].state == "idle"


def test_a_tool_that_is_silent_beyond_the_turn_timeout_never_reads_idle(server, proxy, connect):
    client = connect(proxy.url, password=server.password, recheck_after=0.1, turn_timeout=1.5)
    session_id, tool = server.create_session(), server.gated_command()
    turn = client.send(session_id, scripts.shell(tool.command))
    states = []
    events = client.subscribe(lambda _: states.append(client.sessions[session_id].state), session_id)
    tool.wait_reached()
    checks = proxy.delay(0, is_status_check)
    with pytest.raises(TimeoutError):
        turn.wait(3)
    assert checks.hits
    assert client.sessions[session_id].state == "working"
    events.close()
    assert set(states) <= {"working"}
    tool.release()
    assert turn.wait(PATIENCE).outcome == "completed"


def test_after_kill_9_a_running_tool_and_its_turn_are_interrupted(own_server, connect):
    client, tool = connect(own_server.url, password=own_server.password), own_server.gated_command()
    running, waiting = (client.create_session("Killed").id for _ in range(2))
    turns = [client.send(running, scripts.shell(tool.command)), client.send(waiting, scripts.approval("x"))]
    tool.wait_reached()
    [request] = await_state(client, waiting, "waiting").requests
    own_server.kill9()
    own_server.start()
    for turn in turns:
        assert turn.wait(PATIENCE).outcome == "interrupted"
        assert [call.state for call in tools_of(client.messages(turn.session_id))] == ["interrupted"]
        assert client.sessions[turn.session_id].state == "idle"
    assert client.approve(request) is False
    prompt = scripts.text()
    assert ending(client.send(running, prompt)) == ("completed", scripts.answer(prompt))
    own_server.stop()
    with pytest.raises(turnsync.ConnectError, match=f"{own_server.url}.*Check that the server is running"):
        connect(own_server.url, password=own_server.password)


def test_work_and_requests_in_several_directories_are_found_at_connect(server, connect):
    directories = [server.make_directory() for _ in range(2)]
    working, waiting = (server.create_session(directory=each) for each in directories)
    idle = server.create_session(directory=directories[0])
    server.prompt(working, scripts.gated("elsewhere"))
    server.prompt(waiting, scripts.approval("file"))
    server.model.gate("elsewhere").wait_reached()
    await_state(connect(server.url, password=server.password), waiting, "waiting")
    client = connect(server.url, password=server.password)
    assert [client.sessions[each].state for each in (working, waiting, idle)] == [
        "working",
        "waiting",
        "idle",
    ]
    assert dict(client.sessions.in_directory(directories[1])) == {waiting: client.sessions[waiting]}
    assert client.approve(client.sessions[waiting].requests[0])
    await_state(client, waiting, "idle")


def test_a_client_for_one_directory_sees_only_that_one(server, connect):
    directory = server.make_directory()
    ours, theirs = server.create_session(directory=directory), server.create_session()
    client = connect(server.url, password=server.password, directory=directory + "/")
    events, prompt = client.events(), scripts.subagent(scripts.text())
    server.prompt(theirs, scripts.text())
    server.create_session()
    assert ending(client.send(ours, prompt)) == ("completed", scripts.answer(prompt))
    assert client.create_session("New").directory == directory
    assert [each.directory for each in client.sessions.values()] == [directory] * 3
    with pytest.raises(turnsync.SessionNotFound):
        client.send(theirs, "Hello")
    client.close()
    assert theirs not in {getattr(event, "session_id", None) for event in events}


def test_more_sessions_than_one_page_are_all_listed(server, connect, monkeypatch):
    monkeypatch.setattr(f"turnsync.backends.{server.backend}._SESSIONS_PER_PAGE", 7)
    directory = server.make_directory()
    made = {server.create_session(directory=directory) for _ in range(21)}
    assert set(connect(server.url, password=server.password, directory=directory).sessions) == made
    assert set(connect(server.url, password=server.password).sessions.in_directory(directory)) == made


def test_sessions_made_and_deleted_in_an_outage_are_found_out(server, proxy, connect):
    client = connect(proxy.url, password=server.password)
    doomed = client.create_session("Doomed").id
    proxy.refuse()
    connect(server.url, password=server.password).delete_session(doomed)
    new = server.create_session("New")
    proxy.restore()
    until(client, lambda: new in client.sessions and doomed not in client.sessions)
    with pytest.raises(turnsync.SessionNotFound):
        client.messages(doomed)


@pytest.mark.parametrize("unknown", ["ses_nonesuch", "nonesuch", "a/b?c"])
def test_an_unknown_session_is_not_found(server, connect, unknown):
    with pytest.raises(turnsync.SessionNotFound):
        connect(server.url, password=server.password).send(unknown, "Hello")


def test_a_wrong_or_missing_password_gives_one_clear_error(server, connect, caplog):
    with pytest.raises(turnsync.AuthError, match="Check the password"):
        connect(server.url, password="wrong")
    with pytest.raises(turnsync.AuthError, match="needs a password"):
        connect(server.url)
    assert not caplog.records


def test_the_wrong_backend_gives_one_clear_error(server, connect, caplog):
    wrong = {"opencode1": "opencode2", "opencode2": "opencode1"}[server.backend]
    with pytest.raises(turnsync.ProtocolError, match=f"not as {wrong}"):
        connect(server.url, password=server.password, backend=wrong)
    assert not caplog.records
