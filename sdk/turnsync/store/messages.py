"""Folds streamed messages into the transcript, and reads what they say about the turn."""

from turnsync.events import MessageChanged, TextDelta
from turnsync.models import EndReason, Message, Outcome, Part, Role, Status, TextPart, ToolPart
from turnsync.store import budget, requests, status, turns
from turnsync.store.entry import Entry
from turnsync.store.facts import Delta, MessageRemoved, MessageUpdated, PartRemoved, PartUpdated
from turnsync.store.fetches import FetchKind
from turnsync.store.log import Log
from turnsync.store.mirror import Mirror, Record
from turnsync.store.runs import Run, has_stopped, opens_turn


def on_delta(mirror: Mirror, record: Record, fact: Delta) -> None:
    text = record.log.streaming.get(fact.part_id) if record.log else None
    if text is None:
        # Its part closed already, or opened unseen. A fetched transcript has it either way.
        if not (record.log and (record.log.stale or record.log.removed.after(fact.part_id, 0))):
            _missed(mirror, record)
            record.open_log().removed.add(fact.part_id, mirror.tick)
        return
    if record.status is Status.IDLE and text.opened > record.idle_tick:
        status.on_output(mirror, record)
    if not text.incomplete:
        piece = text.append(fact.text)
        text.entry.view = None
        if mirror.with_details and piece and text.kind is TextPart and not text.entry.info.summary:
            mirror.changes.append(TextDelta(record.id, text.entry.id, text.id, piece))


def on_message(mirror: Mirror, record: Record, fact: MessageUpdated) -> None:
    message = fact.message
    entry = record.log.by_id.get(message.id) if record.log else None
    if entry is None:
        if (record.log and message.id in record.log.removed) or _is_past(record, message):
            return
        is_overtaken = _is_overtaken(record, fact)
        if is_overtaken or _closes_unseen_step(message):
            record.ahead |= is_overtaken and mirror.traits.stream_can_lag
            _missed(mirror, record)
            return
        entry = _add(mirror, record, fact)
    log = record.open_log()
    was_done, was_prompt = entry.info.done, entry.is_prompt
    entry.update(fact)
    for part in message.parts:
        log.put(entry, part, mirror.tick, streamed=True)
    _changed(mirror, record, entry)
    if entry.info.role is Role.USER:
        recognise(mirror, record, entry)
        if entry.is_prompt and not was_prompt:
            _on_prompt(mirror, record, entry)
    elif entry.is_step and entry.info.done and not was_done:
        _on_step_closed(mirror, record, entry)


def _is_past(record: Record, message: Message) -> bool:
    """Whether it belongs to an earlier turn, whose messages we do not hold."""
    if record.loaded or not (message.created_at and record.settled_at):
        return False
    if message.created_at == record.settled_at:
        return record.ahead or (message.role is Role.ASSISTANT and message.done)
    return message.created_at < record.settled_at


def _is_overtaken(record: Record, fact: MessageUpdated) -> bool:
    """A snapshot has shown a later message, so the stream is behind."""
    written, log = fact.message.created_at, record.log
    shown = log.by_id.get(log.verified or "") if log and not fact.provisional else None
    return bool(written and shown and shown.info.created_at and written < shown.info.created_at)


def _closes_unseen_step(message: Message) -> bool:
    return message.role is Role.ASSISTANT and message.done and not (message.parts or message.created_at)


def _add(mirror: Mirror, record: Record, fact: MessageUpdated) -> Entry:
    log, run = record.open_log(), record.live
    if run and not run.entries and fact.message.role is Role.ASSISTANT:
        run.entries = turns.unclaimed_tail(record)
    previous = run.last_step if run else None
    after_the_end = run is not None and run.seems_over
    entry = log.add(fact.message, mirror.tick)
    record.tick = mirror.tick
    if not log.stale:
        record.ahead = False
    overlaps = previous is not None and not previous.info.done
    if entry.is_step:
        # A step follows a prompt or a step that called for it, and overlaps none. Else something was lost.
        if overlaps or after_the_end or (len(log.entries) == 1 and record.in_use):
            mirror.repair(record)
        turns.mark_leftovers(mirror, record, len(log.entries) - 1)
    if run:
        _join_run(mirror, record, run, entry, follows_on=not (log.stale or overlaps))
    else:
        _place_outside_run(mirror, record, log, entry, closed=fact.message.done)
    return entry


