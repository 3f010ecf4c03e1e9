"""The scripted server, seen through a plain HTTP client."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import pytest
from httpx_sse import aconnect_sse, connect_sse

from turnsync.testing import ScriptedServer, TurnOver, demo_agent

TLS = httpx.create_ssl_context()  # building one per client would dominate the run time


class Reader:
    def __init__(self, source):
        self.frames = source.iter_sse()
        self.ids = []

    def next(self):
        frame = next(self.frames)
        self.ids.append(frame.id)
        data = frame.json()
        return data.get("payload", data)

    def until(self, kind):
        events = [self.next()]
        while events[-1]["type"] != kind:
            events.append(self.next())
        return events


class Wire(ExitStack):
    """A server with one session, and an HTTP client."""

    def __init__(self, *args, **options):
        super().__init__()
        self.server = self.enter_context(ScriptedServer(*args, **options))
        self.http = self.enter_context(httpx.Client(base_url=self.server.url, verify=TLS, trust_env=False))
        self.sid = self.server.create_session("t")

    def stream(self, path="/event", greeted=True, **options):
        reader = Reader(self.enter_context(connect_sse(self.http, "GET", path, **options)))
        if greeted:
            assert reader.next()["type"] == "server.connected"
        return reader

    def drain(self, reader):
        self.server.emit({"type": "marker", "properties": {}})
        return reader.until("marker")[:-1]

    def get(self, path, **params):
        return self.http.get(path, params=params).raise_for_status().json()

    def prompt(self, text="hi", **body):
        body = {"parts": [{"type": "text", "text": text}], **body}
        return self.http.post(f"/session/{self.sid}/prompt_async", json=body)

    def reply(self, request_id, reply, **body):
        return self.http.post(f"/permission/{request_id}/reply", json={"reply": reply, **body})

    def answers(self):
        replies = [each for each in self.server.messages(self.sid) if each["info"]["role"] == "assistant"]
        return [part["text"] for each in replies for part in each["parts"] if part["type"] == "text"]

    def settle(self):
        self.server.wait_until(lambda: not self.server.running_turn(self.sid))


@pytest.fixture
def wire():
    with Wire(manual=True) as wire:
        yield wire


def outline(events):
    """The order of a turn's frames, without repeats or the summaries that race with them."""
    words = []
    for event in events:
        kind, properties = event["type"], event.get("properties", {})
        if kind == "session.status":
            word = properties["status"]["type"].upper()
        elif kind == "message.updated" and properties["info"]["role"] == "assistant":
            info = properties["info"]
            word = "done" if "completed" in info["time"] else "finish" if "finish" in info else "assistant"
            word += "+error" * ("error" in info)
        elif kind == "message.part.updated":
            part = properties["part"]
            word = part.get("state", {}).get("status", part["type"]) + "." * ("end" in part.get("time", {}))
        elif kind.startswith(("permission.", "question.", "todo.", "session.error", "message.part.delta")):
            word = kind.rpartition(".")[2].replace("error", "ERROR").replace("updated", "todos")
        else:
            continue
        if words[-1:] != [word]:
            words.append(word)
    return " ".join(words)


def statuses(events):
    return [each["properties"] for each in events if each["type"] == "session.status"]


def answer(turn):
    turn.say("Hello there", pace=0)
    turn.finish()


def subagent(turn):
    answer(turn.subagent())
    answer(turn)


def in_order(*steps):
    return lambda turn: [step(turn) for step in steps]


def abort(turn):
    turn.abort()


OPENING = "text BUSY assistant BUSY"
STEP_END = "step-finish finish done"
TEXT = f"step-start text delta text. {STEP_END} BUSY IDLE"
NEXT_STEP = f"{STEP_END} BUSY assistant BUSY {TEXT}"
ASK = "step-start pending asked running"

