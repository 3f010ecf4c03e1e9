"""What a resume says about a Hermes Studio session. The tests play the agent."""

import asyncio
import json
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial

import pytest
from attrs import evolve

import turnsync
from tests.clients import PATIENCE, await_state, only, read_text, read_until, until
from tests.rig.hermes import TOKEN, Studio
from tests.rig.proxy import FaultProxy
from turnsync.backends.hermes import Hermes
from turnsync.events import TurnEnded, TurnStarted

DAY = 86400


@pytest.fixture
def studio():
    with Studio() as studio:
        studio.add_session("s")
        yield studio


@pytest.fixture
def proxy(studio):
    with FaultProxy(studio.url) as proxy:
        yield proxy


@pytest.fixture
def client(proxy):
    with turnsync.connect(proxy.url, token=TOKEN, recheck_after=PATIENCE) as client:
        yield client


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(Hermes, "traits", evolve(Hermes.traits, poll_every=0.03))


@contextmanager
def away(client, proxy):
    resyncs = client.connection.resyncs
    proxy.refuse()
    until(client, lambda: client.connection.state == "reconnecting")
    yield
    proxy.restore()
    until(client, lambda: client.connection.resyncs > resyncs)


def start(studio, prompt="Go", session_id="s"):
    studio.prompt(session_id, prompt)
    studio.publish(session_id, "run.started", run_id=prompt)


def call(studio, command, *, asks):
    arguments = json.dumps({"command": command})
    studio.publish("s", "tool.started", tool_call_id=command, name="terminal", arguments=arguments)
    if asks:
        studio.publish("s", "approval.requested", run_id="Go", approval_id=command, command=command)


def test_only_recent_and_watched_sessions_are_resumed_and_again_after_each_connect(studio, proxy):
    limit = Hermes.traits.max_scopes
    for age in range(1, limit + 5):
        studio.add_session(f"recent-{age}", age=100 * age)
    for name in ("old", "watched"):
        studio.add_session(name, age=2 * DAY)
    newest = {"s", *(f"recent-{age}" for age in range(1, limit))}
    with turnsync.connect(proxy.url, token=TOKEN) as client:
        assert sorted(each["session_id"] for each in studio.commands("resume")) == sorted(newest)
        assert {each.id for each in client.sessions.values() if each.state != "unknown"} == newest
        events = client.events("watched")
        await_state(client, "watched", "idle")
        with away(client, proxy):
            studio.received.clear()
        assert {each["session_id"] for each in studio.commands("resume")} == {*newest, "watched"}
        assert client.sessions["old"].state == "unknown"
        start(studio, session_id="watched")
        assert read_until(events, TurnStarted)[-1].session_id == "watched"


def test_resumes_go_out_two_at_a_time(studio):
    for number in range(9):
        studio.add_session(f"s{number}")
    unanswered, most = [], []

    def answer_in_a_while(socket, session_id):
        unanswered.append(session_id)
        most.append(len(unanswered))
        answer = partial(type(studio).on_resume, studio, socket, session_id)
        asyncio.get_running_loop().call_later(0.02, lambda: (unanswered.remove(session_id), answer()))

    studio.on_resume = answer_in_a_while
    with turnsync.connect(studio.url, token=TOKEN) as client:
        assert {each.state for each in client.sessions.values()} == {"idle"}
    assert len(most) >= 9
    assert max(most) <= 2


def test_a_run_that_a_poll_finds_is_left_to_start_before_its_first_resume(studio, quick_polls, monkeypatch):
    monkeypatch.setattr("turnsync.backends.hermes.channel._WARM_START", PATIENCE)
    with turnsync.connect(studio.url, token=TOKEN) as client:
        studio.now = studio.clock() + 5
        start(studio, session_id="new")
        until(client, lambda: "new" in client.sessions)
        # It travels behind any resume that has gone out.
        client.messages(client.create_session().id)
        assert "new" not in [each["session_id"] for each in studio.commands("resume")]


def test_an_idle_resume_clears_the_run_its_timer_and_its_requests(studio, proxy, client):
    start(studio)
    call(studio, "rm a", asks=True)
    [request] = await_state(client, "s", "waiting").requests
    with away(client, proxy):
        studio.restart()
    session = client.sessions["s"]
    assert (session.state, session.started_at, session.requests) == ("idle", None, ())
    assert client.approve(request) is False
    assert studio.commands("approval.respond") == []


def test_an_unconfirmed_resume_clears_nothing_until_one_is_confirmed(studio, proxy, client):
    start(studio)
    call(studio, "rm a", asks=True)
    before = await_state(client, "s", "waiting")
    turn = client.follow("s")
    with away(client, proxy):
        studio.restart()
        studio.agent_is_down = True
    session = client.sessions["s"]
    assert (session.state, session.requests, session.working) == ("waiting", before.requests, True)
    assert session.started_at is not None

    studio.agent_is_down = False
    client.resync()
    assert studio.conversation("s").snapshot()["events"][0]["event"] == "run.reattach_failed"
    assert turn.wait(PATIENCE).outcome == "interrupted"
    assert client.sessions["s"].state == "idle"


