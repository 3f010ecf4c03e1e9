"""What to fetch after a connect, a gap or a poll, and how the answers are applied."""

from datetime import timedelta
from math import inf

from turnsync.events import Resynced
from turnsync.store import budget, history, messages, pauses, requests, sessions, status
from turnsync.store.facts import (
    MessageRemoved,
    RequestsSnapshot,
    Scope,
    SessionDeleted,
    SessionInfo,
    SessionsSnapshot,
    Snapshot,
    StatusSnapshot,
    TodosUpdated,
    TranscriptSnapshot,
)
from turnsync.store.fetches import Fetch, FetchKind
from turnsync.store.legs import Ledger, Listing
from turnsync.store.mirror import Mirror, Record

_RECENT = timedelta(hours=24)
_POLL_EVERY = 1.0
_POLLS_PER_WHOLE_LIST = 10
_PRESUMED_HUNG_AFTER = 2.0


class Reconciler:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._under_way = False
        self._asked: set[str] = set()
        self._free_scopes: set[str] = set()
        self._polls = 0
        self.poll_at = inf
        self.resyncs = 0

    def on_stream_lost(self) -> None:
        if self._mirror.streaming:
            self._mirror.streaming = False
            self.poll_at = self._mirror.now + _POLL_EVERY
            self._mirror.fetches.changed = True

    def on_greeted(self, resumed: bool) -> None:
        mirror = self._mirror
        mirror.streaming, mirror.stream_is_late = True, False
        mirror.fetches.restart(mirror.now - _PRESUMED_HUNG_AFTER)
        self.poll_at = mirror.now + (mirror.traits.poll_every or inf)
        for record in mirror.records.values():
            record.catch_up_by = None
            if not resumed:
                # `ahead` stays: a proxy may have held this stream back since before the last poll.
                record.seq = None
        self.start(frames_lost=not resumed)

    def start(self, *, frames_lost: bool) -> None:
        mirror = self._mirror
        self._under_way = True
        mirror.fetches.want(FetchKind.SESSIONS, "", whole=True, reconcile=True)
        self._asked = set()
        for record in mirror.records.values():
            if record.live and frames_lost and mirror.traits.retries_stalls:
                record.live.eventful = True
            if record.log and frames_lost:
                record.log.mark_stale(mirror.next_tick(), holes=True)
            if record.runs or record.in_use:
                self.refresh(record, reconcile=True)
                self._ask(record.scope, reconcile=True)
            elif frames_lost:
                budget.review(mirror, record)

    def refresh(self, record: Record, *, reconcile: bool = False) -> None:
        fetches = self._mirror.fetches
        if record.log:
            fetches.want(FetchKind.TRANSCRIPT, record.id, reconcile=reconcile)
        if self._mirror.traits.has_todos:
            fetches.want(FetchKind.TODOS, record.id, reconcile=reconcile)

    def poll(self) -> None:
        mirror = self._mirror
        self.poll_at = mirror.now + ((mirror.streaming and mirror.traits.poll_every) or _POLL_EVERY)
        if not mirror.fetches.has(FetchKind.SESSIONS, ""):
            self._polls += 1
            mirror.fetches.want(FetchKind.SESSIONS, "", whole=self._polls % _POLLS_PER_WHOLE_LIST == 0)

    def _ask(self, scope: str | None, *, reconcile: bool) -> None:
        if scope is not None and not (reconcile and scope in self._asked):
            self._mirror.fetches.want(FetchKind.STATUS, scope, reconcile=reconcile)
            if reconcile:
                self._asked.add(scope)

    def apply(self, fetch: Fetch, snapshot: Snapshot) -> None:
        mirror = self._mirror
        match snapshot:
            case SessionsSnapshot():
                self._on_sessions(fetch, snapshot)
            case StatusSnapshot():
                self._on_status(fetch, snapshot)
            case Ledger() | Listing():
                for each in pauses.snapshots(mirror, snapshot, fetch):
                    self.apply(fetch, each)
            case RequestsSnapshot():
                requests.on_snapshot(mirror, snapshot, fetch.tick)
            case SessionInfo():
                record = sessions.on_info(mirror, snapshot, fetch.tick)
                if record and not record.confirmed and record.scope is not None:
                    mirror.fetches.want(FetchKind.STATUS, record.scope, reconcile=fetch.reconcile)
            case SessionDeleted():
                sessions.on_deleted(mirror, snapshot.session_id)
            case TranscriptSnapshot() if record := mirror.records.get(snapshot.session_id):
                history.on_snapshot(mirror, record, snapshot, fetch)
            case MessageRemoved() if record := mirror.records.get(snapshot.session_id):
                messages.on_message_removed(mirror, record, snapshot)
            case TodosUpdated() if record := mirror.records.get(snapshot.session_id):
                sessions.on_todos(mirror, record, snapshot, fetch.tick)

    def conclude(self) -> None:
        if self._under_way and not any(self._mirror.fetches.reconciling()):
            self._under_way = False
            self.resyncs += 1
            self._mirror.changes.append(Resynced(self.resyncs))

    def _on_sessions(self, fetch: Fetch, snapshot: SessionsSnapshot) -> None:
        mirror = self._mirror
        self._free_scopes.update(snapshot.free_scopes)
        by_poll = not fetch.reconcile
        moved_on: list[Record] = []
        for info in snapshot.sessions:
            known = mirror.records.get(info.session_id)
            before = known and known.info.updated_at
            record = sessions.on_info(mirror, info, fetch.tick)
            if record and (known is None or record.info.updated_at != before):
                moved_on.append(record)
                if known is None:
                    self._asked.discard(record.scope or "")
        if snapshot.whole:
            # A list that shifts between pages can skip a session, so absence is only a suspicion.
            for record in mirror.records.values():
                if record.info_tick < fetch.tick:
                    mirror.fetches.want(FetchKind.SESSION, record.id, reconcile=fetch.reconcile)

        if by_poll and mirror.streaming and mirror.traits.scope is Scope.SESSION:
            scopes = {record.id for record in moved_on[: mirror.traits.max_scopes]}
            scopes.update(record.id for record in mirror.records.values() if _needs_asking(record))
        else:
            scopes = self._scopes_worth_asking()
        for scope in scopes:
            self._ask(scope, reconcile=fetch.reconcile)
        if by_poll:
            for record in moved_on if mirror.streaming else [*moved_on, *mirror.active.values()]:
                if record.in_use:
                    self.refresh(record)
        else:
            for record in mirror.records.values():
                if record.scope not in scopes and record.confirmed and record.info_tick <= fetch.tick:
                    mirror.set_confirmed(record, record.tick > fetch.tick)

    def _scopes_worth_asking(self) -> set[str]:
        """Asking about a scope can make the server load it, so old and unused ones stay unknown."""
        mirror = self._mirror
        if mirror.traits.scope is Scope.SERVER:
            return {""}
        since = mirror.wall(mirror.now) - _RECENT
        scopes = set()
        recent = []
        for record in mirror.records.values():
            if record.scope is None:
                continue
            used = record.runs or record.in_use or record.info.background_pending
            if used or record.scope in self._free_scopes or record.scope == mirror.directory:
                scopes.add(record.scope)
            elif (updated := record.info.updated_at or since) >= since:
                recent.append((updated, record.scope))
        newest_first = dict.fromkeys(scope for _, scope in sorted(recent, reverse=True))
        return scopes.union(list(newest_first)[: mirror.traits.max_scopes])

    def _on_status(self, fetch: Fetch, snapshot: StatusSnapshot) -> None:
        mirror, scope = self._mirror, snapshot.scope
        concerned = {each.id: each for each in mirror.active.values() if each.scope == scope}
        concerned |= mirror.unconfirmed.get(scope, {})
        for session_id in (*snapshot.running, *snapshot.unconfirmed, *mirror.cached):
            record = mirror.records.get(session_id)
            if record and (record.scope == scope or session_id in snapshot.running):
                concerned[session_id] = record
            elif not record and session_id not in mirror.deleted and session_id not in mirror.evicted:
                # A deleted session can stay in the status map, so it shows only once it is known to exist.
                mirror.fetches.want(FetchKind.SESSION, session_id, reconcile=fetch.reconcile)
        for record in concerned.values():
            if record.id not in snapshot.unconfirmed:
                status.on_snapshot(mirror, record, snapshot.running.get(record.id), fetch)
            elif record.live:
                status.check_failed(mirror, record, fetch)
        if any(record.live for record in concerned.values()):
            mirror.fetches.want(FetchKind.REQUESTS, scope, reconcile=fetch.reconcile)


def _needs_asking(record: Record) -> bool:
    """No frame tells when background work is over, or when an unconfirmed session can be confirmed."""
    return bool(record.info.background_pending) or (record.watched and not record.confirmed)
