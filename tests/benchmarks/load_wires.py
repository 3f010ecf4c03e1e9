"""The frames and rows that the load server sends, in the shapes and sizes of the real servers'."""

import json
import time

from tests.benchmarks.load import identifier, session_id

NOW = int(time.time() * 1000)
_TOKENS = {"input": 1200, "output": 300, "reasoning": 0, "cache": {"read": 0, "write": 0}}
_PROJECT = "0" * 40
_compact = json.JSONEncoder(separators=(",", ":")).encode


def chunk(frame):
    data = f"data: {_compact(frame)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def session_row(number, directory):
    return {
        "id": session_id(number),
        "slug": "jolly-sailor",
        "projectID": _PROJECT,
        "directory": directory,
        "title": f"Review the changes of commit {number}",
        "cost": 0.01,
        "tokens": _TOKENS,
        "time": {"created": NOW - 60_000 - number, "updated": NOW - 60_000},
    }


class Wire1:
    """`/global/event` wraps each frame and adds `sync` twins. `/event`, which peers read, does neither."""

    def __init__(self, *, wrapped):
        self._wrapped = wrapped

    def frame(self, kind, **body):
        payload = {"id": identifier("evt", 0), "type": kind, "properties": body}
        if not self._wrapped:
            return chunk(payload)
        payloads = [payload]
        if kind in ("message.updated", "message.part.updated"):
            twin = {"id": payload["id"], "type": f"{kind}.1", "seq": 0, "data": body}
            payloads.append({"type": "sync", "syncEvent": twin, "id": payload["id"]})
        place = {"directory": "/project", "project": _PROJECT}
        return b"".join(chunk(place | {"payload": each}) for each in payloads)

    def message(self, number, position, role, text=None):
        """A stored message. Without `text` it is open, and so is stored empty."""
        ids = {"sessionID": session_id(number), "messageID": identifier("msg", position)}
        info = {"id": ids["messageID"], "sessionID": ids["sessionID"], "role": role, "agent": "build"}
        info["time"] = {"created": NOW + position}
        part = {"id": identifier("prt", position), **ids, "type": "text", "text": text or ""}
        if role == "assistant":
            info |= {"providerID": "provider", "modelID": "model", "cost": 0.01, "tokens": _TOKENS}
            part["time"] = {"start": NOW}
            if text is not None:
                info["time"]["completed"] = part["time"]["end"] = NOW + position
                info["finish"] = "stop"
        return {"info": info, "parts": [part]}

    def begin(self, number, prompt, step):
        return self._message(prompt) + self._status(number, "busy") + self._message(step)

    def end(self, number, step):
        closed = self.frame("message.updated", info=step["info"])
        return self.part(step["parts"][0]) + closed + self._status(number, "idle")

    def delta(self, number, position, text):
        ids = {"messageID": identifier("msg", position), "partID": identifier("prt", position)}
        return self.frame("message.part.delta", sessionID=session_id(number), **ids, field="text", delta=text)

    def part(self, part):
        return self.frame("message.part.updated", sessionID=part["sessionID"], part=part)

    def _message(self, row):
        return self.frame("message.updated", info=row["info"]) + self.part(row["parts"][0])

    def _status(self, number, status):
        return self.frame("session.status", sessionID=session_id(number), status={"type": status})


class Wire2:
    def frame(self, kind, **body):
        head = {"id": identifier("evt", 0), "created": NOW, "type": kind}
        return chunk(head | {"location": {"directory": "/project"}, "data": body})

    def message(self, number, position, role, text=None):
        row = {"id": identifier("msg", position), "type": role, "time": {"created": NOW + position}}
        if role == "user":
            return row | {"text": text}
        if text is not None:
            row["time"]["completed"], row["finish"] = NOW + position, "stop"
        return row | {"content": [{"type": "text", "text": text or ""}]}

    def begin(self, number, prompt, step):
        session = {"sessionID": session_id(number)}
        item, ids = {"type": "user", "payload": prompt}, session | {"assistantMessageID": step["id"]}
        return (
            self.frame("session.inbox.enqueued", **session, inboxID=prompt["id"], item=item)
            + self.frame("session.execution.started", **session)
            + self.frame("session.inbox.delivered", **session, inboxID=prompt["id"])
            + self.frame("session.step.started", **ids)
            + self.frame("session.text.started", **ids, ordinal=0)
        )

    def end(self, number, step):
        ids = {"sessionID": session_id(number), "assistantMessageID": step["id"]}
        return (
            self.frame("session.text.ended", **ids, ordinal=0, text=step["content"][0]["text"])
            + self.frame("session.step.ended", **ids, finish="stop")
            + self.frame("session.execution.succeeded", sessionID=ids["sessionID"])
        )

    def delta(self, number, position, text):
        ids = {"sessionID": session_id(number), "assistantMessageID": identifier("msg", position)}
        return self.frame("session.text.delta", **ids, ordinal=0, delta=text)


WIRES = {"/global/event": Wire1(wrapped=True), "/event": Wire1(wrapped=False), "/api/event": Wire2()}
