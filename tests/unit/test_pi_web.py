"""The pi-web backend over real sockets, against the stand-in. The contract suite covers the rest."""

import json
import logging

import pytest

import turnsync
from tests.clients import PATIENCE, await_state, only, read_text, read_until, until
from tests.rig import scripts
from tests.rig.pi_web import PiWebServer
from tests.rig.process import wait_for
from tests.rig.proxy import FaultProxy
from turnsync import ToolPart, TurnEnded, TurnStarted
from turnsync.backends import wire

both_wires = pytest.mark.parametrize("server", [False, True], ids=["current", "old"], indirect=True)


@pytest.fixture
def server(request):
    with PiWebServer(old=getattr(request, "param", False)) as server:
        yield server


@pytest.fixture
def proxy(server):
    with FaultProxy(server.url) as proxy:
        yield proxy


@pytest.fixture
def client(server, proxy):
    with turnsync.connect(proxy.url, backend="pi-web", token=server.token, recheck_after=0.05) as client:
        yield client


@pytest.fixture
def other(server):
    """Connects another client, past the proxy."""
    return lambda **options: turnsync.connect(server.url, backend="pi-web", token=server.token, **options)


@pytest.fixture
def sid(client):
    return client.create_session().id


def edges(client, events):
    client.resync()
    client.close()
    return [
        getattr(each, "outcome", "started") for each in events if isinstance(each, TurnStarted | TurnEnded)
    ]


def tools(messages):
    return [part for message in messages for part in message.parts if isinstance(part, ToolPart)]


def fail(client, sid, then):
    assert client.send(sid, scripts.fail_then(then)).wait(PATIENCE).outcome == "failed"


def half_way(client, sid):
    """A turn that has streamed the head of its text and waits at the gate "half"."""
    prompt = scripts.gated("half")
    turn = client.send(sid, prompt)
    stream = turn.text_stream
    return turn, stream, read_text(stream, scripts.head(prompt)), scripts.answer(prompt)


def cut_off(client, proxy):
    proxy.refuse()
    until(client, lambda: client.connection.state == "reconnecting")


def let_back(client, proxy):
    resyncs = client.connection.resyncs
    proxy.restore()
    until(client, lambda: client.connection.resyncs > resyncs)


def await_checks(server, proxy, sid):
    """Cause routine status checks. They go one at a time, so the second shows that the first is answered."""
    for _ in range(2):
        asked = proxy.count("GET", "/lifecycle")
        server.call(server.broadcast, {"type": "state_changed", "sessionId": sid})
        wait_for(lambda asked=asked: proxy.count("GET", "/lifecycle") > asked)


