"""Permissions and questions as state. One that died with its turn never comes back."""

from collections.abc import Callable

from turnsync.events import RequestAsked, RequestSettled
from turnsync.models import Request, ToolState
from turnsync.store.entry import Entry
from turnsync.store.facts import RequestClosed, RequestOpened, RequestsSnapshot
from turnsync.store.mirror import HeldRequest, Mirror, Record

_OVER = (ToolState.COMPLETED, ToolState.FAILED, ToolState.REJECTED, ToolState.INTERRUPTED)


def on_opened(mirror: Mirror, record: Record, fact: RequestOpened) -> None:
    _add(mirror, record, HeldRequest(fact.request, mirror.tick, streamed=True))
    record.tick = mirror.tick
    if record.requests and not record.live:
        mirror.check(record)


def on_closed(mirror: Mirror, record: Record, fact: RequestClosed) -> None:
    mirror.dead_requests.add(fact.request_id, mirror.tick)
    if fact.request_id in mirror.requests:
        if record.live and fact.rejected:
            record.live.rejected = True
        settle(mirror, record, lambda held: held.request.id == fact.request_id)


def on_snapshot(mirror: Mirror, snapshot: RequestsSnapshot, asked: int) -> None:
    listed = {request.id for request in snapshot.requests}
    for record in [each for each in mirror.active.values() if each.requests and each.scope == snapshot.scope]:
        settle(mirror, record, lambda held: held.tick < asked and held.request.id not in listed, dead=False)
    for request in snapshot.requests:
        owner = mirror.records.get(request.session_id)
        if owner and owner.live and owner.idle_tick < asked:
            if _was_given_up_too_soon(mirror, owner, request, asked):
                mirror.dead_requests.discard(request.id)
            _add(mirror, owner, HeldRequest(request, asked, streamed=False))


def _was_given_up_too_soon(mirror: Mirror, record: Record, request: Request, asked: int) -> bool:
    """A false idle ended its turn: the session still works, on the very step that asked."""
    step = record.log.last if record.log and not record.log.stale else None
    goes_on = (
        step is not None and step.id == request.message_id and step.ends is not None and not step.info.done
    )
    return goes_on and not mirror.dead_requests.after(request.id, asked)


def end_turn(mirror: Mirror, record: Record, entries: list[Entry], *, lost: bool, goes_on: bool) -> None:
    """The turn that wrote these messages is over, or `lost` from sight. Another follows if work `goes_on`."""
    own = {entry.id for entry in entries}
    settle(mirror, record, lambda held: held.request.message_id in own, dead=not lost)
    if not goes_on:
        settle(mirror, record, lambda held: held.streamed or not held.request.message_id, dead=not lost)
        # A listing can be ahead of the stream, so the rest may belong to the next turn.
        settle(mirror, record, lambda _: True, dead=False)


def drop_dead(mirror: Mirror, record: Record) -> None:
    """Settle the requests whose tool calls are over."""
    settle(mirror, record, lambda held: _call_is_over(record, held.request))


def settle(
    mirror: Mirror, record: Record, chosen: Callable[[HeldRequest], bool], *, dead: bool = True
) -> None:
    gone = [held.request for held in record.requests if chosen(held)]
    for request in gone:
        del mirror.requests[request.id]
        if dead:
            mirror.dead_requests.add(request.id, mirror.tick)
        mirror.changes.append(RequestSettled(record.id, request))
    if gone:
        record.requests = tuple(held for held in record.requests if held.request.id in mirror.requests)
        mirror.changed(record)


def _add(mirror: Mirror, record: Record, held: HeldRequest) -> None:
    request = held.request
    if request.id in mirror.requests or request.id in mirror.dead_requests or _call_is_over(record, request):
        return
    mirror.requests[request.id], mirror.tree_changed = request, True
    record.requests += (held,)
    if record.live:
        record.live.eventful = True
    mirror.changes.append(RequestAsked(record.id, request))
    mirror.changed(record)


def _call_is_over(record: Record, request: Request) -> bool:
    entry = record.log.by_id.get(request.message_id or "") if record.log else None
    calls = [tool for tool in entry.tools() if tool.call_id == request.call_id] if entry else []
    return bool(calls) and all(call.state in _OVER for call in calls)
