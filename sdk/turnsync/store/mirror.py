"""The state that all rules share, and the one place where it becomes the values that users read."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from datetime import UTC, datetime
from math import inf

from attrs import define

from turnsync.events import Event, SessionChanged
from turnsync.models import NO_TOKENS, Request, Retry, Session, State, Status, Todo
from turnsync.store.facts import Scope, SessionInfo, Traits
from turnsync.store.fetches import FetchKind, FetchQueue
from turnsync.store.legs import Seen
from turnsync.store.log import Log
from turnsync.store.runs import Run, Ticket
from turnsync.store.tombstones import Tombstones

_REMEMBERED = 4096


@define
class HeldRequest:
    request: Request
    tick: int
    streamed: bool


@define(eq=False)
class Record:
    """One session. Its collections are immutable and replaced, which keeps idle sessions small."""

    id: str
    info: SessionInfo
    info_tick: int = 0
    scope: str | None = None

    status: Status = Status.IDLE
    retry: Retry | None = None
    turn_active: bool = False
    confirmed: bool = False
    seq: int | None = None
    tick: int = 0
    """When its status last changed or was last spoken of. Older snapshots are skipped."""
    idle_tick: int = 0
    live: Run | None = None
    runs: tuple[Run, ...] = ()
    """The runs whose ends are not announced yet, oldest first."""
    tickets: tuple[Ticket, ...] = ()

    stream_says_working: bool = False
    ahead: bool = False
    """A snapshot told us more than the stream has, so the stream's next words may be about the past."""
    catch_up_by: float | None = None
    heard_at: float = -inf
    confirmed_at: float = -inf
    checked_at: float = -inf
    last_check_at: float | None = None
    hold_until: float = -inf
    timer_at: float = inf

    log: Log | None = None
    loaded: bool = False
    used: bool = False
    has_watchers: bool = False
    settled_at: datetime | None = None
    """The server's time of the newest message whose turn is over."""
    requests: tuple[HeldRequest, ...] = ()
    todos: tuple[Todo, ...] = ()
    todos_tick: int = 0
    seen: Seen | None = None
    """Only on servers whose turns pause."""

    counted_in: tuple[str, ...] = ()
    view: Session | None = None
    view_heard_at: float = -inf

    @property
    def working(self) -> bool:
        return self.turn_active or self.status is not Status.IDLE

    @property
    def watched(self) -> bool:
        return self.has_watchers or bool(self.tickets)

    @property
    def in_use(self) -> bool:
        return self.loaded or self.watched

    def awaits_prompt(self, run: Run) -> bool:
        """The run is taken for the answer to a prompt of ours that has not shown up yet."""
        return any(ticket.run is run and ticket.text and not ticket.prompt for ticket in self.tickets)

    def open_log(self) -> Log:
        if self.log is None:
            self.log = Log()
        return self.log


