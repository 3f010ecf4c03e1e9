"""Bad frames and answers over real sockets: the mirror carries on, says what it skipped, and heals."""

import asyncio
import json
import logging
import tracemalloc
from contextlib import suppress
from urllib.parse import unquote

import pytest

import turnsync
from tests.clients import PATIENCE, await_state, only, read_text, read_until, until
from tests.robustness.decks import DECKS
from tests.robustness.servers import meddling, response, serving
from turnsync import ConnectionChanged, Resynced, Skipped, Unrecognised
from turnsync.backends import wire
from turnsync.backends.agenta.frames import events as reply_events
from turnsync.backends.base import FrameTooLarge
from turnsync.backends.sse import FrameReader
from turnsync.display.html import render
from turnsync.display.text import tree
from turnsync.store import Fetch, FetchKind
from turnsync.testing import ScriptedServer

HOSTILE = "\x1b[2J\r\nFORGED\u2028<script>"


@pytest.fixture
def server():
    with ScriptedServer(manual=True, cursors=True) as server:
        yield server


def frame(kind, **properties):
    return b"data: %b\n\n" % json.dumps({"payload": {"type": kind, "properties": properties}}).encode()


def nested(depth):
    value = "core"
    for _ in range(depth):
        value = {"in": value}
    return value


MALFORMED = {
    "not JSON": b"data: {oops\n\n",
    "not UTF-8": b"data: \xff\xfe\n\n",
    "not an object": b"data: [1]\n\n",
    "nested without end": b"data: " + b"[" * 200_000 + b"\n\n",
    "a field is missing": frame("session.status", status={"type": "idle"}),
    "a field has another type": frame("message.part.delta", sessionID="ses", partID="prt", delta=7),
    "a field has changed its shape": frame("session.status", sessionID="ses", status="idle"),
}


def test_each_malformed_frame_is_reported_and_what_it_hid_is_fetched(server, connect, caplog):
    session_id = server.create_session()
    client = connect(server.url)
    client.messages(session_id)
    events = client.events()
    for name, data in MALFORMED.items():
        with server.swallowing():
            turn = server.start_turn(session_id)
            turn.say(name)
            turn.finish()
        server.send_raw(data)
        assert "malformed" in read_until(events, Skipped)[-1].reason
        read_until(events, Resynced)
        assert client.messages(session_id)[-1].text == name
    assert caplog.text.count("a malformed frame") == len(MALFORMED)
    assert client.connection.state == "live"


def test_unknown_events_and_fields_pass_without_a_resync(server, connect):
    session_id = server.create_session()
    client = connect(server.url)
    events = client.events()
    server.send_raw(frame("weather.changed", to="rain"))
    server.send_raw(frame("session.status", sessionID=session_id, status={"type": "busy", "mood": []}, new=1))
    seen = read_until(events, turnsync.TurnStarted)
    assert only(seen, Unrecognised) == [Unrecognised("weather.changed", {"to": "rain"})]
    assert not only(seen, Skipped)


@pytest.mark.parametrize("size", [1, 2, 3, 1000])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_frames_survive_any_line_end_a_bom_and_being_split_anywhere(newline, size):
    texts = ["é😀", "a\u2028b\u2029c\x85d", "\ufeff"]
    lines = [line for text in texts for line in (f"data: {json.dumps(text, ensure_ascii=False)}", ": hi", "")]
    data = ("\ufeff" + newline.join([*lines, ": bye", ""])).encode()
    reader = FrameReader(lambda value, event: [value])
    assert [text for at in range(0, len(data), size) for text in reader.feed(data[at : at + size])] == texts


async def read_reply(chunks):
    async def arriving():
        for chunk in chunks:
            yield chunk

    return [event async for event in reply_events(arriving())]


def test_agentas_reply_survives_crlf_a_bom_and_being_split_anywhere():
    event = {"type": "message", "text": "é😀\u2028\x85"}
    line = json.dumps({"type": "message", "data": event}, ensure_ascii=False)
    data = f"\ufeff{line}\r\n\r\n{line}\n".encode()
    assert asyncio.run(read_reply(data[at : at + 1] for at in range(len(data)))) == [event, event]


