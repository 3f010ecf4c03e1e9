"""What the store wants fetched: one request at a time for each thing, retried until it is answered."""

from collections.abc import Iterator
from enum import Enum, auto
from math import inf

from attrs import define

from turnsync.models import Session

_FIRST_RETRY = 0.1
_LONGEST_RETRY = 5.0


class FetchKind(Enum):
    """What to fetch. The key is "" for SESSIONS, a scope for STATUS and REQUESTS, else a session id."""

    SESSIONS = auto()
    STATUS = auto()
    REQUESTS = auto()
    SESSION = auto()
    TRANSCRIPT = auto()
    TODOS = auto()


@define(eq=False)
class Fetch:
    """One attempt. Hand it back to `Store.answer` or `Store.fail`."""

    kind: FetchKind
    key: str
    tick: int
    """The store's logical time when it asked. Whatever changed later outranks the answer."""
    asked_at: float
    whole: bool = False
    """All sessions, or the whole history, and not just the newest page."""
    reconcile: bool = False
    since: str | None = None
    """A tail reaches back to this message, or without one to the newest prompt."""
    working: tuple[Session, ...] = ()
    """For REQUESTS: the sessions of the scope that can have any."""
    in_use: tuple[str, ...] = ()
    """For SESSIONS: the sessions worth a stream of their own, most of all the first."""


@define
class _Job:
    wanted: bool = False
    whole: bool = False
    reconcile: bool = False
    flying: Fetch | None = None
    not_before: float = -inf
    failures: int = 0
    answered: int = 0


class FetchQueue:
    def __init__(self) -> None:
        self._jobs: dict[tuple[FetchKind, str], _Job] = {}
        self.changed = False

    def want(self, kind: FetchKind, key: str, *, whole: bool = False, reconcile: bool = False) -> None:
        """Ask for an answer newer than now. Any number of calls during a fetch cause one more."""
        job = self._jobs.setdefault((kind, key), _Job())
        job.wanted = self.changed = True
        job.whole |= whole
        job.reconcile |= reconcile

    def ensure(self, kind: FetchKind, key: str) -> None:
        """Like `want`, but a fetch that is already under way will do."""
        if not self.has(kind, key):
            self.want(kind, key)

    def has(self, kind: FetchKind, key: str) -> bool:
        return (kind, key) in self._jobs

    def hurry(self, kind: FetchKind, key: str) -> None:
        self._jobs[kind, key].not_before, self.changed = -inf, True

    def restart(self, hung_since: float) -> None:
        """The server is back: stop backing off, and give up on requests that the outage swallowed."""
        for job in self._jobs.values():
            if job.flying and job.flying.asked_at <= hung_since:
                _take_back(job, job.flying)
            job.not_before, job.failures = -inf, 0
        self.changed = True

    def cancel(self, kind: FetchKind, key: str) -> None:
        if self._jobs.pop((kind, key), None):
            self.changed = True

    def launch(self, tick: int, now: float) -> Iterator[Fetch]:
        self.changed = False
        for (kind, key), job in self._jobs.items():
            if job.wanted and job.flying is None and job.not_before <= now:
                job.flying = Fetch(kind, key, tick, now, job.whole, job.reconcile)
                job.wanted = job.whole = job.reconcile = False
                yield job.flying

    def finish(self, fetch: Fetch) -> bool:
        """False if the fetch was given up on, so that its answer must be ignored."""
        job = self._landed(fetch)
        if job:
            job.flying, job.failures, job.answered = None, 0, fetch.tick
            if not job.wanted:
                self.cancel(fetch.kind, fetch.key)
        return job is not None

    def fail(self, fetch: Fetch, now: float, retry_after: float) -> bool:
        job = self._landed(fetch)
        if job:
            _take_back(job, fetch)
            backoff = min(_FIRST_RETRY * 2 ** min(job.failures, 10), _LONGEST_RETRY)
            job.not_before = now + max(backoff, retry_after)
            job.failures += 1
        return job is not None

    def _landed(self, fetch: Fetch) -> _Job | None:
        self.changed = True
        job = self._jobs.get((fetch.kind, fetch.key))
        return job if job and job.flying is fetch else None

    def answered_after(self, kind: FetchKind, key: str, tick: int) -> bool:
        job = self._jobs.get((kind, key))
        return job is None or job.answered > tick

    def failures(self, kind: FetchKind, key: str) -> int:
        job = self._jobs.get((kind, key))
        return job.failures if job else 0

    def reconciling(self) -> Iterator[tuple[FetchKind, str]]:
        for name, job in self._jobs.items():
            if job.reconcile or (job.flying and job.flying.reconcile):
                yield name

    def next_launch(self) -> float:
        waiting = (job.not_before for job in self._jobs.values() if job.wanted and job.flying is None)
        return min(waiting, default=inf)


def _take_back(job: _Job, fetch: Fetch) -> None:
    job.flying, job.wanted = None, True
    job.whole |= fetch.whole
    job.reconcile |= fetch.reconcile
