"""`turnsync watch` on a terminal."""

import threading
import time
from collections.abc import Sequence

from rich.live import Live
from rich.text import Text

from turnsync import Client, ConnectionState, Event, Overflowed, SessionChanged, SessionRemoved
from turnsync.cli import table
from turnsync.cli.output import Screen
from turnsync.display.text import one_line, tree

_FRAME_INTERVAL = 0.2
_HEALTH_STYLES = {ConnectionState.LIVE: "bold green", ConnectionState.POLLING: "bold yellow"}


def _frame(client: Client, rows: Sequence[table.Row], counts: str, screen: Screen) -> Text:
    (width, height), connection = screen.size, client.connection

    def clipped(text: str, style: str = "") -> Text:
        return Text(table.clip(text, width, screen.encoding), style)

    server = one_line(f"{client.url} ({client.backend} {connection.server_version or ''}".rstrip() + ")")
    health = clipped(f"{connection.state}  {server}")
    health.stylize(_HEALTH_STYLES.get(connection.state, "bold red"), 0, len(connection.state))
    lines = [health, clipped(counts, "dim")]
    if height > 7:
        lines.append(clipped(one_line(str(connection.error or "")), "red"))
    if shown := table.most_urgent(rows, max(1, height - len(lines) - 2)):
        lines += table.fitted(shown, width, screen.encoding)
    if len(shown) < len(rows):
        lines.append(clipped(f"and {len(rows) - len(shown):,} more", "dim"))
    return Text("\n").join(lines[:height])


def show_dashboard(client: Client, screen: Screen) -> None:
    """Draws at its own pace, however fast the changes come."""
    changed = threading.Event()
    changed.set()

    def on_event(event: Event) -> None:
        if isinstance(event, SessionChanged | SessionRemoved | Overflowed):
            changed.set()

    with (
        client.subscribe(on_event),
        Live(console=screen, screen=True, auto_refresh=False, redirect_stderr=False) as live,
    ):
        drawn: object = None
        while True:
            connection = client.connection
            if connection.state is ConnectionState.FAILED and connection.error:
                raise connection.error
            if changed.is_set():
                changed.clear()
                rows = list(tree(client.sessions.values()))
                counts, drawn = table.summary(rows), None
            if (moment := (int(time.time()), screen.size, connection)) != drawn:
                live.update(_frame(client, rows, counts, screen), refresh=True)
                drawn = moment
            time.sleep(_FRAME_INTERVAL)
