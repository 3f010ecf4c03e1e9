"""One session's work. Its row says whether it works, and the events of its run say how that ended."""

from turnsync.backends import wire
from turnsync.backends.openclaw.records import Record
from turnsync.backends.openclaw.steps import Steps
from turnsync.backends.wire import Json
from turnsync.models import Outcome, ReasoningPart, Retry, Role, Status, TextPart
from turnsync.store.facts import Ending, Fact, Outdated, RunEnded, RunStarted, StatusReported


class Activity:
    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.steps = Steps(session_id)
        self.deleted_at = 0
        self._ended_run = ""
        self._ended_at = 0
        self.distrust()

    def distrust(self) -> None:
        """Frames were lost, so what we heard before says nothing about those that follow."""
        self.steps.distrust()
        self._row_at = 0
        self._forget_run()

    def _forget_run(self) -> None:
        self._active = self._retrying = False
        self._started_run = ""
        # The row stays active for a moment after its run ends, so the ending waits here.
        self._ending: Ending | None = None
        self._last_word: Ending | None = None

    def on_row(self, row: Json, *, compacted: bool = False) -> list[Fact]:
        if "hasActiveRun" not in row or (at := wire.count(row.get("snapshotAt"))) < self._row_at:
            return []
        self._row_at = at
        if row["hasActiveRun"]:
            self._active = True
            return [] if self._retrying or self._ending else [StatusReported(self.session_id, Status.BUSY)]
        if compacted:
            self._last_word = Ending(Outcome.COMPLETED)  # It works like a turn, and has no run.
        ending = self._ending or (self._last_word if self._active else None)
        self._forget_run()
        return [RunEnded(self.session_id, ending) if ending else StatusReported(self.session_id, Status.IDLE)]

    def on_fetched_row(self, row: Json) -> None:
        """The store has learnt of the end another way, so ours must not land on the next turn."""
        if not row.get("hasActiveRun") and (at := wire.count(row.get("snapshotAt"))) > self._row_at:
            self._row_at = at
            self._ended_run = wire.text(row.get("lastRunId")) or self._ended_run
            self._forget_run()

    def is_newer_than(self, row: Json) -> bool:
        return self._row_at > wire.count(row.get("snapshotAt"))

    def on_record(self, record: Record, row: Json) -> list[Fact]:
        is_next_prompt = record.news.message.role is Role.USER and record.stored_at > self._ended_at
        facts = self._hand_over() if is_next_prompt else []
        is_late = record.stored_at < self._ended_at or record.run_id == self._ended_run != ""
        if not (self._active or row.get("hasActiveRun")) or (is_late and not self._ending):
            # Its turn is over, and only history can put it back there.
            return [Outdated(self.session_id)]
        return facts + self.steps.on_record(record)

    def _hand_over(self) -> list[Fact]:
        """The row stays active when one run follows another at once."""
        if (ending := self._ending) is None:
            return []
        self._forget_run()
        self._active = True
        return [RunEnded(self.session_id, ending), StatusReported(self.session_id, Status.BUSY)]

    def on_chat(self, event: Json) -> list[Fact]:
        """A command, or a prompt that fails before its run starts, has no other ending."""
        if event["runId"] != self._ended_run and not self._started_run:
            if event["state"] == "error":
                self._last_word = Ending(Outcome.FAILED, wire.text(event.get("errorMessage")) or None)
            elif event["state"] == "final" and "message" in event:
                self._last_word = Ending(Outcome.COMPLETED)
        return []

    def on_run_event(self, event: Json) -> list[Fact]:
        run_id, data, at = wire.name(event["runId"]), event["data"], wire.count(event.get("ts"))
        stream, phase = event["stream"], data.get("phase")
        if (stream, phase) == ("tool", "result"):
            return self.steps.on_tool_result(data, at)
        if run_id == self._ended_run:
            return []
        match stream, phase:
            case "assistant" | "thinking", _:
                kind = TextPart if stream == "assistant" else ReasoningPart
                return self.steps.on_text(kind, run_id, at, data)
            case "lifecycle", "start":
                return self._on_attempt(run_id, data)
            case "lifecycle", "end" | "error":
                self._on_end(run_id, at, data)
            case "lifecycle", "fallback_step" if data.get("fallbackStepFinalOutcome") == "next_fallback":
                reason = f"Falling back to {wire.text(data.get('fallbackStepToModel'))}."
                return self._retry(Retry(wire.count(data.get("fallbackStepChainPosition")), reason))
            case "run_status", "retrying":
                next_at = wire.moment(at + wire.count(data.get("delayMs")))
                attempt = wire.count(data.get("retryAttempt"))
                return self._retry(Retry(attempt, wire.text(data.get("message")), next_at))
        return []

    def _on_attempt(self, run_id: str, data: Json) -> list[Fact]:
        facts = self._hand_over()
        if run_id != self._started_run:
            facts.append(RunStarted(self.session_id, wire.moment(data.get("startedAt"))))
        elif not self._retrying:
            facts += self._retry(Retry(1, "The Gateway asks the model again."))
        self._started_run, self._last_word = run_id, None
        self._active, self._retrying = True, False
        return [*facts, StatusReported(self.session_id, Status.BUSY)]

    def _retry(self, retry: Retry) -> list[Fact]:
        self._retrying = True
        return [*self.steps.discard(), StatusReported(self.session_id, Status.RETRY, retry=retry)]

    def _on_end(self, run_id: str, at: int, data: Json) -> None:
        if data.get("aborted") and data.get("stopReason") != "timeout":
            ending = Ending(Outcome.ABORTED)
        elif data["phase"] == "error" or data.get("aborted"):
            ending = Ending(Outcome.FAILED, wire.text(data.get("error")) or "The run timed out.")
        else:
            ending = Ending(Outcome.COMPLETED)
        if data["phase"] == "error" and not data.get("executionSettled"):
            self._last_word = ending  # It may yet be retried.
        else:
            self._ending, self._ended_run, self._ended_at = ending, run_id, at
