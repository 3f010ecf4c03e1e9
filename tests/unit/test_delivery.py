"""A prompt arrives once, or its turn says why not."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnsync
from tests.clients import PATIENCE, await_state, read_until, until
from tests.transcripts import ending

PROMPT = "POST /session/*/prompt_async"
pytestmark = pytest.mark.usefixtures("short_pauses")


def is_away(client):
    return lambda: client.connection.state == "reconnecting"


@pytest.mark.parametrize("fault", ["lose_reply", "lose_request"])
def test_a_prompt_is_looked_up_before_it_is_sent_again(server, client, session_id, fault):
    getattr(server, fault)(PROMPT)
    with server.swallowing():
        turn = client.send(session_id, "Hello")
        script = server.next_turn()
        await_state(client, session_id, "working")
    script.say("Once")
    script.finish()
    assert (ending(turn), len(server.prompts)) == (("completed", "Once"), 1)


def test_a_turn_that_ends_before_the_servers_reply_does_not_come_back(server, client, session_id):
    events = client.events(session_id)
    with ThreadPoolExecutor() as pool, server.hold_next(PROMPT):
        sending = pool.submit(client.send, session_id, "Hello")
        script = server.next_turn()
        script.say("Quick")
        script.finish()
        read_until(events, turnsync.TurnEnded)
    assert ending(sending.result()) == ("completed", "Quick")
    assert client.sessions[session_id].state == "idle"


def test_a_prompt_that_the_server_refuses_raises_with_its_words(server, client, session_id):
    server.fail_next(PROMPT, 400)
    with pytest.raises(turnsync.TurnsyncError, match="HTTP 400: Scripted failure"):
        client.send(session_id, "Refused")
    assert client.sessions[session_id].state == "idle"
    client.send(session_id, "Taken", when_busy="reject")
    assert server.next_turn().prompt == "Taken"


def test_a_refused_ask_leaves_no_empty_session_behind(server, client, session_id):
    server.fail_next(PROMPT, 400)
    with pytest.raises(turnsync.TurnsyncError, match="HTTP 400"):
        client.ask("Refused")
    client.resync()
    assert list(client.sessions) == [session_id]


def test_a_held_prompt_that_is_refused_fails_and_the_queue_goes_on(server, client, session_id):
    _, refused, _ = (client.send(session_id, text) for text in "abc")
    server.fail_next(PROMPT, 400)
    server.next_turn().finish()
    assert server.next_turn().prompt == "c"
    assert (refused.result.outcome, "HTTP 400" in refused.result.error) == ("failed", True)


def test_a_prompt_that_keeps_breaking_the_server_is_given_up(server, client, session_id):
    broken = server.fail_next(PROMPT, 500, times=None)
    result = client.send(session_id, "Hello").wait(PATIENCE)
    assert (result.outcome, "HTTP 500" in result.error, len(broken.caught)) == ("failed", True, 5)


def test_a_rate_limited_prompt_is_held_for_retry_after_and_can_be_aborted(server, client, session_id):
    server.fail_next(PROMPT, 429, headers={"Retry-After": "3600"})
    turn = client.send(session_id, "Hello")
    with pytest.raises(TimeoutError):
        turn.wait(0.1)
    turn.abort()
    assert (turn.result.outcome, len(server.requests_to(PROMPT))) == ("aborted", 1)


def test_prompts_sent_in_an_outage_go_out_afterwards_in_order(server, client, session_id):
    with server.outage():
        until(client, is_away(client))
        _, withdrawn, _ = (client.send(session_id, text) for text in "abc")
        withdrawn.abort()
    server.next_turn().finish()
    server.next_turn()
    assert [prompt.text for prompt in server.prompts] == ["a", "c"]


def test_a_prompt_sent_in_an_outage_waits_for_a_turn_that_began_unseen(server, client, session_id):
    server.fail_next("GET /global/event", 502, times=None)
    with server.outage():
        until(client, is_away(client))
        client.send(session_id, "Ours")
        theirs = server.start_turn(session_id)
    await_state(client, session_id, "working")
    client.resync()
    assert not server.prompts
    theirs.finish()
    assert server.next_turn().prompt == "Ours"


def test_a_prompt_that_never_left_raises_on_close(server, client, session_id):
    with server.outage():
        turn = client.send(session_id, "Hello")
        client.close()
    with pytest.raises(turnsync.TurnsyncError, match="before the prompt was sent"):
        turn.wait(PATIENCE)


def test_a_prompt_is_lost_when_the_server_stays_away_for_the_turn_timeout(server, session_id, connect):
    client = connect(server.url, turn_timeout=0.1)
    with server.outage():
        result = client.send(session_id, "Hello").wait(PATIENCE)
    assert (result.outcome, "Could not reach" in result.error) == ("lost", True)


def test_a_session_that_was_deleted_unseen_raises_and_leaves_the_mirror(server, client, session_id):
    with server.swallowing():
        server.delete_session(session_id)
    with pytest.raises(turnsync.SessionNotFound):
        client.send(session_id, "Hello")
    assert session_id not in client.sessions


def test_a_cancelled_send_is_not_sent_again(server, session_id):
    async def main():
        async with turnsync.aconnect(server.url) as client:
            with server.hold_next("GET /permission") as held:
                server.lose_request(PROMPT)
                sending = asyncio.create_task(client.send(session_id, "Cancelled"))
                await asyncio.to_thread(held.wait_until_reached)
                sending.cancel()
                await asyncio.wait([sending])
            await client.send(session_id, "Next")
            return (await asyncio.to_thread(server.next_turn)).prompt

    assert asyncio.run(main()) == "Next"