def test_a_prompt_for_an_unconfirmed_session_goes_out_once_the_agent_is_back(studio, quick_polls):
    studio.agent_is_down = True
    with turnsync.connect(studio.url, token=TOKEN) as client:
        assert client.sessions["s"].state == "unknown"
        client.send("s", "Go")
        client.resync()
        studio.agent_is_down = False
        assert studio.await_command("run")["input"] == "Go"


def test_a_refused_resume_leaves_its_session_unknown(studio):
    studio.on_resume = lambda socket, session_id: studio.send(
        [socket], session_id, "run.failed", {"error": "No"}
    )
    with turnsync.connect(studio.url, token=TOKEN) as client:
        assert client.sessions["s"].state == "unknown"


@pytest.mark.parametrize(
    ("extra", "second"), [({}, 1_700_000_000), ({"runStartedAt": 1_700_000_005_000}, 1_700_000_005)]
)
def test_the_start_time_is_the_servers_and_survives_a_reconnect(studio, proxy, extra, second):
    studio.now, studio.conversation("s").extra = 1_700_000_000, dict(extra)
    start(studio)
    with turnsync.connect(proxy.url, token=TOKEN) as client:
        assert client.sessions["s"].started_at == datetime.fromtimestamp(second, UTC)
        with away(client, proxy):
            studio.conversation("s").extra = dict.fromkeys(extra, 1_700_000_099_000)
        assert client.sessions["s"].started_at == datetime.fromtimestamp(second, UTC)


def test_background_work_keeps_the_subscription_without_reading_as_working(studio, proxy, client):
    studio.conversation("s").extra = {"backgroundPending": 2}
    client.resync()
    with away(client, proxy):
        for place in range(Hermes.traits.max_scopes):
            studio.add_session(f"newer-{place}", age=-5)
    assert (client.sessions["s"].state, client.sessions["s"].background_pending) == ("idle", 2)
    studio.conversation("s").extra = {"backgroundPending": 0}
    start(studio)
    until(client, lambda: client.sessions["s"].working and not client.sessions["s"].background_pending)


def test_background_work_that_ends_without_a_turn_is_noticed(studio, quick_polls):
    studio.conversation("s").extra = {"backgroundPending": 1}
    with turnsync.connect(studio.url, token=TOKEN) as client:
        assert client.sessions["s"].background_pending == 1
        studio.conversation("s").extra = {"backgroundPending": 0}
        until(client, lambda: client.sessions["s"].background_pending == 0)


def test_polls_find_what_the_server_does_not_announce(studio, quick_polls):
    with turnsync.connect(studio.url, token=TOKEN) as client:
        start(studio, session_id="new")
        assert await_state(client, "new", "working").directory == "/project"
        studio.rest("POST", ("hermes", "sessions", "new", "rename"), {}, {"title": "Renamed"})
        studio.rest("DELETE", ("hermes", "sessions", "s"), {})
        until(client, lambda: "s" not in client.sessions and client.sessions["new"].title == "Renamed")


def test_a_request_that_timed_out_is_not_revived_by_the_snapshot(studio):
    start(studio)
    call(studio, "rm a", asks=True)
    studio.publish("s", "tool.completed", tool_call_id="rm a", output='{"status": "blocked"}')
    call(studio, "sleep 9", asks=False)
    with turnsync.connect(studio.url, token=TOKEN) as client:
        assert client.sessions["s"].state == "working"


def test_a_late_joiner_sees_the_second_request_although_it_is_listed_before_the_first_ones_end(studio):
    start(studio)
    call(studio, "rm a", asks=True)
    studio.publish("s", "approval.resolved", run_id="Go", approval_id="rm a", choice="once")
    studio.publish("s", "tool.completed", tool_call_id="rm a", output="{}")
    call(studio, "rm b", asks=True)
    with turnsync.connect(studio.url, token=TOKEN) as client:
        assert [request.title for request in client.sessions["s"].requests] == ["terminal: rm b"]


def test_a_question_that_nobody_answers_ends_with_its_call(studio, client):
    start(studio)
    studio.publish("s", "tool.started", tool_call_id="c", name="clarify", arguments='{"question": "Which?"}')
    studio.publish("s", "clarify.requested", run_id="Go", clarify_id="q", question="Which?", choices=None)
    assert await_state(client, "s", "waiting").requests[0].title == "Which?"
    studio.publish("s", "tool.completed", tool_call_id="c", output="{}")
    assert await_state(client, "s", "working").requests == ()


