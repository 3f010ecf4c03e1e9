"""Which word about a session's status to believe: a frame's, a snapshot's, or the clock's."""

from turnsync.models import EndReason, Outcome, Status
from turnsync.store import requests, turns
from turnsync.store.facts import Ending, ErrorReported, RunEnded, Running, RunStarted, StatusReported
from turnsync.store.fetches import Fetch, FetchKind
from turnsync.store.mirror import Mirror, Record
from turnsync.store.runs import Run

_SLOWEST_RECHECK = 10.0
_CATCH_UP = 0.5
_LAST_CHECK_WAIT = 5.0


def on_started(mirror: Mirror, record: Record, fact: RunStarted) -> None:
    _stream_said(record, working=True)
    if record.ahead and fact.at and record.settled_at and fact.at < record.settled_at:
        return
    record.tick = mirror.tick
    if record.live and record.live.entries and (record.live.in_execution or record.live.last_step):
        # Either the start is repeated or an end was lost. The transcript tells which.
        mirror.repair(record)
    run = _work(mirror, record, Running(None, started_at=fact.at), reported=not fact.unreported)
    run.in_execution, run.unproven = True, False
    turns.announce(mirror, record)


def on_ended(mirror: Mirror, record: Record, fact: RunEnded) -> None:
    _on_end_frame(mirror, record, EndReason.EVENT, fact.ending, trusted=True)


def on_status(mirror: Mirror, record: Record, fact: StatusReported) -> None:
    if fact.seq is not None:
        if record.seq is not None and fact.seq <= record.seq:
            return
        record.seq = fact.seq
    run = record.live
    if fact.status is Status.IDLE:
        trusted = run is None or _can_trust_idle(record, run, numbered=fact.seq is not None)
        _on_end_frame(mirror, record, EndReason.IDLE, None, trusted=trusted)
        return
    _stream_said(record, working=True)
    if record.ahead and (run is None or run.start_by is not None):
        mirror.check(record)
        return
    record.tick = mirror.tick
    run = _work(mirror, record, Running(fact.status, fact.retry))
    if fact.status is Status.RETRY and record.log and run.last_step:
        # The server discards the text of the attempt that failed.
        for text in run.last_step.open_texts():
            record.log.drop_part(text.entry, text.id)


def _can_trust_idle(record: Record, run: Run, *, numbered: bool) -> bool:
    # Until the stream has shown our prompt, it may still be telling of the turn before.
    if record.awaits_prompt(run):
        return False
    open_work = run.in_execution or run.has_open_work or bool(record.log and record.log.stale)
    return numbered or not open_work


def on_error(mirror: Mirror, record: Record, fact: ErrorReported) -> None:
    run = record.live
    if run is None:
        for ticket in record.tickets:
            ticket.early_error = ticket.early_error or fact.ending
        return
    record.tick = mirror.tick
    step = run.last_step
    may_be_replayed = record.ahead or (step is not None and not step.heard)
    if not may_be_replayed or run.start_by is not None:
        run.error = run.error or fact.ending
    if run.start_by is not None:
        # It may be the last turn's error, repeated, so our prompt still gets a moment to start.
        run.start_by = min(run.start_by, mirror.now + turns.CLOSING_GRACE)
        mirror.wake(record, run.start_by)
    _doubt(mirror, record, run)


def _on_end_frame(
    mirror: Mirror, record: Record, reason: EndReason, claim: Ending | None, *, trusted: bool
) -> None:
    _stream_said(record, working=False)
    record.tick = mirror.tick
    run = record.live
    if run is None:
        mirror.set_confirmed(record, True)
    elif run.start_by is not None:
        mirror.check(record)
    elif trusted and not record.ahead:
        turns.end(mirror, record, reason, claim)
    else:
        run.saw_idle = not record.ahead and not run.unreported
        _doubt(mirror, record, run)
    if not (record.settled_at or (record.log and (record.log.stale or record.log.entries))):
        record.ahead = False


