"""`turnsync status`."""

import sys

from turnsync import Client
from turnsync.cli import table
from turnsync.cli.output import Screen, write
from turnsync.cli.records import to_json
from turnsync.display.text import tree

_LINES_AROUND = 4
"""The heading, the summary and the shell's prompts."""


def show_status(client: Client, *, as_json: bool, show_all: bool) -> None:
    rows = list(tree(client.sessions.values()))
    if as_json:
        write("[" + ",\n ".join(to_json(session) for _, session in rows) + "]\n")
    elif not sys.stdout.isatty():
        write("".join(f"{line}\n" for line in table.whole(rows)))
    else:
        screen = Screen(sys.stdout)
        busy_lines = sum(1 + bool(table.own_wait(each)) for _, each in rows if table.is_busy(each))
        shown = rows if show_all else table.most_urgent(rows, max(busy_lines, screen.height - _LINES_AROUND))
        with screen:
            for line in table.fitted(shown, screen.width, screen.encoding) if shown else ():
                screen.print(line)
            hidden = f". {len(rows) - len(shown):,} more with --all" if len(shown) < len(rows) else ""
            screen.print(f"{table.summary(rows)}{hidden}.", style="dim")
