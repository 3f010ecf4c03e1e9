"""The command against real servers."""

import json
import signal
from pathlib import Path

import pytest

from tests.contract.conftest import HARNESSES
from tests.rig import scripts
from tests.terminal import Running, run

pytestmark = pytest.mark.live


def ask(server, prompt, *options, **how):
    return Running("ask", server.url, prompt, *options, TURNSYNC_PASSWORD=server.password, **how)


def test_the_variable_that_starts_the_server_also_opens_it(server):
    session_id = server.create_session("Listed")
    name = {"opencode1": "OPENCODE_SERVER_PASSWORD", "opencode2": "OPENCODE_PASSWORD"}[server.backend]
    listed = json.loads(run("status", server.url, "--json", **{name: server.password}).stdout)
    assert {each["id"]: each["state"] for each in listed}[session_id] == "idle"
    refused = run("status", server.url, **{name: "wrong"})
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "401" in refused.stderr


def test_watch_follows_a_turn(server):
    session_id, command = server.create_session("Watched"), server.gated_command()
    with Running("watch", server.url, size=(100, 40), TURNSYNC_PASSWORD=server.password) as watch:
        watch.expect(f"^idle .*{session_id}")
        server.prompt(session_id, scripts.shell(command.command))
        watch.expect(rf"^working +\d+s +Watched +{session_id}")
        command.release()
        watch.expect(f"^idle .*{session_id}")
        assert watch.wait(signal.SIGINT) == 130


def test_ask_streams_an_answer_and_continues_its_session(server):
    first, second, directory = scripts.words(50), scripts.text(), server.make_directory()
    for prompt, options in ((first, []), (second, ["--continue"])):
        result = run(
            "ask",
            server.url,
            "--directory",
            directory,
            *options,
            stdin=prompt,
            TURNSYNC_PASSWORD=server.password,
        )
        assert (result.returncode, result.stdout) == (0, scripts.answer(prompt) + "\n")
    listed = run("status", server.url, "--json", "--directory", directory, TURNSYNC_PASSWORD=server.password)
    assert len(json.loads(listed.stdout)) == 1


def test_a_failed_turn_exits_with_the_error(server):
    with ask(server, scripts.error()) as command:
        assert command.wait() == 3
        assert scripts.ERROR_MESSAGE in command.text


def test_a_command_is_shown_whole_and_runs_once_approved(server):
    made = Path(server.directory, "approved")
    with ask(server, scripts.subagent(scripts.shell("true && touch approved")), size=(100, 40)) as command:
        command.expect(r"\| command: true && touch approved\n(.*\n)*Allow\?.*: ")
        assert not made.exists()
        command.type("y\n")
        assert command.wait() == 0
    assert made.exists()


def test_without_a_terminal_the_command_does_not_run(server):
    with ask(server, scripts.approval("unattended")) as command:
        assert command.wait() == 3
        assert "Rejected" in command.text
    assert not Path(server.directory, "unattended").exists()


def test_a_question_is_answered(server):
    session_id = server.create_session()
    with ask(server, scripts.question(), "--session", session_id, size=(200, 40)) as command:
        command.expect(r"2\. Blue.*\n.*dismisses\): ")
        command.type("2\n")
        assert command.wait() == 0
        command.expect('"Which colour\\?"="Blue"')


def test_ctrl_c_stops_the_turn_on_the_server(server):
    session_id, gated = server.create_session(), server.gated_command()
    with ask(server, scripts.shell(gated.command), "--session", session_id) as command:
        gated.wait_reached()
        assert command.wait(signal.SIGINT) == 130
    assert not server.busy(session_id)


def test_a_prompt_is_withdrawn_when_its_turn_is_aborted_elsewhere(server):
    session_id = server.create_session()
    with ask(server, scripts.approval("dead"), "--session", session_id, size=(100, 40)) as command:
        command.expect(r"Allow\?")
        server.abort(session_id)
        assert command.wait() == 3
        command.expect("That request is gone")
    assert not Path(server.directory, "dead").exists()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", HARNESSES, ids=lambda kind: kind.name)
def test_every_kind_of_server_needs_only_its_url_and_credentials(kind, tmp_path):
    with kind() as harness:
        given = harness.options.keys() & {"username", "password", "token"}
        variables = {f"TURNSYNC_{name.upper()}": harness.options[name] for name in given}
        variables["HOME"] = str(tmp_path)
        case = harness.case("text")
        # A server's first turn loads its agent, which can take far longer than later ones.
        result = run("ask", harness.url, case.prompt, patience=240, **variables)
        assert (result.returncode, result.stdout) == (0, case.answer + "\n"), result.stderr
        session_id = result.stderr.split()[-1]
        listed = json.loads(run("status", harness.url, "--json", **variables).stdout)
        assert {each["id"]: each["state"] for each in listed}[session_id] == "idle"

        # Some servers are polled, so the turn is held open until the watch has seen it.
        asks = "approval" not in harness.lacks
        case = harness.case("approval" if asks else "gated")
        with Running("watch", harness.url, **variables) as watch:
            watch.expect(f"idle +{session_id}")
            with Running(
                "ask", harness.url, case.prompt, "-s", session_id, size=(100, 40), **variables
            ) as command:
                watch.expect(f"{'waiting' if asks else 'working'} +{session_id}")
                if asks:
                    command.expect(r"Allow\?.*: ")
                    assert not case.has_run()
                    command.type("y\n")
                else:
                    case.release()
                assert command.wait() == 0, command.text
            assert not asks or case.has_run()
            watch.expect(f"completed +{session_id}")
