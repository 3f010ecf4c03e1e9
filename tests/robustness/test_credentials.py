"""Credentials are in no log, repr or error, and follow no redirect, whatever the server."""

import asyncio
import base64
import gc
import json
import logging
import threading
import traceback
from urllib.parse import quote, quote_plus

import httpx
import pytest

import turnsync
from tests.robustness.servers import meddling, response, serving
from turnsync.backends.address import Credentials
from turnsync.backends.http import Http
from turnsync.client.options import configure
from turnsync.display.html import render

HEADER_SECRET = "the-proxy's-secret"


@pytest.fixture
def logged(caplog):
    """All that the client's thread has logged, with every logger at DEBUG. Stand-ins have other threads."""
    for name in (None, "socketio.client", "engineio.client", *logging.root.manager.loggerDict):
        caplog.set_level(logging.DEBUG, name)

    def logged():
        gc.collect()  # Unclosed sessions and unread exceptions are logged as they are collected.
        ours = [each for each in caplog.records if each.thread == threading.get_ident()]
        assert any(each.name.startswith("httpcore") for each in ours)
        return [caplog.handler.format(each) for each in ours]

    gc.freeze()
    yield logged
    gc.unfreeze()


def basic(password):
    return base64.b64encode(f"opencode:{password}".encode()).decode()


def assert_no_secret(served, texts):
    secrets = (served.secret, HEADER_SECRET, "hermes-token")
    forms = {form for each in secrets for form in (each, quote(each, safe=""), basic(each))}
    assert [text for text in texts if any(form in text for form in forms)] == []


def describe(error):
    return [repr(error), repr(vars(error)), "".join(traceback.format_exception(error))]


async def visit(url, options):
    """All that a user may print of a connect, whether it works or not."""
    options = {**options, "headers": {"X-Proxy-Key": HEADER_SECRET}}
    shown = [repr(configure(url, **options))]
    try:
        async with turnsync.aconnect(url, **options) as client:
            shown += [
                repr(client),
                render(client),
                client.url,
                repr(client.sessions),
                repr(client.connection),
            ]
            error = client.connection.error
    except turnsync.TurnsyncError as raised:
        error = raised
    return error, shown + (describe(error) if error else [])


def test_credentials_inside_the_url_work_and_are_shown_nowhere(served, logged):
    options = {name: value for name, value in served.options.items() if name not in ("password", "token")}
    secret = quote(served.secret, safe="")

    async def main():
        async with meddling(served) as url:
            urls = [f"{url}/?token={secret}", f"{url}/#token={secret}"]
            if "password" in served.options:
                urls = [url.replace("//", f"//:{secret}@")]
                urls += [f"{url}?auth_token={basic(served.secret)}"] * ("opencode" in options["backend"])
            return [await visit(each, options) for each in urls]

    errors, shown = zip(*asyncio.run(main()), strict=True)
    assert not any(errors)
    assert_no_secret(served, [*(text for each in shown for text in each), *logged()])


async def fail_each_request(served, answer, **options):
    """Connect once for each path that a connect asks for, with `answer` given on that path."""
    paths = set()

    async def visit_with(meddle):
        async with meddling(served, meddle) as url:
            return await visit(url, served.options | options)

    def failing(chosen):
        return lambda path, request: answer(request) if path == chosen else None

    error, shown = await visit_with(lambda path, request: paths.add(path))
    assert error is None and len(paths) > 1
    visits = await asyncio.gather(*(visit_with(failing(path)) for path in sorted(paths)))
    return [error for error, _ in visits], shown + [text for _, texts in visits for text in texts]


@pytest.mark.parametrize(
    "status", [307, *(pytest.param(each, marks=pytest.mark.slow) for each in (301, 302))]
)
def test_no_request_or_socket_follows_a_redirect_to_another_origin(served, logged, status):
    arrived = []

    async def main():
        elsewhere = await asyncio.start_server(
            lambda _, writer: arrived.append(writer.close()), "127.0.0.1", 0
        )
        target = f"http://127.0.0.1:{elsewhere.sockets[0].getsockname()[1]}/moved"
        async with elsewhere, httpx.AsyncClient(follow_redirects=True, trust_env=False) as eager:
            return await fail_each_request(
                served, lambda request: response(status, location=target), http_client=eager
            )

    errors, shown = asyncio.run(main())
    assert arrived == []
    assert sum("redirects to" in str(error) for error in errors) >= 2
    assert_no_secret(served, shown + logged())


