"""`turnsync ask`."""

import json
import signal
import subprocess

import pytest

from tests.clients import PATIENCE
from tests.terminal import HOSTILE, HOSTILE_AS_TEXT, TURNSYNC, Running, environment, run
from turnsync.testing import ScriptedServer, demo_agent

PROMPT = r"Allow\? .*: "


@pytest.fixture
def echo():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def agent():
    with ScriptedServer(lambda turn: demo_agent(turn, pace=0)) as server:
        yield server


@pytest.fixture
def server():
    with ScriptedServer(manual=True, timeout=PATIENCE) as server:
        yield server


@pytest.fixture
def ask(server):
    """The command on a terminal."""
    with Running("ask", server.url, "Go", size=(60, 24)) as ask:
        yield ask


def test_only_the_answer_goes_to_stdout(agent):
    result = run("ask", agent.url, "Run the tests")
    assert (result.returncode, result.stdout) == (0, "All 12 tests pass.\n")
    assert "> bash pytest -q\n" in result.stderr and "  12 passed\n" in result.stderr
    assert run("ask", agent.url, "Run the tests", "--quiet").stderr == ""


def test_text_and_tool_calls_show_while_the_turn_runs(server, ask):
    turn = server.next_turn()
    turn.say("Let me look.")
    ask.expect("Let me look.")
    tool = turn.tool("bash", command="ls")
    ask.expect("^> bash ls$")
    tool.finish("README.md\n")
    ask.expect("^  README.md$")
    turn.finish()
    assert ask.wait() == 0


def test_the_answer_is_whole_after_a_cut(server):
    with Running("ask", server.url, "Go", "-q") as ask:
        turn = server.next_turn()
        turn.say("one\r")
        ask.expect("one")
        with server.outage():
            turn.say("\ntwo")
        turn.say(" three")
        turn.finish()
        assert (ask.wait(), ask.raw) == (0, "one\ntwo three\n")


@pytest.mark.parametrize("dash", [[], ["-"]])
def test_the_prompt_can_come_from_stdin(echo, dash):
    assert run("ask", echo.url, *dash, stdin="\ufeffé\ntwo\n").stdout == "You said: é\ntwo\n"


@pytest.mark.parametrize(
    ("arguments", "stdin", "complaint"),
    [
        ([], " \n", "empty"),
        ([], "\udcff", "not utf-8"),
        (["Go", "-c", "-s", "ses_1"], "", "not both"),
        (["Go", "-s", ""], "", "empty"),
        (["Go", "--attach", "missing.txt"], "", "does not exist"),
        (["Go", "--timeout", "nan"], "", "--timeout"),
    ],
)
def test_wrong_usage_reaches_no_server(echo, arguments, stdin, complaint):
    result = run("ask", echo.url, *arguments, stdin=stdin)
    assert (result.returncode, echo.requests) == (2, [])
    assert complaint in result.stderr


def test_a_refused_prompt_leaves_no_empty_session(echo):
    result = run("ask", echo.url, "Go", "--model", "nameless")
    assert result.returncode == 1 and "provider/model" in result.stderr
    assert json.loads(run("status", echo.url, "--json").stdout) == []


def test_a_session_can_be_continued(echo):
    assert "no session to continue" in run("ask", echo.url, "Go", "--continue").stderr
    older = echo.create_session("Older", age=60)
    first = json.loads(run("ask", echo.url, "One", "--json").stdout)
    assert (first["outcome"], first["text"]) == ("completed", "You said: One")
    assert run("ask", echo.url, "Two", "--continue").stdout == "You said: Two\n"
    assert f"--session {older}" in run("ask", echo.url, "Three", "--session", older).stderr
    assert (len(echo.messages(first["session_id"])), len(echo.messages(older))) == (4, 2)


def test_the_first_session_of_a_directory_draws_no_warning(echo):
    result = run("ask", echo.url, "Go", "--directory", "/new", "-q")
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(run("status", echo.url, "--json").stdout)[0]["directory"] == "/new"


def test_a_failed_turn_exits_with_its_error(agent):
    result = run("ask", agent.url, "fail")
    assert (result.returncode, result.stdout) == (3, "")
    assert "Turn failed: The provider is overloaded" in result.stderr


def test_hostile_text_shows_as_text(server):
    with Running("ask", server.url, "Go", size=(200, 24)) as ask:
        turn = server.next_turn()
        turn.say(f"said {HOSTILE}.")
        turn.tool("bash", command=f"ran {HOSTILE}").finish(f"printed {HOSTILE}.")
        request = turn.ask_permission(f"asked {HOSTILE}\u200b")
        ask.expect(PROMPT)
        ask.type("y\n")
        request.wait()
        turn.fail(f"failed {HOSTILE}")
        assert ask.wait() == 3
    for verb in ("said", "ran", "printed", "asked", "failed"):
        assert f"{verb} {HOSTILE_AS_TEXT}" in ask.text
    assert r"\r\u200b" in ask.text
    assert "\x07" not in ask.raw and "\x1b[41m" not in ask.raw


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_aborts_the_turn(server, ask, number, status):
    turn = server.next_turn()
    request = turn.ask_permission("make")
    ask.expect(PROMPT)
    assert (ask.wait(number), turn.outcome) == (status, "aborted")
    assert request.reply in (None, "reject") and "Traceback" not in ask.text