class TestRetry:
    @both_wires
    def test_it_works_through_tools_checks_and_reconnects_and_ends_once(self, server, proxy, client, sid):
        then = scripts.shell("wait tool")
        fail(client, sid, then)
        events, turn = client.events(sid), client.retry(sid)
        until(client, lambda: [call.output for call in tools(client.messages(sid))] == ["so far"])
        assert server.call(server.sessions[sid].runtime)["isRunning"] is not server.old
        await_checks(server, proxy, sid)
        client.resync()
        cut_off(client, proxy)
        server.log_size = 1
        server.post("/api/sessions/new")
        let_back(client, proxy)
        await_checks(server, proxy, sid)
        assert client.sessions[sid].state == "working"
        with pytest.raises(turnsync.SessionBusy):
            client.retry(sid)
        assert proxy.count("POST", "/retry") == 1
        assert [message.error for message in client.messages(sid)] == [None, None]
        server.release_gates()
        assert "".join(turn.text_stream) == turn.wait(PATIENCE).text == scripts.answer(then)
        assert edges(client, events) == ["started", "completed"]

    @both_wires
    def test_it_can_be_stopped_and_then_continued(self, server, connect):
        client = connect(server.url, backend="pi-web", token=server.token)
        sid = client.create_session().id
        then = scripts.gated("half")
        fail(client, sid, then)
        events, turn = client.events(sid), client.retry(sid)
        read_text(turn.text_stream, scripts.head(then))
        turn.abort()
        assert (turn.wait(PATIENCE).outcome, turn.result.text) == ("aborted", scripts.head(then))
        server.release_gates()
        assert client.retry(sid).wait(PATIENCE).text == scripts.answer(then)
        assert [message.text for message in client.messages(sid)[1:]] == [scripts.answer(then)]
        assert edges(client, events) == ["started", "aborted", "started", "completed"]

    @both_wires
    def test_one_from_a_browser_reads_working_and_holds_our_prompt_back(self, server, proxy, client, sid):
        fail(client, sid, scripts.gated("half"))
        events, prompt = client.events(sid), scripts.text()
        server.post("/api/session/retry", sessionId=sid)
        assert await_state(client, sid, "working").started_at
        await_checks(server, proxy, sid)
        with pytest.raises(turnsync.SessionBusy, match="steer"):
            client.send(sid, "Faster", when_busy="steer")
        turn = client.send(sid, prompt)
        assert proxy.count("POST", "/prompt") == 1
        server.release_gates()
        assert turn.wait(PATIENCE).text == scripts.answer(prompt)
        assert edges(client, events) == ["started", "completed"] * 2

    @both_wires
    def test_a_late_joiner_sees_it_in_a_silent_tool(self, server, client, other, sid):
        fail(client, sid, then := scripts.shell("wait tool"))
        client.retry(sid)
        server.model.gate("tool").wait_reached()
        with other() as late:
            assert late.sessions[sid].started_at == client.sessions[sid].started_at is not None
            events, followed = late.events(sid), late.follow(sid)
            server.release_gates()
            assert followed.wait(PATIENCE).text == scripts.answer(then)
            assert [call.state for call in tools(late.messages(sid))] == ["completed"]
            assert edges(late, events) == ["completed"]

    @pytest.mark.parametrize("server", [True], indirect=True)
    def test_frames_alone_keep_it_working_when_every_answer_says_idle(self, server, proxy, client, sid):
        server.shows_start = False
        fail(client, sid, then := scripts.shell("wait tool"))
        events = client.events(sid)
        server.post("/api/session/retry", sessionId=sid)
        server.model.gate("tool").wait_reached()
        await_checks(server, proxy, sid)
        assert (client.sessions[sid].state, client.sessions[sid].status) == ("working", "idle")
        turn = client.follow(sid)
        server.release_gates()
        assert turn.wait(PATIENCE).text == scripts.answer(then)
        assert edges(client, events) == ["started", "completed"]

    def test_its_result_leaves_out_the_steps_before_it(self, server, client, sid):
        prompt = scripts.shell("wait tool")
        turn = client.send(sid, prompt)
        server.model.gate("tool").wait_reached()
        turn.abort()
        assert (turn.wait(PATIENCE).outcome, turn.result.error) == ("aborted", None)
        result = client.retry(sid).wait(PATIENCE)
        assert [message.text for message in result.messages] == [scripts.answer(prompt)]
        assert len(client.messages(sid)) == 3

    def test_a_refusal_corrects_the_mirror(self, server, client, sid):
        fail(client, sid, scripts.gated("half"))
        client.messages(sid)
        server.withhold = lambda frame: True
        server.post("/api/session/retry", sessionId=sid)
        with pytest.raises(turnsync.SessionBusy):
            client.retry(sid)
        await_state(client, sid, "working")

    @both_wires
    def test_it_is_not_sent_again_when_its_reply_is_lost(self, proxy, client, sid):
        fail(client, sid, then := scripts.text())
        proxy.lose_reply(lambda request: request.path.endswith("/retry"))
        assert client.retry(sid).wait(PATIENCE).text == scripts.answer(then)
        assert proxy.count("POST", "/retry") == 1

    @both_wires
    def test_one_that_ends_during_an_outage_has_its_text(self, server, proxy, client, sid):
        fail(client, sid, then := scripts.text())
        server.withhold, server.log_size = lambda frame: True, 1
        events, turn = client.events(sid), client.retry(sid)
        cut_off(client, proxy)
        wait_for(lambda: not server.busy(sid))
        let_back(client, proxy)
        assert turn.wait(PATIENCE).text == scripts.answer(then)
        assert edges(client, events) == ["started", "completed"]