# Each order is that of a recording of opencode 1.19.5 with the same name.
ORDERS = {
    "text": (answer, TEXT),
    "empty": (lambda turn: turn.finish(), f"step-start {STEP_END} BUSY IDLE"),
    "reasoning": (
        in_order(lambda turn: turn.think("Hm"), answer),
        f"step-start reasoning delta reasoning. text delta text. {STEP_END} BUSY IDLE",
    ),
    "tool-bash": (
        in_order(lambda turn: turn.tool("bash", command="ls").output("a"), answer),
        f"step-start pending running completed {NEXT_STEP}",
    ),
    "todo": (
        in_order(lambda turn: turn.todos({"a": "pending"}), answer),
        f"step-start pending todos running completed {NEXT_STEP}",
    ),
    "error-400": (lambda turn: turn.fail("boom"), "ERROR IDLE done+error IDLE"),
    "retry-500": (in_order(lambda turn: turn.retrying(), answer), f"RETRY BUSY {TEXT}"),
    "retry-midstream": (
        in_order(lambda turn: turn.say("a"), lambda turn: turn.retrying(), answer),
        f"step-start text delta RETRY BUSY {TEXT}",
    ),
    "abort-before-token": (abort, "ERROR IDLE done+error IDLE"),
    "abort-during-retry": (in_order(lambda turn: turn.retrying(), abort), "RETRY done IDLE"),
    "abort-mid-text": (
        in_order(lambda turn: turn.say("a"), abort),
        "step-start text delta ERROR IDLE text. done+error IDLE",
    ),
    "abort-mid-tool": (
        in_order(lambda turn: turn.tool("bash"), abort),
        "step-start pending running ERROR IDLE completed done+error IDLE",
    ),
    "permission-allow": (
        in_order(lambda turn: turn.ask_permission("ls").approve(), answer),
        f"{ASK} replied running completed {NEXT_STEP}",
    ),
    "permission-reject": (
        lambda turn: turn.ask_permission("ls").reject(),
        f"{ASK} replied error {STEP_END} IDLE",
    ),
    "permission-reject-feedback": (
        in_order(lambda turn: turn.ask_permission("ls").reject("no"), answer),
        f"{ASK} replied error {NEXT_STEP}",
    ),
    "permission-abort": (
        in_order(lambda turn: turn.ask_permission("ls"), abort),
        f"{ASK} ERROR IDLE error done+error IDLE",
    ),
    "question": (
        in_order(lambda turn: turn.ask_question("Which?", ["Red"]).answer("Red"), answer),
        f"{ASK} replied completed {NEXT_STEP}",
    ),
    "question-reject": (
        lambda turn: turn.ask_question("Which?").reject(),
        f"{ASK} rejected error {STEP_END} IDLE",
    ),
    "subagent": (subagent, f"step-start pending running {OPENING} {TEXT} completed {NEXT_STEP}"),
}


@pytest.mark.parametrize("name", ORDERS)
def test_frames_come_in_the_order_of_the_real_server(wire, name):
    script, expected = ORDERS[name]
    stream = wire.stream()
    script(wire.server.start_turn(wire.sid))
    assert outline(wire.drain(stream)) == f"{OPENING} {expected}"
    assert wire.get("/session/status") == {}


def test_compaction_reports_an_error_but_goes_on_from_a_synthetic_prompt(wire):
    stream, turn = wire.stream(), wire.server.start_turn(wire.sid)
    turn.compact()
    answer(turn)
    events = wire.drain(stream)
    assert [outline(events).count(word) for word in ("ERROR", "IDLE")] == [1, 1]
    assert "session.compacted" in [each["type"] for each in events]
    *_, summary, continuation, reply = wire.server.messages(wire.sid)
    assert summary["info"]["summary"] is True
    assert continuation["parts"][0]["synthetic"]
    assert reply["info"]["parentID"] == continuation["info"]["id"]


