"""What all commands share, `status` and `demo`."""

import json
import re
import socket
import subprocess
import sys

import pytest

from tests.terminal import HOSTILE, HOSTILE_AS_TEXT, TURNSYNC, Running, environment, run
from turnsync.testing import ScriptedServer


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


def assert_one_error(result, *words):
    assert (result.returncode, result.stdout) == (1, "")
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert all(word in result.stderr for word in words), result.stderr


@pytest.mark.parametrize("missing", ["click", "rich"])
def test_a_missing_extra_is_named_in_one_line(missing):
    code = f"import sys; sys.modules[{missing!r}] = None; from turnsync.cli import main; main()"
    assert_one_error(run("demo", program=(sys.executable, "-c", code)), "turnsync[cli]", missing)


def test_status_lists_each_session_with_its_state(server):
    idle, working, waiting = (server.create_session(title) for title in ("Old", "Busy", "Stuck"))
    server.start_turn(working)
    server.start_turn(waiting).ask_permission("rm -rf build")
    listed = json.loads(run("status", server.url, "--json").stdout)
    states = {each["id"]: each["state"] for each in listed}
    assert states == {idle: "idle", working: "working", waiting: "waiting"}
    heading, *lines = run("status", server.url).stdout.splitlines()
    assert heading.startswith("STATE")
    assert {line.split()[0]: re.search(r"ses_\w+", line)[0] for line in lines} == {
        state: session_id for session_id, state in states.items()
    }
    assert any(line.startswith("waiting") and line.endswith("bash: rm -rf build") for line in lines)


def test_status_of_an_empty_server(server):
    assert json.loads(run("status", server.url, "--json").stdout) == []
    with Running("status", server.url, size=(80, 24)) as status:
        assert (status.wait(), status.text) == (0, "No sessions.\n")


def test_a_relative_directory_is_taken_from_here(server, tmp_path):
    wanted = server.create_session("Here", directory=str(tmp_path.resolve()))
    server.create_session("Elsewhere")
    listed = json.loads(run("status", server.url, "--json", "--directory", ".", cwd=tmp_path).stdout)
    assert [each["id"] for each in listed] == [wanted]


def test_status_on_a_terminal_leaves_out_only_sessions_at_rest(server):
    for number in range(12):
        server.start_turn(server.create_session(f"Busy {number}"))
        server.create_session(f"Resting {number}")
    with Running("status", server.url, size=(80, 10)) as status:
        assert status.wait() == 0
        assert (status.text.count("Busy"), status.text.count("Resting")) == (12, 0)
        assert "12 more with --all" in status.text
    with Running("status", server.url, "--all", size=(80, 10)) as status:
        assert (status.wait(), status.text.count("Resting")) == (0, 12)


def test_a_hostile_title_shows_as_text(server):
    server.create_session(HOSTILE)
    assert HOSTILE_AS_TEXT in run("status", server.url).stdout
    as_json = run("status", server.url, "--json").stdout
    assert as_json.isascii() and json.loads(as_json)[0]["title"] == HOSTILE
    with Running("status", server.url, size=(120, 24)) as status:
        status.wait()
        assert HOSTILE_AS_TEXT in status.text


def test_a_terminal_without_unicode_gets_ascii(server):
    server.create_session("日本語 " * 30, parent_id=server.create_session("Café"))
    with Running("status", server.url, size=(40, 24), PYTHONIOENCODING="ascii") as status:
        assert status.wait() == 0
        assert status.raw.isascii() and "- ???" in status.text
    assert r"Caf\xe9" in run("status", server.url, PYTHONIOENCODING="ascii").stdout


@pytest.mark.parametrize("command", [["status"], ["watch"], ["ask", "Hello"]])
def test_a_stopped_server_gives_one_error(command):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unserved.getsockname()[1]}"
        assert_one_error(run(command[0], url, *command[1:]), "Could not reach", url)


def test_a_wrong_url_or_backend_gives_one_error(server):
    assert_one_error(run("status", "not a url"), "not a server's URL", "TURNSYNC_PASSWORD")
    assert_one_error(run("status", server.url, "--backend", "nope"), "Unknown backend", "opencode1")


def test_an_html_page_gives_one_error(server):
    server.fail_next("*", 200, times=None, body=b"<html></html>", headers={"Content-Type": "text/html"})
    assert_one_error(run("status", server.url), "HTML page")


@pytest.mark.parametrize(
    "variables",
    [
        {"TURNSYNC_PASSWORD": "sésame", "TURNSYNC_USERNAME": "me", "OPENCODE_PASSWORD": "stale"},
        {"OPENCODE_SERVER_PASSWORD": "sésame", "OPENCODE_SERVER_USERNAME": "me"},
        {"OPENCODE_SERVER_PASSWORD": "stale", "OPENCODE_PASSWORD": "sésame", "TURNSYNC_USERNAME": "me"},
    ],
)
def test_credentials_come_from_the_environment(variables):
    with ScriptedServer(username="me", password="sésame") as server:
        result = run("status", server.url, **variables)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_refusal_names_the_variable_and_not_its_value():
    with ScriptedServer(password="right") as server:
        assert_one_error(run("status", server.url), "401", "Set TURNSYNC_PASSWORD")
        result = run("status", server.url, OPENCODE_PASSWORD="hunter2")
    assert_one_error(result, "401", "Tried OPENCODE_PASSWORD")
    assert "hunter2" not in result.stderr


def test_the_password_of_opencode_is_not_sent_to_another_kind_of_server(server):
    server.fail_next("*", 401, times=None, headers={"WWW-Authenticate": "Bearer"})
    assert_one_error(run("status", server.url, OPENCODE_SERVER_PASSWORD="secret"), "401")
    assert server.requests and not any("authorization" in each.headers for each in server.requests)


@pytest.mark.parametrize("command", ["status", "watch", "demo"])
def test_a_closed_pipe_ends_the_command_quietly(server, command):
    arguments = [*TURNSYNC, command, *([] if command == "demo" else [server.url])]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment()
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_the_demo_shows_turnsync_right_where_the_naive_reader_is_wrong():
    result = run("demo", PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.findall(r"^ +naive reader +(.*?) +WRONG$", result.stdout, re.MULTILINE) == [
        "working",
        "idle",
        "working",
        '"I have removed your sources."',
    ]
    assert "approved      bash: rm -rf build" in result.stdout
    assert "Right: turnsync 4 of 4, naive reader 0 of 4." in result.stdout
    assert "\x1b" not in result.stdout
