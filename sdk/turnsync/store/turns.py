"""A run's life: it begins, it ends, and the end is announced once its outcome and text are in hand."""

from datetime import datetime
from itertools import takewhile

from turnsync.events import MessageChanged, StatusChanged, TurnEnded, TurnStarted
from turnsync.models import EndReason, Outcome, Retry, Role, Status
from turnsync.store import budget, requests
from turnsync.store.entry import Entry
from turnsync.store.facts import Ending
from turnsync.store.fetches import FetchKind
from turnsync.store.mirror import Mirror, Record
from turnsync.store.runs import Run, Ticket, ending_of, result_of, turn_start, unbroken

START_WINDOW = 5.0
CLOSING_GRACE = 1.0
_UNEXPLAINED_CLOSING = 4.0
_NOTHING_TO_FETCH = (EndReason.DELETED, EndReason.EVICTED, EndReason.TIMEOUT, EndReason.DISCONNECTED)


def set_status(mirror: Mirror, record: Record, status: Status, retry: Retry | None = None) -> None:
    previous = record.status
    if (previous, record.retry) == (status, retry):
        return
    record.status, record.retry = status, retry
    mirror.changed(record)
    if previous is not status:
        mirror.changes.append(StatusChanged(record.id, status, previous))


def raise_flag(mirror: Mirror, record: Record, at: datetime | None = None) -> Run:
    """Mark the session as having a turn, and begin a run unless one is going on."""
    run = record.live or begin(mirror, record, unclaimed_tail(record))
    if not record.turn_active or (at and not run.reported_start):
        record.turn_active = True
        run.reported_start = run.reported_start or at
        mirror.changed(record)
    mirror.set_confirmed(record, True)
    announce(mirror, record)
    return run


def begin(mirror: Mirror, record: Record, entries: list[Entry]) -> Run:
    run = record.live = Run(mirror.wall(mirror.now), mirror.next_tick(), entries=entries)
    record.runs += (run,)
    record.confirmed_at = mirror.now
    for entry in entries:
        entry.set_interrupted(False)
    for ticket in record.tickets:
        if ticket.run is None or ticket.prompt in entries:
            ticket.run = run
    mirror.changed(record)
    mirror.wake(record, mirror.now + min(mirror.recheck_after, mirror.turn_timeout))
    return run


def unclaimed_tail(record: Record) -> list[Entry]:
    """The messages that came just before the news that their turn had started."""
    entries = record.log.entries if record.log else []
    if not entries or entries[-1].ends or entries[-1].is_last_step or entries[-1].info.role is Role.SYSTEM:
        return []
    taken = {entry for run in record.runs for entry in run.entries}
    newest_first = reversed(entries[turn_start(entries, len(entries) - 1) :])
    return list(takewhile(lambda entry: not (entry in taken or entry.is_last_step), newest_first))[::-1]


def await_start(mirror: Mirror, record: Record, ticket: Ticket) -> None:
    """An accepted prompt counts as working before the server says so."""
    if record.live:
        ticket.run = record.live
        return
    ticket.run = run = begin(mirror, record, [])
    if record.log and ticket.prompt:
        run.entries = record.log.entries[record.log.position(ticket.prompt) :]
    run.error = ticket.early_error
    run.start_by = mirror.now + (CLOSING_GRACE if run.error else START_WINDOW)
    record.tick = mirror.tick
    raise_flag(mirror, record)
    mirror.wake(record, run.start_by)
    if run.last_step:
        # It ran before we heard that it was accepted, and others may have run since.
        mirror.check(record)
        mirror.repair(record)


def end(mirror: Mirror, record: Record, reason: EndReason, claim: Ending | None = None) -> None:
    """Stop the session working."""
    close_run(mirror, record, reason, claim)
    record.turn_active = False
    set_status(mirror, record, Status.IDLE)
    mirror.changed(record)
    if mirror.traits.has_todos and (record.in_use or record.todos) and reason not in _NOTHING_TO_FETCH:
        mirror.fetches.want(FetchKind.TODOS, record.id)
    announce(mirror, record)