def test_open_text_is_stored_empty_and_tool_output_is_stored_as_it_comes(wire):
    turn = wire.server.start_turn(wire.sid)
    turn.say("\ud83d")
    turn.say("\ude00")
    assert wire.answers() == [""]
    tool = turn.tool("bash", command="ls")
    tool.output("a")
    tool.output("b")
    _, text, call = wire.get(f"/session/{wire.sid}/message")[-1]["parts"]
    assert (text["text"], call["state"]["metadata"]["output"]) == ("😀", "ab")


def test_status_requests_and_plain_streams_are_per_directory(wire):
    here, everywhere = wire.stream(), wire.stream("/global/event")
    other = wire.http.post("/session", params={"directory": "/other/"}).json()["id"]
    request = wire.server.start_turn(other).ask_permission("ls")
    assert wire.drain(here) == []
    created, twin, *_ = wire.drain(everywhere)
    assert (twin["type"], twin["syncEvent"]["seq"], twin["id"]) == ("sync", 0, created["id"])
    assert (wire.get("/session/status"), wire.get("/permission")) == ({}, [])
    assert wire.reply(request.id, "once").status_code == 404
    wire.http.headers["x-opencode-directory"] = "%2Fother"
    assert wire.get("/session/status") == {other: {"type": "busy"}}
    assert [wire.reply(request.id, "once").status_code for _ in range(2)] == [200, 404]
    assert request.wait()


def test_sessions_page_newest_first_without_losing_any(wire):
    old = wire.server.create_session(age=3600)
    ids = [wire.server.create_session() for _ in range(120)]
    wire.server.rename_session(wire.sid, "renamed")
    seen, params = [], {"limit": 7}
    while params.get("cursor", True):
        page = wire.http.get("/experimental/session", params=params)
        seen += [each["id"] for each in page.json()]
        params["cursor"] = page.headers.get("X-Next-Cursor")
    assert seen == [wire.sid, *reversed(ids), old]
    assert len(wire.get("/session")) == 100


def test_messages_page_backwards_by_opaque_cursor(wire):
    for _ in range(2):
        answer(wire.server.start_turn(wire.sid))
    path = f"/session/{wire.sid}/message"
    newest = wire.http.get(path, params={"limit": 3})
    oldest = wire.http.get(path, params={"limit": 3, "before": newest.headers["X-Next-Cursor"]})
    assert oldest.json() + newest.json() == wire.server.messages(wire.sid)
    assert "X-Next-Cursor" not in oldest.headers
    first = oldest.json()[0]["info"]["id"]
    assert wire.http.get(path, params={"limit": 3, "before": first}).status_code == 400
    assert wire.get(f"{path}/{first}") == oldest.json()[0]
    wire.server.remove_message(wire.sid, first)
    assert wire.http.get(f"{path}/{first}").status_code == 404


def test_todos_diffs_and_usage_are_served(wire):
    turn = wire.server.start_turn(wire.sid)
    turn.todos({"Write": "completed"})
    turn.write_file("a.txt", "one\ntwo\n")
    turn.finish()
    path, prompt = f"/session/{wire.sid}", wire.server.messages(wire.sid)[0]["info"]["id"]
    assert wire.get(f"{path}/todo")[0]["content"] == "Write"
    assert wire.get(f"{path}/diff") == []
    assert wire.get(f"{path}/diff", messageID=prompt)[0]["additions"] == 2
    assert wire.get(path)["cost"] == sum(each["info"].get("cost", 0) for each in wire.get(f"{path}/message"))
    assert wire.get(path)["tokens"]["output"] > 0


def test_deleting_takes_children_first_and_leaves_the_turn_busy_until_aborted(wire):
    child = wire.server.start_turn(wire.sid).subagent()
    stream = wire.stream()
    assert [wire.http.delete(f"/session/{wire.sid}").status_code for _ in range(2)] == [200, 404]
    assert [each["properties"]["sessionID"] for each in wire.drain(stream)] == [child.session_id, wire.sid]
    assert len(wire.get("/session/status")) == 2
    wire.http.post(f"/session/{wire.sid}/abort")
    assert (wire.get("/session/status"), child.outcome) == ({}, "aborted")