def echo(status):
    def answer(request):
        secrets_first = [line for line in request.split("\r\n") if "-Key" in line or "uthoriz" in line]
        return response(status, json.dumps({"message": " ".join([*secrets_first, request[-80:]])}))

    return answer


FAILURES = {
    "401": echo(401),
    "404": echo(404),
    "500": echo(500),
    "200": echo(200),
    "cut": lambda request: b"",
}


@pytest.mark.parametrize(
    "failure", [pytest.param(each, marks=[pytest.mark.slow] * (each != "500")) for each in FAILURES]
)
def test_a_failure_of_any_request_shows_no_secret_even_if_the_server_echoes_it(served, logged, failure):
    errors, shown = asyncio.run(fail_each_request(served, FAILURES[failure]))
    assert any(errors)
    assert_no_secret(served, shown + logged())


@pytest.mark.parametrize(
    "spell", [str, quote, quote_plus, lambda text: quote(text, safe=""), json.dumps, repr]
)
def test_an_echoed_secret_is_hidden_however_it_is_escaped(spell):
    password = 'front/é "\\ back'
    http = Http(None, "", Credentials(password=password, token="front"))
    said = http.quote(f"Bad login: {spell(password)}")
    assert said.replace('"', "").replace("'", "") == "Bad login: ***"


def test_a_gateway_that_echoes_the_token_in_its_refusal_does_not_get_it_shown(tmp_path, logged):
    with serving("openclaw", tmp_path) as served:
        served.server.refusals = [
            {"message": f"bad {served.secret}", "details": {"code": "AUTH_TOKEN_MISMATCH"}}
        ]
        error, shown = asyncio.run(visit(served.url, served.options))
    assert "bad ***" in str(error)
    assert_no_secret(served, shown + logged())


def test_a_secret_is_hidden_before_a_long_text_is_cut():
    assert "abcd" not in Http(None, "", Credentials(token="abcdefghijkl")).quote("x" * 294 + "abcdefghijkl")


@pytest.mark.parametrize(
    "url",
    [
        "http://me:sec/ret@127.0.0.1:4096",
        "http://me:123/secret@127.0.0.1:4096",
        "http://me:123?secret@127.0.0.1:4096",
        "http://me:123#secret@127.0.0.1:4096",
        "http://me:123 secret@127.0.0.1:4096",
        "http://me:top@secret/ret@127.0.0.1:4096",
        "http://me:top@secret?ret@127.0.0.1:4096",
        "http://me:top@secret ret@127.0.0.1:4096",
        "ftp://me:secret@127.0.0.1",
        "http://me:secret@127.0.0.1:99999",
    ],
)
def test_a_url_that_would_take_part_of_its_password_for_the_host_is_refused_and_not_repeated(url):
    with pytest.raises(turnsync.ConnectError, match="password=") as raised:
        configure(url)
    assert "secret" not in "".join(describe(raised.value))


@pytest.mark.parametrize(
    ("url", "root"),
    [
        ("http://me:p@ss@127.0.0.1:4096", "http://127.0.0.1:4096"),
        ("http://127.0.0.1:4096/?token=a@b", "http://127.0.0.1:4096"),
        ("http://127.0.0.1:8000/user/me%40home/proxy", "http://127.0.0.1:8000/user/me%40home/proxy"),
    ],
)
def test_an_at_sign_that_cannot_end_a_password_is_accepted(url, root):
    assert configure(url).address.roots == (root,)


BAD_HEADERS = [
    {"token": "secret\r\nX-Other: 1"},
    {"token": "secreté"},
    {"headers": {"X-Key": "secret\nmore"}},
    {"headers": {"X-Key": b"secret"}},
    {"headers": {"Authorization: Bearer secret": ""}},
    {"headers": "Authorization: Bearer secret"},
]


@pytest.mark.parametrize("options", BAD_HEADERS)
def test_what_no_header_can_carry_is_refused_at_once_and_not_repeated(options):
    with pytest.raises((ValueError, TypeError), match="header") as raised:
        configure("http://127.0.0.1:4096", **options)
    assert "secret" not in "".join(describe(raised.value))
