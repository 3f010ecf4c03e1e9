"""Plays a Hermes Studio recording to real clients over Socket.IO.

Recorded events go out as they are. One client issues the recorded commands, and what it emits must match.
Clients ask for snapshots when the recording did not, so the stand-in answers those. Wherever the recording
has a snapshot or a page of rows, the stand-in's must match it, and the recorded one is served from then on.
"""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.clients import PATIENCE, read_until, until
from tests.rig.hermes_state import ENDS
from tests.rig.process import wait_for
from turnsync.events import Unrecognised


def _gist(rows):
    calls = ([call["id"] for call in row.get("tool_calls") or ()] for row in rows)
    return [(row["role"], row["content"], ids) for row, ids in zip(rows, calls, strict=True)]


def _rows_in(line):
    """The session and rows that a line shows, if any."""
    data = line["data"]
    if line["event"] == "resumed":
        return data["session_id"], data["messages"]
    if line["dir"] == "http" and "messages" in data["body"]:
        return data["body"]["session"]["id"], data["body"]["messages"]
    return None, []


class Replay:
    def __init__(self, path, studio, proxy):
        self.lines = [json.loads(line) for line in path.read_text().splitlines()]
        self.studio, self.proxy = studio, proxy
        self.turns = []
        self._is_abridged = "Shortened" in str(self.lines[0]["data"])
        self._missed_events = False
        self._commands = []
        self._pool = ThreadPoolExecutor(1)
        self.sessions = list(dict.fromkeys(self._seed()))

    def _seed(self):
        """Store what each session held before the recording."""
        for line in self.lines:
            session_id = line["data"].get("session_id") if line["dir"] == "out" else None
            if session_id in (None, "no-such-session") or session_id in self.studio.conversations:
                continue
            shown = [
                (each["dir"], rows)
                for each in self.lines
                for key, rows in [_rows_in(each)]
                if key == session_id
            ]
            stored = [rows for source, rows in shown if source == "http"] or [rows for _, rows in shown[:1]]
            rows = [row for _, row in sorted({row["id"]: row for page in stored for row in page}.items())]
            runs = [each["data"] for each in self.lines if each["event"] == "run"]
            first = next((run["input"] for run in runs if run["session_id"] == session_id), None)
            conversation = self.studio.conversation(session_id)
            conversation.create()
            conversation.stored = rows[
                : next((at for at, row in enumerate(rows) if row["content"] == first), None)
            ]
            conversation.restart()
            yield session_id

    def play(self, actor, observer):
        """`actor` issues the commands. Both must already follow every session."""
        self.actor, self.clients = actor, (actor, observer)
        self._events = [client.events() for client in self.clients]
        with self._pool:
            for at, line in enumerate(self.lines):
                self._at = at
                if line["dir"] == "http":
                    self._compare_page(line)
                elif line["dir"] == "out":
                    self._command(line["event"], line["data"])
                elif line["dir"] == "in" and (line["client"] == "A" or line["event"] == "resumed"):
                    self._event(line["event"], line["data"])
            for command in self._commands:
                command.result(PATIENCE)

    def _command(self, event, data):
        session_id = data.get("session_id")
        if event == "run":
            self._run(session_id, data)
        elif event == "cancel_queued_run":
            queue = self.studio.conversation(session_id).queue
            queue[:] = [each for each in queue if each["queue_id"] != data["queue_id"]]
        elif event == "abort":
            self._issue(event, data, lambda: self.actor.abort(session_id))
        elif event.endswith(".respond"):
            for request in self.actor.sessions[session_id].requests:
                self._issue(event, data, lambda request=request: self._respond(request, data))

    def _respond(self, request, data):
        if "response" in data:
            assert self.actor.answer(request, data["response"]) is True
        else:
            assert (self.actor.reject if data["choice"] == "deny" else self.actor.approve)(request) is True

    def _issue(self, event, recorded, action):
        count = len(self.studio.commands(event)) + 1
        self._commands.append(self._pool.submit(action))
        emitted = self.studio.await_command(event, count)
        emitted.pop("queue_id", None)
        assert emitted == {name: value for name, value in recorded.items() if name != "queue_id"}

    def _run(self, session_id, data):
        conversation = self.studio.conversation(session_id)
        if conversation.working:
            # Our clients hold such a prompt back, so it is played as someone else's.
            conversation.queue.append({"queue_id": "unnamed", **data})
            return
        recorded = {"workspace": "/project"} | data
        self._issue("run", recorded, lambda: self.turns.append(self.actor.send(session_id, data["input"])))
        self._take_prompt(session_id, data["input"], self.studio.sender)

    def _take_prompt(self, session_id, text, sender=None):
        """It gets the time that the recording shows later on."""
        stored = self.studio.conversation(session_id).stored
        rows = (
            row
            for line in self.lines[self._at :]
            for key, rows in [_rows_in(line)]
            if key == session_id
            for row in rows
        )
        taken = [row["timestamp"] for row in stored if row["content"] == text]
        times = (row["timestamp"] for row in rows if row["content"] == text and row["timestamp"] not in taken)
        self.studio.now = next(times, max([self.studio.clock(), *(row["timestamp"] for row in stored)]))
        self.studio.prompt(session_id, text, sender)

    def _event(self, event, data):
        if event == "disconnect" and data == "transport error":
            self._outage()
        elif event == "resumed":
            self._serve_snapshot(data)
        elif event == "run.reattach_failed":
            self.studio.agent_is_down = True
        elif isinstance(data, dict) and "session_id" in data:
            session_id = data["session_id"]
            conversation = self.studio.conversation(session_id)
            if event == "run.started":
                self._start(conversation, data)
            else:
                self.studio.publish(session_id, event, **data)
            self._catch_up()
            if event in ENDS:
                self.studio.agent_is_down = False

    def _start(self, conversation, data):
        """The model takes longer to answer than a client to place the run."""
        if conversation.queue and conversation.stored[-1]["role"] != "user":
            self._take_prompt(conversation.id, conversation.queue.pop(0)["input"])
        self.studio.publish(conversation.id, "run.started", **data)
        for client in self.clients:
            wait_for(lambda client=client: not all(each.done for each in client.messages(conversation.id)))

    def _catch_up(self):
        """Wait until both clients have read all that was sent."""
        self.studio.inject('2/chat-run,["replay.mark",{}]')
        for events in self._events:
            read_until(events, Unrecognised, type="replay.mark")

    def _outage(self):
        resyncs = [client.connection.resyncs for client in self.clients]
        self.proxy.refuse()
        for client in self.clients:
            until(client, lambda client=client: client.connection.state == "reconnecting")
        if "SIGKILL" in self.lines[self._at - 1]["data"]:
            self.studio.restart()
        else:
            self._missed_events = True
        self._adopt(next(line["data"] for line in self.lines[self._at :] if line["event"] == "resumed"))
        self.proxy.restore()
        for client, before in zip(self.clients, resyncs, strict=True):
            until(client, lambda client=client, before=before: client.connection.resyncs > before)

    def _adopt(self, snapshot):
        conversation = self.studio.conversation(snapshot["session_id"])

        def adopt():
            conversation.messages = [dict(row) for row in snapshot["messages"]]
            conversation.working, conversation.events = snapshot["isWorking"], list(snapshot["events"])
            if self._missed_events:
                conversation.unstored_text, self._missed_events = snapshot["messages"][-1]["content"], False
                if not conversation.working:
                    conversation.flush()

        self.studio.do(adopt)

    def _serve_snapshot(self, recorded):
        session_id = recorded["session_id"]
        if session_id not in self.sessions:
            return
        own = self.studio.conversation(session_id).snapshot()
        if not self._is_abridged:
            # After a restart, a run that comes before any resume leaves the older rows out.
            rows = recorded["messages"]
            assert _gist(own["messages"][-len(rows) :]) == _gist(rows)
            assert own["isWorking"] == recorded["isWorking"]
            if own["isWorking"]:
                assert [each["event"] for each in own["events"]] == [
                    each["event"] for each in recorded["events"]
                ]
        self._adopt(recorded)
        for client in self.clients:
            client.resync()

    def _compare_page(self, line):
        session_id, rows = _rows_in(line)
        if session_id and not self._is_abridged:
            conversation = self.studio.conversation(session_id)
            assert _gist(conversation.stored) == _gist(rows)
            conversation.stored = list(rows)
