"""The rig does what other tests rely on, checked without the SDK."""

import json
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.rig import scripts
from tests.rig.process import wait_for
from tests.rig.proxy import FaultProxy

pytestmark = pytest.mark.live

SESSIONS = {"opencode1": "/session", "opencode2": "/api/session"}
# Not /global/event: it greets before it subscribes, and can miss what is written straight after.
EVENTS = {"opencode1": "/event", "opencode2": "/api/event"}


def start(server, prompt, directory=None):
    session = server.create_session(directory=directory)
    server.prompt(session, prompt)
    server.model.wait_called(prompt)
    return session


def parts(server, session, kind):
    if server.backend == "opencode1":
        found = [each["parts"] for each in server.messages(session) if each["info"]["role"] == "assistant"]
    else:
        found = [each["content"] for each in server.messages(session) if each["type"] == "assistant"]
    return [part for message in found for part in message if part["type"] == kind]


def finish(server, session):
    """The last text of the session, once it is idle."""
    wait_for(lambda: not server.busy(session))
    texts = parts(server, session, "text")
    return texts[-1]["text"] if texts else ""


def children(server, session):
    if server.backend == "opencode1":
        return [each["id"] for each in server.call("GET", f"/session/{session}/children")]
    return [each["id"] for each in server.call("GET", "/api/session", parentID=session)["data"]]


def pending(server, session, kind):
    if server.backend == "opencode1":
        return [each for each in server.call("GET", f"/{kind}") if each["sessionID"] == session]
    return server.call("GET", f"/api/session/{session}/{kind.replace('question', 'form')}")["data"]


@pytest.mark.parametrize(
    ("build", "calls"),
    [
        pytest.param(lambda: f"Any words {uuid.uuid4()}", 1, id="plain"),
        pytest.param(lambda: scripts.text('Sn\u00f6w "\U0001f600"\nSCRIPT={'), 1, id="exact"),
        pytest.param(lambda: scripts.words(20, pause=0.005), 1, id="words"),
        pytest.param(scripts.empty, 1, id="empty"),
        pytest.param(lambda: scripts.flaky(429), 2, id="429"),
        pytest.param(lambda: scripts.flaky(500), 2, id="500"),
        pytest.param(lambda: scripts.subagent(scripts.shell("true")), 2, id="subagent"),
    ],
)
def test_a_script_ends_with_its_answer(server, build, calls):
    prompt = build()
    assert finish(server, start(server, prompt)) == scripts.answer(prompt)
    assert len(server.model.calls(prompt)) == calls


def test_reasoning_comes_with_the_answer(server):
    session = start(server, prompt := scripts.reasoning())
    assert finish(server, session) == scripts.answer(prompt)
    assert [part["text"] for part in parts(server, session, "reasoning")] == [scripts.thought(prompt)]


@pytest.mark.parametrize(
    "build", [scripts.gated, lambda gate: scripts.stall(gate=gate)], ids=["text", "stall"]
)
def test_a_gate_holds_the_turn(server, build):
    session = start(server, prompt := build("gate"))
    server.model.gate("gate").wait_reached()
    assert server.busy(session)
    server.model.gate("gate").release()
    assert finish(server, session) == scripts.answer(prompt)


def test_a_first_call_stalls_and_the_second_answers(server):
    stalled = start(server, prompt := scripts.stall(once=True))
    fresh = start(server, prompt)
    server.model.wait_called(prompt, times=2)
    assert finish(server, fresh) == scripts.answer(prompt)
    assert server.busy(stalled)
    server.abort(stalled)
    assert finish(server, stalled) == ""


def test_an_error_is_not_retried(server):
    session = start(server, prompt := scripts.error())
    wait_for(lambda: scripts.ERROR_MESSAGE in json.dumps(server.messages(session)))
    assert finish(server, session) == ""
    assert len(server.model.calls(prompt)) == 1


def test_a_continuation_runs_the_script_behind_a_failure(server):
    tool = server.gated_command()
    session = start(server, prompt := scripts.fail_then(scripts.shell(tool.command)))
    wait_for(lambda: scripts.ERROR_MESSAGE in json.dumps(server.messages(session)))
    assert finish(server, session) == ""
    server.prompt(session, "Go on")
    tool.wait_reached()
    assert server.busy(session)
    tool.release()
    assert finish(server, session) == scripts.answer(prompt)
    server.prompt(session, after := f"Something else in {session}")
    server.model.wait_called(after)
    assert finish(server, session) == scripts.answer(after)


