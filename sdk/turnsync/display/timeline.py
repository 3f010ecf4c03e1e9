"""Remembers when each session was working, waiting or retrying, and draws that."""

from collections import deque
from collections.abc import Collection
from datetime import datetime, timedelta

from attrs import define

from turnsync.display import markup
from turnsync.display.html_sessions import Column
from turnsync.display.text import duration
from turnsync.models import Session, State

_DRAWN = (State.WORKING, State.WAITING, State.RETRYING)
_SPANS_PER_SESSION = 200
_SHORTEST_AXIS = timedelta(seconds=1)
LEGEND = f'<div class="ts-legend">{markup.head(*map(markup.badge, _DRAWN))}</div>'


@define
class Span:
    state: State
    start: datetime
    end: datetime | None = None


class Timeline:
    """Keeps the `window` seconds up to the latest activity, so the picture stands still when all is idle."""

    def __init__(self, window: float) -> None:
        self._window = timedelta(seconds=window)
        self.spans: dict[str, deque[Span]] = {}

    @property
    def moving(self) -> bool:
        return any(spans[-1].end is None for spans in self.spans.values())

    def note(self, session: Session, now: datetime) -> None:
        spans = self.spans.get(session.id)
        if spans and spans[-1].end is None:
            if spans[-1].state is session.state:
                return
            spans[-1].end = now
        if session.state not in _DRAWN:
            return
        if spans is None:
            spans = self.spans[session.id] = deque(maxlen=_SPANS_PER_SESSION)
            # Of a turn that we join late, only its start is known.
            if session.started_at and session.started_at < now:
                if session.state is State.WORKING:
                    now = session.started_at
                else:
                    spans.append(Span(State.WORKING, session.started_at, now))
        spans.append(Span(session.state, now))

    def forget(self, session_id: str) -> None:
        self.spans.pop(session_id, None)

    def catch_up(self, sessions: Collection[Session], now: datetime) -> None:
        """Take all the sessions as they are now, at the start or after missing events."""
        for gone in self.spans.keys() - {each.id for each in sessions}:
            self.forget(gone)
        for each in sessions:
            self.note(each, now)

    def column(self, now: datetime) -> Column:
        """The picture as it is now. Spans that have left the window are dropped."""
        if not self.spans:
            return Column("Timeline", lambda session: _track(""), "timeline")
        end = max(spans[-1].end or now for spans in self.spans.values())
        horizon = end - self._window
        for session_id, spans in list(self.spans.items()):
            while spans and (spans[0].end or now) < horizon:
                spans.popleft()
            if not spans:
                self.forget(session_id)
        start = max(horizon, min(spans[0].start for spans in self.spans.values()))
        length = max(end - start, _SHORTEST_AXIS)

        def bar(span: Span) -> str:
            left, right = (max(span.start, start) - start) / length, ((span.end or now) - start) / length
            label = f"{span.state} for {duration(((span.end or now) - span.start).total_seconds())}"
            place = f"left:{left:.2%};width:{right - left:.2%}"
            return f'<div class="ts-span ts-{span.state}" style="{place}" title="{label}"></div>'

        ticks = "".join(markup.muted(f"{at.astimezone():%H:%M:%S}") for at in (start, start + length))
        return Column(
            f'<div class="ts-axis">{ticks}</div>',
            lambda session: _track("".join(map(bar, self.spans.get(session.id, ())))),
            "timeline",
        )


def _track(bars: str) -> str:
    return f'<div class="ts-track">{bars}</div>'
