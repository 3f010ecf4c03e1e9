"""One session's events on one connection, as facts."""

from collections.abc import Sequence
from datetime import datetime

from attrs import define, evolve

from turnsync.backends import wire
from turnsync.backends.base import unknown
from turnsync.backends.hermes import values
from turnsync.backends.hermes.turn import Turn, read_turns, second_in
from turnsync.backends.wire import Json
from turnsync.models import Outcome, Request, Tokens, ToolPart
from turnsync.store.facts import (
    Ending,
    Fact,
    MessageUpdated,
    Outdated,
    RequestClosed,
    RequestOpened,
    RunEnded,
    RunStarted,
    SessionInfo,
)

_ENDS = {"run.completed": Outcome.COMPLETED, "run.failed": Outcome.FAILED, "abort.completed": Outcome.ABORTED}
_ASKS = ("approval.requested", "clarify.requested")
_ANSWERS = ("approval.resolved", "clarify.resolved")
_OUTPUT = ("message.delta", "reasoning.delta", "thinking.delta", "tool.started", "tool.completed", *_ASKS)
_SIGNS_OF_RECEIPT = ("usage.updated", "run.started", "run.queued", "run.failed")
_NO_NEWS = ("reasoning.available", "abort.started", "run.queued")


@define
class Sent:
    """Our latest prompt in a session. The server stores no id of ours, so it is the first new one like it."""

    id: str
    text: str
    older: frozenset[str]
    not_before: int
    found: str | None = None

    def mark(self, turns: Sequence[Turn]) -> None:
        last_older = max((at for at, turn in enumerate(turns) if turn.id in self.older), default=-1)
        for turn in turns[last_older + 1 :]:
            is_new = last_older >= 0 or (second_in(turn.id) or 0) >= self.not_before
            if self.found is None and is_new and turn.prompt and turn.prompt.text == self.text:
                self.found = turn.id
            if turn.id == self.found:
                turn.sent_as = self.id