def _doubt(mirror: Mirror, record: Record, run: Run) -> None:
    run.doubted = True
    # Where the status is already idle, only the flag keeps the session working until the answer.
    if record.turn_active and record.status is not Status.IDLE:
        record.turn_active = False
        mirror.changed(record)
    mirror.check(record)


def _stream_said(record: Record, *, working: bool) -> None:
    if record.stream_says_working != working:
        record.stream_says_working, record.catch_up_by = working, None


def _work(mirror: Mirror, record: Record, running: Running, *, reported: bool = True) -> Run:
    run = turns.raise_flag(mirror, record, running.started_at)
    if run.start_by is not None:
        run.error = None
    run.start_by, run.doubted, run.saw_idle = None, False, False
    run.seen_working, run.unreported = True, not reported
    run.eventful |= running.status is Status.RETRY
    if reported and (running.status or record.status is Status.IDLE):
        turns.set_status(mirror, record, running.status or Status.BUSY, running.retry)
    return run


def on_output(mirror: Mirror, record: Record) -> None:
    """Output that began after the last idle outranks it."""
    if record.ahead and record.log and record.log.stale:
        return
    if not (record.live and record.live.unreported):
        record.tick = mirror.next_tick()
        _work(mirror, record, Running(), reported=False)


def on_snapshot(mirror: Mirror, record: Record, running: Running | None, fetch: Fetch) -> None:
    run = record.live
    if record.tick > fetch.tick:
        if (run.doubted if run else running is not None) or not record.confirmed:
            mirror.check(record)
        return
    record.checked_at, record.tick = mirror.now, fetch.tick
    if running:
        _confirm_working(mirror, record, running, fetch)
    elif run is None:
        _confirm_at_rest(mirror, record, fetch)
    elif run.start_by is not None and fetch.asked_at < run.start_by:
        _ask_transcript(mirror, record, fetch)
    elif run.unreported and not fetch.reconcile:
        _ask_transcript(mirror, record, fetch)
        check_failed(mirror, record, fetch)
    else:
        _overrule(mirror, record, run, fetch)


def _ask_transcript(mirror: Mirror, record: Record, fetch: Fetch) -> None:
    """The status cannot tell whether this run is over, but its messages can."""
    if fetch.kind is not FetchKind.TRANSCRIPT:
        mirror.fetches.want(FetchKind.TRANSCRIPT, record.id)


def _confirm_working(mirror: Mirror, record: Record, running: Running, fetch: Fetch) -> None:
    news = record.live is None
    if news and record.confirmed and not record.stream_says_working and _can_be_late(mirror, fetch):
        record.ahead = True
        _expect_stream(mirror, record)
    elif news or fetch.reconcile:
        record.stream_says_working = True
    unheard = not (record.live and record.live.seen_working)
    if mirror.traits.stream_can_lag and (not mirror.streaming or (unheard and record.settled_at)):
        record.ahead = True
    if news:
        run = turns.begin(mirror, record, turns.unclaimed_tail(record))
        run.unproven = mirror.traits.stream_can_lag and record.settled_at is not None
    elif record.live and mirror.wall(fetch.asked_at - turns.CLOSING_GRACE) >= record.live.noticed_at:
        record.live.unproven = False
    _work(mirror, record, running)
    record.confirmed_at, record.last_check_at = mirror.now, None
    if news:
        mirror.repair(record, reconcile=fetch.reconcile)
        if mirror.traits.has_todos:
            mirror.fetches.want(FetchKind.TODOS, record.id, reconcile=fetch.reconcile)


def _confirm_at_rest(mirror: Mirror, record: Record, fetch: Fetch) -> None:
    mirror.set_confirmed(record, True)
    requests.settle(mirror, record, lambda held: held.tick < fetch.tick)
    if record.log and record.log.last and not record.runs and record.log.last.tick < fetch.tick:
        turns.mark_leftovers(mirror, record, len(record.log.entries), idle=True)


