"""Agenta's rows and records as neutral values."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from attrs import evolve

from turnsync.backends import wire
from turnsync.backends.wire import Json
from turnsync.models import (
    FilePart,
    Message,
    Part,
    Question,
    ReasoningPart,
    Request,
    RequestKind,
    Role,
    TextPart,
    Tokens,
    ToolPart,
    ToolState,
)
from turnsync.store.facts import SessionInfo
from turnsync.store.legs import Gate, GateState, Leg, Locks

CONTINUATION = "[Automatic retry] "
"""Begins a prompt that no person typed. Records have no other place to say so."""
TEXT_KINDS: dict[str, type[TextPart | ReasoningPart]] = {"message": TextPart, "thought": ReasoningPart}

_CUT_MARK = "…[truncated]"
_ANSWERABLE_FOR = timedelta(days=7)
# These come as errors, and only the start of their output tells them from one.
_NOT_ERRORS = {
    "DEFERRED_NOT_EXECUTED": ToolState.DEFERRED,
    "APPROVED_EXECUTION_RESULT_UNKNOWN": ToolState.OUTCOME_UNKNOWN,
    "INTERRUPTED_BY_USER": ToolState.INTERRUPTED,
}
_GATE_STATES = {"pending": GateState.OPEN, "responded": GateState.ANSWERED, "resolved": GateState.TAKEN}


def session_info(row: Json, *, fresh: bool = False) -> SessionInfo:
    return SessionInfo(
        wire.name(row["session_id"]),
        wire.text(row.get("name")),
        created_at=wire.iso_time(row.get("created_at")),
        updated_at=wire.iso_time(row.get("updated_at") or row.get("created_at")),
        fresh=fresh,
    )


def locks(row: Json) -> Locks:
    flags = wire.table(row.get("flags"))
    return Locks(
        wire.name(row["session_id"]),
        wire.text(row.get("turn_id")) or None,
        running=flags.get("is_running") is True,
        released=not flags.get("is_alive"),
        changed_at=wire.iso_time(row.get("updated_at") or row.get("created_at")),
    )


def references(row: Json) -> dict[str, Json]:
    """The agent that a session first ran, in the shape that a prompt names it."""
    listed = map(wire.table, row.get("references") or ())
    return {each["key"]: {"id": each["id"]} for each in listed if each.get("key") and each.get("id")}


class PartIds:
    """Numbers a run's texts, which have ids in its frames and none in its records."""

    def __init__(self, turn_id: str) -> None:
        self.turn_id = turn_id
        self._counts: dict[str, int] = {}

    def next(self, kind: str) -> str:
        self._counts[kind] = count = self._counts.get(kind, 0) + 1
        return f"{self.turn_id}:{kind}:{count}"


def part(event: Json, ids: PartIds, at: datetime | None = None) -> Part | None:
    """The part that an event or a record's attributes speak of, if any."""
    kind, truncated = event.get("type"), bool(event.get("_truncated"))
    if kind in TEXT_KINDS:
        return TEXT_KINDS[kind](ids.next(kind), _text(event, "text"), truncated=truncated)
    if kind == "file":
        return FilePart(ids.next(kind), mime=wire.text(event.get("mediaType")), url=_text(event, "url"))
    if kind not in ("tool_call", "tool_result", "interaction_request"):
        return None
    payload = wire.table(event.get("payload"))
    call_id = wire.text(payload.get("toolCallId") if kind == "interaction_request" else event.get("id"))
    if not call_id and kind != "tool_call":
        return None
    part_id = f"{ids.turn_id}:{call_id}" if call_id else ids.next(kind)
    call = ToolPart(part_id, call_id=call_id or part_id, truncated=truncated)
    if kind == "tool_result":
        return _result(evolve(call, ended_at=at), event)
    if kind == "tool_call":
        name, arguments, state = event.get("name"), event.get("input"), ToolState.RUNNING
    else:
        asked = wire.table(payload.get("toolCall"))
        name, arguments = asked.get("resolvedName") or asked.get("title"), asked.get("rawInput")
        state = ToolState.PENDING
    return evolve(
        call, name=wire.text(name) or "tool", input=_arguments(arguments), state=state, started_at=at
    )


def _text(event: Json, key: str) -> str:
    text = wire.text(event.get(key))
    return text.removesuffix(_CUT_MARK) if event.get("_truncated") else text


def _arguments(value: object) -> Json:
    return wire.details(value if isinstance(value, dict | None) else {"input": value})


def _result(call: ToolPart, event: Json) -> ToolPart:
    output = _text(event, "output")
    if not output and event.get("data") is not None:
        output = json.dumps(event["data"])
    if not event.get("isError"):
        return evolve(call, state=ToolState.COMPLETED, output=output)
    if event.get("denied"):
        return evolve(call, state=ToolState.REJECTED)
    if state := _NOT_ERRORS.get(output.partition(":")[0]):
        return evolve(call, state=state)
    return evolve(call, state=ToolState.FAILED, error=output or "The tool failed.")