def test_an_emoji_that_is_split_between_two_deltas_arrives_whole(server, connect):
    client = connect(server.url)
    stream = client.send(server.create_session(), "Go").text_stream
    turn = server.next_turn()
    turn.say("a\ud83d")
    read_text(stream, "a")
    turn.say("\ude00\u2028b")
    read_text(stream, "😀\u2028b")


def test_a_deeply_nested_value_is_cut_and_marked_and_the_rest_of_its_frame_is_kept(server, connect):
    session_id = server.create_session()
    client = connect(server.url)
    server.start_turn(session_id)
    await_state(client, session_id, "working")
    asked = {"id": "per_1", "sessionID": session_id, "permission": "bash", "patterns": ["ls"]}
    server.send_raw(frame("permission.asked", **asked, metadata=nested(700)))
    [request] = await_state(client, session_id, "waiting").requests
    assert request.targets == ("ls",)
    assert "nested too deeply" in repr(request.details)


def test_an_unknown_event_is_as_safe_to_print_as_any_other(server, connect):
    events = connect(server.url).events()
    server.send_raw(frame("news.flash", half="\ud83d", deep=nested(700)))
    data = read_until(events, turnsync.Unrecognised, type="news.flash")[-1].data
    assert data["half"] == "\ufffd"
    assert "nested too deeply" in repr(data)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_sessions_that_are_their_own_ancestors_still_show_their_work_and_go_idle(server, connect, length):
    ring = [server.create_session() for _ in range(length)]
    client = connect(server.url)
    for child, parent in zip(ring, ring[1:] + ring[:1], strict=True):
        server.send_raw(frame("session.updated", info={"id": child, "parentID": parent}))
    until(client, lambda: all(client.sessions[each].parent_id for each in ring))
    turn = server.start_turn(ring[0])
    until(client, lambda: all(client.sessions[each].tree_working for each in ring))
    assert [session.id for _, session in tree(client.sessions.values())].count(ring[0]) == 1
    assert render(client.sessions).count("working") >= length
    turn.finish()
    until(client, lambda: all(client.sessions[each].state == "idle" for each in ring))
    client.delete_session(ring[0])
    assert not client.sessions


@pytest.mark.parametrize("body", ["{oops", "null", "7", "[[]]", '{"ses":7}', "[" * 5000, "<html>"])
def test_a_malformed_status_is_asked_for_again_and_never_read_as_idle(tmp_path, body):
    async def main(served):
        session_id, bad = served.server.create_session(), [response(200, body)]
        served.server.start_turn(session_id)

        def meddle(path, request):
            return bad.pop() if path == "/session/status" and bad else None

        async with meddling(served, meddle) as url, turnsync.aconnect(url, **served.options) as client:
            return bad, client.sessions[session_id].state

    with serving("opencode1", tmp_path) as served:
        assert asyncio.run(main(served)) == ([], "working")


def test_an_event_of_exactly_the_limit_is_read_and_one_byte_more_is_not():
    def read(size):
        data, reader = b'data: "%b"\n\n' % (b"a" * (size - 2)), FrameReader(lambda value, event: [len(value)])
        return [each for at in range(0, len(data), 2**16) for each in reader.feed(data[at : at + 2**16])]

    assert read(32 * 2**20) == [32 * 2**20 - 2]
    with pytest.raises(FrameTooLarge, match="32 MiB"):
        read(32 * 2**20 + 1)


