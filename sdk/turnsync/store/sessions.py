"""Which sessions exist."""

from attrs import evolve

from turnsync.events import SessionRemoved, TodosChanged
from turnsync.models import EndReason, Outcome
from turnsync.store import budget, turns
from turnsync.store.facts import Ending, SessionInfo, TodosUpdated
from turnsync.store.fetches import FetchKind
from turnsync.store.mirror import Mirror, Record
from turnsync.store.runs import result_of

_SHOWN = ("title", "directory", "parent_id", "created_at", "tokens", "cost", "background_pending", "shared")


def discover(mirror: Mirror, session_id: str) -> Record | None:
    """A frame names a session that we do not know."""
    if session_id in mirror.deleted:
        return None
    mirror.fetches.ensure(FetchKind.SESSION, session_id)
    # It may belong to another directory, which only its details can tell.
    return None if mirror.directory else _create(mirror, SessionInfo(session_id))


def _create(mirror: Mirror, info: SessionInfo) -> Record:
    record = mirror.records[info.session_id] = Record(info.session_id, info, scope=mirror.scope_of(info))
    record.has_watchers = record.id in mirror.watchers
    mirror.evicted.discard(record.id)
    mirror.set_confirmed(record, False)
    mirror.moved(record)
    return record


def on_info(mirror: Mirror, info: SessionInfo, tick: int) -> Record | None:
    session_id = info.session_id
    if info.fresh and tick == mirror.tick:
        mirror.deleted.discard(session_id)
    if session_id in mirror.deleted or mirror.evicted.after(session_id, tick):
        return None
    record = mirror.records.get(session_id)
    if mirror.directory and info.directory not in (None, mirror.directory) and not _is_child(mirror, info):
        if record:
            remove(mirror, record, EndReason.EVICTED)
        mirror.deleted.add(session_id)
        return None
    if record is None:
        if info.directory is None and info.created_at is None and info.title is None and not info.fresh:
            record = discover(mirror, session_id)
        else:
            record = _create(mirror, info)
            record.info_tick = tick
        if record and info.fresh:
            mirror.set_confirmed(record, True)
    if record and record.info is not info:
        _update(mirror, record, info, tick)
    return record


def _is_child(mirror: Mirror, info: SessionInfo) -> bool:
    return info.parent_id in mirror.records


def _update(mirror: Mirror, record: Record, info: SessionInfo, tick: int) -> None:
    old = record.info
    late = tick < record.info_tick or (
        info.updated_at and old.updated_at and info.updated_at < old.updated_at
    )
    said = {
        name: value
        for name in (*_SHOWN, "updated_at")
        if (value := getattr(info, name)) not in (None, getattr(old, name))
        and not (late and getattr(old, name) is not None)
    }
    record.info_tick = max(record.info_tick, tick)
    if not said:
        return
    record.info, record.view = evolve(old, **said), None
    if (scope := mirror.scope_of(record.info)) != record.scope:
        confirmed = record.confirmed
        mirror.set_confirmed(record, True)
        record.scope = scope
        mirror.set_confirmed(record, confirmed)
        mirror.check(record)
    if "parent_id" in said:
        mirror.moved(record)
    elif said.keys() != {"updated_at"}:
        mirror.changed(record)


def on_todos(mirror: Mirror, record: Record, fact: TodosUpdated, tick: int | None = None) -> None:
    tick = tick or mirror.tick
    if tick >= record.todos_tick:
        record.todos_tick = tick
        if fact.todos != record.todos:
            record.todos = fact.todos
            mirror.changes.append(TodosChanged(record.id, fact.todos))
            mirror.changed(record)


def on_deleted(mirror: Mirror, session_id: str) -> None:
    mirror.deleted.add(session_id)
    if record := mirror.records.get(session_id):
        remove(mirror, record, EndReason.DELETED)


def remove(mirror: Mirror, record: Record, reason: EndReason) -> None:
    ending = Ending(Outcome.ABORTED)
    if reason is EndReason.EVICTED:
        ending = Ending(Outcome.LOST, "The session was evicted from the mirror.")
        mirror.evicted.add(record.id, mirror.next_tick())
    give_up(mirror, record, reason, ending)
    mirror.set_confirmed(record, True)
    budget.release(mirror, record)
    del mirror.records[record.id]
    mirror.moved(record)
    for kind in (FetchKind.SESSION, FetchKind.TRANSCRIPT, FetchKind.TODOS):
        mirror.fetches.cancel(kind, record.id)
    mirror.changes.append(SessionRemoved(record.id))


def give_up(mirror: Mirror, record: Record, reason: EndReason, ending: Ending) -> None:
    """End the session's turns, including prompts that are still on their way."""
    turns.abandon(mirror, record, reason, ending)
    for ticket in record.tickets:
        ticket.result = result_of(record.id, [], ending, None, None)
    record.tickets = ()
