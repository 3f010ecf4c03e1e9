"""What Hermes Studio remembers of one session, on disk and in memory, as its recordings show."""

from dataclasses import dataclass, field

_LOADED_ROWS = 150
_LISTED = ("run.started", "tool.started", "tool.completed")
_LATEST_ONLY = ("approval.requested", "approval.resolved", "clarify.requested", "clarify.resolved")
ENDS = ("run.completed", "run.failed", "abort.completed")


@dataclass
class Conversation:
    """`info` and `stored` are on disk. The rest is lost in a restart."""

    id: str
    clock: object
    row_ids: object
    info: dict | None = None
    stored: list = field(default_factory=list)
    messages: list = field(default_factory=list)
    events: list = field(default_factory=list)
    queue: list = field(default_factory=list)
    extra: dict = field(default_factory=dict)
    """More fields for the snapshot, such as later releases send."""
    working: bool = False
    marker: str = ""
    unstored_text: str = ""
    unstored_reasoning: str = ""

    def create(self, title="", workspace="/project"):
        now = self.clock()
        self.info = self.info or {
            "id": self.id,
            "title": title,
            "workspace": workspace,
            "parent_session_id": None,
            "started_at": now,
            "last_active": now,
        }

    def store(self, role, content, **fields):
        row = {
            "id": next(self.row_ids),
            "role": role,
            "content": content,
            "timestamp": self.clock(),
            **fields,
        }
        self.stored.append(row)
        return row

    def restart(self):
        self.messages = [dict(row) for row in self.stored[-_LOADED_ROWS:]]
        self.events, self.queue, self.working = [], [], False
        self.marker = "cli_resume_1"
        self.unstored_text = self.unstored_reasoning = ""

    def snapshot(self):
        events = [each for each in self.events if self.working or each["event"] == "run.reattach_failed"]
        queued = [{"id": each["queue_id"], "role": "user", "content": each["input"]} for each in self.queue]
        return {
            "messages": self.messages,
            "isWorking": self.working,
            "events": events,
            "queueLength": len(queued),
            "queueMessages": queued,
            **self.extra,
        }

    def take_prompt(self, content, workspace=None):
        self.create(content[:100], workspace or "/project")
        self.working, self.events, self.marker = True, [], f"cli_run_{len(self.stored)}"
        self.unstored_text = self.unstored_reasoning = ""
        return self._add("user", content)

    def note(self, event, data):
        """Take in an event that is being sent."""
        if event == "message.delta":
            self._open_row()["content"] += data["delta"]
            self.unstored_text += data["delta"]
        elif event == "reasoning.delta":
            self.unstored_reasoning += data["text"]
            self._open_row()["reasoning"] = self.unstored_reasoning
        elif event == "tool.started":
            self._start_tool(data)
        elif event == "tool.completed":
            self._add("tool", data["output"], tool_call_id=data["tool_call_id"])
        elif event == "session.title.updated":
            self.info["title"] = data["title"]
        elif event in ENDS and not data.get("ignored"):
            self.flush()
            self.working, self.events = bool(self.queue), []
            if self.info:
                self.info["last_active"] = self.clock()

        entry = {"event": event, "data": data}
        kinds = [each["event"] for each in self.events]
        if event in _LATEST_ONLY and "run_id" in data and event in kinds:
            self.events[kinds.index(event)] = entry
        elif event in (*_LISTED, "run.reattach_failed") or (event in _LATEST_ONLY and "run_id" in data):
            self.events.append(entry)

    def flush(self):
        if self.unstored_text.strip():
            self.store("assistant", self.unstored_text, reasoning=self.unstored_reasoning or None)
            self.unstored_text = self.unstored_reasoning = ""
            self.messages[-1]["finish_reason"] = "stop"

    def _start_tool(self, data):
        self.flush()
        if self._is_open() and not self.messages[-1]["content"]:
            self.messages.pop()
        call = {
            "id": data["tool_call_id"],
            "function": {"name": data["name"], "arguments": data["arguments"]},
        }
        reasoning, self.unstored_reasoning = self.unstored_reasoning or None, ""
        self._add("assistant", "", tool_calls=[call], finish_reason="tool_calls", reasoning=reasoning)

    def _add(self, role, content, **fields):
        row = self.store(role, content, **fields)
        self._show(row)
        return row

    def _show(self, row):
        # In memory, a new row's id is its place in the list.
        self.messages.append(row | {"id": len(self.messages) + 1, "runMarker": self.marker})

    def _is_open(self):
        last = self.messages[-1]
        return last["role"] == "assistant" and "runMarker" in last and not last.get("finish_reason")

    def _open_row(self):
        if not self._is_open():
            self._show({"role": "assistant", "content": "", "timestamp": self.clock()})
        return self.messages[-1]
