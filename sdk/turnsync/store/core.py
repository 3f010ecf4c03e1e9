"""The store's front door."""

from collections.abc import Callable, Iterable
from math import inf
from typing import Any

from turnsync.events import Event, Skipped, Unrecognised
from turnsync.models import EndReason, Outcome, Request, Session, Transcript, TurnResult
from turnsync.store import budget, facts, history, messages, requests, sessions, status, turns
from turnsync.store.facts import Delta, Ending, Fact, Snapshot, Traits
from turnsync.store.fetches import Fetch, FetchKind
from turnsync.store.mirror import Mirror, Record
from turnsync.store.prompts import Prompts
from turnsync.store.reconcile import Reconciler
from turnsync.store.runs import ending_of, result_of, whole_turns

TRANSCRIPT_BUDGET = 32 * 2**20

_SESSION_RULES: dict[type, Callable[[Mirror, Record, Any], None]] = {
    facts.RunStarted: status.on_started,
    facts.RunEnded: status.on_ended,
    facts.StatusReported: status.on_status,
    facts.ErrorReported: status.on_error,
    facts.MessageUpdated: messages.on_message,
    facts.MessageRemoved: messages.on_message_removed,
    facts.PartUpdated: messages.on_part,
    facts.PartRemoved: messages.on_part_removed,
    facts.Delta: messages.on_delta,
    facts.RequestOpened: requests.on_opened,
    facts.RequestClosed: requests.on_closed,
    facts.TodosUpdated: sessions.on_todos,
}


