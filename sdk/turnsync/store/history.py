"""Adopts a fetched transcript, and works out which turns it holds."""

from itertools import chain, pairwise

from turnsync.events import MessageChanged
from turnsync.models import EndReason, Role, Status
from turnsync.store import budget, messages, requests, turns
from turnsync.store.entry import Entry
from turnsync.store.facts import TranscriptSnapshot
from turnsync.store.fetches import Fetch, FetchKind
from turnsync.store.log import Log
from turnsync.store.mirror import Mirror, Record
from turnsync.store.runs import Run, Ticket, has_stopped, last_step, split_turns, turn_start


def tail_start(record: Record) -> str | None:
    """The oldest message that a tail must reach for nothing to be left out."""
    log = record.log
    if log is None:
        return None
    verified = log.by_id.get(log.verified or "")
    if verified is None and record.loaded:
        return None
    unseen = _unseen_prompts(record)
    if unseen and not record.loaded and unseen[0].after not in log.by_id:
        return unseen[0].prompt_id
    oldest = _oldest_in_doubt(record, log)
    # A step with nothing before it is the middle of a turn, so the first tail looks for its prompt.
    return oldest.id if oldest and (verified or not oldest.is_step or log.position(oldest)) else None


def _unseen_prompts(record: Record) -> list[Ticket]:
    return [ticket for ticket in record.tickets if ticket.prompt_id and not ticket.prompt]


def _oldest_in_doubt(record: Record, log: Log) -> Entry | None:
    """The oldest message after which something that matters may be missing."""
    known = [
        log.by_id.get(log.verified or ""),
        *(log.by_id.get(ticket.after or "") for ticket in _unseen_prompts(record)),
        *(run.entries[0] for run in record.runs if run.entries),
        *(each.prompt for each in record.tickets),
    ]
    held = [entry for entry in known if entry and entry.id in log.by_id and not entry.provisional]
    return min(held, key=log.position, default=None)


def _joins_up(record: Record, log: Log, snapshot: TranscriptSnapshot, fetch: Fetch) -> bool:
    """Whether the tail reaches back to what we hold, with nothing missing in between."""
    if snapshot.whole or not (log.entries and snapshot.messages):
        return True
    fetched = {news.message.id for news in snapshot.messages}
    if fetch.since is None and not log.verified and (oldest := _oldest_in_doubt(record, log)):
        return oldest.id in fetched
    return any(message_id in log.by_id for message_id in fetched)


def on_snapshot(mirror: Mirror, record: Record, snapshot: TranscriptSnapshot, fetch: Fetch) -> None:
    log = record.open_log()
    running = {entry for run in record.runs for entry in run.entries}
    joins_up = _joins_up(record, log, snapshot, fetch)
    changed = log.merge(snapshot, fetch.tick, running)
    if not joins_up:
        mirror.repair(record)
    mirror.touched.add(record.id)
    if mirror.with_details and (record.loaded or not fetch.whole):
        mirror.changes += [MessageChanged(record.id, entry.id) for entry in changed]
    record.loaded |= fetch.whole and snapshot.whole
    if record.tickets:
        for news in snapshot.messages:
            if news.message.role is Role.USER and (entry := log.by_id.get(news.message.id)):
                messages.recognise(mirror, record, entry)
    had_no_messages = not (record.live and record.live.entries)
    if record.runs:
        _regroup(mirror, record, log)
    scope = record.scope or ""
    if (
        had_no_messages
        and record.live
        and record.live.entries
        and mirror.fetches.has(FetchKind.STATUS, scope)
    ):
        # These messages may be newer than the status that is on its way.
        record.tick = mirror.tick
        mirror.fetches.want(FetchKind.STATUS, scope, reconcile=fetch.reconcile)
    _note_unheard_ends(mirror, record, changed)
    requests.drop_dead(mirror, record)
    for run in record.runs:
        if 0 < run.tail_after < fetch.tick:
            run.tail_after = log.stale  # Frames may have been lost since this tail was asked for.
    if record.live:
        _read_live_run(mirror, record, record.live)
    if not (log.entries or record.catch_up_by or record.settled_at):
        record.ahead = False
    turns.announce(mirror, record)
    if record.log is log:
        _mark_leftovers(mirror, record, log, snapshot, fetch)
    budget.review(mirror, record)


