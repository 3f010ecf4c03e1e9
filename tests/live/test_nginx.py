"""Behind a real nginx, under a path prefix."""

import pytest

from tests.clients import PATIENCE, await_state, read_text
from tests.contract.servers.opencode import scripted_case
from tests.rig.nginx import nginx

pytestmark = pytest.mark.live


def converse(server, client):
    """An approval, a failure, an abort and a deletion, each of which must come out right."""
    session_id = client.create_session(title="Behind nginx").id
    case = scripted_case(server, "approval")
    turn = client.send(session_id, case.prompt, on_request=lambda request: True)
    result = turn.wait(PATIENCE)
    assert (result.outcome, "".join(turn.text_stream), case.has_run()) == ("completed", case.answer, True)

    assert client.send(session_id, scripted_case(server, "failed").prompt).wait(PATIENCE).outcome == "failed"

    case = scripted_case(server, "gated")
    turn = client.send(session_id, case.prompt)
    case.wait_reached()
    await_state(client, session_id, "working")
    turn.abort()
    assert turn.wait(PATIENCE).outcome == "aborted"
    await_state(client, session_id, "idle")

    client.delete_session(session_id)
    assert session_id not in client.sessions


def test_text_streams_live_through_default_buffering(server, connect):
    with nginx(server.url) as url, connect(url, password=server.password) as client:
        case = scripted_case(server, "gated")
        turn = client.send(client.create_session(title="Streamed").id, case.prompt)
        read_text(turn.text_stream, case.head)
        assert client.connection.state == "live"
        case.release()
        assert turn.wait(PATIENCE).text == case.answer
        converse(server, client)


def test_turns_come_out_right_when_nginx_holds_the_stream_back(server, connect):
    with (
        nginx(server.url, "proxy_ignore_headers X-Accel-Buffering;") as url,
        connect(url, password=server.password) as client,
    ):
        assert client.connection.state == "polling"
        converse(server, client)
