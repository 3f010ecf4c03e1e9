"""The requests that the opencode backends make, and how they read the answers."""

import asyncio
import json

import httpx
import pytest
import respx
from httpx_sse import ServerSentEvent

import turnsync
from turnsync import FilePart, Request, RequestKind, Session
from turnsync.backends.address import Credentials
from turnsync.backends.base import Prompt, Reply, Settings
from turnsync.backends.http import Http, NoEffect
from turnsync.backends.opencode1 import Opencode1
from turnsync.backends.opencode2 import Opencode2
from turnsync.store import Fetch, FetchKind

ROOT = "http://127.0.0.1:4096"
SESSION = Session("ses_1", directory="/a dir")
PERMISSION = Request("per_1", "ses_1", RequestKind.PERMISSION)
FILE = FilePart("f", "a.txt", "text/plain", "data:text/plain;base64,YQ==")
ALL_SESSIONS = Fetch(FetchKind.SESSIONS, "", 1, 0, whole=True)


@pytest.fixture
def api():
    return respx.Router(base_url=ROOT)


@pytest.fixture
def run(api):
    """Runs `command(backend)` against the mocked routes alone."""

    async def main(kind, command, credentials):
        async with httpx.AsyncClient(transport=httpx.MockTransport(api.async_handler)) as client:
            return await command(kind(Http(client, ROOT, credentials), Settings()))

    return lambda kind, command, **given: asyncio.run(main(kind, command, Credentials(**given)))


def body(route):
    return json.loads(route.calls.last.request.content)


@pytest.mark.parametrize(
    ("given", "header"),
    [
        ({"password": "pw"}, "Basic b3BlbmNvZGU6cHc="),
        ({"username": "me", "password": "pw"}, "Basic bWU6cHc="),
        ({"token": "abc"}, "Bearer abc"),
        ({"password": "pw", "headers": {"authorization": "Mine"}}, "Mine"),
    ],
)
def test_credentials_go_in_the_authorization_header(api, run, given, header):
    route = api.get("/api/info").respond(json={"pid": 1, "version": "2.2.5"})
    assert run(Opencode2, lambda backend: backend.recognise(), **given)
    assert route.calls.last.request.headers["authorization"] == header


def test_a_1x_prompt_names_its_parts_so_that_a_repeat_is_stored_once(api, run):
    api.get("/permission", params={"directory": "/a dir"}).respond(json=[])
    api.get("/config/providers").respond(json={"providers": [{"id": "p", "models": {"org/m": {}}}]})
    api.get("/agent").respond(html="<!doctype html>")
    route = api.post("/session/ses_1/prompt_async").respond(204)
    run(Opencode1, lambda backend: backend.send(SESSION, Prompt("msg_x", "Hi", "p/org/m", "plan", (FILE,))))
    assert body(route) == {
        "messageID": "msg_x",
        "model": {"providerID": "p", "modelID": "org/m"},
        "agent": "plan",
        "parts": [
            {"id": "prt_x000", "type": "text", "text": "Hi"},
            {"id": "prt_x001", "type": "file", "mime": "text/plain", "filename": "a.txt", "url": FILE.url},
        ],
    }


def test_a_2x_prompt_that_was_never_read_is_withdrawn_before_the_next(api, run):
    prompt = api.post("/api/session/ses_1/prompt").respond(json={})
    withdrawal = api.delete("/api/session/ses_1/inbox/msg_a").respond(204)

    async def send_two(backend):
        await backend.send(SESSION, Prompt("msg_a", "One"))
        await backend.send(SESSION, Prompt("msg_b", "Two", attachments=(FILE,)))

    run(Opencode2, send_two)
    assert [call.request.method for call in api.calls] == ["POST", "DELETE", "POST"]
    assert withdrawal.called
    assert body(prompt) == {"id": "msg_b", "text": "Two", "files": [{"uri": FILE.url, "name": "a.txt"}]}


def test_a_2x_model_that_is_listed_only_once_plugins_have_loaded_is_taken(api, run, monkeypatch):
    monkeypatch.setattr(Opencode2, "lists_settle_after", 0)
    lists = [{"data": [{"providerID": "p", "id": name}]} for name in ("early", "late")]
    api.get("/api/model").mock(side_effect=[httpx.Response(200, json=each) for each in lists])
    chosen = api.post("/api/session/ses_1/model").respond(204)
    api.post("/api/session/ses_1/prompt").respond(json={})
    run(Opencode2, lambda backend: backend.send(SESSION, Prompt("msg_a", "Hi", "p/late")))
    assert body(chosen) == {"model": {"providerID": "p", "id": "late"}}


