"""Answering permissions and questions, by hand and through `on_request`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.clients import PATIENCE, await_state, until
from turnsync.testing import ScriptedServer

REPLY = "POST /permission/*/reply"


def waiting_on(client, session_id):
    [request] = await_state(client, session_id, "waiting").requests
    return request


def plain(decision):
    return lambda request: decision


def awaited(decision):
    async def decide(request):
        await asyncio.sleep(0)
        return decision

    return decide


@pytest.mark.parametrize("handler", [plain, awaited])
@pytest.mark.parametrize(("decision", "reply"), [(True, "once"), (False, "reject")])
def test_a_handler_decides_a_subagents_permission(server, client, session_id, handler, decision, reply):
    client.send(session_id, "Hello", on_request=handler(decision))
    asked = server.next_turn().subagent().ask_permission("make")
    asked.wait()
    assert asked.reply == reply


@pytest.mark.parametrize(
    ("given", "stored"), [(" b ", ["B"]), (["a", "Other"], ["A", "Other"]), ([["A"]], ["A"])]
)
def test_a_handler_answers_with_labels_in_any_case_or_its_own_words(
    server, client, session_id, given, stored
):
    client.send(session_id, "Hello", on_request=plain(given))
    asked = server.next_turn().ask_question("Which?", ["A", "B"], multiple=True)
    asked.wait()
    assert asked.answers == [stored]


def test_a_handler_that_returns_none_is_called_once_across_reconnects(server, client, session_id):
    calls, called = [], threading.Event()
    client.send(session_id, "Hello", on_request=lambda request: calls.append(request) or called.set())
    asked = server.next_turn().ask_permission("make")
    assert called.wait(PATIENCE)
    server.drop_connections()
    until(client, lambda: client.connection.resyncs > 1)
    client.follow(session_id, on_request=calls.append)
    assert (calls, asked.reply) == ([waiting_on(client, session_id)], None)
    assert client.approve(calls[0], always=True)
    assert asked.reply == "always"


def test_a_follower_gets_the_request_that_is_already_waiting(server, client, session_id):
    asked = server.start_turn(session_id).ask_permission("make")
    waiting_on(client, session_id)
    client.follow(session_id, on_request=plain(True))
    assert asked.wait()


def test_a_steering_prompts_handler_gets_the_request_that_blocks_it(server, client, session_id):
    asked = server.start_turn(session_id).ask_permission("make")
    waiting_on(client, session_id)
    client.send(session_id, "And this", when_busy="steer", on_request=plain(True))
    assert asked.wait()


def test_a_held_prompts_handler_does_not_decide_for_the_turn_before_it(server, client, session_id):
    client.send(session_id, "Careful")
    client.send(session_id, "Carefree", on_request=plain(True))
    asked = server.next_turn().ask_permission("rm -rf build")
    assert client.reject(waiting_on(client, session_id), "No")
    assert (asked.reply, asked.message) == ("reject", "No")


def raising(request):
    raise RuntimeError("Oops")


async def raising_later(request):
    raise RuntimeError("Oops")


@pytest.mark.parametrize("handler", [raising, raising_later, plain("no"), plain(1)])
def test_a_handler_that_fails_is_logged_and_approves_nothing(server, client, session_id, caplog, handler):
    logged = threading.Event()
    caplog.handler.addFilter(lambda record: logged.set() or True)
    try:
        client.send(session_id, "Hello", on_request=handler)
        asked = server.next_turn().ask_permission("make")
        assert logged.wait(PATIENCE)
    finally:
        caplog.handler.filters.clear()
    client.resync()
    assert (asked.reply, "is still waiting" in caplog.text) == (None, True)
    assert client.approve(waiting_on(client, session_id))


def test_a_handler_that_blocks_holds_up_nothing_and_its_late_yes_is_dropped(server, client, session_id):
    asking, go = threading.Event(), threading.Event()
    turn = client.send(session_id, "Hello", on_request=lambda _: asking.set() or go.wait(PATIENCE))
    server.next_turn().ask_permission("make")
    assert asking.wait(PATIENCE)
    turn.abort()
    assert turn.result.outcome == "aborted"
    go.set()
    client.resync()
    assert not server.requests_to(REPLY)


@pytest.mark.usefixtures("short_pauses")
def test_a_handlers_decision_outlasts_an_outage(server, client, session_id):
    asking, go = threading.Event(), threading.Event()
    client.send(session_id, "Hello", on_request=lambda _: asking.set() or go.wait(PATIENCE))
    asked = server.next_turn().ask_permission("make")
    assert asking.wait(PATIENCE)
    with server.outage():
        failed = len(server.requests_to("GET /permission")) + 2
        go.set()
        server.wait_for_request("GET /permission", failed)
    assert asked.wait()


def test_a_wait_blocked_on_a_request_with_no_handler_warns_once(server, client, session_id, caplog):
    turn = client.send(session_id, "Hello")
    server.next_turn().ask_permission("make")
    waiting_on(client, session_id)
    client.resync()
    assert not caplog.records
    for _ in range(2):
        with pytest.raises(TimeoutError):
            turn.wait(0.01)
    [warning] = caplog.records
    assert (warning.levelname, "on_request=" in warning.message) == ("WARNING", True)


@pytest.mark.usefixtures("short_pauses")
@pytest.mark.parametrize("fault", ["lose_reply", "lose_request"])
def test_an_approval_survives_a_lost_request_or_reply(server, client, session_id, fault):
    asked = server.start_turn(session_id).ask_permission("make")
    getattr(server, fault)(REPLY)
    assert client.approve(waiting_on(client, session_id)) is True
    assert (asked.reply, client.sessions[session_id].requests) == ("once", ())


def test_of_several_replies_at_once_exactly_one_takes_effect(server, client, session_id):
    server.start_turn(session_id).ask_permission("make")
    with ThreadPoolExecutor(4) as pool:
        effects = list(pool.map(client.approve, [waiting_on(client, session_id)] * 4))
    assert (sum(effects), len(server.requests_to(REPLY))) == (1, 1)


def test_a_request_that_died_unseen_is_not_approved(server, client, session_id):
    script = server.start_turn(session_id)
    asked = script.ask_permission("make")
    request = waiting_on(client, session_id)
    with server.swallowing():
        script.abort()
    assert (client.approve(request), asked.reply) == (False, None)


def test_dead_requests_are_rejected_before_our_next_prompt(server, client, session_id):
    script = server.start_turn(session_id)
    dead = script.ask_permission("rm a")
    script.abort()
    client.resync()
    client.send(session_id, "Hello")
    server.next_turn()
    assert dead.reply == "reject"


def test_always_goes_as_once_while_a_dead_request_is_listed(server, session_id, connect):
    script = server.start_turn(session_id)
    dead = script.ask_permission("rm a")
    script.abort()
    live = server.start_turn(session_id).ask_permission("rm b")
    client = connect(server.url)
    assert client.approve(waiting_on(client, session_id), always=True)
    assert (dead.reply, live.reply) == (None, "once")


def test_a_handler_may_reply_through_the_client_itself(connect):
    with ScriptedServer(lambda turn: turn.say(str(turn.ask_permission("make").wait()))) as server:
        client = connect(server.url)
        result = client.ask("Hello", on_request=lambda each: client.reject(each, "No"), timeout=PATIENCE)
        assert result.text == "False"