def prompt(turn_id: str, event: Json, at: datetime | None = None) -> Message:
    text = _text(event, "text")
    synthetic = text.startswith(CONTINUATION)
    parts: list[Part] = [
        TextPart(f"{turn_id}:prompt", text, truncated=bool(event.get("_truncated")), synthetic=synthetic)
    ]
    for each in map(wire.table, event.get("attachments") or ()):
        name, mime = wire.text(each.get("filename")), wire.text(each.get("mediaType"))
        parts.append(FilePart(f"{turn_id}:attachment:{len(parts)}", name, mime))
    return Message(turn_id, Role.USER, tuple(parts), synthetic=synthetic, created_at=at)


def legs(records: Iterable[Json]) -> list[Leg]:
    """The log, grouped by run in the order in which the runs began."""
    found: dict[str, tuple[Leg, PartIds]] = {}

    def take(record: Json) -> None:
        event, turn_id = wire.table(record["attributes"]), wire.name(record["turn_id"])
        if (at := wire.iso_time(record.get("timestamp") or record["created_at"])) is None:
            raise ValueError("a record has no time")
        if turn_id not in found:
            found[turn_id] = Leg(turn_id, started_at=at), PartIds(turn_id)
        leg, ids = found[turn_id]
        leg.written_at = at
        if record.get("record_source") != "user":
            _add(leg, event, ids, at)
        elif event.get("type") == "message":
            leg.prompt = prompt(turn_id, event, at)

    wire.rows(records, take)
    return [leg for leg, _ in found.values()]


def _add(leg: Leg, event: Json, ids: PartIds, at: datetime | None) -> None:
    leg.replied_at = leg.replied_at or at
    kind = event.get("type")
    if kind == "done":
        leg.ended_at, leg.parked = at, event.get("stopReason") == "paused"
        leg.trace_id = wire.text(event.get("traceId")) or None
    elif kind == "error":
        leg.error = error(event)
    elif kind == "usage":
        leg.tokens = Tokens(wire.count(event.get("input")), wire.count(event.get("output")))
        leg.cost = float(wire.number(event.get("cost")) or 0)
    elif found := part(event, ids, at):
        leg.parts.append(found)


def error(event: Json) -> str:
    return wire.text(event.get("message")) or "The agent failed, and gave no reason."


def gates(rows: Iterable[Json], records: Sequence[object], now: datetime) -> list[Gate]:
    """The interactions, oldest first. Either a row or a record may be the first to show the verdict."""
    events = (wire.table(wire.table(record).get("attributes")) for record in records)
    verdicts = {
        wire.text(event.get("id")): wire.table(event.get("payload"))
        for event in events
        if event.get("type") == "interaction_response"
    }
    in_order = sorted(rows, key=lambda row: wire.text(wire.table(row).get("created_at")))
    return wire.rows(in_order, lambda row: _gate(row, verdicts.get(row["token"], {}), now))


def _gate(row: Json, response: Json, now: datetime) -> Gate:
    resolution = wire.table(wire.table(row.get("data")).get("resolution"))
    changed_at = wire.iso_time(row.get("updated_at") or row.get("created_at"))
    state = _GATE_STATES.get(row["status"], GateState.WITHDRAWN)
    if state is GateState.OPEN and changed_at and now - changed_at > _ANSWERABLE_FOR:
        state = GateState.WITHDRAWN
    approved = {"approved": True, "denied": False}.get(wire.text(resolution.get("verdict")))
    return Gate(
        _request(row),
        wire.name(row["turn_id"]),
        state,
        changed_at,
        bool(response["approved"]) if "approved" in response else approved,
        wire.text(response.get("toolCallId") or resolution.get("tool_call_id")) or None,
    )


def _request(row: Json) -> Request:
    asked = wire.table(wire.table(row.get("data")).get("request"))
    tool, arguments = wire.text(asked.get("tool")), _arguments(asked.get("args"))
    # A person decides on all of the arguments, so none is left out.
    only = wire.text(*arguments.values()) if len(arguments) == 1 else ""
    target = only or wire.text(json.dumps(arguments, ensure_ascii=False))
    request = Request(
        wire.name(row["id"]),
        wire.name(row["session_id"]),
        RequestKind.PERMISSION,
        tool,
        (target,) if arguments else (),
        details=arguments,
        call_id=wire.text(asked.get("tool_call_id")) or None,
    )
    if row["kind"] == "user_approval":
        return request
    question = Question(request.title or "The agent needs input.")
    return evolve(request, kind=RequestKind.QUESTION, questions=(question,))
