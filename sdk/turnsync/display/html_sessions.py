"""Sessions, their requests and the connection, as HTML."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from heapq import nsmallest

from attrs import frozen

from turnsync.display import markup
from turnsync.display.markup import badge, box, head, left_out, line, muted
from turnsync.display.text import elapsed, tree, waiting_for
from turnsync.models import Connection, ConnectionState, Request, Session, State

ROWS = 25
REQUESTS = 10
_TODOS = 30
_DEEPEST_INDENT = 6
REQUEST_TEXT = 20_000
_TODO_MARKS = {"completed": "☑", "in_progress": "◐", "cancelled": "☒"}
_NOTICES = {
    ConnectionState.POLLING: "The event stream is not getting through, so changes arrive late.",
    ConnectionState.RECONNECTING: "The server is out of reach. These are the last known states.",
    ConnectionState.FAILED: "The client has stopped. Connect again.",
    ConnectionState.CLOSED: "The client is closed, so this no longer follows the server.",
}


@frozen
class Column:
    """The last column of a table. The heading and the cells are HTML."""

    heading: str
    cell: Callable[[Session], str]
    style: str


_LAST_ACTIVE = Column("Last active", lambda each: muted(markup.moment(each.last_activity_at)), "number")


def connection(backend: str, url: str, link: Connection, sessions: Collection[Session]) -> str:
    server = line(f"{backend} {link.server_version or ''}")
    html = head(badge(link.state), f"<b>{server}</b>", muted(line(url)), muted(census(sessions)))
    if notice := _NOTICES.get(link.state):
        html += box(link.state, f"{notice} {muted(line(str(link.error or ''), 400))}")
    return html


def census(sessions: Collection[Session]) -> str:
    states = Counter(each.state for each in sessions)
    busy = (f"{states[state]:,} {state}" for state in State if states[state] and state is not State.IDLE)
    return " · ".join((markup.count(len(sessions), "session"), *busy))


def table(sessions: Collection[Session], limit: int = ROWS, last: Column = _LAST_ACTIVE) -> str:
    if not sessions:
        return ""
    numbers = "".join(f'<th class="ts-number">{name}</th>' for name in ("Elapsed", "Tokens", "Cost"))
    headings = (
        f'<th class="ts-state">State</th><th>Session</th>{numbers}'
        f'<th class="ts-{last.style}">{last.heading}</th>'
    )
    rows = "".join(_row(depth, each, last) for depth, each in _most_urgent(sessions, limit))
    rest = left_out(len(sessions) - limit, "more session")
    return f"<table><thead><tr>{headings}</tr></thead><tbody>{rows}</tbody></table>{rest}"


def _most_urgent(sessions: Iterable[Session], limit: int) -> list[tuple[int, Session]]:
    """In the tree's order. One session's many idle subagents must not crowd out another that is waiting."""
    rows = list(tree(sessions))
    urgent = nsmallest(limit, rows, key=lambda row: (not row[1].requests, not row[1].tree_working))
    kept = {each.id for _, each in urgent}
    return [(depth, each) for depth, each in rows if each.id in kept]


def _row(depth: int, each: Session, last: Column) -> str:
    name = line(each.title or each.id)
    if holdup := waiting_for(each):
        name += f"<br>{muted(line(holdup))}"
    if depth:
        name = f'<div class="ts-name">{muted("↳ ")}<div>{name}</div></div>'
    indent = 8 + 16 * min(max(0, depth - 1), _DEEPEST_INDENT)
    numbers = elapsed(each), f"{each.tokens.total:,}" if each.tokens.total else "", markup.money(each.cost)
    return (
        f"<tr><td>{badge(each.state)}</td>"
        f'<td style="padding-left:{indent}px" title="{line(each.id)}">{name}</td>'
        + "".join(f'<td class="ts-number">{number}</td>' for number in numbers)
        + f'<td class="ts-{last.style}">{last.cell(each)}</td></tr>'
    )


def session(each: Session) -> str:
    title = f"<b>{line(each.title or each.id, 300)}</b>"
    html = head(badge(each.state), title, muted(elapsed(each)), markup.usage(each.tokens.total, each.cost))
    facts = (
        each.id,
        each.directory,
        each.parent_id and f"subagent of {each.parent_id}",
        each.background_pending and f"{markup.count(each.background_pending, 'task')} in the background",
        each.last_activity_at and f"last active {markup.moment(each.last_activity_at)}",
    )
    html += muted(" · ".join(line(fact, 300) for fact in facts if fact))
    if each.retry and not each.requests:
        html += box(State.RETRYING, line(waiting_for(each), 400))
    for asked in each.requests[:REQUESTS]:
        html += box(State.WAITING, request(asked))
    html += left_out(len(each.requests) - REQUESTS, "more request")
    for todo in each.todos[:_TODOS]:
        mark = _TODO_MARKS.get(todo.status, "☐")
        html += f'<div title="{line(todo.status)}">{mark} {line(todo.text, 300)}</div>'
    return html + left_out(len(each.todos) - _TODOS, "more todo")


def request(asked: Request) -> str:
    html = markup.text(asked.title, REQUEST_TEXT, "text" if asked.questions else "code")
    # Servers repeat the command among the details; the rest, such as an edit's diff, is worth showing.
    details = {name: value for name, value in asked.details.items() if value not in asked.targets}
    if details and not asked.questions:
        html += markup.folded(muted("Details"), markup.fields(details, REQUEST_TEXT))
    return html
