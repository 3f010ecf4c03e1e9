"""Turns as the store tracks them, and how to find their limits and outcomes in a transcript."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise

from attrs import Factory, define

from turnsync.models import EndReason, Outcome, Role, ToolState, Transcript, TurnResult
from turnsync.store.entry import Entry
from turnsync.store.facts import Ending


@define(eq=False)
class Run:
    """One stretch of work, from its start until its end has been announced."""

    noticed_at: datetime
    born: int
    reported_start: datetime | None = None
    entries: list[Entry] = Factory(list)
    announced: bool = False

    start_by: float | None = None
    """Set while an accepted prompt has not been seen to start. Until then no idle ends the run."""
    unproven: bool = False
    """Only a snapshot speaks of it, and may mean the last moment of a turn that we have announced."""
    seen_working: bool = False
    in_execution: bool = False
    unreported: bool = False
    """The server calls the session idle although it is producing output."""
    doubted: bool = False
    saw_idle: bool = False
    claim: Ending | None = None
    error: Ending | None = None
    stopping: bool = False
    rejected: bool = False
    eventful: bool = False
    """It asked something or its provider retried, so it is not merely stalled."""

    reason: EndReason | None = None
    """Set when it has ended."""
    ended_at: float = 0.0
    tail_after: int = 0
    """The end is announced once a tail that was asked for after this tick is in."""
    ended_in_a_hole: bool = False
    """Frames were missing when its end was heard, and with them perhaps whole turns."""
    looks_whole: bool = False
    looked_after: float = 0.0
    """How long after the end its open last message was last asked for."""
    looked_again: bool = False

    @property
    def started_at(self) -> datetime:
        first = self.entries[0].info.created_at if self.entries else None
        return self.reported_start or first or self.noticed_at

    @property
    def last_step(self) -> Entry | None:
        return last_step(self.entries)

    @property
    def has_open_work(self) -> bool:
        return not (self.entries and self.entries[-1].is_last_step)

    @property
    def seems_over(self) -> bool:
        """An open execution may try again after a last step, unless its end is on record."""
        return not self.has_open_work and (not self.in_execution or self.entries[-1].ends is not None)


@define(eq=False)
class Ticket:
    """Someone's interest in one turn: our own prompt, or a run that is being followed."""

    session_id: str
    born: int
    prompt_id: str | None = None
    text: str | None = None
    after: str | None = None
    """A stored message that is older than the prompt."""
    accepted: bool = False
    prompt: Entry | None = None
    run: Run | None = None
    early_error: Ending | None = None
    resumes: bool = False
    """It is a retry with no prompt, so its messages are those that came after it."""
    result: TurnResult | None = None

    @property
    def is_running(self) -> bool:
        return self.run is not None and self.run.reason is None

    def span(self) -> tuple[list[Entry], int]:
        """The run's messages, and the place among them where this turn begins."""
        entries = self.run.entries if self.run else []
        if self.resumes:
            return entries, sum(entry.born < self.born for entry in entries)
        if self.prompt in entries:
            return entries, entries.index(self.prompt)
        return ([], 0) if self.is_in_anothers_run else (entries, 0)

    @property
    def is_in_anothers_run(self) -> bool:
        run = self.run
        if run is None or self.prompt_id is None or self.prompt in run.entries:
            return False
        began = min(run.born, run.entries[0].born) if run.entries else run.born
        return began < self.born or self.prompt is not None or any(map(_may_be_prompt, run.entries))


def _may_be_prompt(entry: Entry) -> bool:
    return entry.is_prompt or (entry.info.role is Role.USER and not entry.parts)


def last_step(entries: Sequence[Entry]) -> Entry | None:
    return next((entry for entry in reversed(entries) if entry.is_step), None)


def has_stopped(step: Entry) -> bool:
    """The step shows by itself that its turn went no further."""
    refused = step.info.done and any(tool.state is ToolState.REJECTED for tool in step.tools())
    return step.is_last_step or refused


