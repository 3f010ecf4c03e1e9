"""Connecting: URLs as people paste them, and one clear error for each way of getting it wrong."""

import base64
import threading

import pytest

import turnsync
from turnsync.backends.address import parse_address
from turnsync.testing import ScriptedServer

ROOT = "http://127.0.0.1:4096"


@pytest.mark.parametrize(
    "pasted",
    [
        "http://127.0.0.1:4096/",
        "  http://127.0.0.1:4096\n",
        "127.0.0.1:4096",
        "//127.0.0.1:4096",
        ":4096",
        "4096",
        "HTTP://127.0.0.1:4096",
        "http://0.0.0.0:4096",
        "ws://127.0.0.1:4096",
        "<http://127.0.0.1:4096>",
        '"http://127.0.0.1:4096",',
        "opencode server listening on http://127.0.0.1:4096.",
        "http://user:secret@127.0.0.1:4096/?x=1#top",
    ],
)
def test_a_pasted_url_gives_the_servers_root(pasted):
    assert parse_address(pasted).roots == (ROOT,)


def test_a_proxys_prefix_is_kept_and_tried_before_shorter_ones():
    roots = parse_address("https://[::1]/tools/agent/api/info").roots
    assert roots == ("https://[::1]/tools/agent/api/info", "https://[::1]/tools/agent")


@pytest.mark.parametrize("page", ["/doc", "/global/event", "/session/status", "/L3Byb2plY3Q/session/ses_1a"])
def test_the_url_of_a_page_or_endpoint_finds_the_server(server, session_id, connect, page):
    if page.startswith("/session"):
        server.fail_next(f"{page}/*", 404, times=None)
    client = connect(server.url + page)
    assert (client.url, list(client.sessions)) == (server.url, [session_id])
    assert {request.method for request in server.requests} == {"GET"}


def test_credentials_in_the_url_are_used_and_not_shown(connect):
    with ScriptedServer(password="p@ss") as server:
        token = base64.b64encode(b"opencode:p@ss").decode()
        for url in (server.url.replace("//", "//opencode:p%40ss@"), f"{server.url}/?auth_token={token}"):
            assert connect(url).url == server.url


@pytest.mark.parametrize("url", ["", "not a url", "ftp://127.0.0.1", "http://", "127.0.0.1:99999"])
def test_what_is_no_url_is_refused_with_an_example(url):
    with pytest.raises(turnsync.ConnectError, match="should look like"):
        parse_address(url)


def test_a_stopped_server_gives_one_clear_error_and_leaves_no_thread(connect, caplog):
    with ScriptedServer() as server:
        url = server.url
    before = set(threading.enumerate())
    with pytest.raises(turnsync.ConnectError, match=f"{url}.*Check that the server is running"):
        connect(url)
    assert not [each for each in set(threading.enumerate()) - before if each.name == "turnsync"]
    assert not caplog.records


def test_an_html_page_is_called_that(server, connect):
    with pytest.raises(turnsync.ProtocolError, match="HTML page"):
        connect(server.url + "/blog")


def test_a_redirect_names_its_target_and_is_not_followed(server, connect):
    server.fail_next("*", 302, times=None, headers={"Location": f"{server.url}/login"})
    with pytest.raises(turnsync.ConnectError, match=r"redirects to .*/login"):
        connect(server.url)
    assert not server.requests_to("/login")


def test_a_session_list_that_keeps_failing_fails_the_connect(server, connect):
    server.fail_next("/experimental/session", 500, times=None)
    with pytest.raises(turnsync.ConnectError, match="HTTP 500"):
        connect(server.url)


def test_a_first_snapshot_that_fails_once_is_tried_again(server, session_id, connect):
    server.start_turn(session_id)
    server.fail_next("/session/status", 500)
    assert connect(server.url).sessions[session_id].state == "working"
