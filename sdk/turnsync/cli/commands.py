"""The command line: its arguments, and how each kind of ending is reported."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import click

from turnsync import TurnsyncError
from turnsync.cli.ask import Asking, Conversation, latest_session
from turnsync.cli.changes import ChangeLog
from turnsync.cli.dashboard import show_dashboard
from turnsync.cli.exits import STOP_SIGNALS, Exit, killed_by
from turnsync.cli.output import Screen, Warnings, note
from turnsync.cli.requests import Policy
from turnsync.cli.status import show_status
from turnsync.cli.target import Target

F = TypeVar("F", bound=Callable[..., Any])
log = logging.getLogger("turnsync")
_CREDENTIALS = (
    "Credentials come from TURNSYNC_PASSWORD, TURNSYNC_USERNAME and TURNSYNC_TOKEN. For opencode, "
    "OPENCODE_SERVER_PASSWORD, OPENCODE_SERVER_USERNAME and OPENCODE_PASSWORD work too."
)
# The library's cures are worded for Python callers.
_CURES = {"as password=": "in TURNSYNC_PASSWORD", "client.sessions": "turnsync status"}


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            _drop_stdout()
            sys.exit(Exit.PIPE_CLOSED)
        except (TurnsyncError, ValueError, OSError) as error:
            message = str(error)
            for in_python, here in _CURES.items():
                message = message.replace(in_python, here)
            note(f"Error: {message}", "red")
            _drop_stdout()
            sys.exit(Exit.ERROR)


def _drop_stdout() -> None:
    """Otherwise the interpreter would try a failed write again as it exits, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _on_a_server(command: F) -> F:
    for decorate in (
        click.option("--directory", metavar="PATH", help="Only this project directory of the server."),
        click.option("--backend", metavar="NAME", help="The kind of server. Detected by default."),
        click.argument("url"),
    ):
        command = decorate(command)
    return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]}, epilog=_CREDENTIALS)
@click.version_option(package_name="turnsync")
def turnsync() -> None:
    """See and drive the sessions of an agent server."""


@turnsync.command(epilog=_CREDENTIALS)
@_on_a_server
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of all sessions.")
@click.option("--all", "show_all", is_flag=True, help="List all sessions, even beyond the terminal's height.")
def status(url: str, backend: str | None, directory: str | None, as_json: bool, show_all: bool) -> None:
    """List the sessions and their states."""
    with Target(url, backend, directory).connect() as client:
        show_status(client, as_json=as_json, show_all=show_all)


@turnsync.command(epilog=_CREDENTIALS)
@_on_a_server
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per change.")
def watch(url: str, backend: str | None, directory: str | None, as_json: bool) -> None:
    """Follow the sessions live, until Ctrl-C.

    When piped, prints one line per change.
    """
    screen = Screen(sys.stdout)
    with Target(url, backend, directory).connect() as client:
        if sys.stdout.isatty() and screen.is_interactive and not as_json:
            show_dashboard(client, screen)
        else:
            ChangeLog(client, as_json=as_json).run()


@turnsync.command(epilog=_CREDENTIALS)
@_on_a_server
@click.argument("prompt", required=False)
@click.option("-s", "--session", "session_id", metavar="ID", help="Go on in this session.")
@click.option(
    "-c", "--continue", "in_latest", is_flag=True, help="Go on in the most recently active session."
)
@click.option("--model", metavar="NAME", help="The model, as the server names it.")
@click.option("--agent", metavar="NAME", help="The agent, as the server names it.")
@click.option(
    "--attach",
    "attachments",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="Attach a file.",
)
@click.option(
    "--on-request",
    "policy",
    type=click.Choice(Policy, case_sensitive=False),
    default="ask",
    help="What to do with permissions: ask on the terminal and reject without one (the default), "
    "approve each, reject each, or wait for another client to answer.",
)
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="Abort the turn after this long.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object at the end.")
@click.option("-q", "--quiet", is_flag=True, help="Do not report tool calls and progress on stderr.")
def ask(
    url: str,
    backend: str | None,
    directory: str | None,
    prompt: str | None,
    session_id: str | None,
    in_latest: bool,
    **options: Any,
) -> None:
    """Send a prompt and stream the answer to stdout.

    Without PROMPT, or with -, the prompt is read from stdin. Ctrl-C aborts the turn.
    The exit status is 0 only if the turn completed.
    """
    if in_latest and session_id is not None:
        raise click.UsageError("Give --session or --continue, not both.")
    if not (options["timeout"] is None or options["timeout"] > 0):
        raise click.UsageError("--timeout must be above 0.")
    if session_id == "":
        raise click.UsageError("The id after --session is empty.")
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = _read_prompt()
    if not ((prompt or "").strip() or options["attachments"]):
        raise click.UsageError("The prompt is empty. Give it after the URL, or on stdin.")
    if directory and not (session_id or in_latest):
        # A directory with no session yet is no mistake when we are about to make the first.
        log.addFilter(lambda record: not record.getMessage().startswith("No session is in"))
    with Target(url, backend, directory).connect() as client:
        asking = Asking(prompt or "", latest_session(client) if in_latest else session_id, **options)
        sys.exit(Conversation(client, asking).run())


def _read_prompt() -> str:
    try:
        return sys.stdin.buffer.read().decode(sys.stdin.encoding).removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError:
        raise click.UsageError(
            f"stdin is not {sys.stdin.encoding} text. Use --attach for other files."
        ) from None


@turnsync.command()
def demo() -> None:
    """Show turnsync beside a naive reader. Needs no server, key or network."""
    from turnsync.cli.demo import run_demo  # The other commands start sooner without the scripted server.

    sys.exit(Exit.OK if run_demo() else Exit.ERROR)


def _leave(number: int, _: object) -> NoReturn:
    sys.exit(killed_by(number))


def run() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwinding restores the terminal. A signal that is ignored, as under nohup, stays so.
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _leave)
    log.addHandler(Warnings())
    turnsync(prog_name="turnsync")
