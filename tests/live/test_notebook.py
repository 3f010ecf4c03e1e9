"""The example notebook, the displays and the monitor against real opencode."""

from pathlib import Path

import pytest

import turnsync
from tests.clients import PATIENCE
from tests.notebooks import MonitorView, run_example, shown
from tests.rig import scripts

pytestmark = pytest.mark.live


def test_the_example_runs_against_a_real_server(own_server, tmp_path):
    cells = run_example(tmp_path, TURNSYNC_URL=own_server.url, TURNSYNC_PASSWORD=own_server.password)
    assert own_server.backend in shown(cells["connect"])
    assert "Answer to" in shown(cells["ask"])
    assert "Answer to" in shown(cells["transcript"])
    assert "Tour of the project" in shown(cells["sessions-frame"])
    assert "completed" in shown(cells["turns-frame"])
    assert own_server.password not in str(cells)


def test_the_monitor_approves_a_subagents_command_after_an_outage(server, proxy, connect):
    client = connect(proxy.url, password=server.password, directory=server.make_directory())
    session = client.create_session(title="Parent")
    marker = Path(session.directory, "approved")
    view = MonitorView(client)
    turn = client.send(session.id, scripts.subagent(scripts.approval(marker)))
    view.shows("waiting +Parent.*waiting +↳")
    proxy.refuse()
    view.shows("last known states")
    proxy.restore()
    view.shows("live")
    assert not marker.exists()
    view.button("Approve").click()
    result = turn.wait(PATIENCE)
    assert marker.exists()
    view.shows("idle +Parent")
    assert "ts-badge ts-completed" in result._repr_html_()
    row = turnsync.to_pandas(client.turns(session.id)).iloc[0]
    assert row[["outcome", "text", "tool_calls"]].tolist() == ["completed", result.text, 1]
    assert row["tokens"] > 0


def test_the_monitor_answers_one_question_and_rejects_a_command(server, connect):
    client = connect(server.url, password=server.password, directory=server.make_directory())
    session = client.create_session(title="Asks")
    view = MonitorView(client)
    turn = client.send(session.id, scripts.question())
    view.button("Answer")
    view.picker.value = scripts.OPTIONS[1]
    view.button("Answer").click()
    parts = [part for message in turn.wait(PATIENCE).messages for part in message.parts]
    (call,) = [part for part in parts if isinstance(part, turnsync.ToolPart)]
    assert scripts.OPTIONS[1] in call.output
    view.shows("idle +Asks")

    turn = client.send(session.id, scripts.approval("rejected"))
    view.button("Approve")
    view.button("Reject").click()
    html = turn.wait(PATIENCE)._repr_html_().partition("</style>")[2]
    assert "ts-rejected" in html
    assert "ts-failed" not in html
    assert not Path(session.directory, "rejected").exists()