class TestSocket:
    def test_a_served_replay_brings_what_was_missed_and_leaves_no_hole(self, server, proxy, client, sid):
        half_way(client, sid)
        cut_off(client, proxy)
        events = client.events()
        server.call(server.broadcast, {"type": "missed"})
        let_back(client, proxy)
        assert not client.messages(sid)[-1].parts[0].incomplete
        read_until(events, turnsync.events.Unrecognised, type="missed")
        assert len({each["ticket"] for each in server.connections}) == len(server.connections) > 1

    def test_after_sync_required_the_text_waits_at_the_hole(self, server, proxy, client, sid):
        turn, stream, head, answer = half_way(client, sid)
        cut_off(client, proxy)
        server.log_size = 1
        server.post("/api/sessions/new")
        let_back(client, proxy)
        assert client.messages(sid)[-1].parts[0].incomplete
        server.release_gates()
        assert head + "".join(stream) == answer == turn.wait(PATIENCE).text

    def test_a_hole_in_the_numbers_is_a_gap(self, server, client, sid):
        turn, stream, head, answer = half_way(client, sid)
        events = client.events()
        server.withhold = lambda frame: (
            frame.get("event", {}).get("assistantMessageEvent", {}).get("delta", "").endswith("-3")
        )
        server.release_gates()
        assert head + "".join(stream) == answer == turn.wait(PATIENCE).text
        assert "1 lost frame" in read_until(events, turnsync.events.Skipped)[-1].reason

    def test_a_restarted_servers_replay_is_not_taken_for_ours(self, server, proxy, client, sid):
        client.send(sid, scripts.text()).wait(PATIENCE)
        turn, *_ = half_way(client, sid)
        cut_off(client, proxy)
        cursor, events = server.seq, client.events()
        server.restart()
        server.call(lambda: [server.broadcast({"type": "from_the_new_boot"}) for _ in range(cursor + 5)])
        let_back(client, proxy)
        assert turn.wait(PATIENCE).outcome == "interrupted"
        assert client.sessions[sid].state == "idle"
        assert not only(read_until(events, TurnEnded), turnsync.events.Unrecognised)
        assert client.send(sid, prompt := scripts.text()).wait(PATIENCE).text == scripts.answer(prompt)

    def test_a_session_that_was_never_saved_is_gone_after_a_restart(self, server, client, sid):
        turn, *_ = half_way(client, sid)
        server.restart()
        assert turn.wait(PATIENCE).outcome in ("aborted", "interrupted")
        until(client, lambda: sid not in client.sessions)

    def test_frames_before_the_greeting_count_and_it_does_not_move_the_cursor_back(self, server, other):
        def live_frames_first(outbox, last_seq):
            server.broadcast({"type": "before"})
            outbox.put_nowait(json.dumps({"type": "hello", "seq": server.seq - 1}))

        server._greet = live_frames_first
        with other() as client:
            events = client.events()
            server.call(server.broadcast, {"type": "after"})
            assert not only(read_until(events, turnsync.events.Unrecognised), turnsync.events.Skipped)

    @pytest.mark.parametrize("junk", ["{", '{"type": "x", "seq": "1"}'])
    def test_a_malformed_frame_causes_a_resync_and_no_more(self, server, client, sid, junk):
        server.send_raw(junk)
        until(client, lambda: client.connection.resyncs > 1)
        assert client.send(sid, scripts.text()).wait(PATIENCE).outcome == "completed"
        assert len(server.connections) == 1

    def test_a_frame_that_is_too_large_is_not_replayed(self, server, other, monkeypatch):
        monkeypatch.setattr(wire, "MAX_EVENT_BYTES", 10_000)
        with other() as client:
            client.create_session(title="Moves the cursor")
            server.call(server.broadcast, {"type": "huge", "data": "x" * 20_000})
            until(client, lambda: client.connection.resyncs > 1)
            assert "refused" in str(client.connection.error)
            assert [each["lastSeq"] for each in server.connections] == ["0", "0"]

    def test_a_dead_ticket_is_replaced(self, server, client):
        server.forget_tickets = 1
        server.close_sockets(1001)
        until(client, lambda: client.connection.resyncs > 1 and client.connection.state == "live")
        assert (server.forget_tickets, len(server.connections)) == (0, 2)

    def test_a_revoked_token_is_loud_and_no_secret_is_logged(self, server, other, caplog):
        caplog.set_level(logging.DEBUG)
        secrets = [server.token]
        with other() as client:
            turn, *_ = half_way(client, client.create_session().id)
            server.token = "another"
            server.close_sockets(1008)
            assert turn.wait(PATIENCE).outcome == "lost"
            assert isinstance(client.connection.error, turnsync.AuthError)
        secrets.append(server.connections[0]["ticket"])
        assert not any(secret in caplog.text + str(client.connection) for secret in secrets)

    def test_a_missing_token_is_named(self, server):
        with pytest.raises(turnsync.AuthError, match="token"):
            turnsync.connect(server.url, backend="pi-web")


