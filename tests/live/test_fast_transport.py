"""The aiohttp transport on the real servers. It reports broken connections differently from httpx's own."""

import gc
import socket
import threading
from contextlib import contextmanager

import pytest
from httpx_aiohttp import HttpxAiohttpClient

import turnsync
from tests.clients import PATIENCE, await_state, read_text, read_until, until
from tests.rig import scripts
from tests.transcripts import ending, prompts_of
from turnsync import ConnectionChanged

pytestmark = pytest.mark.live


@pytest.fixture
def fast(connect, server, proxy):
    def fast(**options):
        return connect(proxy.url, password=server.password, http_client=HttpxAiohttpClient, **options)

    return fast


def answered(prompt):
    return "completed", scripts.answer(prompt)


def is_prompt(request):
    return request.method == "POST" and request.path.endswith(("/prompt", "/prompt_async"))


def mid_answer(client):
    session_id = client.create_session("Fast").id
    prompt = scripts.gated(session_id)
    turn = client.send(session_id, prompt)
    stream = turn.text_stream
    read_text(stream, scripts.head(prompt))
    return prompt, turn, stream


def test_a_long_answer_streams_whole_and_an_approval_goes_through(fast):
    client, prompt = fast(), scripts.words(500)
    session_id = client.create_session("Fast").id
    assert "".join(client.send(session_id, prompt).text_stream) == scripts.answer(prompt)
    prompt = scripts.approval("file")
    assert ending(client.send(session_id, prompt, on_request=lambda _: True)) == answered(prompt)
    assert client.connection.resyncs == 1


def test_text_that_a_cut_connection_lost_is_made_up(server, proxy, fast):
    client = fast()
    prompt, turn, stream = mid_answer(client)
    ended = proxy.swallow(lambda frame: '"idle"' in frame or "execution.succeeded" in frame)
    proxy.swallow(lambda frame: turn.session_id in frame)
    server.model.gate(turn.session_id).release()
    ended.wait_hit()
    proxy.cut()
    assert scripts.head(prompt) + "".join(stream) == scripts.answer(prompt)
    assert ending(turn) == answered(prompt)
    until(client, lambda: client.connection.state == "live" and client.connection.resyncs > 1)


def test_the_watchdog_leaves_a_silent_socket(server, proxy, fast):
    client = fast(stream_timeout=2, recheck_after=PATIENCE)
    prompt, turn, _ = mid_answer(client)
    events = client.events()
    proxy.black_hole()
    proxy.restore(cut_silent=False)
    server.model.gate(turn.session_id).release()
    assert "no answer in time" in str(read_until(events, ConnectionChanged)[-1].connection.error)
    assert ending(turn) == answered(prompt)


@pytest.mark.parametrize(("fault", "requests"), [("lose_reply", 1), ("lose_request", 2)])
def test_a_lost_prompt_request_or_reply_causes_one_model_call(server, proxy, fast, fault, requests):
    client, prompt = fast(recheck_after=0.3), scripts.text()
    session_id = client.create_session("Fast").id
    lost = getattr(proxy, fault)(is_prompt)
    proxy.swallow(bool)
    assert ending(client.send(session_id, prompt)) == answered(prompt)
    assert len(lost.hits) == len(server.model.calls(prompt)) == 1
    assert len(list(filter(is_prompt, proxy.requests))) == requests
    assert prompts_of(client.messages(session_id)) == [prompt]


def test_a_prompt_is_held_through_an_outage(proxy, fast):
    client, prompt = fast(), scripts.text()
    session_id = client.create_session("Fast").id
    proxy.refuse()
    turn = client.send(session_id, prompt)
    proxy.restore()
    assert ending(turn) == answered(prompt)
    await_state(client, session_id, "idle")


def test_closing_leaves_no_aiohttp_session_open(connect, server, caplog):
    made = []
    connect(
        server.url, password=server.password, http_client=lambda: made.append(HttpxAiohttpClient()) or made[0]
    ).close()
    assert made.pop().is_closed
    gc.collect()
    assert not caplog.records


@contextmanager
def another_protocol():
    def greet():
        with listener.accept()[0] as connection:
            connection.recv(2**16)
            connection.sendall(b"SSH-2.0-OpenSSH\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_a_port_that_does_not_speak_http_gives_one_clear_error(connect):
    with another_protocol() as url, pytest.raises(turnsync.ConnectError, match="host, port and scheme"):
        connect(url, password="secret", http_client=HttpxAiohttpClient)
