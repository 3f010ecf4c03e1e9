"""The Gateway's events, and the history that must be read together with them."""

from collections.abc import Callable, Sequence
from typing import Any

from turnsync.backends import wire
from turnsync.backends.base import Snapshots, unknown, unreadable
from turnsync.backends.openclaw import records, values
from turnsync.backends.openclaw.activity import Activity
from turnsync.backends.wire import Json
from turnsync.models import Request
from turnsync.store.facts import (
    Fact,
    Gap,
    Greeted,
    Outdated,
    RequestClosed,
    RequestOpened,
    SessionDeleted,
    TranscriptSnapshot,
)

_REMEMBERED_SESSIONS = 1024
_ROUTINE = ("tick", "health", "presence", "heartbeat")
_ASKED: dict[str, Callable[[Json], Request | None]] = {
    "exec.approval.requested": values.exec_approval,
    "plugin.approval.requested": values.plugin_approval,
    "question.requested": values.question,
}


class Frames:
    def __init__(self) -> None:
        self._seq = 0
        self._sessions: dict[str, Activity] = {}
        self._askers: dict[str, str] = {}

    def greeted(self) -> list[Fact]:
        self._seq = 0
        self._distrust()
        return [Greeted()]

    def decode(self, frame: Json) -> list[Fact]:
        facts: list[Fact] = []
        if (seq := wire.number(frame.get("seq"))) is not None:
            # Only this counter has no holes on a healthy connection. The one in the payload skips.
            if seq > self._seq + 1:
                facts.append(Gap(f"{seq - self._seq - 1} events that the Gateway skipped"))
            self._seq = int(seq)
        if facts:
            self._distrust()
        try:
            return facts + self._event(wire.name(frame["event"]), wire.table(frame.get("payload")))
        except wire.MALFORMED as error:
            self._distrust()
            return [unreadable(error)]

    def _distrust(self) -> None:
        for activity in self._sessions.values():
            activity.distrust()

    def _of(self, session_key: object) -> Activity:
        key = wire.name(session_key)
        activity = self._sessions.pop(key) if key in self._sessions else Activity(key)
        self._sessions[key] = activity
        if len(self._sessions) > _REMEMBERED_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        return activity

    def _event(self, name: str, event: Json) -> list[Fact]:
        key = event.get("sessionKey")
        match name:
            case "agent" | "session.tool" if key:
                return self._of(key).on_run_event(event)
            case "chat" if key:
                return self._of(key).on_chat(event)
            case "session.message":
                return self._message(self._of(key), event)
            case "sessions.changed":
                return self._change(self._of(key), event) if key else [Outdated()]
            case _ if name in _ASKED:
                request = _ASKED[name](event)
                return [RequestOpened(self.asked(request).session_id, request)] if request else []
            case "exec.approval.resolved" | "plugin.approval.resolved" | "question.resolved":
                asker = self._askers.pop(event["id"], None) or wire.table(event.get("request")).get(
                    "sessionKey"
                )
                return [RequestClosed(wire.name(asker), wire.name(event["id"]))] if asker else []
        return [] if name in _ROUTINE else [unknown(name, event)]

    def asked(self, request: Request) -> Request:
        """The event that settles a question does not name its session."""
        self._askers[request.id] = request.session_id
        if len(self._askers) > _REMEMBERED_SESSIONS:
            del self._askers[next(iter(self._askers))]
        return request

    def _message(self, activity: Activity, event: Json) -> list[Fact]:
        row, message = wire.table(event.get("session")), event["message"]
        facts: list[Fact] = []
        if message["role"] != "toolResult":
            facts = activity.on_record(records.record(activity.session_id, [message]), row)
        return [*_details(activity, row), *facts, *activity.on_row(row)]

    def _change(self, activity: Activity, event: Json) -> list[Fact]:
        # The fields at the top describe a moment that may be long past. The nested row is current.
        row, reason = wire.table(event.get("session")), event.get("reason")
        if reason == "delete":
            activity.deleted_at = wire.count(event.get("ts"))
            return [SessionDeleted(activity.session_id)]
        facts = [*_details(activity, row), *activity.on_row(row, compacted=reason == "compact")]
        if not row or reason in ("reset", "new", "compact") or event.get("phase") == "message":
            facts.append(Outdated(activity.session_id))
        return facts

    def transcript(self, session_id: str, history: Json, rows: Sequence[Any], *, whole: bool) -> Snapshots:
        """`history` is the newest page's answer, and `rows` are those of all pages, oldest first."""
        activity, row = self._of(session_id), history["sessionInfo"]
        stored = records.read(session_id, rows)
        activity.on_fetched_row(row)
        replaced, draft = activity.steps.catch_up(stored, history)
        messages = [each.news for each in stored] + draft
        last = next((each for each in reversed(stored) if each.run_id), None)
        if last and not (draft and activity.is_newer_than(row)):
            (draft[0] if draft else last.news).ends = records.ending(row, last)
        return [*replaced, TranscriptSnapshot(session_id, messages, whole)]


def _details(activity: Activity, row: Json) -> list[Fact]:
    # A channel's session comes back under the same key after it is deleted.
    is_back = 0 < activity.deleted_at < wire.count(row.get("createdAt"))
    return [values.session_info(row, fresh=is_back)] if row else []