class Feed:
    """Events do not say which prompt they answer, so each run is placed by a snapshot."""

    def __init__(self, session_id: str, sent: dict[str, Sent]) -> None:
        self.session_id = session_id
        self._sent = sent
        self.resumed = False
        self.confirmed = False
        self.sending = False
        """A prompt of ours is out, and the server has not answered it."""
        self.working = False
        self.starting = False
        """The server has taken a prompt, and the agent has not begun."""
        self.started_at: datetime | None = None
        self.turn: Turn | None = None
        """The running turn. Until it has a prompt, the store is told of its requests only."""
        self.last_over: str | None = None
        """The newest turn that is known to have ended."""
        self.requests: dict[str, Request] = {}
        self.has_events = False
        """The snapshot lists the turn's requests. After a restart it does not, though the agent waits."""
        self._has_output = False
        self._lookup_failed = False
        self._ended_run: object = None

    def decode(self, event: str, data: Json) -> list[Fact]:
        if event in _OUTPUT:
            return self._on_output(event, data)
        facts = self._on_other(event, data)
        self.sending &= event not in _SIGNS_OF_RECEIPT
        tokens = Tokens(wire.count(data.get("inputTokens")), wire.count(data.get("outputTokens")))
        background = wire.count(data["backgroundPending"]) if "backgroundPending" in data else None
        if tokens.total or background is not None:
            counts = SessionInfo(self.session_id, background_pending=background)
            facts.insert(0, evolve(counts, tokens=tokens if tokens.total else None))
        return facts

    def _on_other(self, event: str, data: Json) -> list[Fact]:
        if event in _ENDS:
            return self._on_end(_ENDS[event], data)
        if event in _ANSWERS:
            return [] if data.get("error") else self._close([values.request_id(data)])
        match event:
            case "resumed":
                return self._on_snapshot(data)
            case "run.started":
                return self._on_started()
            case "run.peer_user_message":
                return self._expect_run()
            case "usage.updated":
                return self._expect_run() if self.sending else []
            case "run.reattach_failed":
                # It stays in later snapshots' `events`, but is only emitted when a lookup has just failed.
                self._lookup_failed = True
                return []
            case "session.title.updated":
                return [SessionInfo(self.session_id, title=wire.text(data["title"]))]
            case "session.command":
                return [Outdated(self.session_id), unknown(event, data)]
        return [] if event in _NO_NEWS else [unknown(event, data)]

    def _expect_run(self) -> list[Fact]:
        if self.working:
            return []
        self.working = self.starting = self.confirmed = True
        return [RunStarted(self.session_id)]

    def _on_started(self) -> list[Fact]:
        facts = self._expect_run()
        self.turn, self.starting, self._has_output = Turn(self.session_id), False, True
        return [*facts, Outdated(self.session_id)]

    def _on_output(self, event: str, data: Json) -> list[Fact]:
        if self._ended_run and data.get("run_id") == self._ended_run:
            return []
        facts = [] if self.turn else self._on_started()
        self.starting, self._has_output = False, True
        turn = self.turn
        assert turn
        if event in _ASKS:
            return facts + self._open(data, [tool for tool in turn.tools if not tool.done])
        if event == "message.delta":
            news = turn.say(values.piece(data["delta"]))
        elif event == "tool.started":
            news = turn.call(data["tool_call_id"], data)
        elif event == "tool.completed":
            news = turn.finish_call(data["tool_call_id"], data.get("output"))
            # A request that timed out or was aborted ends with its call, and has no event of its own.
            facts += self._close(
                [key for key, each in self.requests.items() if each.call_id == data["tool_call_id"]]
            )
        else:
            news = turn.think(values.piece(data.get("text") or ""))
        return facts + news if turn.prompt else facts

    def _open(self, data: Json, tools: Sequence[ToolPart]) -> list[Fact]:
        """A request names no call. It is for the newest with its command or question, or else that runs."""
        subject = data.get("command") or data.get("question")
        owners = [tool for tool in tools if subject and subject in tool.input.values()]
        owners = owners or [tool for tool in tools if not tool.done] or list(tools)
        if owners and owners[-1].done:
            return self._close([values.request_id(data)])
        message_id = self.turn.reply_id if self.turn and self.turn.prompt else None
        request = values.request(self.session_id, data, message_id, owners[-1] if owners else None)
        self.requests[request.id] = request
        return [RequestOpened(self.session_id, request)]

    def _close(self, request_ids: Sequence[str]) -> list[Fact]:
        for request_id in request_ids:
            self.requests.pop(request_id, None)
        return [RequestClosed(self.session_id, each) for each in request_ids]

    def _on_end(self, outcome: Outcome, data: Json) -> list[Fact]:
        run_id = data.get("run_id")
        if data.get("ignored") or (run_id and run_id == self._ended_run):
            return []
        error = wire.text(data.get("error")) or "The run failed."
        ending = Ending(outcome, error if outcome is Outcome.FAILED else None)
        # A prompt that the server refuses ends without having started.
        facts = self._expect_run() if self.sending else []
        if self.turn and self.turn.prompt:
            facts.append(evolve(self.turn.messages(over=True)[-1], ends=ending))
            self.last_over = self.turn.id
        facts.append(RunEnded(self.session_id, ending))
        self._rest()
        self._ended_run, self.confirmed = run_id, True
        is_queued = wire.count(data.get("queue_remaining")) or wire.count(data.get("queue_length"))
        return facts + self._expect_run() if is_queued else facts

    def _rest(self) -> None:
        self.working = self.starting = self._has_output = False
        self.turn, self.started_at, self.requests = None, None, {}

    def _on_snapshot(self, data: Json) -> list[Fact]:
        rows = [wire.table(row) for row in wire.items(data["messages"])]
        turns = self.read(rows, newest_only=True)
        newest = turns[-1] if turns else Turn(self.session_id)
        self.resumed, self.confirmed = True, bool(data["isWorking"]) or not self._lookup_failed
        self._lookup_failed = False
        if not data["isWorking"]:
            self._rest()
            self.last_over = newest.id if self.confirmed else None
            return []
        self.working = True
        self.started_at = wire.moment(data.get("runStartedAt")) or self.started_at
        if self.turn and self.turn.id == newest.id:
            return []

        events = [(each["event"], wire.table(each.get("data"))) for each in data.get("events") or ()]
        self.has_events = any(event == "run.started" for event, _ in events)
        newest.may_repeat = not self.has_events
        if not self.has_events and not self._has_output:
            # Either a restarted server found the run again, or one is starting, maybe without its prompt yet.
            marker = wire.text(rows[-1].get("runMarker")) if rows else ""
            was_found = marker.startswith("cli_resume")
            is_older = not rows or newest.id == self.last_over or (newest.ends_with_text and not was_found)
            self.starting = is_older or bool(marker and not was_found)
            if is_older:
                return []
        else:
            self.starting = False
        self.turn = newest
        if newest.prompt and newest.id != self.last_over:  # Else the run has no prompt of its own.
            self.started_at = self.started_at or newest.prompt.created_at
        # Only the latest event of each kind is kept, in the place of the first, so order tells nothing.
        for event, payload in events:
            if event in _ASKS:
                self._open(payload, newest.tools)
        answered = self._close([values.request_id(payload) for event, payload in events if event in _ANSWERS])
        news = self.running_turn()
        return [*news[:1], RunStarted(self.session_id, self.started_at), *news[1:], *answered]

    def running_turn(self) -> list[Fact]:
        """All of it so far. Deltas go on from exactly here."""
        messages = self.turn.messages(over=False) if self.turn and self.turn.prompt else []
        return [*messages, *(RequestOpened(self.session_id, each) for each in self.requests.values())]

    def read(self, rows: Sequence[Json], *, newest_only: bool = False) -> list[Turn]:
        turns = read_turns(self.session_id, rows, newest_only=newest_only)
        if sent := self._sent.get(self.session_id):
            sent.mark(turns)
        return turns

    def history(self, turns: Sequence[Turn], was_over: str | None) -> list[MessageUpdated]:
        """Stored turns, with the running one in place of its rows. `was_over` predates the reading."""
        messages: list[MessageUpdated] = []
        for turn in turns:
            if self.turn and self.turn.prompt and self.turn.id == turn.id:
                return messages + self.turn.messages(over=False)
            is_over = turn is not turns[-1] or turn.id == was_over or (turn.ends_with_text and not self.turn)
            messages += turn.messages(over=is_over)
        return messages
