"""The handshake and the socket, against a stand-in that can misbehave as the real Gateway will not."""

import json
import logging
import threading
from contextlib import suppress
from http import HTTPStatus

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

import turnsync
from tests.clients import await_state, read_until, until
from tests.rig.proxy import FaultProxy
from turnsync import ConnectionChanged
from turnsync.backends import wire

TOKEN = "the-secret-token"
KEY = "agent:main:main"
STARTING = {"code": "UNAVAILABLE", "message": "starting", "details": {"reason": "startup-sidecars"}}


class StandIn:
    def __init__(self, key_file):
        self.options = {"token": TOKEN, "key_file": key_file}
        self.health = '{"ok":true,"status":"live"}'
        self.upgrade = lambda connection: None
        self.refusals, self.requests, self.paths = [], [], []
        self.row = {"key": KEY, "kind": "direct", "createdAt": 1, "hasActiveRun": False}
        self.cut_on = None
        self.messages, self.stored_late, self.approvals = [], [], []
        self._server = serve(
            self._talk, "127.0.0.1", 0, process_request=self._http, logger=logging.Logger("")
        )
        self.url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()

    def _http(self, connection, request):
        self.paths.append(request.path)
        if "Upgrade" in request.headers:
            return self.upgrade(connection)
        return connection.respond(*((200, self.health) if request.path == "/healthz" else (404, "")))

    def _talk(self, connection):
        self.connection = connection
        with suppress(ConnectionClosed):
            self.event("connect.challenge", {"nonce": "n", "ts": 1})
            for request in map(json.loads, connection):
                self.requests.append(request)
                answer = {"ok": True, "payload": self._answer(request["method"], request["params"])}
                if request["method"] == self.cut_on:
                    return
                if request["method"] == "chat.history":
                    self.messages, self.stored_late = self.messages + self.stored_late, []
                if self.refusals:
                    answer = {"ok": False, "error": self.refusals.pop(0)}
                connection.send(json.dumps({"type": "res", "id": request["id"], **answer}))

    def _answer(self, method, params):
        pending = [{"runId": each["idempotencyKey"], "state": "queued"} for each in self.sent("chat.send")]
        offset = params.get("offset", 0)
        return {
            "connect": {"server": {"version": "1"}},
            "sessions.list": {"sessions": [self.row]},
            "sessions.describe": {"session": self.row},
            "chat.send": {"runId": "run"},
            "plugin.approval.list": self.approvals,
            "chat.history": {
                "sessionId": "stored",
                "sessionInfo": self.row,
                "pendingInputs": {"items": pending},
                # Each page repeats a message of the one before, as when one is added between them.
                "messages": self.messages[::-1][offset : offset + 3][::-1],
                "hasMore": offset + 3 < len(self.messages),
                "nextOffset": offset + 2,
            },
        }.get(method, [])

    def sent(self, method):
        return [each["params"] for each in self.requests if each["method"] == method]

    def event(self, name, payload, **fields):
        self.connection.send(json.dumps({"type": "event", "event": name, "payload": payload, **fields}))


@pytest.fixture
def gateway(tmp_path):
    gateway = StandIn(tmp_path / "key")
    yield gateway
    gateway.close()


def refusal(code, message="no", **details):
    return {"code": "INVALID_REQUEST", "message": message, "details": {"code": code, **details}}


def test_it_asks_for_no_administrator_scope_and_logs_no_secret(gateway, connect, caplog, monkeypatch):
    monkeypatch.setenv("http_proxy", gateway.url)
    monkeypatch.setenv("no_proxy", "")
    with caplog.at_level(logging.DEBUG):
        connect(gateway.url, **gateway.options, headers={"X-Front": "the-secret-header"}).close()
    [hello] = gateway.sent("connect")
    assert hello["scopes"] == ["operator.read", "operator.write", "operator.approvals", "operator.questions"]
    assert hello["auth"] == {"token": TOKEN}
    assert "the-secret" not in caplog.text


def test_a_gateway_that_is_still_starting_is_waited_for(gateway, connect):
    gateway.refusals = [STARTING]
    assert connect(gateway.url, **gateway.options).connection.state == "live"
    assert len(gateway.sent("connect")) == 2


@pytest.mark.parametrize(
    ("error", "kind", "cure"),
    [
        (refusal("PAIRING_REQUIRED", requestId="r-1"), turnsync.AuthError, "openclaw devices approve r-1"),
        (
            refusal("AUTH_TOKEN_MISMATCH", f"{TOKEN} is\x1b wrong"),
            turnsync.AuthError,
            r"\*\*\* is\\x1b.*token=",
        ),
        (refusal("PROTOCOL_MISMATCH", expectedProtocol=5), turnsync.ProtocolError, "protocol 5.*Upgrade"),
    ],
)
def test_a_refused_handshake_names_its_cure(gateway, connect, error, kind, cure):
    gateway.refusals = [error]
    with pytest.raises(kind, match=cure):
        connect(gateway.url, **gateway.options)


