"""`turnsync watch`, and the table that it shares with `status`."""

import json
import signal
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from tests.terminal import HOSTILE, HOSTILE_AS_TEXT, Running
from turnsync import Connection, ConnectionState, Overflowed, Request, RequestKind, Session, State
from turnsync.cli import table
from turnsync.cli.changes import ChangeLog
from turnsync.testing import ScriptedServer


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


def waiting(session_id, command="make"):
    request = Request("per", session_id, RequestKind.PERMISSION, "bash", (command,))
    return Session(session_id, state=State.WAITING, requests=(request,))


def test_a_pipe_gets_one_line_per_change_and_none_per_delta(server):
    session_id = server.create_session(HOSTILE)
    with Running("watch", server.url) as watch:
        watch.expect("idle")
        turn = server.start_turn(session_id)
        watch.expect("working")
        turn.say("word " * 500, pace=0)
        request = turn.ask_permission("rm -rf build")
        watch.expect(r"waiting .*\(bash: rm -rf build\)$")
        request.approve()
        watch.expect("working")
        turn.finish()
        watch.expect("(completed|idle)(.|\n)*(completed|idle)")
        server.delete_session(session_id)
        watch.expect("removed")
        assert watch.wait(signal.SIGINT) == 130
    words = [line.split()[1] for line in watch.raw.splitlines()]
    assert words[:5] == ["live", "idle", "working", "waiting", "working"]
    assert sorted(words[5:]) == ["completed", "idle", "removed"]
    assert watch.raw.count(HOSTILE_AS_TEXT) == 7


def test_json_lines_tell_of_an_outage_and_of_what_happened_in_it(server):
    session_id = server.create_session("Review")
    turn = server.start_turn(session_id)
    with Running("watch", server.url, "--json") as watch:
        watch.expect('"state": "working"')
        with server.outage():
            watch.expect("reconnecting")
            turn.fail("No credit")
        watch.expect('"turn_ended".*\n')
        changes = [json.loads(line) for line in watch.raw.splitlines()]
    connection = [each["state"] for each in changes if each["type"] == "connection"]
    assert connection == ["live", "reconnecting", "live"]
    ends = [(each["id"], each["outcome"], each["error"]) for each in changes if each["type"] == "turn_ended"]
    assert ends == [(session_id, "failed", "No credit")]


def test_after_an_overflow_the_log_catches_up_with_the_mirror(capsys):
    class Flood:
        def __enter__(self):
            client.sessions = {"b": Session("b", state=State.WORKING)}
            yield Overflowed(7)

        def __exit__(self, *exception):
            pass

    sessions = {name: Session(name, state=State.IDLE) for name in "ab"}
    client = SimpleNamespace(
        events=Flood, sessions=sessions, url="", connection=Connection(ConnectionState.LIVE)
    )
    ChangeLog(client, as_json=False).run()
    lines = [line.split()[1:3] for line in capsys.readouterr().out.splitlines()]
    assert lines[3:] == [["overflow", "missed"], ["removed", "a"], ["working", "b"]]


@pytest.mark.parametrize("size", [None, (80, 24)])
def test_a_changed_password_ends_the_watch_with_one_error(size):
    with (
        ScriptedServer(password="old") as server,
        Running("watch", server.url, size=size, TURNSYNC_PASSWORD="old") as watch,
    ):
        watch.expect("live")
        server.password = "new"
        server.drop_connections()
        assert watch.wait() == 1
        assert watch.text.count("refused access") == 1


def test_a_terminal_shows_the_tree_the_time_the_wait_and_the_connection(server):
    turn = server.start_turn(server.create_session(HOSTILE))
    with Running("watch", server.url, size=(120, 24)) as watch:
        watch.expect(f"^live +{server.url}")
        turn.subagent(title="Search").ask_permission("rm -rf build")
        found = watch.expect(r"^waiting +\d+s +(\S+) .*\nwaiting +\d+s +└ Search.*\n +bash: rm -rf build")
        assert found[1] == HOSTILE_AS_TEXT
        watch.expect(r"^waiting +[2-9]s")
        with server.outage():
            watch.expect("^reconnecting")
        watch.expect("^live")
        watch.resize(30, 8)
        watch.expect(r"^STATE +TIME +TITLE *\n.{30}\n")
        assert watch.wait(signal.SIGTERM) == 143
        assert watch.raw.endswith(("\x1b[?1049l\x1b[?25h", "\x1b[?25h\x1b[?1049l"))


def test_sessions_beyond_the_rows_are_counted(server):
    server.start_turn(server.create_session("Oldest but busy"))
    for number in range(50):
        server.create_session(f"Resting {number}")
    with Running("watch", server.url, size=(60, 10)) as watch:
        watch.expect(
            r"^1 working, 50 idle *\n *\nSTATE.*\nworking .* Oldest but busy.*\n(idle.*\n){4}and 46 more"
        )


def test_a_dumb_terminal_gets_lines(server):
    with Running("watch", server.url, size=(80, 24), TERM="dumb") as watch:
        watch.expect(r"^\d\d:\d\d:\d\d live")
        assert "\x1b" not in watch.raw


def test_a_waiting_session_is_not_crowded_out_by_the_finished_subagents_of_another():
    finished = [(1, Session(f"child{number}", state=State.IDLE)) for number in range(20)]
    rows = [(0, Session("parent", state=State.WORKING)), *finished, (0, waiting("stuck"))]
    assert [each.id for _, each in table.most_urgent(rows, 4)] == ["parent", "child0", "stuck"]


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_no_line_is_wider_than_the_terminal(encoding):
    long_ago = datetime.now(UTC) - timedelta(days=400)
    wide = Session(
        "s" * 30, "日本語🙂" * 30, "/project", state=State.IDLE, last_activity_at=long_ago, cost=1.5
    )
    rows = [(0, wide), (40, waiting("deep", "語\n" * 200))]
    for width in range(1, 160):
        lines = list(table.fitted(rows, width, encoding))
        assert len(lines) == 4
        assert max(line.cell_len for line in lines) <= width
        assert all(line.plain.encode(encoding) and "\n" not in line.plain for line in lines if width > 10)
    assert all(each in lines[1].plain for each in ("400d ago", "s" * 30, "$1.50", "/project"))
