"""A bad argument gets a quick error that names it, and nothing reaches the server."""

import asyncio
from contextlib import closing

import httpx
import pytest

import turnsync
from tests.clients import Loop, await_state


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"backend": "opencode3"}, ValueError, "Choose one of: opencode1"),
        ({"backend": 1}, TypeError, "backend must be a str"),
        ({"pasword": "x"}, TypeError, "Unknown option 'pasword'"),
        ({"password": 1234}, TypeError, "password must be a str"),
        ({"recheck_after": 0}, ValueError, "recheck_after"),
        ({"turn_timeout": "60"}, ValueError, "turn_timeout"),
        ({"stream_timeout": float("nan")}, ValueError, "stream_timeout"),
        ({"headers": {"X-Key": "a\nb"}}, ValueError, "line break"),
        ({"http_client": httpx.Client}, TypeError, "httpx.AsyncClient"),
    ],
)
def test_a_bad_connect_option_is_named(server, options, error, words):
    for connect in (turnsync.connect, turnsync.aconnect):
        with pytest.raises(error, match=words):
            connect(server.url, **options)
    assert not server.requests


def test_a_bad_prompt_is_named_and_nothing_is_sent_or_created(server, client, session_id, tmp_path):
    for text, options, error, words in [
        (" \n", {}, ValueError, "empty"),
        (None, {}, TypeError, "must be a str"),
        ("Hi", {"when_busy": "wait"}, ValueError, "'queue', 'steer' or 'reject'"),
        ("Hi", {"modle": "a/b"}, TypeError, "Unknown option 'modle'"),
        ("Hi", {"model": "gpt"}, ValueError, "provider/model"),
        ("Hi", {"agent": 3}, TypeError, "agent must be a str"),
        ("Hi", {"recover": 30}, TypeError, "StallRecovery"),
        ("Hi", {"on_request": True}, TypeError, "on_request must be callable"),
        ("Hi", {"attachments": [tmp_path / "absent"]}, FileNotFoundError, "absent"),
        ("Hi", {"attachments": [b"bytes"]}, TypeError, "path or a turnsync.FilePart"),
    ]:
        with pytest.raises(error, match=words):
            client.send(session_id, text, **options)
        with pytest.raises(error, match=words):
            client.ask(text, **options)
    with pytest.raises(TypeError, match="timeout"):
        client.ask("Hi", timeout="60")
    with pytest.raises(TypeError, match="title"):
        client.create_session(7)
    assert not server.requests_to("POST *")


def test_a_session_in_place_of_its_id_is_refused(client, session_id):
    session = client.sessions[session_id]
    names = "messages loaded_messages turns follow retry abort delete_session evict diff events"
    for command in [*(getattr(client, name) for name in names.split()), lambda s: client.send(s, "Hi")]:
        with pytest.raises(TypeError, match="session's id, not a Session"):
            command(session)


def test_a_reply_of_the_wrong_kind_leaves_the_request_waiting(server, client, session_id):
    script = server.start_turn(session_id)
    script.ask_permission("make")
    script.ask_question("Which?", ["A", "B"])
    client.wait_until(lambda: len(client.sessions[session_id].requests) == 2)
    permission, question = client.sessions[session_id].requests
    for reply, error, words in [
        (lambda: client.approve(question), ValueError, "Use answer"),
        (lambda: client.answer(permission, "Yes"), ValueError, "Use approve"),
        (lambda: client.answer(question, ["A", "B"]), ValueError, "1 question"),
        (lambda: client.answer(question, 1), TypeError, "An answer is a str"),
        (lambda: client.approve(permission.id), TypeError, "Pass a Request"),
        (lambda: client.reject(permission.id), TypeError, "Pass a Request"),
        (lambda: client.reject(permission, 5), TypeError, "message"),
    ]:
        with pytest.raises(error, match=words):
            reply()
    assert await_state(client, session_id, "waiting").requests == (permission, question)
    assert not server.requests_to("POST *")


def test_bad_waits_and_callbacks_are_refused(client, session_id):
    async def always_truthy():
        return False

    turn = client.send(session_id, "Hi")
    for call, error, words in [
        (lambda: client.wait_until(always_truthy), TypeError, "plain function"),
        (lambda: client.wait_until(True), TypeError, "callable"),
        (lambda: client.subscribe(session_id), TypeError, "callable"),
        (lambda: client.follow(session_id, on_request="yes"), TypeError, "callable"),
        (lambda: turn.wait("5"), TypeError, "timeout"),
        (lambda: turn.updates(-1), ValueError, "min_interval"),
        (lambda: turnsync.StallRecovery(after=0), ValueError, "after"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_an_async_client_on_another_event_loop_says_so(server, session_id):
    with closing(Loop()) as home:
        client = home.run(turnsync.aconnect(server.url))
        with pytest.raises(turnsync.TurnsyncError, match="event loop that connected it"):
            asyncio.run(client.send(session_id, "Hi"))
        home.run(client.close())


def test_a_client_for_one_directory_creates_no_session_elsewhere(server, session_id, connect):
    with pytest.raises(ValueError, match="mirrors only '/project'"):
        connect(server.url, directory="/project").create_session(directory="/other")
