"""Sessions as lines of text. rich's own Table takes seconds over thousands of rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from attrs import evolve
from rich.cells import cell_len, set_cell_size
from rich.text import Text

from turnsync import Session, State
from turnsync.display.text import duration, elapsed, one_line, waiting_for

Row = tuple[int, Session]
STYLES = {
    State.WAITING: "bold yellow",
    State.RETRYING: "magenta",
    State.WORKING: "green",
    State.IDLE: "dim",
    State.UNKNOWN: "dim",
}
_AT_REST = (State.IDLE, State.UNKNOWN)
_URGENCY = {State.WAITING: 0, State.RETRYING: 1, State.WORKING: 1}
_GAP = "  "
_DEEPEST_INDENT = 6
_LEAST_TITLE = 24


def is_busy(session: Session) -> bool:
    return session.state not in _AT_REST


def title_of(session: Session) -> str:
    return one_line(session.title) or "(untitled)"


def summary(rows: Sequence[Row]) -> str:
    counts = Counter(session.state for _, session in rows)
    return ", ".join(f"{counts[state]:,} {state}" for state in State if counts[state]) or "No sessions"


def own_wait(session: Session) -> str:
    """A subagent's request is shown once, on its own row."""
    if own := session.requests:
        session = evolve(session, requests=tuple(each for each in own if each.session_id == session.id))
    return one_line(waiting_for(session))


def most_urgent(rows: Sequence[Row], lines: int) -> list[Row]:
    """The rows that fit in so many lines, in their order. Waiting ones get room first, then working ones."""
    kept: list[int] = []
    for at in sorted(range(len(rows)), key=lambda at: _URGENCY.get(rows[at][1].state, 2)):
        if lines <= 0:
            break
        lines -= 2 if own_wait(rows[at][1]) else 1
        if lines >= 0 or not kept:
            kept.append(at)
    return [rows[at] for at in sorted(kept)]


def clip(text: str, width: int, encoding: str) -> str:
    """At most `width` cells, of characters that the terminal has."""
    text = text.encode(encoding, "replace").decode(encoding)
    if cell_len(text) <= width:
        return text
    more = ("…" if encoding.startswith("utf") else "...")[: max(width, 0)]
    return set_cell_size(text, max(0, width - len(more))) + more


def _time(session: Session, now: datetime) -> str:
    if is_busy(session) or session.last_activity_at is None:
        return elapsed(session, now)
    seconds = (now - session.last_activity_at).total_seconds()
    days = int(seconds // 86400)
    return f"{days}d ago" if days > 0 else f"{duration(seconds).split()[0]} ago"


def _indent(depth: int, encoding: str) -> str:
    branch = "└ " if encoding.startswith("utf") else "- "
    return "  " * (min(depth, _DEEPEST_INDENT) - 1) + branch if depth else ""


def _columns(rows: Sequence[Row], encoding: str) -> dict[str, list[str]]:
    now, sessions = datetime.now(UTC), [session for _, session in rows]
    return {
        "STATE": [session.state for session in sessions],
        "TIME": [_time(session, now) for session in sessions],
        "TITLE": [_indent(depth, encoding) + title_of(session) for depth, session in rows],
        "ID": [one_line(session.id) for session in sessions],
        "COST": [f"${session.cost:.2f}" if session.cost else "" for session in sessions],
        "DIRECTORY": [one_line(session.directory or "") for session in sessions],
    }


def _widths(columns: dict[str, list[str]]) -> dict[str, int]:
    return {name: max(map(cell_len, [name, *cells])) for name, cells in columns.items()}


def whole(rows: Sequence[Row]) -> Iterator[str]:
    """For a pipe: one line for each session, with nothing cut."""
    columns = _columns(rows, "ascii") | {"WAITING FOR": [own_wait(session) for _, session in rows]}
    # One long cell should not widen every line.
    widths = [min(width, 60) for width in _widths(columns).values()]
    for cells in [tuple(columns), *zip(*columns.values(), strict=True)]:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        yield _GAP.join(padded).rstrip()


def fitted(rows: Sequence[Row], width: int, encoding: str) -> Iterator[Text]:
    """For a terminal: columns give way as it narrows, and what a session waits for goes under its title."""
    columns = _columns(rows, encoding)
    natural = _widths(columns)
    widths = {"STATE": natural["STATE"], "TITLE": min(natural["TITLE"], _LEAST_TITLE // 2)}

    def spare() -> int:
        return width - sum(widths.values()) - len(_GAP) * (len(widths) - 1)

    for name in ("TIME", "ID", "COST", "DIRECTORY"):
        if any(columns[name]) and natural[name] + len(_GAP) <= spare():
            widths[name] = natural[name]
        title = _LEAST_TITLE if name == "TIME" else 2 * _LEAST_TITLE
        widths["TITLE"] = max(1, min(natural["TITLE"], title, widths["TITLE"] + spare()))
    widths["TITLE"] = min(natural["TITLE"], widths["TITLE"] + max(0, spare()))
    names = [name for name in columns if name in widths]
    margin = sum(widths[name] + len(_GAP) for name in names[: names.index("TITLE")]) if width >= 60 else 2

    def line(cells: Sequence[tuple[str, str]]) -> Text:
        text = Text(_GAP).join(
            Text(set_cell_size(clip(cell, widths[name], encoding), widths[name]), style)
            for name, (cell, style) in zip(names, cells, strict=True)
        )
        text.rstrip()
        text.truncate(width, overflow="crop")
        return text

    yield line([(name, "bold") for name in names])
    for at, (depth, session) in enumerate(rows):
        styles = {"STATE": STYLES[session.state], "TITLE": "", "TIME": "" if is_busy(session) else "dim"}
        yield line([(columns[name][at], styles.get(name, "dim")) for name in names])
        if wait := own_wait(session):
            under = " " * (margin + len(_indent(depth, encoding)))
            yield Text(clip(under + wait, width, encoding), STYLES[session.state].removeprefix("bold "))