class Store:
    """The mirror's rules, with no I/O, clock or lock of its own.

    Give it the stream's facts with `apply`. Run the fetches that `due` returns, and hand each to `answer`
    or `fail`. Call `due` again after any of these and at `next_due`. `drain` returns what changed.
    Every `now` is in seconds on one clock that never goes back; `epoch` turns it into Unix time.
    """

    def __init__(
        self,
        traits: Traits | None = None,
        *,
        directory: str | None = None,
        recheck_after: float = 2.0,
        turn_timeout: float = 300.0,
        transcript_budget: int = TRANSCRIPT_BUDGET,
        epoch: float = 0.0,
    ) -> None:
        self.mirror = Mirror(traits or Traits(), directory, recheck_after, turn_timeout, transcript_budget)
        self.mirror.epoch = epoch
        self.prompts = Prompts(self.mirror)
        self._reconciler = Reconciler(self.mirror)

    def apply(self, news: Iterable[Fact], now: float) -> None:
        """Take facts from the stream, in order."""
        mirror = self.mirror
        mirror.now = now
        records, touched = mirror.records, mirror.touched
        fact: Any
        for fact in news:
            mirror.tick += 1
            kind = type(fact)
            rule = messages.on_delta if kind is Delta else _SESSION_RULES.get(kind)
            if rule is None:
                self._apply_general(fact)
            elif record := records.get(fact.session_id) or sessions.discover(mirror, fact.session_id):
                record.heard_at = now
                touched.add(record.id)
                rule(mirror, record, fact)

    def _apply_general(self, fact: Fact) -> None:
        mirror = self.mirror
        match fact:
            case facts.SessionInfo():
                record = sessions.on_info(mirror, fact, mirror.tick)
                if record and not record.confirmed and record.scope is not None:
                    mirror.fetches.ensure(FetchKind.STATUS, record.scope)
            case facts.SessionDeleted():
                sessions.on_deleted(mirror, fact.session_id)
            case facts.Greeted():
                self._reconciler.on_greeted(fact.resumed)
            case facts.Gap():
                mirror.changes.append(Skipped(fact.reason))
                self._reconciler.start(frames_lost=True)
            case facts.Outdated(session_id=None):
                mirror.fetches.want(FetchKind.SESSIONS, "")
            case facts.Outdated(session_id=str(session_id)):
                if record := mirror.records.get(session_id) or sessions.discover(mirror, session_id):
                    record.heard_at = mirror.now
                    mirror.check(record)
                    if record.runs or record.in_use:
                        mirror.fetches.want(FetchKind.TRANSCRIPT, session_id)
            case facts.ScopeDisposed():
                for record in [each for each in mirror.active.values() if fact.scope in (None, each.scope)]:
                    record.tick, record.stream_says_working = mirror.tick, False
                    known = record.live and record.live.error
                    turns.end(mirror, record, EndReason.EVICTED, known or Ending(Outcome.INTERRUPTED))
            case facts.UnknownFrame() if mirror.with_details:
                mirror.changes.append(Unrecognised(fact.type, fact.data))

    def stream_lost(self, now: float) -> None:
        """The stream is down. The store asks for polls until it is `Greeted` again."""
        self.mirror.now = now
        self._reconciler.on_stream_lost()

    def resync(self) -> None:
        """Reconcile although no frame is known to be lost."""
        self._reconciler.start(frames_lost=False)

    def due(self, now: float) -> list[Fetch]:
        """Let time pass, and return the fetches to start now."""
        mirror = self.mirror
        mirror.now = now
        if now >= self._reconciler.poll_at:
            self._reconciler.poll()
        for record in mirror.expired():
            status.on_timer(mirror, record)
            if not record.runs and record.id not in mirror.cached:
                budget.review(mirror, record)
        self._reconciler.conclude()  # What it last waited for may have been cancelled.
        fetches = list(mirror.fetches.launch(mirror.next_tick(), now))
        for fetch in fetches:
            if fetch.kind is FetchKind.TRANSCRIPT and not fetch.whole:
                record = mirror.records[fetch.key]
                fetch.since = history.tail_start(record)
                fetch.whole = record.loaded and fetch.since is None
            elif fetch.kind is FetchKind.SESSIONS:
                ranked = dict.fromkeys([*mirror.watchers, *mirror.active, *reversed(mirror.cached)])
                fetch.in_use = tuple(each for each in ranked if each in mirror.records)
            elif fetch.kind is FetchKind.REQUESTS:
                fetch.working = tuple(mirror.view(each) for each in self._active_in(fetch.key))
        return fetches

    @property
    def next_due(self) -> float:
        """When to call `due` again if nothing else happens. It may be infinite."""
        timers = self.mirror.timers
        return min(
            timers[0][0] if timers else inf, self.mirror.fetches.next_launch(), self._reconciler.poll_at
        )

    def answer(self, fetch: Fetch, snapshots: Iterable[Snapshot], now: float) -> None:
        """Take a fetch's answer. Whatever changed since the fetch was handed out stays as it is."""
        self.mirror.now = now
        self.mirror.next_tick()
        if self.mirror.fetches.finish(fetch):
            for snapshot in snapshots:
                self._reconciler.apply(fetch, snapshot)
            self._reconciler.conclude()

    def fail(self, fetch: Fetch, now: float, retry_after: float = 0.0) -> None:
        """A fetch brought no answer. It will be due again."""
        mirror = self.mirror
        mirror.now = now
        if not mirror.fetches.fail(fetch, now, retry_after):
            return
        if fetch.kind is FetchKind.STATUS:
            for record in self._active_in(fetch.key):
                status.check_failed(mirror, record, fetch)
        elif fetch.kind is FetchKind.TRANSCRIPT:
            turns.announce(mirror, mirror.records[fetch.key])

    def _active_in(self, scope: str) -> list[Record]:
        return [record for record in self.mirror.active.values() if record.scope == scope]

    def drain(self) -> list[Event]:
        """The changes since the last call, in order."""
        self.mirror.touched.clear()
        return self.mirror.drain()

    @property
    def resyncs(self) -> int:
        """How many reconciles have completed."""
        return self._reconciler.resyncs

    @property
    def stream_is_late(self) -> bool:
        """A check contradicted the stream and it did not catch up. Drop it and connect again."""
        return self.mirror.stream_is_late

    def session(self, session_id: str) -> Session | None:
        record = self.mirror.records.get(session_id)
        return self.mirror.view(record) if record else None

    def sessions(self, directory: str | None = None) -> list[Session]:
        records = self.mirror.records.values()
        return [self.mirror.view(each) for each in records if directory in (None, each.info.directory)]

    def request(self, request_id: str) -> Request | None:
        """The request, if it can still be answered."""
        request = self.mirror.requests.get(request_id)
        run = request and self.mirror.records[request.session_id].live
        return None if run and run.stopping else request

    def messages(self, session_id: str) -> Transcript | None:
        """The whole transcript, or None if it is not loaded."""
        record = self.mirror.records.get(session_id)
        if record is None or record.log is None or not record.loaded:
            return None
        budget.touch(self.mirror, record)
        return Transcript([entry.view or entry.frozen() for entry in record.log.entries])

    def turns(self, session_id: str) -> list[TurnResult]:
        """The finished turns among the messages that are held."""
        record = self.mirror.records[session_id]
        running = {entry for run in record.runs for entry in run.entries}
        return [
            result_of(session_id, turn, ending_of(turn), None, None)
            for turn in whole_turns(record.log.entries if record.log else [])
            if running.isdisjoint(turn) and any(entry.is_prompt or entry.is_step for entry in turn)
        ]

    def load(self, session_id: str) -> None:
        """Ask for the session's whole history, and keep it live from then on."""
        record = self.mirror.records[session_id]
        record.used = True
        record.open_log()
        self.mirror.fetches.want(FetchKind.TRANSCRIPT, session_id, whole=True)
        if self.mirror.traits.has_todos:
            self.mirror.fetches.want(FetchKind.TODOS, session_id)

    def watch(self, session_id: str, watched: bool = True) -> None:
        """Count one watcher more or less. A watched session stays confirmed and keeps its transcript."""
        watchers = self.mirror.watchers
        watchers[session_id] = count = watchers.get(session_id, 0) + (1 if watched else -1)
        if count <= 0:
            del watchers[session_id]
        if record := self.mirror.records.get(session_id):
            record.has_watchers = count > 0
            if watched and not record.confirmed:
                self.mirror.check(record)
            budget.review(self.mirror, record)

    def evict(self, session_id: str, now: float) -> None:
        """Forget a session until the server speaks of it again."""
        self.mirror.now = now
        if record := self.mirror.records.get(session_id):
            sessions.remove(self.mirror, record, EndReason.EVICTED)

    def disconnect(self, why: str, now: float) -> None:
        """No more news will come: open turns are lost."""
        self.mirror.now = now
        for record in self.mirror.records.values():
            if record.runs or record.tickets or record.requests:
                sessions.give_up(self.mirror, record, EndReason.DISCONNECTED, Ending(Outcome.LOST, why))
                self.mirror.set_confirmed(record, False)