def test_unknown_paths_give_a_web_page_and_a_password_guards_everything():
    with Wire(password="secret") as wire:
        assert [wire.http.get(path).status_code for path in ("/global/health", "/nope")] == [401, 401]
        wire.http.auth = ("opencode", "secret")
        assert wire.get("/global/health")["version"].startswith("1.")
        assert wire.http.post("/api/nope").raise_for_status().headers["content-type"] == "text/html"


@pytest.mark.parametrize(
    "body",
    [{"parts": "x"}, {"parts": [{}]}, {"parts": [{"type": "text"}]}, {"messageID": "x"}, {"model": {}}],
)
def test_a_malformed_prompt_is_refused_and_not_stored(wire, body):
    assert wire.prompt(**body).status_code == 400
    assert wire.server.messages(wire.sid) == wire.server.prompts == []


def test_a_resent_prompt_is_recorded_but_neither_stored_nor_answered_twice():
    with Wire() as wire:
        for _ in range(2):
            parts = [{"id": "prt_1", "type": "text", "text": "hi", "synthetic": True}]
            assert wire.prompt(messageID="msg_1", parts=parts).status_code == 204
            wire.settle()
        assert wire.answers() == ["You said: hi"]
        assert [part["id"] for part in wire.server.messages(wire.sid)[0]["parts"]] == ["prt_1"]
        assert [(each.message_id, each.synthetic) for each in wire.server.prompts] == [("msg_1", True)] * 2


def test_prompts_sent_while_busy_get_one_answer_with_no_idle_between(wire):
    stream = wire.stream()
    for text in "abc":
        wire.prompt(text)
    wire.server.next_turn().finish()
    second = wire.server.next_turn()
    second.finish()
    assert (second.prompt, outline(wire.drain(stream)).count("IDLE")) == ("c", 1)


def test_a_prompt_sent_on_the_first_idle_of_a_failure_is_never_answered(wire):
    with wire.server.start_turn(wire.sid).failing():
        assert wire.get("/session/status") == {}
        wire.prompt("too early")
    assert wire.server.running_turn(wire.sid) is None
    wire.prompt("in time")
    assert wire.server.next_turn().prompt == "in time"


@pytest.mark.parametrize(
    "block",
    [lambda turn: turn.pause(600), lambda turn: turn.ask_permission("ls").wait()],
    ids=["pause", "ask"],
)
def test_an_abort_stops_the_agent_where_it_waits(block):
    reached, stopped, went_on = threading.Event(), threading.Event(), []

    def agent(turn):
        try:
            reached.set()
            went_on.append(block(turn))
        finally:
            stopped.set()

    with Wire(agent) as wire:
        wire.prompt()
        assert reached.wait(10)
        wire.http.post(f"/session/{wire.sid}/abort")
        assert stopped.wait(10)
        assert wire.server.messages(wire.sid)[-1]["info"]["error"]["name"] == "MessageAbortedError"
    assert went_on == []


def test_an_error_in_an_agent_fails_the_turn_and_is_raised_on_close():
    with pytest.raises(ZeroDivisionError), Wire(lambda turn: 1 / 0) as wire:
        wire.prompt()
        wire.settle()
    assert "ZeroDivisionError" in wire.server.messages(wire.sid)[-1]["info"]["error"]["data"]["message"]


@pytest.mark.parametrize("reply", ["always", "reject"])
def test_a_dead_permission_stays_listed_and_is_swept_up_by_a_later_reply(wire, reply):
    turn = wire.server.start_turn(wire.sid)
    dead = turn.ask_permission("rm a")
    turn.abort()
    with pytest.raises(TurnOver, match="aborted"):
        dead.wait()
    live = wire.server.start_turn(wire.sid).ask_permission("rm b")
    assert [each["id"] for each in wire.get("/permission")] == [dead.id, live.id]
    wire.reply(live.id, reply)
    assert (dead.reply, live.wait(), wire.get("/permission")) == (reply, reply == "always", [])