def _overrule(mirror: Mirror, record: Record, run: Run, fetch: Fetch) -> None:
    record.ahead = mirror.traits.stream_can_lag
    if record.stream_says_working and _can_be_late(mirror, fetch):
        _expect_stream(mirror, record)
    else:
        record.stream_says_working = False
    record.open_log().mark_stale(mirror.next_tick())
    reason = EndReason.ERROR if run.error else EndReason.IDLE if run.saw_idle else EndReason.SNAPSHOT
    turns.end(mirror, record, reason)
    mirror.fetches.want(FetchKind.TRANSCRIPT, record.id, reconcile=fetch.reconcile)


def _can_be_late(mirror: Mirror, fetch: Fetch) -> bool:
    return mirror.streaming and mirror.traits.stream_can_lag and not fetch.reconcile


def _expect_stream(mirror: Mirror, record: Record) -> None:
    record.catch_up_by = mirror.now + _CATCH_UP
    mirror.wake(record, record.catch_up_by)


def check_failed(mirror: Mirror, record: Record, fetch: Fetch) -> None:
    """A check brought no sign of life. If it was the last one, the turn is lost."""
    if record.live and fetch.asked_at >= _alive_at(record) + mirror.turn_timeout:
        _time_out(mirror, record)


def _alive_at(record: Record) -> float:
    return max(record.heard_at, record.confirmed_at)


def _time_out(mirror: Mirror, record: Record) -> None:
    error = f"The server gave no sign of this turn for {mirror.turn_timeout:g} s (turn_timeout)."
    record.tick = mirror.next_tick()
    turns.abandon(mirror, record, EndReason.TIMEOUT, Ending(Outcome.LOST, error))
    mirror.set_confirmed(record, False)


def on_timer(mirror: Mirror, record: Record) -> None:
    now = mirror.now
    if record.catch_up_by is not None:
        if now >= record.catch_up_by:
            record.catch_up_by, mirror.stream_is_late = None, mirror.streaming
        else:
            mirror.wake(record, record.catch_up_by)
    if now < record.hold_until:
        mirror.wake(record, record.hold_until)
    mirror.touched.add(record.id)
    if record.live:
        _watch_silence(mirror, record, record.live)
    turns.announce(mirror, record)
    for run in record.runs:
        if run.reason and now < run.ended_at + turns.CLOSING_GRACE:
            mirror.wake(record, run.ended_at + turns.CLOSING_GRACE)


def _watch_silence(mirror: Mirror, record: Record, run: Run) -> None:
    now = mirror.now
    deadline = _alive_at(record) + mirror.turn_timeout
    if now < deadline:
        record.last_check_at = None
    else:
        if record.last_check_at is None:
            record.last_check_at = now
            mirror.check(record)
        deadline = record.last_check_at + min(_LAST_CHECK_WAIT, mirror.turn_timeout)
        if now >= deadline:
            _time_out(mirror, record)
            return

    # The longer the server has confirmed a silent turn, the less often we ask.
    quiet_since = max(record.heard_at, run.noticed_at.timestamp() - mirror.epoch)
    pause = max(mirror.recheck_after, min(record.checked_at - quiet_since, _SLOWEST_RECHECK))
    check_at = max(quiet_since, record.checked_at) + pause
    if now >= check_at or (run.start_by is not None and record.checked_at < run.start_by <= now):
        record.checked_at, check_at = now, now + pause
        if record.scope is not None:
            mirror.fetches.ensure(FetchKind.STATUS, record.scope)
    if run.start_by is not None and now < run.start_by:
        check_at = min(check_at, run.start_by)
    # A frame shortens the pause without setting a timer, so never sleep longer than the shortest pause.
    mirror.wake(record, min(check_at, deadline, now + mirror.recheck_after))