class TestDialogs:
    @both_wires
    def test_a_select_is_a_question(self, client, sid):
        turn = client.send(sid, scripts.question())
        [request] = await_state(client, sid, "waiting").requests
        assert (request.title, request.questions[0].options) == (scripts.QUESTION, scripts.OPTIONS)
        assert client.answer(request, "blue") is True
        assert [call.output for call in tools(turn.wait(PATIENCE).messages)] == ["Blue"]

    def test_always_is_refused_and_the_request_stays(self, client, sid):
        client.send(sid, scripts.approval("file"))
        [request] = await_state(client, sid, "waiting").requests
        with pytest.raises(turnsync.Unsupported):
            client.approve(request, always=True)
        assert client.approve(request) is True

    def test_a_rejected_question_is_cancelled(self, client, sid):
        result = client.send(sid, scripts.question(), on_request=lambda _: False).wait(PATIENCE)
        assert [call.state for call in tools(result.messages)] == ["failed"]

    @both_wires
    def test_one_that_times_out_goes_while_its_turn_runs_on(self, server, client, sid):
        server.dialog_timeout, events = 0.1, client.events(sid)
        client.send(sid, scripts.shell("touch file", "wait tool"))
        request = read_until(events, turnsync.RequestSettled)[-1].request
        assert client.sessions[sid].state == "working"
        assert client.approve(request) is False

    def test_one_answered_in_a_browser_goes_and_the_next_stays(self, server, other):
        with other(recheck_after=PATIENCE * 2) as client:
            sid = client.create_session().id
            client.send(sid, scripts.approval("first", "second"))
            [request] = await_state(client, sid, "waiting").requests
            server.post("/api/interactions/respond", id=request.id, confirmed=True)
            until(
                client,
                lambda: [each.targets for each in client.sessions[sid].requests] == [("touch second",)],
            )

    @pytest.mark.parametrize("watched", [True, False])
    def test_one_outlasts_a_reconnect_only_if_another_client_stayed(
        self, server, proxy, client, other, watched
    ):
        sid = client.create_session().id
        with other() as bystander:
            if not watched:
                bystander.close()
            client.send(sid, scripts.shell("touch file", "wait tool"))
            await_state(client, sid, "waiting")
            cut_off(client, proxy)
            wait_for(lambda: len(server.sockets) == watched)
            let_back(client, proxy)
            await_state(client, sid, "waiting" if watched else "working")
            await_checks(server, proxy, sid)
            assert len(client.sessions[sid].requests) == watched