def test_misuse_names_its_cause(wire):
    turn = wire.server.start_turn(wire.sid)
    request = turn.ask_question("Which?")
    for error, message, misuse in [
        (RuntimeError, "waiting for a reply", turn.finish),
        (RuntimeError, "not an open permission", request.approve),
        (RuntimeError, "already has a running turn", lambda: wire.server.start_turn(wire.sid)),
        (LookupError, "Session not found: x", lambda: wire.server.start_turn("x")),
        (ValueError, "a route looks like", lambda: wire.server.fail_next("session/status")),
        (TimeoutError, "for a reply", lambda: request.wait(0)),
        (TimeoutError, "for a prompt", lambda: wire.server.next_turn(0)),
    ]:
        with pytest.raises(error, match=message):
            misuse()


def test_swallowing_changes_the_state_but_withholds_the_frames(wire):
    stream = wire.stream()
    with wire.server.swallowing("session.*"):
        turn = wire.server.start_turn(wire.sid)
    assert outline(wire.drain(stream)) == "text assistant"
    with wire.server.swallowing():
        turn.finish()
    assert (wire.drain(stream), wire.get("/session/status")) == ([], {})


def test_a_turn_can_run_while_the_server_calls_it_idle(wire):
    stream = wire.stream()
    wire.server.start_turn(wire.sid, reports_status=False).say("a")
    assert outline(wire.drain(stream)) == "text assistant step-start text delta"
    assert wire.get("/session/status") == {}


def test_a_stray_idle_is_stale_and_a_restart_resets_seq_and_abandons_the_turn():
    with Wire(status_seq=True) as wire:
        stream, turn = wire.stream(), wire.server.start_turn(wire.sid)
        turn.say("kept")
        turn.ask_permission("ls")
        wire.server.stray_idle(wire.sid)
        assert [each["seq"] for each in statuses(wire.drain(stream))] == [1, 2, 1]
        assert wire.sid in wire.get("/session/status")
        wire.server.restart()
        with pytest.raises(httpx.RemoteProtocolError):
            stream.next()
        assert (wire.get("/session/status"), wire.get("/permission"), turn.outcome) == ({}, [], "killed")
        last = wire.server.messages(wire.sid)[-1]
        assert ("completed" in last["info"]["time"], last["parts"][-1]["state"]["status"]) == (
            False,
            "running",
        )
        stream = wire.stream()
        wire.server.start_turn(wire.sid)
        assert statuses(wire.drain(stream))[0]["seq"] == 1


@pytest.mark.parametrize("envelope", ["properties", "data"])
def test_execution_events_bracket_each_turn(envelope):
    with Wire(execution_events=envelope) as wire:
        stream = wire.stream("/global/event")
        for end in ("finish", "fail", "abort"):
            getattr(wire.server.start_turn(wire.sid), end)()
        events = [each for each in wire.drain(stream) if "execution" in each["type"]]
        stages = " ".join(each["type"].removeprefix("session.execution.") for each in events)
        assert stages == "started succeeded started failed started interrupted"
        assert {each[envelope]["sessionID"] for each in events} == {wire.sid}


def test_a_cursor_replays_what_was_missed_or_is_refused():
    with Wire(cursors=True, replay_limit=2) as wire:
        first = wire.stream("/global/event")
        cursor, epoch = first.ids[0], first.ids[0].partition(":")[0]
        wire.server.rename_session(wire.sid, "missed")
        resumed = wire.stream("/global/event", headers={"Last-Event-ID": cursor})
        assert [each["type"] for each in wire.drain(resumed)] == ["session.updated", "sync"]
        assert resumed.ids == [f"{epoch}:{n}" for n in (1, 2, 2, 3)]
        for bad in (f"{epoch}:0", f"{epoch}:9", "other:3", "nonsense"):
            refused = wire.stream("/global/event", greeted=False, params={"lastEventID": bad})
            assert [each["type"] for each in refused.until("server.connected")][:-1] == [
                "server.cursor.unservable"
            ]