def _note_unheard_ends(mirror: Mirror, record: Record, changed: list[Entry]) -> None:
    """The stream may yet replay a turn that the transcript already shows to be over."""
    record.ahead |= bool(changed) and not mirror.streaming and mirror.traits.stream_can_lag
    if step := next((each for each in reversed(changed) if each.is_last_step), None):
        record.ahead = mirror.traits.stream_can_lag
        if not (record.live and step in record.live.entries):
            turns.note_past(record, step)


def _regroup(mirror: Mirror, record: Record, log: Log) -> None:
    """Give each run its messages. Turns that came and went unseen become runs of their own."""
    if not log.entries:
        return
    anchors = {anchor: run for run in record.runs if (anchor := _anchor(record, log, run))}
    for anchor in anchors:
        if anchor.info.role is Role.USER:
            anchor.opens = True
    prompts = [each.prompt for each in record.tickets if each.prompt and each.prompt.id in log.by_id]
    first = min(map(log.position, [*anchors, *prompts]), default=len(log.entries) - 1)
    waiting = list(record.runs)
    ordered: list[Run] = []
    for turn in split_turns(log.entries, turn_start(log.entries, first)):
        owners = [anchors[entry] for entry in turn if entry in anchors]
        unplaced = waiting and waiting[0] not in anchors.values()
        is_ours = any(prompt in turn for prompt in prompts)
        if not owners and unplaced and (is_ours or _could_be(record, waiting[0], turn, bool(ordered))):
            owners = waiting[:1]
        if owners:
            # A run may be placed already, if the server stores two turns in another order than it ran them.
            upto = max((at + 1 for at, run in enumerate(waiting) if run in owners), default=0)
            ordered += waiting[:upto]
            del waiting[:upto]
            _share(log, turn, owners, anchors)
        elif is_ours or (ordered and not turn[-1].announced):
            ordered += filter(None, [_unseen_run(mirror, record, turn, ordered[-1] if ordered else None)])
    ordered += waiting
    if mirror.traits.stream_can_lag:
        heard_first = {run: anchor for anchor, run in anchors.items()}
        echoed = [run for run, later in pairwise(ordered) if _is_echoed(record, run, heard_first.get(later))]
        ordered = [run for run in ordered if run not in echoed]
    # The start that was announced is now that of the oldest.
    record.runs[0].announced, ordered[0].announced = False, record.runs[0].announced
    record.runs = tuple(ordered)
    for ticket in record.tickets:
        ticket.run = next((run for run in record.runs if ticket.prompt in run.entries), ticket.run)


def _is_echoed(record: Record, run: Run, first_of_next: Entry | None) -> bool:
    """This run ended before any of its messages came, and a late stream then gave them to the next."""
    if run.entries or run.claim or first_of_next is None or any(each.run is run for each in record.tickets):
        return False
    only_inferred = run.reason is EndReason.SNAPSHOT and not run.error
    return first_of_next.is_step or (only_inferred and not record.open_log().stale)


def _anchor(record: Record, log: Log, run: Run) -> Entry | None:
    opened = (each for each in record.tickets if each.run is run is record.runs[-1] and each.born < run.born)
    own = (ticket.prompt for ticket in opened)
    held = (entry for entry in chain(run.entries, own) if entry and entry.id in log.by_id)
    earlier = {entry for each in record.runs[: record.runs.index(run)] for entry in each.entries}

    def is_its_own(entry: Entry) -> bool:
        """A late stream can hand a run the steps of the turn before it."""
        at = log.position(entry)
        return earlier.isdisjoint(log.entries[turn_start(log.entries, at) : at + 1])

    return next((entry for entry in held if not (earlier and entry.is_step) or is_its_own(entry)), None)


