"""pi-web's frames as facts.

A runtime frame follows each of the agent's events. Its `isRunning` can be false while the agent works:
after one attempt of several, after a Retry is told to stop, and on older releases all through a Retry.
The runtime frames that stand alone, and the one after `agent_settled`, are those that mark an end.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from attrs import Factory, define

from turnsync.backends import wire
from turnsync.backends.base import unknown
from turnsync.backends.pi_web import values
from turnsync.backends.wire import Json
from turnsync.models import Message, Outcome, ReasoningPart, Retry, Role, Status, TextPart, ToolState
from turnsync.store import facts
from turnsync.store.facts import Delta, Ending, Fact, Outdated

_WORK = {"agent_start", "turn_start", "message_update", "tool_execution_start", "tool_execution_update"}
_REDUNDANT = {"turn_start", "turn_end", "agent_settled", "session_info_changed", "compaction_start"}
_TEXT_KINDS: dict[str, type[TextPart | ReasoningPart]] = {"text": TextPart, "thinking": ReasoningPart}


@define
class _Run:
    """What later frames leave out about the work in one session."""

    reported: bool | None = None
    """Whether the runtime called it running when we last told the store."""
    in_loop: bool = False
    steerable: bool = True
    retrying: bool = False
    prompted: bool = False
    asked: bool = False
    step_id: str | None = None
    step: Json | None = None
    results: dict[str, Json] = Factory(dict)
    ending: Ending | None = None


class Frames:
    def __init__(self) -> None:
        self.sent: dict[str, str] = {}
        """The id of our newest prompt to each session, until it is seen."""
        self.reply_path = ""
        """Where dialogs are answered, which goes with the name of their frame."""
        self._runs: dict[str, _Run] = {}
        self._event: Json = {}

    def forget(self) -> None:
        """Frames were lost, so nothing that they built on can be trusted."""
        self._runs.clear()
        self._event = {}

    def forget_session(self, session_id: str) -> None:
        self.sent.pop(session_id, None)
        self._runs.pop(session_id, None)

    def unreported(self) -> set[str]:
        """The sessions that work although their runtime says idle."""
        return {session_id for session_id, run in self._runs.items() if run.reported is False}

    def can_steer(self, session_id: str) -> bool:
        return self._runs.get(session_id, _Run()).steerable

    def decode(self, frame: Json) -> Sequence[Fact]:
        event, self._event = self._event, {}
        match kind := frame["type"]:
            case "agent_event" | "pi_event":
                self._event = wire.table(frame["event"])
                return self._on_event(wire.name(frame["sessionId"]), self._event, frame)
            case "session_runtime_changed":
                return self._on_runtime(wire.name(frame["sessionId"]), frame["runtime"], event)
            case "session_stats_changed":
                return (values.session_state(frame),)
            case "state_changed":
                # It is the only sign that someone moved the session to another branch.
                info = values.session_state(frame)
                return (info, Outdated(info.session_id))
            case "session_deleted":
                session_id = wire.name(frame["sessionId"])
                self._runs.pop(session_id, None)
                return (facts.SessionDeleted(session_id),)
            case "server_error" if "sessionId" in frame:
                ending = Ending(Outcome.FAILED, wire.text(frame.get("error")) or "The server failed.")
                return (facts.ErrorReported(wire.name(frame["sessionId"]), ending),)
            case "interaction_request" if frame["kind"] in values.DIALOGS:
                self.reply_path = "/api/interactions/respond"
                return self._on_dialog(frame, frame["kind"], frame["payload"])
            case "extension_ui_request" if frame["method"] in values.DIALOGS:
                self.reply_path = "/api/extension-ui/respond"
                return self._on_dialog(frame, frame["method"], frame)
            case "committed_message":
                return ()
        return (unknown(kind, frame),)

    def _run(self, session_id: str) -> _Run:
        return self._runs.get(session_id) or self._runs.setdefault(session_id, _Run())

    def _on_dialog(self, frame: Json, kind: str, payload: Json) -> Sequence[Fact]:
        request = values.dialog(frame, kind, payload)
        self._run(request.session_id).asked = True
        return (facts.RequestOpened(request.session_id, request),)

    def _on_runtime(self, session_id: str, runtime: Json, event: Json) -> Sequence[Fact]:
        run, running, after = self._run(session_id), bool(runtime["isRunning"]), event.get("type")
        if running or (run.in_loop and runtime.get("loaded", True)):
            run.steerable = not run.in_loop or bool(runtime.get("isStreaming"))
            if run.reported is not running:
                run.reported = running
                started_at = wire.iso_time(runtime.get("startedAt") or event.get("startedAt"))
                return (facts.RunStarted(session_id, started_at, unreported=not running),)
            # Nothing else shows that a dialog has timed out or was answered elsewhere.
            return (Outdated(session_id),) if run.asked and after is None else ()
        if after in (None, "agent_settled"):
            del self._runs[session_id]
            if run.ending:
                return (facts.RunEnded(session_id, run.ending),)
            # If the work failed before the agent started, its error is yet to come.
            return (facts.StatusReported(session_id, Status.IDLE),)
        if after == "agent_end" and run.reported:
            run.reported = None
            return (facts.StatusReported(session_id, Status.IDLE),)
        if run == _Run():
            del self._runs[session_id]
        return ()

    def _on_event(self, session_id: str, event: Json, frame: Json) -> Sequence[Fact]:
        run, kind = self._run(session_id), event["type"]
        run.in_loop |= kind in _WORK
        match kind:
            case "message_update":
                return _on_update(session_id, run, event["assistantMessageEvent"])
            case "message_start":
                return _on_message_start(session_id, run, event["message"])
            case "message_end":
                return self._on_message_end(session_id, run, event["message"], frame)
            case "tool_execution_start" | "tool_execution_update" | "tool_execution_end":
                return _on_tool(session_id, run, event)
            case "agent_start" if run.retrying:
                run.retrying, run.reported = False, None
                return (facts.StatusReported(session_id, Status.BUSY),)
            case "agent_start" | "agent_end":
                run.in_loop = kind == "agent_start"
                return ()
            case "auto_retry_start" if event.get("source", "agent") == "agent":
                return _on_retry(session_id, run, event)
            case "compaction_end":
                return (Outdated(session_id),)
        return () if kind in _REDUNDANT else (unknown(kind, frame),)

    def _on_message_end(self, session_id: str, run: _Run, message: Json, frame: Json) -> Sequence[Fact]:
        if message["role"] == "assistant":
            run.step_id, run.step, run.results = values.step_id(message), message, {}
        elif message["role"] == "toolResult":
            run.results[message["toolCallId"]] = message
        else:
            news = values.whole_message(session_id, message)
            if news and news.message.role is Role.USER:
                run.prompted = True
                # The server hands ids out in order, so a prompt that made no message shifts all later ones.
                if frame.get("clientMessageId", "") == self.sent.get(session_id):
                    news.prompt_id = self.sent.pop(session_id)
            return (news,) if news else ()
        if run.step is None:
            return (Outdated(session_id),)
        news = values.step(session_id, run.step, run.results)
        run.ending = Ending(news.outcome or Outcome.COMPLETED, news.message.error)
        return (news,)


def _on_message_start(session_id: str, run: _Run, message: Json) -> Sequence[Fact]:
    if message["role"] != "assistant":
        return ()
    run.step_id, run.step, run.ending = values.step_id(message), None, None
    created_at = wire.moment(int(message["timestamp"]))
    opened = Message(run.step_id, Role.ASSISTANT, done=False, created_at=created_at)
    # A Retry has no prompt, and has dropped the failed answer without a word.
    prompted, run.prompted = run.prompted, True
    return (facts.MessageUpdated(session_id, opened), *(() if prompted else (Outdated(session_id),)))


def _on_update(session_id: str, run: _Run, update: Json) -> Sequence[Fact]:
    content, _, phase = update["type"].partition("_")
    if content not in _TEXT_KINDS:
        return ()
    part_id = values.part_id(run.step_id or "", update["contentIndex"])
    if phase == "delta":
        if type(update["delta"]) is not str:
            raise TypeError("a delta is not a string")
        return (Delta(session_id, part_id, update["delta"]),)
    if run.step_id is None:
        return ()
    part = _TEXT_KINDS[content](part_id, wire.text(update.get("content")), done=phase == "end")
    return (facts.PartUpdated(session_id, run.step_id, part),)


def _on_tool(session_id: str, run: _Run, event: Json) -> Sequence[Fact]:
    if run.step_id is None:
        return ()
    call = wire.name(event["toolCallId"]), event.get("toolName"), event.get("args")
    if event["type"] == "tool_execution_end":
        part = values.finished_tool(*call, {**wire.table(event.get("result")), "isError": event["isError"]})
    else:
        output, started_at = values.output_of(event.get("partialResult")), event.get("startedAt")
        part = values.tool(*call, ToolState.RUNNING, output=output, started_at=wire.iso_time(started_at))
    return (facts.PartUpdated(session_id, run.step_id, part),)


def _on_retry(session_id: str, run: _Run, event: Json) -> Sequence[Fact]:
    """The server drops the attempt that failed. Only an abort keeps another from following."""
    failed, run.step_id, run.step = run.step_id, None, None
    run.retrying, run.reported, run.ending = True, True, Ending(Outcome.ABORTED)
    next_at = datetime.now(UTC) + timedelta(milliseconds=wire.count(event.get("delayMs")))
    retry = Retry(wire.count(event.get("attempt")), wire.text(event.get("errorMessage")), next_at)
    dropped = facts.MessageRemoved(session_id, failed) if failed else Outdated(session_id)
    return (dropped, facts.StatusReported(session_id, Status.RETRY, retry=retry))