def close_run(mirror: Mirror, record: Record, reason: EndReason, claim: Ending | None = None) -> None:
    run, record.live = record.live, None
    record.idle_tick = mirror.next_tick()
    record.last_check_at = None
    lost = claim is not None and claim.outcome is Outcome.LOST
    requests.end_turn(
        mirror, record, run.entries if run else [], lost=lost, goes_on=reason is EndReason.NEXT_TURN
    )
    if run is None:
        return
    run.reason, run.ended_at, run.claim = reason, mirror.now, claim or run.claim
    if reason in _NOTHING_TO_FETCH:
        return
    step = run.last_step
    if step:
        note_past(record, step)
    if step and not step.info.done:
        record.hold_until = mirror.now + CLOSING_GRACE
    run.ended_in_a_hole = bool(record.log and record.log.stale)
    run.looks_whole = reason is not EndReason.SNAPSHOT and _looks_whole(record, run)
    if record.in_use or not (run.looks_whole or run.claim):
        run.tail_after = mirror.tick
        mirror.fetches.want(FetchKind.TRANSCRIPT, record.id)
    mirror.wake(record, mirror.now + CLOSING_GRACE)


def _looks_whole(record: Record, run: Run) -> bool:
    if run.ended_in_a_hole or any(entry.has_open_parts for entry in run.entries):
        return False
    # An unseen prompt or a turn that seems cut off may only mean that frames are missing.
    seems_cut_off = not run.claim and ending_of(run.entries, run).outcome is Outcome.INTERRUPTED
    if seems_cut_off or (run.entries and record.awaits_prompt(run)):
        return False
    stopped = run.claim is not None and run.claim.outcome is not Outcome.COMPLETED
    is_awaited = any(ticket.run is run for ticket in record.tickets)
    return stopped or not (run.entries or is_awaited) or not run.has_open_work


def abandon(mirror: Mirror, record: Record, reason: EndReason, ending: Ending) -> None:
    """End everything now, with what is known, since nothing more can be fetched."""
    for run in record.runs:
        if run.reason and not (run.claim or run.looks_whole) and run.tail_after:
            run.claim = ending
        run.tail_after, run.looked_again = 0, True
    end(mirror, record, reason, ending)


def announce(mirror: Mirror, record: Record) -> None:
    """Tell of starts and ends in order, each as soon as it can be told truthfully."""
    while record.runs:
        run = record.runs[0]
        if not run.announced and (run.entries or not run.unproven):
            run.announced = True
            mirror.changes.append(TurnStarted(record.id, run.started_at))
        if run.reason is None or not _is_ripe(mirror, record, run):
            return
        record.runs = record.runs[1:]
        _finish(mirror, record, run, run.reason)


def _is_ripe(mirror: Mirror, record: Record, run: Run) -> bool:
    waited = mirror.now >= run.ended_at + CLOSING_GRACE
    if run.tail_after:
        if run.looks_whole:
            return waited or mirror.fetches.failures(FetchKind.TRANSCRIPT, record.id) > 0
        if mirror.now < run.ended_at + mirror.turn_timeout:
            mirror.wake(record, run.ended_at + mirror.turn_timeout)
            return False
        run.claim = Ending(Outcome.LOST, "The turn ended, but its messages could not be fetched.")
        return True
    step = run.last_step
    if step is None or step.info.done or run.looked_again:
        return True
    if run.claim and not (step.has_open_parts and record.in_use):
        return True
    _await_closing(mirror, record, run)
    return False


def _await_closing(mirror: Mirror, record: Record, run: Run) -> None:
    """After an abort or an error, the last message closes after the idle. Until then it looks cut off."""
    limit = mirror.traits.closes_within if run is record.runs[-1] else 0.0
    if not (run.saw_idle or run.error or run.stopping):
        # With no sign of a stop, it is far more likely that the server died and nothing will close.
        limit = min(limit, _UNEXPLAINED_CLOSING)
        mark_interrupted(mirror, record, run.entries)
    look_at = run.ended_at + max(CLOSING_GRACE, min(2 * run.looked_after, limit))
    if mirror.now >= look_at:
        run.looked_after, run.tail_after = mirror.now - run.ended_at, mirror.next_tick()
        run.looked_again = mirror.now >= run.ended_at + limit
        mirror.fetches.want(FetchKind.TRANSCRIPT, record.id)
        look_at = run.ended_at + mirror.turn_timeout
    mirror.wake(record, look_at)