def _share(log: Log, turn: list[Entry], owners: list[Run], anchors: dict[Entry, Run]) -> None:
    """Runs that were seen to be separate stay so, although the transcript shows no limit between them."""
    owner = owners[0]
    newest = last_step(turn)
    is_followed = turn[-1] is not log.last
    for run in owners:
        if (run.entries and run.entries[-1] not in turn) or (run.ended_in_a_hole and is_followed):
            run.looks_whole, run.claim, run.error = False, None, None  # They may be about a later turn.
        heard_at = run.last_step or next((entry for entry in turn if entry.is_step), None)
        if heard_at in turn and heard_at is not newest and not run.saw_idle:
            run.error = None  # The turn went on after it.
        run.entries = []
    for entry in turn:
        owner = anchors.get(entry, owner)
        owner.entries.append(entry)


def _could_be(record: Record, run: Run, turn: list[Entry], follows_known: bool) -> bool:
    """Whether a run of which no message was seen is the one that wrote these."""
    if any(each.run is run and each.resumes and turn[-1].born > each.born for each in record.tickets):
        return True
    is_for_our_prompt = any(each.run is run and each.text for each in record.tickets)
    if is_for_our_prompt and (record.open_log().stale or not run.seen_working):
        return False
    if run.claim and record.open_log().stale and last_step(turn) is None:
        return False  # The prompt is more likely the next turn's. A newer tail will tell.
    if follows_known:
        return True
    last = turn[-1]
    written, settled = last.info.created_at, record.settled_at
    if written and run.reported_start and written >= run.reported_start:
        return True
    if (written <= settled) if written and settled else (last.ends and last.born < run.born):
        return False
    is_over = bool(last.ends or last.is_last_step)
    return (is_over or not run.unproven) if run.reason else not is_over


def _unseen_run(mirror: Mirror, record: Record, turn: list[Entry], before: Run | None) -> Run | None:
    if last_step(turn) is None and not turn[0].is_prompt:
        return None
    log = record.open_log()
    record.ahead = mirror.traits.stream_can_lag
    if before and before is record.live:
        # The session never stopped working as far as we saw, so the new run inherits its status.
        turns.close_run(mirror, record, EndReason.NEXT_TURN)
        before.tail_after = log.stale
        run = turns.begin(mirror, record, turn)
        record.tick = mirror.tick
        run.seen_working, run.in_execution = True, before.in_execution
        before.error = None  # It may have been about either turn.
        mirror.check(record)
        return run
    if before and not before.looks_whole:
        before.claim = before.error = None  # They may have been about this turn.
    if turn[-1] is log.last:
        # A closed step is not yet an end: the server may still call the session busy for it.
        asking = mirror.fetches.has(FetchKind.STATUS, record.scope or "")
        if record.live or not (turn[-1].ends or (has_stopped(turn[-1]) and not asking)):
            mirror.check(record)
            return None
    run = Run(mirror.wall(mirror.now), mirror.tick, entries=turn, reason=EndReason.SNAPSHOT)
    run.ended_at, run.tail_after = mirror.now, log.stale
    return run


def _mark_leftovers(
    mirror: Mirror, record: Record, log: Log, snapshot: TranscriptSnapshot, fetch: Fetch
) -> None:
    newest = last_step(log.entries)
    at_rest = newest is not None and not record.runs
    if at_rest and newest and not newest.info.done and not newest.interrupted:
        # The turn may have begun a moment ago, so the server has the last word.
        mirror.check(record)
    idle = at_rest and record.confirmed and log.entries[-1].tick <= fetch.tick
    oldest = log.by_id.get(snapshot.messages[0].message.id) if snapshot.messages else None
    turns.mark_leftovers(mirror, record, log.position(oldest) if oldest else 0, idle=idle)


def _read_live_run(mirror: Mirror, record: Record, run: Run) -> None:
    if record.view is None or record.view.started_at != run.started_at:
        mirror.changed(record)
    step = run.last_step
    if step and step.retry and not step.parts and step is run.entries[-1] and record.status is Status.BUSY:
        run.eventful = True
        turns.set_status(mirror, record, Status.RETRY, step.retry)
    messages.review_last_step(mirror, record, run, fetched=True)