@pytest.mark.parametrize("piece", [b"a", "😀".encode(), b"a" * 1000 + b"\ndata: "])
def test_an_endless_frame_is_refused_within_a_bounded_memory(piece):
    chunk, reader = piece * (2**16 // len(piece)), FrameReader(lambda value, event: [])
    reader.feed(b"data: ")
    tracemalloc.start()
    try:
        with pytest.raises(FrameTooLarge):
            for _ in range(2000):
                reader.feed(chunk)
        assert tracemalloc.get_traced_memory()[1] < 1.25 * wire.MAX_EVENT_BYTES
    finally:
        tracemalloc.stop()


def test_an_endless_line_in_agentas_reply_is_refused():
    with pytest.raises(FrameTooLarge):
        asyncio.run(read_reply([b"a" * 2**16] * 2000))


def test_an_oversized_event_is_named_on_the_connection_is_not_replayed_and_its_text_is_fetched(
    server, connect, monkeypatch
):
    monkeypatch.setattr(wire, "MAX_EVENT_BYTES", 2**20)
    session_id, text = server.create_session(), "a" * (2**20 + 1)
    client = connect(server.url)
    events, turn = client.events(), client.send(session_id, "Go")
    answering = server.next_turn()
    answering.say(text)
    lost = read_until(events, ConnectionChanged)[-1].connection
    read_until(events, Resynced)
    for connection in (lost, client.connection):
        assert isinstance(connection.error, turnsync.ProtocolError)
        assert "more than 1 MiB" in str(connection.error)
    assert client.connection.state == "live"
    answering.finish()
    assert turn.wait(PATIENCE).text == text
    assert not any("last-event-id" in each.headers for each in server.requests_to("/global/event"))


@pytest.mark.parametrize("name", ["ses/../../x", "ses?a=1&b=2#c", "ses %2e\r\n", "ses_é😀"])
@pytest.mark.parametrize("backend", [each for each in DECKS if each != "openclaw"])
def test_an_id_stays_one_value_in_a_url(backend, name):
    async def main():
        async with DECKS[backend](name) as deck:
            with suppress(turnsync.TurnsyncError):
                await deck.backend.fetch(Fetch(FetchKind.SESSION, name, 0, 0))
            return deck.asked[0]

    url = asyncio.run(main())
    segments = url.raw_path.decode().partition("?")[0].split("/")
    assert name in [*map(unquote, segments), *url.params.values()]


@pytest.mark.parametrize(
    "name", ["", ".", "..", "ses\ud83d", "ses" * 30_000], ids=lambda name: ascii(name[:6])
)
def test_an_id_that_no_url_can_carry_is_no_session_whoever_names_it(server, connect, name):
    client = connect(server.url)
    events = client.events()
    server.send_raw(frame("session.status", sessionID=name, status={"type": "busy"}))
    next(each for each in events if isinstance(each, Skipped | turnsync.SessionRemoved))
    assert (client.connection.state, dict(client.sessions)) == ("live", {})
    with pytest.raises(turnsync.SessionNotFound):
        client.messages(name)


def test_a_directory_that_no_url_can_carry_harms_no_other_session(server, connect, caplog):
    session_id = server.create_session()
    client = connect(server.url)
    server.create_session(directory="/" + "a" * 70_000)
    until(client, lambda: len(client.sessions) == 2)
    with pytest.raises(turnsync.TurnsyncError, match="too long"):
        client.resync()
    server.start_turn(session_id)
    await_state(client, session_id, "working")


@pytest.mark.parametrize("wait", ["1e17", "Fri, 31 Dec 9999 23:59:59 GMT"])
def test_no_retry_after_silences_the_client_for_more_than_an_hour(server, connect, wait):
    client = connect(server.url)
    server.fail_next("POST /session", 503, headers={"Retry-After": wait})
    with pytest.raises(turnsync.ConnectError) as raised:
        client.create_session()
    assert raised.value.retry_after == 3600


def test_the_servers_words_stay_one_line_of_text_in_logs_and_errors(server, connect, caplog):
    caplog.set_level(logging.DEBUG, "turnsync")
    session_id = server.create_session()
    client = connect(server.url)
    events = client.events()
    server.fail_next("/experimental/session", 400, body=json.dumps({"message": HOSTILE}).encode())
    server.send_raw(frame("message.updated", info={"id": "m", "sessionID": session_id, "role": HOSTILE}))
    read_until(events, Resynced)
    server.fail_next("POST /session", 400, body=json.dumps({"message": HOSTILE}).encode())
    with pytest.raises(turnsync.TurnsyncError) as raised:
        client.create_session()
    said = [str(raised.value), *(each.getMessage() for each in caplog.records if each.name == "turnsync")]
    assert sum("FORGED" in each for each in said) == 3
    assert all(each.isprintable() for each in said)
