"""Bounds the transcripts that are held for idle sessions."""

from turnsync.store.fetches import FetchKind
from turnsync.store.mirror import Mirror, Record

# Each loaded transcript costs a request on every reconnect, however small it is.
_MOST_TRANSCRIPTS = 256


def review(mirror: Mirror, record: Record) -> None:
    """Call when a session may have come to rest, or its transcript has changed while at rest."""
    if record.log and not (record.used or _is_active(record)):
        record.log = None
        # Its answer would bring back, unfinished, the turn that we are forgetting.
        mirror.fetches.cancel(FetchKind.TRANSCRIPT, record.id)
    if record.log is None or _is_active(record):
        release(mirror, record)
        return
    # One that is held already keeps its place in the order: being fetched again is not being used.
    size = record.log.size
    mirror.cached_size += size - mirror.cached.get(record.id, 0)
    mirror.cached[record.id] = size
    # The newest one stays, however large, since someone is about to read it.
    while len(mirror.cached) > 1 and (
        mirror.cached_size > mirror.budget or len(mirror.cached) > _MOST_TRANSCRIPTS
    ):
        oldest = mirror.records[next(iter(mirror.cached))]
        release(mirror, oldest)
        if not (_is_active(oldest) or mirror.fetches.has(FetchKind.TRANSCRIPT, oldest.id)):
            oldest.log, oldest.loaded, oldest.used = None, False, False


def touch(mirror: Mirror, record: Record) -> None:
    if record.id in mirror.cached:
        mirror.cached[record.id] = mirror.cached.pop(record.id)


def release(mirror: Mirror, record: Record) -> None:
    mirror.cached_size -= mirror.cached.pop(record.id, 0)


def _is_active(record: Record) -> bool:
    return bool(record.runs or record.requests or record.watched)