@pytest.mark.parametrize("count", [1, 2])
def test_approvals_hold_back_their_commands(server, tmp_path, count):
    files = [tmp_path / f"file {n}" for n in range(count)]
    session = start(server, prompt := scripts.approval(*files))
    wait_for(lambda: len(pending(server, session, "permission")) == count)
    assert not any(file.exists() for file in files)
    for request in pending(server, session, "permission"):
        if server.backend == "opencode1":
            server.call("POST", f"/permission/{request['id']}/reply", {"reply": "once"})
        else:
            server.call(
                "POST", f"/api/session/{session}/permission/{request['id']}/reply", {"decision": "once"}
            )
    assert finish(server, session) == scripts.answer(prompt)
    assert all(file.exists() for file in files)


def test_a_question_waits_for_its_reply(server):
    session = start(server, prompt := scripts.question())
    [request] = wait_for(lambda: pending(server, session, "question"))
    assert scripts.QUESTION in json.dumps(request)
    if server.backend == "opencode1":
        server.call("POST", f"/question/{request['id']}/reply", {"answers": [["Red"]]})
    else:
        server.call("POST", f"/api/session/{session}/form/{request['id']}/reply", {"answer": {"q0": "Red"}})
    assert finish(server, session) == scripts.answer(prompt)


def test_a_subagent_runs_its_own_script(server):
    session = start(server, scripts.subagent(child := scripts.gated("child")))
    server.model.gate("child").wait_reached()
    assert server.busy(session)
    server.model.gate("child").release()
    finish(server, session)
    assert scripts.answer(child) in json.dumps(parts(server, session, "tool"))


def test_a_subagent_can_have_its_own(server):
    session = start(server, scripts.subagent(child := scripts.subagent(grandchild := scripts.text())))
    finish(server, session)
    assert scripts.answer(child) in json.dumps(parts(server, session, "tool"))
    assert len(server.model.calls(grandchild)) == 1


@pytest.mark.parametrize("kind", ["permission", "question"])
def test_a_grandchild_can_ask(server, tmp_path, kind):
    asking = scripts.approval(tmp_path / "file") if kind == "permission" else scripts.question()
    session = start(server, scripts.subagent(scripts.subagent(asking)))
    server.model.wait_called(asking)
    [child] = children(server, session)
    [grandchild] = children(server, child)
    assert wait_for(lambda: pending(server, grandchild, kind))
    server.abort(session)


def test_a_file_is_written_in_the_directory_of_the_session(server):
    directory = server.make_directory()
    finish(server, start(server, scripts.write("new.txt", "content\n"), directory))
    assert Path(directory, "new.txt").read_text() == "content\n"


def test_todos_are_stored(opencode1):
    session = start(opencode1, scripts.todos("Plan", "Build"))
    finish(opencode1, session)
    assert [todo["content"] for todo in opencode1.call("GET", f"/session/{session}/todo")] == [
        "Plan",
        "Build",
    ]


@pytest.mark.parametrize("earlier_turns", [0, 1])
def test_an_overflow_compacts_and_goes_on(server, earlier_turns):
    session = server.create_session()
    for prompt in [scripts.text()] * earlier_turns + [scripts.overflow()]:
        server.prompt(session, prompt)
        server.model.wait_called(prompt)
        assert finish(server, session) == scripts.answer(prompt)
    assert "Scripted summary" in json.dumps(server.messages(session))


def test_a_compacted_session_takes_further_prompts(server):
    session = start(server, scripts.text())
    finish(server, session)
    server.compact(session)
    assert "Scripted summary" in json.dumps(server.messages(session))
    server.prompt(session, prompt := f"After compacting {session}")
    server.model.wait_called(prompt)
    assert finish(server, session) == scripts.answer(prompt)


def test_the_password_is_required(server):
    assert httpx.get(server.url + SESSIONS[server.backend], trust_env=False).status_code == 401


def test_a_restart_keeps_the_data_and_inherits_no_secret(monkeypatch, own_server):
    session = start(own_server, scripts.stall())
    own_server.kill9()
    with pytest.raises(httpx.ConnectError):
        own_server.busy(session)
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-the-server")
    own_server.restart()
    assert not own_server.busy(session)
    own_server.prompt(session, prompt := scripts.shell('echo "key:$OPENAI_API_KEY:end"'))
    own_server.model.wait_called(prompt)
    assert finish(own_server, session) == scripts.answer(prompt)
    assert "key::end" in json.dumps(parts(own_server, session, "tool"))


@pytest.fixture
def http(server, proxy):
    with httpx.Client(base_url=proxy.url, auth=server.http.auth, timeout=20, trust_env=False) as client:
        yield client