class Mirror:
    def __init__(
        self, traits: Traits, directory: str | None, recheck_after: float, turn_timeout: float, budget: int
    ) -> None:
        self.traits = traits
        self.directory = directory
        self.recheck_after = recheck_after
        self.turn_timeout = turn_timeout
        self.budget = budget

        self.now = 0.0
        self.epoch = 0.0
        self.tick = 1
        self.streaming = True
        self.stream_is_late = False
        self.with_details = True
        self.tree_changed = False
        """A request was asked, or a session found its parent."""

        self.records: dict[str, Record] = {}
        self.active: dict[str, Record] = {}
        """Sessions that work or wait."""
        self.unconfirmed: dict[str, dict[str, Record]] = {}
        """Sessions of unknown status, by scope."""
        self.requests: dict[str, Request] = {}
        self.watchers: dict[str, int] = {}
        self.cached: dict[str, int] = {}
        """The sizes of idle sessions' transcripts, least recently used first."""
        self.cached_size = 0
        self.deleted = Tombstones(_REMEMBERED)
        self.evicted = Tombstones(_REMEMBERED)
        self.dead_requests = Tombstones(_REMEMBERED)

        self.fetches = FetchQueue()
        self.timers: list[tuple[float, str]] = []
        self.changes: list[Event] = []
        self.touched: set[str] = set()
        self._dirty: dict[str, Record] = {}
        self._active_below: dict[str, dict[str, Record]] = {}

    def next_tick(self) -> int:
        self.tick += 1
        return self.tick

    def wall(self, at: float) -> datetime:
        return datetime.fromtimestamp(at + self.epoch, UTC)

    def scope_of(self, info: SessionInfo) -> str | None:
        if self.traits.scope is Scope.DIRECTORY:
            return info.directory
        return info.session_id if self.traits.scope is Scope.SESSION else ""

    def check(self, record: Record) -> None:
        """Ask the server at once. A session of unknown scope is checked when its details arrive."""
        if record.scope is not None:
            self.fetches.want(FetchKind.STATUS, record.scope)

    def repair(self, record: Record, *, reconcile: bool = False) -> None:
        """The transcript is missing something: fetch its tail."""
        record.open_log().mark_stale(self.next_tick())
        self.fetches.want(FetchKind.TRANSCRIPT, record.id, reconcile=reconcile)

    def set_confirmed(self, record: Record, confirmed: bool) -> None:
        if record.confirmed != confirmed:
            record.confirmed = confirmed
            self.changed(record)
        if record.scope is None:
            return
        if not confirmed:
            self.unconfirmed.setdefault(record.scope, {})[record.id] = record
        elif (peers := self.unconfirmed.get(record.scope)) and peers.pop(record.id, None) and not peers:
            del self.unconfirmed[record.scope]

    def wake(self, record: Record, at: float) -> None:
        if at < record.timer_at:
            record.timer_at = at
            heapq.heappush(self.timers, (at, record.id))
            self.fetches.changed = True

    def expired(self) -> Iterator[Record]:
        while self.timers and self.timers[0][0] <= self.now:
            at, session_id = heapq.heappop(self.timers)
            record = self.records.get(session_id)
            if record and record.timer_at == at:
                record.timer_at = inf
                yield record

    def lineage(self, session_id: str) -> list[str]:
        """The session and its ancestors, nearest first. A parent cycle is walked once."""
        line: dict[str, None] = {}
        step: str | None = session_id
        while step is not None and step not in line:
            line[step] = None
            record = self.records.get(step)
            step = record.info.parent_id if record else None
        return list(line)

    def changed(self, record: Record) -> None:
        """Call after any change that a `Session` shows. It updates the ancestors too."""
        self._invalidate(record.id)
        active = (record.working or bool(record.requests)) and record.id in self.records
        if active:
            self.active[record.id] = record
        else:
            self.active.pop(record.id, None)
        for ancestor in record.counted_in:
            below = self._active_below[ancestor]
            del below[record.id]
            if not below:
                del self._active_below[ancestor]
            self._invalidate(ancestor)
        record.counted_in = tuple(self.lineage(record.id)[1:]) if active else ()
        for ancestor in record.counted_in:
            self._active_below.setdefault(ancestor, {})[record.id] = record
            self._invalidate(ancestor)

    def moved(self, record: Record) -> None:
        """Its parent changed, and with it the ancestors of everything below it."""
        self.tree_changed = True
        for each in [record, *self._active_below.get(record.id, {}).values()]:
            self.changed(each)

    def _invalidate(self, session_id: str) -> None:
        self.touched.add(session_id)
        if record := self.records.get(session_id):
            self._dirty[session_id] = record
            record.view = None

    def drain(self) -> list[Event]:
        changes, self.changes = self.changes, []
        if self._dirty:
            if self.with_details:
                shown = (record for record in self._dirty.values() if self.records.get(record.id) is record)
                changes += [SessionChanged(record.id, self.view(record)) for record in shown]
            self._dirty.clear()
        return changes

    def view(self, record: Record) -> Session:
        if record.view is not None and record.view_heard_at == record.heard_at:
            return record.view
        tree = [record, *self._active_below.get(record.id, {}).values()]
        requests = tuple(held.request for each in tree for held in each.requests)
        tree_working = any(each.working for each in tree)
        if requests:
            state = State.WAITING
        elif record.status is Status.RETRY:
            state = State.RETRYING
        elif tree_working:
            state = State.WORKING
        else:
            state = State.IDLE if record.confirmed else State.UNKNOWN
        info = record.info
        heard = self.wall(record.heard_at) if record.heard_at > -inf else None
        record.view_heard_at = record.heard_at
        record.view = Session(
            record.id,
            info.title or "",
            info.directory,
            info.parent_id,
            state,
            record.status,
            record.turn_active,
            record.working,
            tree_working,
            record.retry,
            record.live.started_at if record.live else None,
            max(filter(None, (heard, info.updated_at)), default=None),
            info.created_at,
            requests,
            info.background_pending or 0,
            record.todos,
            info.tokens or NO_TOKENS,
            info.cost or 0.0,
        )
        return record.view
