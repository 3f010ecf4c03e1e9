"""The REST routes of opencode 1.x."""

import base64
import posixpath
import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

from ._base import VERSION, Json
from ._engine import Engine
from ._http import HttpRequest, Response, json_response
from ._sessions import MODEL, Session

_WEB_PAGE = Response(200, b"<!doctype html><title>Scripted server</title>", {"Content-Type": "text/html"})

_routes: list[tuple[str, re.Pattern[str], Callable[..., object]]] = []


def _route(method: str, path: str) -> Callable[[Callable[..., object]], Callable[..., object]]:
    def register(handler: Callable[..., object]) -> Callable[..., object]:
        _routes.append((method, re.compile(re.sub(r"{\w+}", "([^/]+)", path)), handler))
        return handler

    return register


def error_response(status: int, name: str, message: str) -> Response:
    return json_response({"name": name, "data": {"message": message}}, status)


def _require(condition: object, expected: str) -> None:
    if not condition:
        raise ValueError(f"Expected {expected}")


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


class Call:
    """One request being answered. A handler returns a `Response`, or a value to send as JSON."""

    def __init__(self, engine: Engine, request: HttpRequest, home: str) -> None:
        self.engine = engine
        self.store = engine.store
        self.request = request
        self.query = request.query
        asked = self.query.get("directory") or unquote(request.headers.get("x-opencode-directory", ""))
        self.directory = posixpath.normpath(asked or home)

    def respond(self) -> Response:
        for method, pattern, handler in _routes:
            if method == self.request.method and (match := pattern.fullmatch(self.request.path)):
                try:
                    result = handler(self, *map(unquote, match.groups()))
                except LookupError as error:
                    return error_response(404, "NotFoundError", str(error))
                except ValueError as error:
                    return error_response(400, "BadRequest", str(error))
                return result if isinstance(result, Response) else json_response(result)
        return _WEB_PAGE

    def _body(self, **types: type) -> Json:
        body = self.request.json if self.request.body else {}
        _require(isinstance(body, dict), "a JSON object")
        for name, kind in types.items():
            _require(name not in body or isinstance(body[name], kind), f"{name} to be a {kind.__name__}")
        return dict(body)

    def _number(self, name: str, default: int) -> int:
        _require(self.query.get(name, "0").isdecimal(), f"{name} to be a whole number")
        return int(self.query.get(name, default))

    @_route("GET", "/global/health")
    def health(self) -> object:
        return {"healthy": True, "version": VERSION}

    @_route("GET", "/path")
    def paths(self) -> object:
        home = {"home": "/home/scripted", "state": "/home/scripted/state", "config": "/home/scripted/config"}
        return {**home, "worktree": self.directory, "directory": self.directory}

    @_route("GET", "/global/event")
    def global_events(self) -> object:
        return self._events(None)

    @_route("GET", "/event")
    def events(self) -> object:
        return self._events(self.directory)

    def _events(self, directory: str | None) -> Response:
        resume = self.request.headers.get("last-event-id") or self.query.get("lastEventID")
        serve = partial(self.store.hub.subscribe, directory=directory, resume=resume)
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache, no-transform"}
        return Response(headers=headers, stream=serve)

    def _newest_first(self) -> list[Json]:
        start = self._number("start", 0)
        found = [
            session.info
            for session in self.store.sessions.values()
            if ("directory" not in self.query or session.directory == self.directory)
            and not (self.query.get("roots") == "true" and "parentID" in session.info)
            and session.info["time"]["updated"] >= start
        ]
        return sorted(found, key=lambda info: -info["time"]["updated"])

    @_route("GET", "/session")
    def sessions(self) -> object:
        return self._newest_first()[: self._number("limit", 100)]

    @_route("GET", "/experimental/session")
    def session_page(self) -> object:
        cursor, limit = self._number("cursor", 2**63), self._number("limit", 100)
        rest = [info for info in self._newest_first() if info["time"]["updated"] < cursor]
        page = [
            {**info, "project": {"id": info["projectID"], "worktree": info["directory"]}}
            for info in rest[:limit]
        ]
        more = page and len(rest) > limit
        return json_response(
            page, headers={"X-Next-Cursor": str(page[-1]["time"]["updated"])} if more else {}
        )

    @_route("POST", "/session")
    def create(self) -> object:
        body = self._body(title=str, parentID=str)
        return self.store.create(body.get("title"), self.directory, body.get("parentID")).info

    @_route("GET", "/session/status")
    def statuses(self) -> object:
        statuses = self.store.statuses.items()
        return {session.id: status for session, status in statuses if session.directory == self.directory}

    @_route("GET", "/session/{sessionID}")
    def session(self, session_id: str) -> object:
        if not session_id.startswith("ses"):
            return error_response(500, "UnknownError", "Malformed session id")
        return self.store.get(session_id).info

    @_route("PATCH", "/session/{sessionID}")
    def rename(self, session_id: str) -> object:
        session = self.store.get(session_id)
        session.update(title=self._body(title=str).get("title", session.info["title"]))
        return session.info

    @_route("DELETE", "/session/{sessionID}")
    def delete(self, session_id: str) -> object:
        self.store.delete(self.store.get(session_id))
        return True

    @_route("GET", "/session/{sessionID}/children")
    def children(self, session_id: str) -> object:
        return [child.info for child in self.store.children(self.store.get(session_id))]

    @_route("GET", "/session/{sessionID}/message")
    def messages(self, session_id: str) -> object:
        stored, limit = self.store.get(session_id).messages, self._number("limit", 0)
        cursors = [base64.urlsafe_b64encode(each.encode()).decode().rstrip("=") for each in stored]
        before = self.query.get("before")
        _require(before is None or (limit and before in cursors), "a limit, and a cursor from X-Next-Cursor")
        end = cursors.index(before) if before else len(cursors)
        start = max(0, end - limit) if limit else 0
        page = [message.wire() for message in list(stored.values())[start:end]]
        if not start:
            return page
        link = f'<{self.request.path}?limit={limit}&before={cursors[start]}>; rel="next"'
        return json_response(page, headers={"X-Next-Cursor": cursors[start], "Link": link})

    @_route("GET", "/session/{sessionID}/message/{messageID}")
    def message(self, session_id: str, message_id: str) -> object:
        return self.store.get(session_id).message(message_id).wire()

    @_route("POST", "/session/{sessionID}/prompt_async")
    def prompt(self, session_id: str) -> object:
        session = self.store.get(session_id)
        body = self._body(messageID=str, agent=str, model=dict, noReply=bool)
        _require(body.get("messageID", "msg").startswith("msg"), "messageID to start with msg")
        _require(body.get("model", MODEL).keys() >= MODEL.keys(), "model to have providerID and modelID")
        _require(_is_list_of(dict, body.get("parts")), "parts to be a list of objects")
        for part in body["parts"]:
            _require(part.get("type") in ("text", "file", "agent", "subtask"), "a known type of part")
            _require(part["type"] != "text" or isinstance(part.get("text"), str), "a text part to have text")
            _require(str(part.get("id", "prt")).startswith("prt"), "a part's id to start with prt")
        self.engine.receive(session, body)
        return Response(204)

    @_route("POST", "/session/{sessionID}/abort")
    def abort(self, session_id: str) -> object:
        # It succeeds, and reports an idle, even for a session that was deleted or never existed.
        turn = self.engine.turns.get(session_id)
        known = turn._session if turn else self.store.sessions.get(session_id)
        self.engine.abort(known or Session(self.store, {"id": session_id, "directory": self.directory}))
        return True

    @_route("GET", "/session/{sessionID}/todo")
    def todos(self, session_id: str) -> object:
        return self.store.get(session_id).todos

    @_route("GET", "/session/{sessionID}/diff")
    def diff(self, session_id: str) -> object:
        message = self.store.get(session_id).messages.get(self.query.get("messageID", ""))
        summary = message and message.info.get("summary")
        return summary["diffs"] if isinstance(summary, dict) else []

    @_route("POST", "/instance/dispose")
    def dispose(self) -> object:
        self.engine.dispose(self.directory)
        return True

    def _open(self, kind: str) -> dict[str, Json]:
        return {
            request.id: request._wire
            for request in self.engine.open_requests.values()
            if request.kind == kind and request._session.directory == self.directory
        }

    def _settle(self, kind: str, request_id: str, reply: str, **details: Any) -> object:
        if request_id not in self._open(kind):
            gone = {"requestID": request_id, "message": f"No such {kind} request: {request_id}"}
            return json_response({"_tag": f"{kind.title()}NotFoundError", **gone}, 404)
        self.engine.open_requests[request_id]._reply(kind, reply, **details)
        return True

    @_route("GET", "/permission")
    def permissions(self) -> object:
        return list(self._open("permission").values())

    @_route("GET", "/question")
    def questions(self) -> object:
        return list(self._open("question").values())

    @_route("POST", "/permission/{requestID}/reply")
    def reply(self, request_id: str) -> object:
        body = self._body(message=str)
        _require(body.get("reply") in ("once", "always", "reject"), "reply to be once, always or reject")
        return self._settle("permission", request_id, body["reply"], message=body.get("message"))

    @_route("POST", "/question/{requestID}/reply")
    def answer(self, request_id: str) -> object:
        answers: Any = self._body().get("answers")
        valid = _is_list_of(list, answers) and all(_is_list_of(str, labels) for labels in answers)
        _require(valid, "answers to be a list of lists of labels")
        return self._settle("question", request_id, "answered", answers=answers)

    @_route("POST", "/question/{requestID}/reject")
    def reject(self, request_id: str) -> object:
        return self._settle("question", request_id, "reject")
