"""Stored sessions and messages. Each change publishes the frame that the real server would."""

import posixpath
from collections.abc import Mapping
from typing import Any

import attrs

from ._base import PROJECT_ID, VERSION, Json, new_id, now_ms
from ._streams import Hub, event

MODEL = {"providerID": "scripted", "modelID": "scripted"}


def tokens(read: int = 0, written: int = 0) -> Json:
    return {"input": read, "output": written, "reasoning": 0, "cache": {"read": 0, "write": 0}}


@attrs.frozen
class Prompt:
    """A prompt: its text parts joined by newlines, and the whole request `body`."""

    session_id: str
    message_id: str
    text: str
    synthetic: bool
    body: Mapping[str, Any] = attrs.field(repr=False)


@attrs.define(eq=False)
class Message:
    info: Json
    parts: dict[str, Json] = attrs.Factory(dict)

    @property
    def id(self) -> str:
        return str(self.info["id"])

    def wire(self) -> Json:
        return {"info": self.info, "parts": list(self.parts.values())}


class Session:
    def __init__(self, store: "SessionStore", info: Json) -> None:
        self.id: str = info["id"]
        self.directory: str = info["directory"]
        self.info = info
        self.messages: dict[str, Message] = {}
        self.todos: list[Json] = []
        self.status_seq = 0
        self._store = store
        self._sync_seq = 0

    def publish(self, kind: str, **properties: Any) -> None:
        self._store.hub.publish(event(kind, {"sessionID": self.id, **properties}), self.directory)

    def publish_stored(self, kind: str, **properties: Any) -> None:
        # A turn outlives the deletion of its session, but nothing more of it is stored.
        if self.id not in self._store.sessions:
            return
        payload = event(kind, {"sessionID": self.id, **properties})
        record = {"id": payload["id"], "type": f"{kind}.1", "seq": self._sync_seq, "aggregateID": self.id}
        twin = {"type": "sync", "syncEvent": {**record, "data": payload["properties"]}, "id": payload["id"]}
        self._sync_seq += 1
        self._store.hub.publish(payload, self.directory, twin)

    def publish_status(self, status: Json, seq: int | None) -> None:
        self.publish("session.status", status=status, **({} if seq is None else {"seq": seq}))
        if status["type"] == "idle":
            self.publish("session.idle")

    def set_status(self, kind: str, **details: Any) -> None:
        status = {"type": kind, **details}
        if kind == "idle":
            self._store.statuses.pop(self, None)
        else:
            self._store.statuses[self] = status
        self.status_seq += 1
        self.publish_status(status, self.status_seq if self._store.status_seq else None)

    def publish_execution(self, stage: str) -> None:
        kind = f"session.execution.{stage}"
        if self._store.execution_events == "properties":
            self.publish(kind)
        elif self._store.execution_events == "data":
            payload = {"id": new_id("evt"), "type": kind, "created": now_ms(), "data": {"sessionID": self.id}}
            self._store.hub.publish({**payload, "location": {"directory": self.directory}}, self.directory)

    def update(self, **changes: Any) -> None:
        self.info.update(changes)
        self.info["time"]["updated"] = self._store.stamp(self.id)
        self.publish_stored("session.updated", info=self.info)

    def message(self, message_id: str) -> Message:
        if message_id not in self.messages:
            raise LookupError(f"Message not found: {message_id}")
        return self.messages[message_id]

    def save_message(self, message: Message) -> None:
        self.messages[message.id] = message
        self.publish_stored("message.updated", info=message.info)

    def save_part(self, message: Message, part: Json) -> Json:
        part = {"id": new_id("prt"), **part, "messageID": message.id, "sessionID": self.id}
        message.parts[part["id"]] = part
        self.publish_stored("message.part.updated", part=part, time=now_ms())
        return part

    def remove_message(self, message_id: str) -> None:
        del self.messages[self.message(message_id).id]
        self.publish_stored("message.removed", messageID=message_id)

    def add_prompt(self, body: Json) -> Prompt:
        """Store a user message. A known message id keeps its place, and a known part id is replaced."""
        message = self.messages.get(body.get("messageID", "")) or Message({})
        message.info = {
            "id": body.get("messageID") or new_id("msg"),
            "role": "user",
            "sessionID": self.id,
            "time": {"created": now_ms()},
            "agent": body.get("agent") or "build",
            "model": body.get("model") or MODEL,
        }
        self.save_message(message)
        for part in body["parts"]:
            self.save_part(message, part)
        self.update(agent=message.info["agent"])
        texts = [part for part in body["parts"] if part["type"] == "text"]
        synthetic = bool(texts) and all(part.get("synthetic") for part in texts)
        return Prompt(self.id, message.id, "\n".join(part["text"] for part in texts), synthetic, body)

    def last(self, role: str) -> Message | None:
        return next((each for each in reversed(self.messages.values()) if each.info["role"] == role), None)


class SessionStore:
    def __init__(self, hub: Hub, status_seq: bool, execution_events: str | None) -> None:
        self.hub = hub
        self.status_seq = status_seq
        self.execution_events = execution_events
        self.sessions: dict[str, Session] = {}
        self.statuses: dict[Session, Json] = {}
        self._stamp = (0, "")

    def stamp(self, session_id: str) -> int:
        """The time of an update. No two sessions share one, because it is also the paging cursor."""
        last, owner = self._stamp
        self._stamp = (max(now_ms(), last + (owner != session_id)), session_id)
        return self._stamp[0]

    def get(self, session_id: str) -> Session:
        if session_id not in self.sessions:
            raise LookupError(f"Session not found: {session_id}")
        return self.sessions[session_id]

    def children(self, session: Session) -> list[Session]:
        return [each for each in self.sessions.values() if each.info.get("parentID") == session.id]

    def create(self, title: str | None, directory: str, parent_id: str | None, age: float = 0) -> Session:
        session_id = new_id("ses")
        created = self.stamp(session_id) - round(age * 1000)
        info = {
            "id": session_id,
            "slug": "scripted",
            "version": VERSION,
            "projectID": PROJECT_ID,
            "directory": posixpath.normpath(directory),
            "path": "",
            **({"parentID": parent_id} if parent_id else {}),
            "title": "New session" if title is None else title,
            "cost": 0,
            "tokens": tokens(),
            "time": {"created": created, "updated": created},
        }
        session = self.sessions[session_id] = Session(self, info)
        session.publish_stored("session.created", info=info)
        return session

    def delete(self, session: Session) -> None:
        for child in self.children(session):
            self.delete(child)
        session.publish_stored("session.deleted", info=session.info)
        del self.sessions[session.id]