def test_1x_session_pages_overlap_so_that_none_of_one_millisecond_is_skipped(api, run, monkeypatch):
    monkeypatch.setattr("turnsync.backends.opencode1._SESSIONS_PER_PAGE", 3)
    rows = [{"id": f"ses_{n}", "time": {"updated": at}} for n, at in enumerate([9, 8, 7, 7, 6])]

    def page(request):
        older = [row for row in rows if row["time"]["updated"] < int(request.url.params.get("cursor", 99))]
        more = {"X-Next-Cursor": str(older[2]["time"]["updated"])} if len(older) > 3 else {}
        return httpx.Response(200, json=older[:3], headers=more)

    api.get("/path").respond(json={"directory": "/a dir"})
    api.get("/experimental/session").mock(side_effect=page)
    [snapshot] = run(Opencode1, lambda backend: backend.fetch(ALL_SESSIONS))
    assert [info.session_id for info in snapshot.sessions] == [row["id"] for row in rows]
    assert snapshot.whole


def test_a_1x_snapshot_waits_for_one_answer_after_each_greeting(api, run):
    api.get("/global/health").respond(json={})
    api.get("/session/status").respond(json={})

    async def greet_twice(backend):
        for _ in range(2):
            backend.frames.decode({"payload": {"type": "server.connected"}}, ServerSentEvent())
            for _ in range(2):
                await backend.fetch(Fetch(FetchKind.STATUS, "/a dir", 1, 0))

    run(Opencode1, greet_twice)
    paths = [call.request.url.path for call in api.calls]
    assert paths == ["/global/health", "/session/status", "/session/status"] * 2


def test_a_1x_diff_is_asked_for_again_until_it_has_the_files_that_the_steps_name(api, run):
    step = {"info": {"parentID": "msg_a"}, "parts": [{"type": "patch", "files": ["/a dir/src/new.py"]}]}
    api.get("/session/ses_1/message").respond(json=[step])
    answers = [[], [{"file": "src/new.py", "additions": 1}]]
    api.get("/session/ses_1/diff").mock(side_effect=[httpx.Response(200, json=each) for each in answers])
    messages = turnsync.Transcript([turnsync.Message("msg_a", turnsync.Role.USER)])
    diffs = run(Opencode1, lambda backend: backend.diff(SESSION, messages))
    assert diffs == [turnsync.FileDiff("src/new.py", additions=1)]


def test_a_short_2x_page_ends_the_list_though_it_offers_another(api, run):
    route = api.get("/api/session").respond(json={"data": [{"id": "ses_1"}], "cursor": {"next": "more"}})
    [snapshot] = run(Opencode2, lambda backend: backend.fetch(ALL_SESSIONS))
    assert (route.call_count, len(snapshot.sessions), snapshot.whole) == (1, 1, True)


@pytest.mark.parametrize(("status", "took_effect"), [(204, True), (404, False), (409, False)])
def test_a_2x_reply_says_whether_the_request_was_still_there(api, run, status, took_effect):
    route = api.post("/api/session/ses_1/permission/per_1/reply").respond(status)
    api.get("/api/session/ses_1").respond(json={"data": {"id": "ses_1"}})
    assert (
        run(Opencode2, lambda backend: backend.reply(SESSION, PERMISSION, Reply(True, True))) is took_effect
    )
    assert body(route) == {"decision": "always"}


@pytest.mark.parametrize(("status", "is_gone"), [(404, True), (200, False)])
def test_a_404_means_a_deleted_session_only_if_the_session_itself_is_missing(api, run, status, is_gone):
    api.post("/session/ses_1/abort").respond(404)
    api.get("/session/ses_1").respond(status, json={"id": "ses_1"})
    with pytest.raises(turnsync.TurnsyncError) as raised:
        run(Opencode1, lambda backend: backend.abort(SESSION))
    assert isinstance(raised.value, turnsync.SessionNotFound) is is_gone


@pytest.mark.parametrize(("status", "certainly_not_sent"), [(429, True), (500, False), (504, False)])
def test_only_some_failures_show_that_a_prompt_was_not_taken(api, run, status, certainly_not_sent):
    api.post("/api/session/ses_1/prompt").respond(status, headers={"Retry-After": "7"})
    with pytest.raises(turnsync.ConnectError) as raised:
        run(Opencode2, lambda backend: backend.send(SESSION, Prompt("msg_a", "Hi")))
    assert (isinstance(raised.value, NoEffect), raised.value.retry_after) == (certainly_not_sent, 7)


def test_a_status_that_is_an_html_page_is_never_read_as_all_idle(api, run):
    api.get("/session/status").respond(html="<!doctype html>")
    with pytest.raises(turnsync.ProtocolError, match="HTML page"):
        run(Opencode1, lambda backend: backend.fetch(Fetch(FetchKind.STATUS, "/a dir", 1, 0)))