def _join_run(mirror: Mirror, record: Record, run: Run, entry: Entry, *, follows_on: bool) -> None:
    """`follows_on` says that nothing can have been missed between this message and the one before."""
    run.entries.append(entry)
    if len(run.entries) == 1:
        mirror.changed(record)
    elif run.in_execution and follows_on:
        entry.opens = False
    if not run.announced:
        mirror.wake(record, mirror.now)
    if entry.is_step:
        run.rejected = False
        run.error = run.error if run.saw_idle else None


def _place_outside_run(mirror: Mirror, record: Record, log: Log, entry: Entry, *, closed: bool) -> None:
    """No turn is running, so the message trails the last one or comes just before the next."""
    if record.runs and not record.runs[-1].entries and entry.is_step and closed:
        record.runs[-1].entries = [entry]  # The closing of a step can trail its turn's end.
    elif not (record.ahead or log.stale):
        before = log.entries[-2] if len(log.entries) > 1 else None
        answers_it = before is not None and before.is_prompt and entry.is_step and not before.ends
        entry.opens = True if before is None or (_has_ended(record, before) and not answers_it) else None
    for ticket in record.tickets:
        ticket.early_error = None
    budget.release(mirror, record)
    mirror.wake(record, mirror.now + mirror.recheck_after)


def _has_ended(record: Record, entry: Entry) -> bool:
    return entry.ends is not None or any(entry in run.entries for run in record.runs)


def recognise(mirror: Mirror, record: Record, entry: Entry) -> None:
    """Tie a user message to the prompt of ours that it is."""
    for ticket in record.tickets:
        if ticket.prompt_id is None or (ticket.prompt and ticket.prompt.id in record.open_log().by_id):
            continue
        if mirror.traits.echoes_prompt_id or entry.prompt_id:
            ours = ticket.prompt_id in (entry.id, entry.prompt_id)
        else:
            taken = any(other.prompt is entry for other in record.tickets)
            ours = not taken and entry.born > ticket.born and entry.frozen().text.strip() == ticket.text
        if ours:
            ticket.prompt = entry
            ticket.run = next((run for run in record.runs if entry in run.entries), ticket.run)
            if ticket.run and ticket.run.start_by is not None:
                ticket.run.error = None  # It came before the prompt was stored, so it was another turn's.
            return


def _on_prompt(mirror: Mirror, record: Record, entry: Entry) -> None:
    run, log = record.live, record.open_log()
    if run is None or len(run.entries) < 2 or run.entries[-1] is not entry:
        return
    if run.saw_idle:
        run.entries, entry.opens = run.entries[:-1], True
        turns.end(mirror, record, EndReason.ERROR if run.error else EndReason.IDLE)
    elif not log.stale and opens_turn(log.entries, len(log.entries) - 1):
        run.entries, entry.opens = run.entries[:-1], True
        turns.close_run(mirror, record, EndReason.NEXT_TURN)
        turns.begin(mirror, record, [entry]).start_by = mirror.now + turns.START_WINDOW
        turns.raise_flag(mirror, record)
    else:
        return
    for ticket in record.tickets:
        if ticket.prompt is entry and ticket.accepted:
            turns.await_start(mirror, record, ticket)