def opens_turn(entries: Sequence[Entry], at: int) -> bool:
    """Whether a new turn begins at this message, as opposed to it steering the one before."""
    before, entry = entries[at - 1], entries[at]
    if before.ends or entry.starts_turn or entry.opens is not None:
        return bool(before.ends or entry.starts_turn or entry.opens)
    if entry.info.role is not Role.USER or not before.is_step:
        return False
    broke_off = before.is_last_step and before.outcome is not Outcome.COMPLETED
    # A server that resumes a turn after a crash says so in a synthetic message.
    if not (entry.is_prompt or (broke_off and before.outcome is not Outcome.INTERRUPTED)):
        return False
    if broke_off or not before.info.done:
        # Steps never overlap, so a later one shows that the turn before it was over.
        later = range(at + 1, len(entries))
        if any(entries[each].is_step for each in later):
            return True
    closed, sent = before.info.completed_at, entry.info.created_at
    return has_stopped(before) and (closed is None or sent is None or closed <= sent)


def turn_start(entries: Sequence[Entry], at: int) -> int:
    while at and not (entries[at].is_prompt or opens_turn(entries, at)):
        if entries[at].is_step and entries[at - 1].is_last_step:
            break  # Its prompt is missing, or it had none.
        at -= 1
    return at


def split_turns(entries: Sequence[Entry], start: int = 0) -> Iterator[list[Entry]]:
    for at in range(start + 1, len(entries)):
        if opens_turn(entries, at):
            yield list(entries[start:at])
            start = at
    if start < len(entries):
        yield list(entries[start:])


def whole_turns(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Like `split_turns`, but an answer that was stored after its turn's end stays with its prompt."""
    turns: list[list[Entry]] = []
    for turn in split_turns(entries):
        if turns and turns[-1][-1].is_prompt and turn[0].is_step:
            turns[-1] += turn
        else:
            turns.append(turn)
    return turns


def unbroken(entries: Sequence[Entry]) -> list[Entry]:
    """The first of these messages, for as long as each must belong to the same turn as the one before."""
    breaks = (
        at
        for at, (before, entry) in enumerate(pairwise(entries), 1)
        if entry.is_prompt or entry.after_hole or before.is_last_step or not before.info.done
    )
    return list(entries[: next(breaks, None)])


def ending_of(entries: Sequence[Entry], run: Run | None = None) -> Ending:
    """The outcome of a turn that is over, from the best evidence there is."""
    step = last_step(entries)
    stated = (run and run.claim) or (entries[-1].ends if entries else None)
    if stated:
        return stated
    outcome = step and step.outcome
    if step and step.is_last_step and outcome is not Outcome.INTERRUPTED:
        return _ending(outcome or Outcome.COMPLETED, step)
    if run and run.error:
        return run.error
    refused = (
        step
        and step.info.done
        and any(
            tool.state is ToolState.REJECTED or (step.continues and tool.state is ToolState.FAILED)
            for tool in step.tools()
        )
    )
    if refused or (run and (run.stopping or run.rejected)):
        return Ending(Outcome.ABORTED)
    if step and outcome:
        return _ending(outcome, step)
    return Ending(Outcome.COMPLETED if run and run.seen_working and not entries else Outcome.INTERRUPTED)


def _ending(outcome: Outcome, step: Entry) -> Ending:
    return Ending(outcome, step.info.error if outcome is Outcome.FAILED else None)


def result_of(
    session_id: str, entries: Sequence[Entry], ending: Ending, start: datetime | None, end: datetime | None
) -> TurnResult:
    messages = Transcript(entry.frozen() for entry in entries)
    texts = (each.text for each in messages if each.role is Role.ASSISTANT and not each.summary)
    if messages:
        start, end = messages[0].created_at or start, messages[-1].completed_at or end
    return TurnResult(
        session_id, ending.outcome, "\n\n".join(filter(None, texts)), ending.error, messages, start, end
    )