def test_a_token_that_stops_working_fails_the_client(gateway, connect):
    client = connect(gateway.url, **gateway.options)
    events = client.events()
    gateway.refusals = [refusal("AUTH_TOKEN_MISMATCH")]
    gateway.connection.close()
    list(events)
    assert (client.connection.state, type(client.connection.error)) == ("failed", turnsync.AuthError)


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (302, turnsync.ConnectError, "redirects to /elsewhere"),
        (403, turnsync.AuthError, "HTTP 403"),
        (502, turnsync.ConnectError, "HTTP 502"),
        (200, turnsync.ProtocolError, "not with a WebSocket"),
    ],
)
def test_a_refused_upgrade_is_explained_and_never_followed(gateway, connect, status, kind, words):
    def upgrade(connection):
        response = connection.respond(HTTPStatus(status), "")
        response.headers["Location"] = "/elsewhere"
        return response

    gateway.upgrade = upgrade
    with pytest.raises(kind, match=words):
        connect(gateway.url, **gateway.options)
    assert "/elsewhere" not in gateway.paths


def test_another_service_is_not_taken_for_a_gateway_and_gets_no_key(gateway, connect):
    gateway.health = '{"ok":true}'
    with pytest.raises(turnsync.ProtocolError):
        connect(gateway.url, backend="openclaw", **gateway.options)
    assert not gateway.options["key_file"].exists()


@pytest.mark.parametrize(
    "frame",
    ['{"type":"event","event":"tick","seq":3}', "{", "[]", '{"type":"event","event":"session.message"}'],
)
def test_a_skipped_or_malformed_event_causes_a_resync(gateway, connect, frame):
    client = connect(gateway.url, **gateway.options)
    gateway.row["hasActiveRun"] = True
    gateway.connection.send(frame)
    await_state(client, KEY, "working")
    assert len(gateway.sent("connect")) == 1


def test_an_oversized_event_is_refused_with_a_clear_error(gateway, connect, monkeypatch):
    monkeypatch.setattr(wire, "MAX_EVENT_BYTES", 2**20)
    client = connect(gateway.url, **gateway.options)
    with suppress(ConnectionClosed):
        gateway.event("tick", "x" * 2**20)
    until(client, lambda: client.connection.resyncs > 1)
    assert "more than 1 MiB" in str(client.connection.error)


def test_a_silent_socket_is_dropped(gateway, connect):
    with FaultProxy(gateway.url) as proxy:
        events = connect(proxy.url, **gateway.options, stream_timeout=1).events()
        proxy.black_hole()
        assert "sent nothing for 1 s" in str(read_until(events, ConnectionChanged)[-1].connection.error)


def test_a_prompt_whose_answer_is_lost_is_looked_up_and_not_sent_again(gateway, connect):
    client = connect(gateway.url, **gateway.options)
    gateway.cut_on = "chat.send"
    client.send(KEY, "Hello")
    await_state(client, KEY, "working")
    assert [each["message"] for each in gateway.sent("chat.send")] == ["Hello"]


def test_pages_of_history_that_overlap_give_each_message_once(gateway, connect):
    gateway.messages = [{"role": "user", "content": f"m{n}", "__openclaw": {"id": f"{n}"}} for n in range(8)]
    assert [each.text for each in connect(gateway.url, **gateway.options).messages(KEY)] == [
        each["content"] for each in gateway.messages
    ]


@pytest.mark.parametrize(("offered", "decision"), [(["allow-always"], "allow-always"), ([], "allow-once")])
def test_always_is_sent_only_where_the_gateway_offers_it(gateway, connect, offered, decision):
    client = connect(gateway.url, **gateway.options)
    asked = {"sessionKey": KEY, "toolName": "mail", "title": "Send it", "allowedDecisions": offered}
    gateway.approvals = [{"id": "plugin:1", "request": asked}]
    gateway.row["hasActiveRun"] = True
    client.resync()
    [request] = await_state(client, KEY, "waiting").requests
    assert (request.title, client.approve(request, always=True)) == ("mail: Send it", True)
    assert gateway.sent("plugin.approval.resolve") == [{"id": "plugin:1", "decision": decision}]


def test_a_channel_session_that_comes_back_after_its_deletion_is_shown_again(gateway, connect):
    client = connect(gateway.url, **gateway.options)
    gateway.event("sessions.changed", {"sessionKey": KEY, "reason": "delete", "ts": 5})
    until(client, lambda: KEY not in client.sessions)
    gateway.row |= {"createdAt": 6, "hasActiveRun": True}
    gateway.event("sessions.changed", {"sessionKey": KEY, "reason": "send", "session": gateway.row})
    assert await_state(client, KEY, "working").id == KEY


def test_a_history_that_is_older_than_its_own_row_does_not_end_the_turn_at_its_prompt(gateway, connect):
    client = connect(gateway.url, **gateway.options)
    gateway.row |= {"status": "done", "lastRunId": "run", "endedAt": 9, "snapshotAt": 9}
    gateway.messages = [
        {"role": "user", "content": "Hi", "idempotencyKey": "run:user", "__openclaw": {"id": "1"}}
    ]
    answer = {"role": "assistant", "content": "Hello", "stopReason": "stop"}
    gateway.stored_late = [answer | {"__openclaw": {"id": "2", "runId": "run"}}]
    assert [(turn.outcome, turn.text) for turn in client.turns(KEY)] == [("completed", "Hello")]


def test_a_turn_that_left_no_trace_of_its_end_is_not_merged_with_the_next(gateway, connect):
    steers = {"steerTargetRunId": "1"}
    gateway.messages = [
        {"role": "user", "content": text, "__openclaw": {"id": text, **about}}
        for text, about in [("aborted", {}), ("next", {}), ("steering", steers)]
    ]
    turns = connect(gateway.url, **gateway.options).turns(KEY)
    assert [[each.text for each in turn.messages] for turn in turns] == [["aborted"], ["next", "steering"]]