def _on_step_closed(mirror: Mirror, record: Record, entry: Entry) -> None:
    if entry.has_open_parts and not entry.info.paused:
        mirror.repair(record)
        for ended in (each for each in record.runs if each.reason and entry in each.entries):
            ended.tail_after = mirror.tick
    else:
        entry.set_interrupted(False)
    run = record.live
    if run and run.last_step is entry:
        if run.doubted and entry.is_last_step and entry.outcome in (Outcome.FAILED, Outcome.ABORTED):
            turns.end(mirror, record, EndReason.ERROR)
        else:
            review_last_step(mirror, record, run, fetched=False)
    elif run is None and not record.runs and not record.ahead:
        budget.review(mirror, record)
    turns.announce(mirror, record)


def review_last_step(mirror: Mirror, record: Record, run: Run, *, fetched: bool) -> None:
    """A turn that the server never called busy is over when its last step is."""
    last = run.entries[-1] if run.entries else None
    if last is None or not (last.ends or has_stopped(last)):
        return
    if run.unreported and (last.ends or last.is_last_step) and (fetched or not run.in_execution):
        record.tick, record.ahead = mirror.next_tick(), mirror.traits.stream_can_lag
        turns.end(mirror, record, EndReason.LAST_STEP)
    elif run.start_by is not None:
        run.start_by = None
        mirror.check(record)


def on_part(mirror: Mirror, record: Record, fact: PartUpdated) -> None:
    log, part = record.log, fact.part
    entry = log.by_id.get(fact.message_id) if log else None
    if log is None or entry is None:
        if not (log and fact.message_id in log.removed):
            _missed(mirror, record)
        return
    known = entry.parts.get(part.id)
    if known is None:
        if isinstance(part, ToolPart) and not part.name:
            mirror.repair(record)
            return
        _on_new_part(mirror, record, log, entry, part)
    was_prompt = entry.is_prompt
    log.put(entry, part, mirror.tick, streamed=True)
    _changed(mirror, record, entry)
    if entry.is_prompt and not was_prompt:
        recognise(mirror, record, entry)
        _on_prompt(mirror, record, entry)
    if fact.live and record.status is Status.IDLE and not entry.info.done and known is None:
        status.on_output(mirror, record)


def _on_new_part(mirror: Mirror, record: Record, log: Log, entry: Entry, part: Part) -> None:
    record.tick = mirror.tick
    if entry is not log.last and entry.info.done and entry.is_step:
        log.revision += 1
    if entry.interrupted and entry is log.last and not getattr(part, "done", True):
        # It was taken for dead, but it goes on.
        entry.ends = None
        entry.set_interrupted(False)


def on_message_removed(mirror: Mirror, record: Record, fact: MessageRemoved) -> None:
    log = record.log
    if log is None:
        return
    log.removed.add(fact.message_id)
    entry = log.by_id.get(fact.message_id)
    if entry is None:
        if fact.and_later:
            mirror.repair(record)
        return
    gone = log.remove(entry, and_later=fact.and_later)
    for run in record.runs:
        run.entries = [each for each in run.entries if each.id in log.by_id]
    mirror.changes += [MessageChanged(record.id, each.id) for each in gone]


def on_part_removed(mirror: Mirror, record: Record, fact: PartRemoved) -> None:
    if record.log and (entry := record.log.by_id.get(fact.message_id)):
        record.log.drop_part(entry, fact.part_id)
        record.log.removed.add(f"{entry.id} {fact.part_id}")
        _changed(mirror, record, entry)


def _changed(mirror: Mirror, record: Record, entry: Entry) -> None:
    entry.tick, entry.heard = mirror.tick, True
    if mirror.with_details:
        mirror.changes.append(MessageChanged(record.id, entry.id))
    if record.requests:
        requests.drop_dead(mirror, record)


def _missed(mirror: Mirror, record: Record) -> None:
    """A frame speaks of something that we never saw begin."""
    if record.runs or record.in_use:
        mirror.repair(record)
    if record.live is None and record.scope is not None:
        mirror.fetches.ensure(FetchKind.STATUS, record.scope)