@contextmanager
def greeted_stream(server, http, timeout=20):
    with http.stream("GET", EVENTS[server.backend], timeout=timeout) as response:
        lines = response.iter_lines()
        read_until(lines, "server.connected")
        yield lines


def read_until(lines, text):
    seen = []
    for line in lines:
        seen.append(line)
        if text in line:
            return "\n".join(seen)
    raise AssertionError(f"the stream ended without {text}")


def test_the_proxy_swallows_and_injects_frames(server, proxy, http):
    with greeted_stream(server, http) as lines:
        swallowed = proxy.swallow(lambda frame: "unwanted" in frame)
        proxy.inject({"type": "injected"})
        server.create_session("unwanted")
        server.create_session("marker")
        seen = read_until(lines, "marker")
    assert '{"type": "injected"}' in seen
    assert "unwanted" not in seen
    assert swallowed.hits
    wait_for(lambda: not proxy.streams)


@pytest.mark.parametrize("fault", [FaultProxy.cut, FaultProxy.refuse, FaultProxy.bad_gateway])
def test_the_proxy_cuts_an_open_stream(server, proxy, http, fault):
    with greeted_stream(server, http) as lines, pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
        fault(proxy)
        list(lines)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (FaultProxy.refuse, httpx.ConnectError),
        (FaultProxy.bad_gateway, httpx.HTTPStatusError),
        (FaultProxy.black_hole, httpx.ReadTimeout),
        (lambda proxy: proxy.delay(60), httpx.ReadTimeout),
    ],
)
def test_an_outage_lasts_until_it_is_restored(server, proxy, http, fault, error):
    fault(proxy)
    with pytest.raises(error):
        http.get(SESSIONS[server.backend], timeout=0.5).raise_for_status()
    proxy.restore()
    assert http.get(SESSIONS[server.backend]).json() == server.call("GET", SESSIONS[server.backend])


def test_a_black_hole_silences_an_open_stream(server, proxy, http):
    server.create_session()
    with greeted_stream(server, http, timeout=1) as lines, pytest.raises(httpx.ReadTimeout):
        proxy.black_hole()
        server.create_session("unheard")
        read_until(lines, "unheard")


@pytest.mark.parametrize("headers", [False, True])
def test_a_buffered_stream_never_greets_while_rest_works(server, proxy, http, headers):
    proxy.buffer(headers)
    assert http.get(SESSIONS[server.backend]).is_success
    with pytest.raises(httpx.ReadTimeout), greeted_stream(server, http, timeout=0.5):
        pass


def test_buffered_frames_arrive_late(server, proxy, http):
    with greeted_stream(server, http) as lines:
        proxy.buffer()
        proxy.inject("data: held")
        proxy.restore()
        assert read_until(lines, "data: held")


@pytest.mark.parametrize(("fault", "created"), [(FaultProxy.lose_reply, 2), (FaultProxy.lose_request, 1)])
def test_the_proxy_loses_one_reply_or_request(server, proxy, http, fault, created):
    path, body = SESSIONS[server.backend], {"title": str(uuid.uuid4())}
    fault(proxy, lambda request: request.method == "POST")
    with pytest.raises(httpx.RemoteProtocolError):
        http.post(path, json=body)
    assert http.post(path, json=body).is_success
    assert http.get(path).text.count(body["title"]) == created
    assert proxy.count("POST", path) == 2


def test_the_proxy_carries_a_flood_of_deltas(opencode1):
    with FaultProxy(opencode1.url) as proxy, httpx.Client(base_url=proxy.url, trust_env=False) as http:
        http.auth = opencode1.http.auth
        with greeted_stream(opencode1, http) as lines:
            session = start(opencode1, prompt := scripts.words(5000))
            seen = read_until(lines, scripts.answer(prompt)).splitlines()
    frames = [json.loads(line.removeprefix("data:")) for line in seen if session in line]
    deltas = [frame["properties"]["delta"] for frame in frames if frame["type"] == "message.part.delta"]
    assert "".join(deltas) == scripts.answer(prompt)


def test_the_proxy_relays_and_cuts_a_websocket():
    with serve(lambda socket: [socket.send(socket.recv()), socket.recv()], "127.0.0.1", 0) as echo:
        threading.Thread(target=echo.serve_forever, daemon=True).start()
        upstream = f"ws://127.0.0.1:{echo.socket.getsockname()[1]}"
        with FaultProxy(upstream) as proxy, connect(proxy.url, proxy=None) as socket:
            socket.send("x" * 200_000)
            assert socket.recv(20) == "x" * 200_000
            proxy.cut()
            with pytest.raises(ConnectionClosedError):
                socket.recv(20)