class TestTurns:
    @both_wires
    def test_a_providers_retry_is_one_turn_without_the_failed_attempt(self, client, sid):
        prompt, events = scripts.flaky(retry_after=0.01), client.events(sid)
        result = client.send(sid, prompt).wait(PATIENCE)
        assert [message.text for message in result.messages] == [prompt, scripts.answer(prompt)]
        assert edges(client, events) == ["started", "completed"]

    @both_wires
    def test_the_wait_for_a_providers_retry_shows_and_can_be_stopped(self, server, proxy, client, sid):
        turn = client.send(sid, scripts.flaky(retry_after=PATIENCE * 2))
        await_state(client, sid, "retrying")
        await_checks(server, proxy, sid)
        assert (client.sessions[sid].retry.attempt, client.sessions[sid].retry.reason) == (
            1,
            "503: overloaded",
        )
        turn.abort()
        assert turn.wait(PATIENCE).outcome == "aborted"

    def test_a_failed_attempt_is_not_the_outcome_when_the_frames_after_it_are_lost(self, server, client, sid):
        prompt, lost = scripts.flaky(retry_after=0), []

        def from_the_retry_on(frame):
            if lost or frame.get("event", {}).get("type") == "auto_retry_start":
                lost.append(frame)
            return lost

        server.withhold, server.log_size = from_the_retry_on, 1
        result = client.send(sid, prompt).wait(PATIENCE)
        assert (result.outcome, result.text) == ("completed", scripts.answer(prompt))

    @both_wires
    def test_a_turn_goes_on_through_a_compaction_that_takes_its_prompt(self, client, sid):
        prompt, events = scripts.overflow(), client.events(sid)
        result = client.send(sid, prompt).wait(PATIENCE)
        assert (result.outcome, result.text) == ("completed", scripts.answer(prompt))
        assert [message.text for message in client.messages(sid) if message.summary] == [scripts.SUMMARY]
        assert edges(client, events) == ["started", "completed"]

    @both_wires
    def test_a_prompt_that_fails_before_the_agent_starts_has_its_error(self, server, client, sid):
        server.prompt_error = "No model selected."
        result = client.send(sid, "Hello").wait(PATIENCE)
        assert (result.outcome, result.error) == ("failed", "No model selected.")

    @both_wires
    def test_a_steer_shares_the_turn_and_is_not_sent_twice(self, server, proxy, client, sid):
        turn, _, _, answer = half_way(client, sid)
        proxy.lose_reply(lambda request: request.path.endswith("/prompt"))
        steer = client.send(sid, prompt := scripts.text(), when_busy="steer")
        server.release_gates()
        assert steer.wait(PATIENCE).text == scripts.answer(prompt)
        assert turn.wait(PATIENCE).text == f"{answer}\n\n{scripts.answer(prompt)}"
        assert proxy.count("POST", "/prompt") == 2

    def test_a_prompt_is_known_when_the_server_expands_it_or_shifts_its_id(self, client, sid):
        first, last = scripts.text(), scripts.text()
        results = [client.send(sid, text).wait(PATIENCE) for text in (f"/say {first}", "/noop", last)]
        assert [each.outcome for each in results] == ["completed"] * 3
        assert [each.text for each in results] == [scripts.answer(first), "", scripts.answer(last)]

    def test_the_model_can_be_chosen_and_a_wrong_one_loses_nothing(self, client, sid):
        with pytest.raises(ValueError, match="provider/model"):
            client.send(sid, "Hello", model="bare")
        with pytest.raises(turnsync.TurnsyncError, match="Model not found"):
            client.send(sid, "Hello", model="absent/model")
        assert client.send(sid, "Hello", model="local/big").wait(PATIENCE).messages[-1].model == "local/big"

    @both_wires
    def test_a_cold_load_equals_the_live_view(self, client, other, sid):
        client.messages(sid)
        for prompt in (scripts.reasoning(), scripts.shell("echo one"), scripts.shell("echo two")):
            client.send(sid, prompt).wait(PATIENCE)
        with other() as cold:
            views = client.messages(sid), cold.messages(sid)
        live, loaded = (
            [(each.id, each.text, [part.id for part in each.parts]) for each in view] for view in views
        )
        assert live == loaded
        assert [call.output for call in tools(views[1])] == ["one", "two"]
        assert isinstance(views[1][1].parts[0], turnsync.ReasoningPart)
        assert (client.sessions[sid].tokens.total, client.sessions[sid].cost) == (5 * 115, 1.25)


class TestSessions:
    def test_a_new_one_has_its_title_and_is_seen_before_it_is_saved(self, client, other):
        session = client.create_session(title="Review")
        with other() as late:
            assert (session.title, late.sessions[session.id].title) == ("Review", "Review")
        assert client.connection.server_version == "0.6.1"

    @both_wires
    def test_a_first_turn_stays_working_although_the_list_lacks_it(self, server, proxy, client, sid):
        half_way(client, sid)
        await_checks(server, proxy, sid)
        client.resync()
        assert client.sessions[sid].state == "working"

    @both_wires
    def test_a_saved_one_is_mirrored_without_loading_it_wherever_it_is(self, server, client, other):
        sid = client.create_session(directory="/elsewhere").id
        client.send(sid, scripts.text()).wait(PATIENCE)
        client.close()
        with other() as earlier:
            server.restart()
            until(earlier, lambda: earlier.connection.resyncs > 1)
            assert earlier.sessions[sid].state == "idle"
        with other(directory="/elsewhere") as narrow:
            assert list(narrow.sessions) == [sid]
        assert not server.sessions[sid].loaded

    @pytest.mark.parametrize("session_id", ["", "absent"])
    def test_a_wrong_id_never_reaches_the_servers_current_session(self, proxy, client, session_id):
        with pytest.raises(turnsync.SessionNotFound):
            client.send(session_id, "Hello")
        assert not proxy.count("POST", "/prompt")