def test_a_second_ctrl_c_does_not_wait_for_the_server(server, ask):
    server.next_turn().say("Hello")
    ask.expect("Hello")
    with server.hold_next("POST /session/*/abort") as abort:
        ask.process.send_signal(signal.SIGINT)
        abort.wait_until_reached()
        assert ask.wait(signal.SIGINT) == 130
    assert "Turn aborted" not in ask.text and "Traceback" not in ask.text


def test_ctrl_c_on_a_held_prompt_leaves_the_running_turn_alone(server):
    theirs = server.start_turn(server.create_session())
    with Running("ask", server.url, "Go", "-s", theirs.session_id) as ask:
        ask.expect("The prompt is held")
        assert ask.wait(signal.SIGINT) == 130
    assert (theirs.outcome, server.prompts) == (None, [])


def test_a_timeout_aborts_the_turn(server):
    assert run("ask", server.url, "Go", "--timeout", "0.1").returncode == 124
    assert server.next_turn().outcome == "aborted"


def test_a_closed_pipe_aborts_the_turn(server):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*TURNSYNC, "ask", server.url, "Go"], env=environment(), **pipes) as ask:
        ask.stdout.close()
        turn = server.next_turn()
        turn.say("Hello")
        assert (ask.stderr.read(), ask.wait(), turn.outcome) == (b"", 141, "aborted")


@pytest.mark.parametrize("prompt", ["permission", "question"])
def test_without_a_terminal_a_request_is_rejected_whatever_stdin_says(agent, prompt):
    result = run("ask", agent.url, prompt, stdin="y\ny\n")
    assert (result.returncode, result.stdout) == (3, "")
    assert "Rejected, with no terminal" in result.stderr


def test_permissions_can_be_approved_in_advance_but_questions_cannot(agent):
    result = run("ask", agent.url, "permission", "--on-request", "approve")
    assert (result.returncode, result.stdout) == (0, "I removed the build directory.\n")
    assert run("ask", agent.url, "question", "--on-request", "approve").returncode == 3


def test_a_request_can_be_left_to_another_client(server):
    with Running("ask", server.url, "Go", "--on-request", "wait") as ask:
        turn = server.next_turn()
        request = turn.ask_permission("make")
        ask.expect("Waiting for another client to answer: bash: make")
        request.approve()
        turn.finish()
        assert ask.wait() == 0


@pytest.mark.parametrize(
    ("keys", "reply"), [("Y\n", "once"), ("a\n", "always"), ("\n", "reject"), ("\x04", "reject")]
)
def test_a_permission_is_put_to_the_person(server, ask, keys, reply):
    request = server.next_turn().subagent().ask_permission("make")
    ask.expect(PROMPT)
    ask.type("yikes\n")
    ask.expect(PROMPT)
    ask.type(keys)
    request.wait()
    assert request.reply == reply


def test_the_prompt_shows_the_whole_command(server, ask):
    command = "echo " + "x" * 200 + "\n" * 30 + "rm -rf build"
    server.next_turn().ask_permission(command)
    ask.expect("34 lines long")
    quoted = "".join(line[4:] for line in ask.text.splitlines() if line.startswith("  | "))
    assert quoted == command.replace("\n", "")


def test_what_was_typed_before_the_prompt_approves_nothing(server, ask):
    turn = server.next_turn()
    ask.type("y\ny")
    ask.expect("y\ny")
    request = turn.ask_permission("make")
    ask.expect(PROMPT)
    ask.type("\n")
    assert not request.wait()


def test_an_answer_to_a_vanished_prompt_does_not_land_on_the_next(server, ask):
    turn = server.next_turn()
    first = turn.ask_permission("make")
    ask.expect(PROMPT)
    ask.type("y")
    ask.expect("y")
    first.approve()
    ask.expect("That request is gone")
    second = turn.ask_permission("rm -rf build")
    ask.expect(PROMPT)
    ask.type("\n")
    assert not second.wait()


def test_the_command_ends_when_the_turn_dies_under_an_open_prompt(server, ask):
    turn = server.next_turn()
    request = turn.ask_permission("make")
    ask.expect(PROMPT)
    turn.abort()
    assert (ask.wait(), request.reply) == (3, None)
    ask.expect("That request is gone(.|\n)*Turn aborted")


@pytest.mark.parametrize(
    ("multiple", "line", "answer"),
    [(False, "2", ["Blue"]), (False, "teal", ["teal"]), (True, "2, 1", ["Blue", "Red"])],
)
def test_a_question_takes_numbers_or_words(server, ask, multiple, line, answer):
    request = server.next_turn().ask_question("Which colour?", ["Red", "Blue"], multiple=multiple)
    ask.expect(r"Which colour\?\n  1. Red\n  2. Blue\n.*: ")
    ask.type("3\n")
    ask.expect("dismisses\\): ")
    ask.type(f"{line}\n")
    assert request.wait() and request.answers == [answer]
