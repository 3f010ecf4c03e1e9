"""Adopts a fetched transcript, and works out which turns it holds."""

from turnsync.events import MessageChanged
from turnsync.models import EndReason, Role, Status
from turnsync.store import budget, messages, requests, turns
from turnsync.store.entry import Entry
from turnsync.store.facts import TranscriptSnapshot
from turnsync.store.fetches import Fetch
from turnsync.store.log import Log
from turnsync.store.mirror import Mirror, Record
from turnsync.store.runs import Run, has_stopped, last_step, split_turns, turn_start


def tail_start(record: Record) -> str | None:
    """The oldest message that a tail must reach for nothing to be left out."""
    log = record.log
    if log is None:
        return None
    known = [run.entries[0] for run in record.runs if run.entries]
    known += [ticket.prompt for ticket in record.tickets if ticket.prompt]
    if log.stale and log.repair_from in log.by_id:
        known.append(log.by_id[log.repair_from])
    elif log.last and not log.stale:
        known.append(log.last)
    known = [entry for entry in known if entry.id in log.by_id and not entry.provisional]
    if known and any(not entry.is_step or log.position(entry) for entry in known):
        return min(known, key=log.position).id
    return next((ticket.prompt_id for ticket in record.tickets if ticket.prompt_id), None)


def on_snapshot(mirror: Mirror, record: Record, snapshot: TranscriptSnapshot, fetch: Fetch) -> None:
    log = record.open_log()
    running = {entry for run in record.runs for entry in run.entries}
    changed = log.merge(snapshot, fetch.tick, running)
    record.loaded |= fetch.whole and snapshot.whole
    mirror.touched.add(record.id)
    if mirror.with_details and not fetch.whole:
        mirror.changes += [MessageChanged(record.id, entry.id) for entry in changed]
    if record.tickets:
        for entry in log.entries[-len(snapshot.messages) - len(running) :]:
            if entry.info.role is Role.USER:
                messages.recognise(mirror, record, entry)
    if record.runs:
        _regroup(mirror, record, log)
    _mark_leftovers(mirror, record, log, len(snapshot.messages), fetch)
    requests.drop_dead(mirror, record)
    for run in record.runs:
        if run.tail_after < fetch.tick:
            run.tail_after = 0
    if record.live:
        _read_live_run(mirror, record, record.live)
    if not log.entries and not record.catch_up_by:
        record.ahead = False
    turns.announce(mirror, record)
    budget.review(mirror, record)


def _regroup(mirror: Mirror, record: Record, log: Log) -> None:
    """Give each run its messages. Turns that came and went unseen become runs of their own."""
    anchors = {anchor: run for run in record.runs if (anchor := _anchor(record, log, run))}
    if not log.entries:
        return
    for anchor in anchors:
        if anchor.info.role is Role.USER:
            anchor.opens = True
    first = min(map(log.position, anchors), default=len(log.entries) - 1)
    waiting = list(record.runs)
    ordered: list[Run] = []
    for turn in split_turns(log.entries, turn_start(log.entries, first)):
        owners = [anchors[entry] for entry in turn if entry in anchors]
        is_newest = turn[-1] is log.last
        unplaced = waiting and waiting[0] not in anchors.values()
        if not owners and unplaced and _could_be(record, waiting[0], turn, bool(ordered)):
            owners = waiting[:1]
        if owners:
            upto = max(map(waiting.index, owners)) + 1
            ordered += waiting[:upto]
            del waiting[:upto]
            _share(turn, owners, anchors)
        elif ordered and (unseen := _unseen_run(mirror, record, turn, ordered[-1], is_newest)):
            ordered.append(unseen)
    record.runs = (*ordered, *waiting)
    for ticket in record.tickets:
        ticket.run = next((run for run in record.runs if ticket.prompt in run.entries), ticket.run)


def _anchor(record: Record, log: Log, run: Run) -> Entry | None:
    prompts = [
        each.prompt for each in record.tickets if each.run is run and each.prompt and each.born < run.born
    ]
    known = [entry for entry in [*run.entries[:1], *prompts] if entry.id in log.by_id]
    known = known or [entry for entry in run.entries if entry.id in log.by_id][:1]
    return min(known, key=log.position, default=None)


def _share(turn: list[Entry], owners: list[Run], anchors: dict[Entry, Run]) -> None:
    """Runs that were seen to be separate stay so, although the transcript shows no limit between them."""
    owner = owners[0]
    for run in owners:
        run.entries = []
    for entry in turn:
        owner = anchors.get(entry, owner)
        owner.entries.append(entry)


def _could_be(record: Record, run: Run, turn: list[Entry], follows_known: bool) -> bool:
    """Whether a run of which no message was seen is the one that wrote these."""
    if any(ticket.run is run and ticket.prompt_id and ticket.text for ticket in record.tickets):
        return False
    last = turn[-1]
    written = last.info.completed_at or last.info.created_at
    if (last.ends and last.born < run.born) or (
        written and record.settled_at and written <= record.settled_at
    ):
        return False
    return follows_known or run.reason is not None or not (last.ends or last.is_last_step)


def _unseen_run(
    mirror: Mirror, record: Record, turn: list[Entry], before: Run, is_newest: bool
) -> Run | None:
    is_over = bool(turn[-1].ends) or has_stopped(turn[-1]) or not is_newest
    if last_step(turn) is None and not turn[0].is_prompt:
        return None
    record.ahead = mirror.traits.streams_status
    if before is record.live:
        # The session never stopped working as far as we saw, so the new run inherits its status.
        turns.close_run(mirror, record, EndReason.NEXT_TURN)
        before.tail_after = 0
        run = turns.begin(mirror, record, turn)
        run.seen_working, run.in_execution = True, before.in_execution
        run.error, before.error = before.error, None
        mirror.check(record)
        return run
    if not is_over or (record.live and is_newest):
        mirror.check(record)
        return None
    run = Run(mirror.wall(mirror.now), mirror.tick, entries=turn, reason=EndReason.SNAPSHOT)
    run.ended_at = mirror.now
    run.claim, run.error, before.claim, before.error = before.claim, before.error, None, None
    return run


def _mark_leftovers(mirror: Mirror, record: Record, log: Log, count: int, fetch: Fetch) -> None:
    """An unfinished message is dead if a later step exists, or if its session is idle."""
    fetched = log.entries[-count:] if count else []
    newest = last_step(fetched)
    running = {entry for run in record.runs for entry in run.entries}
    if newest and not record.runs and not newest.info.done and not newest.interrupted:
        # The turn may have begun a moment ago, so the server has the last word.
        mirror.check(record)
    if not record.runs and record.confirmed and newest and newest.tick <= fetch.tick:
        newest = None
    turns.mark_interrupted(
        mirror, record, [each for each in fetched if each is not newest and each not in running]
    )


def _read_live_run(mirror: Mirror, record: Record, run: Run) -> None:
    mirror.changed(record)
    step = run.last_step
    if step and step.retry and not step.parts and step is run.entries[-1] and record.status is Status.BUSY:
        run.eventful = True
        turns.set_status(mirror, record, Status.RETRY, step.retry)
    messages.review_last_step(mirror, record, run, fetched=True)
