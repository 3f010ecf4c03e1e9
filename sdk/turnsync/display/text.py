"""Wording and order that every display shares."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from turnsync.models import Session

# Control characters other than tab and newline, and the ones that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NEVER = datetime.min.replace(tzinfo=UTC)


def inert(text: str) -> str:
    """Text with its control characters spelt out, so that a terminal shows them and does not obey them."""
    return _CONTROLS.sub(lambda found: ascii(found.group())[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(inert(text).split())


def duration(seconds: float) -> str:
    minutes, second = divmod(max(0, int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}h {minute:02}m" if hours else f"{minute}m {second:02}s" if minute else f"{second}s"


def elapsed(session: Session, now: datetime | None = None) -> str:
    """How long the session's turn has run; empty when it is idle."""
    if session.started_at is None:
        return ""
    return duration(((now or datetime.now(UTC)) - session.started_at).total_seconds())


def waiting_for(session: Session) -> str:
    """What holds the session up; empty if nothing does."""
    if session.requests:
        more = len(session.requests) - 1
        return session.requests[0].title + (f" (+{more} more)" if more else "")
    return f"attempt {session.retry.attempt}: {session.retry.reason}" if session.retry else ""


def tree(sessions: Iterable[Session]) -> Iterator[tuple[int, Session]]:
    """Each session once with its depth: busy ones first, then the newest, subagents under their parents."""

    def rank(session: Session) -> tuple[bool, datetime]:
        busy = session.tree_working or bool(session.requests)
        # A busy session's activity changes all the time, and its row should stay where it is.
        return busy, (session.created_at if busy else session.last_activity_at) or _NEVER

    unlisted = {session.id: session for session in sorted(sessions, key=rank, reverse=True)}
    children = defaultdict(list)
    for session in unlisted.values():
        children[session.parent_id if session.parent_id in unlisted else None].append(session)
    # Sessions in a parent cycle have no root, so whatever is left over follows.
    for root in [*children[None], *unlisted.values()]:
        stack = [(0, root)] if root.id in unlisted else None
        while stack:
            depth, session = stack.pop()
            if unlisted.pop(session.id, None):
                yield depth, session
                if session.id in children:
                    stack += [(depth + 1, child) for child in reversed(children[session.id])]