def test_heartbeats_gaps_and_raw_bytes_reach_the_stream():
    with Wire(heartbeat=0.01) as wire:
        stream = wire.stream("/global/event")
        with wire.server.swallowing():
            assert stream.next()["type"] == "server.heartbeat"
        wire.server.gap()
        assert stream.until("amicode.sync.gap")[-1]["namespaces"]
        wire.server.send_raw(b'data: {"type": "raw", "n": 1}\r\n\r\n')
        assert stream.until("raw")[-1]["n"] == 1


def test_each_event_is_one_http_chunk(wire):
    address = httpx.URL(wire.server.url)
    with socket.create_connection((address.host, address.port)) as raw, raw.makefile("rb") as reader:
        raw.sendall(b"GET /event HTTP/1.1\r\n\r\n")
        wire.server.wait_for_stream()
        wire.server.stray_idle(wire.sid)
        wire.server.drop_connections(cleanly=True)
        head, body = reader.read().split(b"\r\n\r\n", 1)
    assert b"Connection: close" in head
    chunks = body.split(b"\r\n")[1::2]
    kinds = [json.loads(chunk.removeprefix(b"data: "))["type"] for chunk in chunks[:-1]]
    assert (kinds, chunks[-1]) == (["server.connected", "session.status", "session.idle"], b"")


@pytest.mark.parametrize(("fault", "afterwards"), [("silence", ""), ("delaying", "IDLE")])
def test_a_silenced_or_delayed_stream_gets_nothing_while_a_new_one_works(wire, fault, afterwards):
    old = wire.stream()
    with getattr(wire.server, fault)():
        with pytest.raises(TimeoutError):
            wire.server.wait_for_stream(timeout=0)
        new = wire.stream()
        wire.server.stray_idle(wire.sid)
        assert outline(new.until("session.idle")) == "IDLE"
    assert outline(wire.drain(old)) == afterwards


@pytest.mark.parametrize("fault", ["delaying", "buffering"])
def test_held_frames_die_with_their_connection(wire, fault):
    stream = wire.stream()
    with getattr(wire.server, fault)():
        wire.server.stray_idle(wire.sid)
        wire.server.drop_connections(cleanly=True)
    assert list(stream.frames) == []


def test_a_buffered_stream_greets_only_afterwards_while_rest_works(wire):
    with wire.server.buffering():
        with pytest.raises(httpx.ReadTimeout):
            wire.stream(timeout=httpx.Timeout(5, read=0.2))
        late = wire.stream(greeted=False)
        assert wire.get("/session/status") == {}
    assert late.next()["type"] == "server.connected"


@contextmanager
def hangs_up():
    with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
        yield


def test_an_outage_cuts_streams_after_what_was_sent_and_refuses_requests(wire):
    stream = wire.stream()
    wire.server.stray_idle(wire.sid)
    with wire.server.outage():
        assert outline(stream.until("session.idle")) == "IDLE"
        with hangs_up():
            stream.next()
        with hangs_up():
            wire.get("/path")
    with wire.server.outage(502):
        assert wire.http.get("/event").status_code == 502
    assert wire.get("/path")["directory"] == "/project"


def test_disposing_aborts_turns_and_ends_only_that_directorys_stream(wire):
    turn = wire.server.start_turn(wire.sid)
    turn.ask_permission("ls")
    local, everywhere = wire.stream(), wire.stream("/global/event")
    wire.server.dispose()
    assert list(local.frames)[-1].json()["type"] == "server.instance.disposed"
    assert wire.drain(everywhere)[-1]["type"] == "server.instance.disposed"
    assert (turn.outcome, wire.get("/permission")) == ("aborted", [])