def test_a_turn_that_ends_and_another_that_begins_unseen_are_both_announced(studio, proxy, client):
    events = client.events("s")
    start(studio, "First")
    studio.publish("s", "message.delta", delta="one ")
    await_state(client, "s", "working")
    first = client.follow("s")
    stream = first.text_stream
    read_text(stream, "one ")
    with away(client, proxy):
        studio.publish("s", "message.delta", delta="two")
        studio.publish("s", "run.completed", run_id="First")
        start(studio, "Second")
        studio.publish("s", "message.delta", delta="three ")
    assert ("".join(stream), first.wait(PATIENCE).outcome) == ("two", "completed")
    second = client.follow("s")
    studio.publish("s", "message.delta", delta="four")
    studio.publish("s", "run.failed", run_id="Second", error="Broke")
    result = second.wait(PATIENCE)
    assert (result.outcome, result.text, result.error) == ("failed", "three four", "Broke")
    client.close()
    assert [type(each) for each in only(events, TurnStarted | TurnEnded)] == 2 * [TurnStarted, TurnEnded]


def test_a_run_whose_prompt_is_not_stored_yet_does_not_take_the_last_answer_for_its_own(studio, monkeypatch):
    monkeypatch.setattr("turnsync.backends.hermes.channel._COLD_START", 0)
    studio.add_session("s", turns=[("Earlier", "Answer")]).working = True
    with turnsync.connect(studio.url, token=TOKEN) as client:
        turn = client.follow("s")
        client.messages("s")
        start(studio)
        studio.publish("s", "message.delta", delta="New")
        assert next(turn.text_stream) == "New"
        studio.publish("s", "run.completed", run_id="Go")
        assert turn.wait(PATIENCE).text == "New"
        assert [each.text for each in client.messages("s")] == ["Earlier", "Answer", "Go", "New"]


def test_a_run_without_a_prompt_works_from_now_and_joins_the_last_reply(studio):
    studio.add_session("s", age=3600, turns=[("Earlier", "Answer.")])
    with turnsync.connect(studio.url, token=TOKEN) as client:
        events, earlier = client.events("s"), client.messages("s")
        studio.conversation("s").working = True
        studio.publish("s", "run.started")
        studio.publish("s", "message.delta", delta=" More.")
        await_state(client, "s", "working")
        client.resync()
        assert client.sessions["s"].started_at > earlier[0].created_at
        studio.publish("s", "run.completed")
        assert read_until(events, TurnEnded)[-1].outcome == "completed"
        assert [each.text for each in client.messages("s")] == ["Earlier", "Answer. More."]


def test_a_turn_longer_than_the_snapshot_still_waits_and_ends(studio):
    start(studio)
    for place in range(80):
        call(studio, f"echo {place}", asks=False)
        studio.publish("s", "tool.completed", tool_call_id=f"echo {place}", output="{}")
    studio.restart()
    studio.conversation("s").working = True
    with turnsync.connect(studio.url, token=TOKEN) as client:
        turn = client.follow("s")
        call(studio, "rm a", asks=True)
        await_state(client, "s", "waiting")
        studio.publish("s", "tool.completed", tool_call_id="rm a", output="{}")
        studio.publish("s", "message.delta", delta="Done")
        studio.publish("s", "run.completed")
        result = turn.wait(PATIENCE)
        assert (result.outcome, result.text, len(result.messages[-1].parts)) == ("completed", "Done", 82)


def test_an_evicted_session_streams_again_when_it_is_followed(studio, client):
    start(studio)
    studio.publish("s", "message.delta", delta="one ")
    await_state(client, "s", "working")
    client.resync()
    client.evict("s")
    stream = client.follow("s").text_stream
    read_text(stream, "one ")
    studio.publish("s", "message.delta", delta="two")
    assert next(stream) == "two"


def test_a_repeated_end_does_not_end_the_next_run(studio, client):
    events = client.events("s")
    start(studio, "First")
    studio.publish("s", "abort.completed", run_id="First")
    start(studio, "Second")
    studio.do(lambda: studio.send(studio._rooms["s"], "s", "abort.completed", {"run_id": "First"}))
    studio.publish("s", "run.completed", run_id="Second")
    assert [read_until(events, TurnEnded)[-1].outcome for _ in range(2)] == ["aborted", "completed"]


def test_an_emoji_split_between_a_snapshot_and_a_delta_is_whole(studio):
    start(studio)
    studio.publish("s", "message.delta", delta="Hi \ud83d")
    with turnsync.connect(studio.url, token=TOKEN) as client:
        stream = client.follow("s").text_stream
        read_text(stream, "Hi ")
        studio.publish("s", "message.delta", delta="\ude00")
        assert next(stream) == "\U0001f600"
