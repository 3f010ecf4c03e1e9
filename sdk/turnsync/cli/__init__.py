"""The `turnsync` command."""

import sys

from turnsync.extras import MissingExtra, needs_extra


def main() -> None:
    try:
        with needs_extra("cli", "The turnsync command"):
            from turnsync.cli.commands import run
    except MissingExtra as error:
        sys.exit(str(error))
    run()