def test_a_failure_applies_to_its_route_so_many_times(wire):
    wire.server.fail_next("GET /session/status", 429, times=2, headers={"Retry-After": "1"})
    assert wire.http.get("/session").status_code == 200
    responses = [wire.http.get("/session/status") for _ in range(3)]
    assert [each.status_code for each in responses] == [429, 429, 200]
    assert responses[0].headers["Retry-After"] == "1"
    assert len(wire.server.requests_to("/session/status")) == 3


def test_a_held_response_is_older_than_what_happened_meanwhile(wire):
    turn = wire.server.start_turn(wire.sid)
    with ThreadPoolExecutor() as pool:
        with wire.server.hold_next("/session/status") as gate:
            late = pool.submit(wire.get, "/session/status")
            gate.wait_until_reached()
            turn.finish()
            assert (wire.get("/session/status"), late.done()) == ({}, False)
        assert late.result() == {wire.sid: {"type": "busy"}}


@pytest.mark.parametrize(("fault", "received"), [("lose_reply", 1), ("lose_request", 0)])
def test_a_lost_reply_has_its_effect_and_a_lost_request_does_not(wire, fault, received):
    getattr(wire.server, fault)("POST /session/*/prompt_async")
    with hangs_up():
        wire.prompt()
    assert len(wire.server.prompts) == received
    assert wire.server.wait_for_request("*/prompt_async").json["parts"][0]["text"] == "hi"


def test_closing_ends_every_thread_and_socket_whatever_is_in_flight():
    before = set(threading.enumerate())
    with Wire(lambda turn: turn.pause(600)) as wire, ThreadPoolExecutor() as pool:
        wire.stream()  # never read again, so the server's writer blocks
        wire.server.send_raw(b":" * 20_000_000)
        wire.prompt()
        gate = wire.server.hold_next("/path")
        held = pool.submit(wire.get, "/path")
        gate.wait_until_reached()
        wire.server.close()
        assert not [each for each in set(threading.enumerate()) - before if "scripted" in each.name]
        assert isinstance(held.exception(), httpx.TransportError)
        with pytest.raises(httpx.ConnectError):
            wire.get("/path")


def test_it_serves_an_async_client_and_notices_it_leave(wire):
    async def read():
        async with (
            httpx.AsyncClient(verify=TLS, trust_env=False) as http,
            aconnect_sse(http, "GET", f"{wire.server.url}/event") as source,
        ):
            frames = source.aiter_sse()
            await anext(frames)
            wire.server.stray_idle(wire.sid)
            return (await anext(frames)).json()["type"]

    assert asyncio.run(read()) == "session.status"
    wire.server.wait_until(lambda: wire.server.open_streams == 0)


def test_the_demo_agent_plays_the_scenes_that_the_prompt_names():
    with Wire(partial(demo_agent, pace=0)) as wire:
        stream = wire.stream()
        wire.prompt("Run the tests, ask permission and a question, use a subagent, be slow")
        wire.reply(stream.until("permission.asked")[-1]["properties"]["id"], "once")
        question = stream.until("question.asked")[-1]["properties"]["id"]
        wire.http.post(f"/question/{question}/reply", json={"answers": [["PostgreSQL"]]})
        wire.settle()
        text = " ".join(wire.answers())
        for expected in ("tests pass", "removed", "PostgreSQL", "subagent found", "migrations"):
            assert expected in text


@pytest.mark.parametrize("again", [{"text": "fail"}, {"text": "Go on", "synthetic": True}])
def test_the_demo_agent_fails_only_once(again):
    with Wire(partial(demo_agent, pace=0)) as wire:
        failed = []
        for part in ({"text": "fail"}, again):
            wire.prompt(parts=[{"type": "text", **part}])
            wire.settle()
            failed.append("error" in wire.server.messages(wire.sid)[-1]["info"])
        assert failed == [True, False]
