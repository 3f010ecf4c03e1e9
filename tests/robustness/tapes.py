"""What each kind of server says during a few turns: its frames, and what it would answer if asked.

All come from recordings of real servers, except pi-web's, which were taken from its stand-in.
"""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

FRAME = "frame"
_RECORDED = Path(__file__).parents[1] / "recorded"


@dataclass
class Tape:
    name: str
    session_id: str
    steps: list
    """(source, JSON value). The source is FRAME, or the route that gives this answer from then on."""


@cache
def tapes(backend):
    if backend == "pi-web":
        return _pi_web()
    read = {"openclaw": _openclaw, "hermes": _hermes, "agenta": _agenta}.get(backend, _opencode)
    paths = sorted((_RECORDED / backend).glob("*.sse" if read is _opencode else "*.jsonl"))
    return [tape for path in paths if "." not in path.stem and (tape := read(path))]


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _opencode(path):
    text, stored = path.read_text(), path.with_suffix(".messages.json")
    if not stored.exists():
        return None
    session_id = re.search(r"ses_\w+", text).group()
    frames = [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data:")]
    answers = _opencode1_answers if path.parent.name == "opencode1" else _opencode2_answers
    steps = [step for frame in frames for step in (*answers(frame.get("payload", frame)), (FRAME, frame))]
    steps.insert(len(steps) * 2 // 3, ("message", json.loads(stored.read_text())))
    return Tape(path.stem, session_id, steps)


def _opencode1_answers(frame):
    body = frame.get("properties")
    match frame["type"]:
        case "server.connected":
            return [(route, []) for route in ("session", "message", "permission", "question", "todo")]
        case "session.created":
            return [("session", [body["info"]]), ("*", body["info"]), ("status", {})]
        case "session.status":
            return [("status", {body["sessionID"]: body["status"]})]
        case "permission.asked" | "question.asked":
            return [(frame["type"].removesuffix(".asked"), [body])]
        case "todo.updated":
            return [("todo", body["todos"])]
    return []


def _opencode2_answers(frame):
    body = frame.get("data")
    match frame["type"]:
        case "server.connected":
            answers = dict.fromkeys(("session", "message", "request", "form"), ()) | {"active": {}}
        case "session.created":
            row = {**body, "id": body["sessionID"], "time": {"created": frame["created"]}}
            answers = {"session": [row], "*": row}
        case "session.execution.started":
            answers = {"active": {body["sessionID"]: {"type": "running"}}}
        case "session.execution.succeeded" | "session.execution.failed" | "session.execution.interrupted":
            answers = {"active": {}}
        case "permission.asked":
            answers = {"request": [body]}
        case "form.created":
            answers = {"form": [body["form"]]}
        case _:
            answers = {}
    return [(route, {"data": data}) for route, data in answers.items()]


def _openclaw(path):
    steps = [(f"{kind}.list", []) for kind in ("exec.approval", "plugin.approval", "question")]
    methods, working = {}, None
    for line in _lines(path):
        frame = line["frame"]
        if line["dir"] == "out":
            methods[frame["id"]] = frame["method"]
        elif line["dir"] == "in" and frame["type"] == "res" and frame["ok"]:
            steps.append((methods[frame["id"]], frame["payload"]))
        elif line["dir"] == "in" and frame["type"] == "event" and line["conn"] == "A":
            row = frame["payload"].get("session") or {}
            if row.get("hasActiveRun", working) != working:
                working = row["hasActiveRun"]
                steps += [("sessions.list", {"sessions": [row]}), ("sessions.describe", {"session": row})]
            steps.append((FRAME, frame))
    return None if working is None else Tape(path.stem, f"agent:main:{path.stem}", steps)


def _hermes(path):
    lines = _lines(path)
    heard = [line for line in lines if line["dir"] == "in" and "session_id" in (line["data"] or ())]
    if not heard:
        return None
    session_id, steps = heard[0]["data"]["session_id"], []
    for line in lines:
        event, data = line["event"], line["data"]
        if line["dir"] == "http" and event.endswith("paginated") and data["status"] == 200:
            steps += [("paginated", data["body"]), ("sessions", {"sessions": [data["body"]["session"]]})]
        elif line in heard and (event == "resumed" or line["client"] == heard[0]["client"]):
            steps += [("resume", [event, data])] * (event == "resumed") + [(FRAME, [event, data])]
    return Tape(path.stem, session_id, steps)


def _agenta(path):
    steps, session_id = [], None
    for line in _lines(path):
        if line["kind"] == "invoke":
            steps.append((FRAME, json.loads(line["line"])))
        elif line["kind"] == "snapshot" and (row := line["status"]["stream"]):
            session_id = row["session_id"]
            steps += [("streams", line["status"]), ("sessions", {"sessions": [row]})]
            steps += [(route, line[route]) for route in ("records", "interactions")]
    return session_id and Tape(path.stem, session_id, steps)


def _pi_web():
    found = {}
    for line in _lines(Path(__file__).with_name("pi_web_stand_in.jsonl")):
        tape = found.setdefault(line["tape"], Tape(line["tape"], "session-1", []))
        tape.steps.append((line["source"].rpartition("/")[2], line["value"]))
    return list(found.values())