def _finish(mirror: Mirror, record: Record, run: Run, reason: EndReason) -> None:
    ending = ending_of(run.entries, run)
    if run.stopping and not (run.claim or mirror.traits.stores_outcomes):
        ending = Ending(Outcome.ABORTED)
    if ending.outcome is not Outcome.LOST:
        seal(mirror, record, run.entries, ending)
    elif reason not in _NOTHING_TO_FETCH:
        mark_interrupted(mirror, record, run.entries)
    if run.announced:
        mirror.changes.append(TurnEnded(record.id, ending.outcome, reason, ending.error))
    mirror.touched.add(record.id)
    for ticket in [each for each in record.tickets if each.run is run]:
        # A prompt that steered a turn dies with it, unless it just missed the end and starts its own.
        dies_with_it = (
            run.born < ticket.born and not ticket.prompt and ending.outcome is not Outcome.COMPLETED
        )
        elsewhere = ticket.is_in_anothers_run or _was_never_stored(record, ticket, run, ending)
        if elsewhere and not dies_with_it and reason not in _NOTHING_TO_FETCH:
            ticket.run = record.runs[0] if record.runs else None
            if ticket.run is None and ticket.accepted:
                await_start(mirror, record, ticket)
        else:
            entries, start = ticket.span()
            entries = entries[start:]
            if ending.outcome is Outcome.LOST:
                # Nothing could be checked, so leave out whatever may be another turn's.
                entries = unbroken(entries) if ticket.prompt or not ticket.text else []
            times = run.started_at, mirror.wall(run.ended_at)
            ticket.result = result_of(record.id, entries, ending, *times)
            record.tickets = tuple(each for each in record.tickets if each is not ticket)
    budget.review(mirror, record)


def _was_never_stored(record: Record, ticket: Ticket, run: Run, ending: Ending) -> bool:
    """A server that keeps messages has none of this run, so the run was the tail end of an earlier turn."""
    if run.in_execution and run.born > ticket.born:
        return False  # It was seen to start after the prompt, which was a command that leaves no message.
    keeps_messages = record.log is not None and bool(record.log.entries)
    return bool(ticket.text) and keeps_messages and not run.entries and ending.outcome is Outcome.COMPLETED


def seal(mirror: Mirror, record: Record, entries: list[Entry], ending: Ending) -> None:
    """These messages' turn is over, so nothing in them can still be running."""
    mark_interrupted(mirror, record, entries)
    if entries:
        entries[-1].ends, entries[-1].announced = entries[-1].ends or ending, True
        note_past(record, entries[-1])


def note_past(record: Record, entry: Entry) -> None:
    times = (record.settled_at, entry.info.created_at)
    record.settled_at = max(filter(None, times), default=None)


def mark_leftovers(mirror: Mirror, record: Record, start: int, *, idle: bool = False) -> None:
    """An unfinished step is dead if its session is idle or has a later one. Looks from `start` on."""
    entries = record.log.entries if record.log else []
    earlier = next((at for at in range(start - 1, -1, -1) if entries[at].is_step), start)
    steps = [entry for entry in entries[earlier:] if entry.is_step]
    unfinished = [entry for entry in (steps if idle else steps[:-1]) if not entry.info.done]
    mark_interrupted(
        mirror, record, [each for each in unfinished if not any(each in run.entries for run in record.runs)]
    )


def mark_interrupted(mirror: Mirror, record: Record, entries: list[Entry]) -> None:
    for entry in entries:
        unfinished = not entry.info.done or entry.has_open_parts
        if entry.is_step and unfinished and not (entry.interrupted or entry.info.paused):
            entry.set_interrupted(True)
            mirror.changes.append(MessageChanged(record.id, entry.id))
            mirror.touched.add(record.id)
