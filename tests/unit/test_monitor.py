import asyncio
import re
import sys
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import ipywidgets
import pytest

import turnsync
from tests.clients import await_state, read_until
from tests.notebooks import MonitorView
from tests.rig.process import wait_for
from turnsync import Session, State
from turnsync.display import html_sessions
from turnsync.display.timeline import Timeline

START = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def view(client):
    view = MonitorView(client)
    with view.monitor:
        yield view


@pytest.fixture
def turn(server):
    return server.start_turn(server.create_session("Review"))


@pytest.mark.parametrize(
    ("label", "reply"), [("Approve", "once"), ("Always", "always"), ("Reject", "reject")]
)
def test_a_subagents_request_has_one_set_of_buttons_that_settle_it(view, turn, label, reply):
    request = turn.subagent(title="Child").ask_permission("rm -rf build")
    view.shows(r"from now on: rm \*.*waiting +Review.*waiting +↳ +Child")
    assert [each.description for each in view.find(ipywidgets.Button)] == ["Approve", "Always", "Reject"]
    button = view.button(label)
    button.click()
    request.wait()
    assert request.reply == reply
    wait_for(lambda: button.comm is None and button.layout.comm is None, what="the form to be released")
    assert not view.find(ipywidgets.Button)


def test_a_click_does_not_wait_for_the_server_and_counts_once(server, view, turn):
    turn.ask_permission("ls")
    approve, reject = view.button("Approve"), view.button("Reject")
    with server.swallowing(), server.hold_next("POST /permission/*/reply"):
        approve.click()
        reject.click()
        server.wait_for_request("POST /permission/*/reply")
        assert "Sending" in view.text
        assert reject.disabled
    view.shows("working +Review")
    assert len(server.requests_to("POST /permission/*/reply")) == 1


def test_a_failed_reply_is_shown_and_can_be_tried_again(server, view, turn):
    request = turn.ask_permission("ls")
    server.fail_next("POST /permission/*/reply", 400)
    button = view.button("Approve")
    button.click()
    view.shows("The reply failed.*400")
    wait_for(lambda: not button.disabled)
    button.click()
    assert request.wait()


@pytest.mark.parametrize(
    ("multiple", "picked", "typed", "answer"),
    [
        (False, "Red", "", ["Red"]),
        (False, "Red", " Green ", ["Green"]),
        (True, ("Red", "Blue"), "Green", ["Red", "Blue", "Green"]),
    ],
)
def test_a_question_takes_chosen_and_typed_answers(server, view, turn, multiple, picked, typed, answer):
    request = turn.ask_question("Which colour?", ["Red", "Blue"], multiple=multiple)
    view.button("Answer").click()
    view.shows("Choose or type an answer")
    view.picker.value = picked
    view.find(ipywidgets.Text)[0].value = typed
    server.create_session("Causes a redraw")
    view.shows("Causes a redraw")
    view.button("Answer").click()
    request.wait()
    assert request.answers == [answer]


def test_requests_beyond_the_limit_are_counted(server, view):
    for _ in range(12):
        server.start_turn(server.create_session()).ask_permission("ls")
    view.shows("2 more requests not shown")
    assert len(view.find(ipywidgets.Button)) == 10 * 3


def test_text_deltas_cause_no_redraw(server, client, turn, monkeypatch):
    monkeypatch.setattr("turnsync.display.widget._PAUSE", 0)
    monkeypatch.setattr("turnsync.display.widget._TICK", None)
    table = Mock(wraps=html_sessions.table)
    monkeypatch.setattr(html_sessions, "table", table)
    turn.say("Start")
    client.messages(turn.session_id)
    view = MonitorView(client)
    with client.events() as events:
        for _ in range(200):
            turn.say(" word")
            read_until(events, turnsync.TextDelta)
    server.rename_session(turn.session_id, "Renamed")
    view.shows("Renamed")
    assert table.call_count < 10


def test_the_timeline_catches_up_after_missing_events(server, client, turn, monkeypatch):
    await_state(client, turn.session_id, "working")
    monkeypatch.setattr("turnsync.client.subscriptions.QUEUE_SIZE", 1)
    monitor = MonitorView(client).monitor
    with monitor._timeline_lock:
        await_state(client, server.create_session("Holds up the subscriber"), "idle")
        turn.finish()
        await_state(client, server.create_session("Pushes the end out of the queue"), "idle")
    wait_for(lambda: not monitor._timeline.moving, what="the span to end")


def test_closing_takes_the_buttons_away_and_leaves_the_client(client, view, turn):
    turn.ask_permission("ls")
    view.button("Approve")
    view.monitor.close()
    assert view.monitor.closed
    assert re.search("no longer updates.*Review", view.text)
    assert not view.find(ipywidgets.Button)
    assert client.connection.state == "live"


def test_it_stops_when_its_widget_is_closed(view):
    view.monitor.widget.close()
    wait_for(lambda: view.monitor.closed)
    assert view.monitor._repr_mimebundle_() == {"text/plain": repr(view.monitor)}


def test_it_stops_when_its_client_closes(client, view):
    client.close()
    for each in (view, MonitorView(client)):
        wait_for(lambda each=each: each.monitor.closed)
        assert "closed" in each.text


def test_it_stops_and_says_why_when_the_password_changes(server, view):
    server.password = "another"
    server.drop_connections()
    wait_for(lambda: view.monitor.closed)
    assert re.search("failed.*401", view.text)


@pytest.mark.parametrize("options", [{"rows": 0}, {"rows": 1.5}, {"window": 0}, {"window": float("nan")}])
def test_bad_options_are_refused_by_name(server, options):
    with turnsync.connect(server.url) as client, pytest.raises(ValueError, match=next(iter(options))):
        turnsync.monitor(client, **options)


def test_an_async_client_must_be_awaited_and_on_this_loop(server):
    async def main():
        with pytest.raises(TypeError, match="await aconnect"):
            turnsync.monitor(turnsync.aconnect(server.url))
        async with turnsync.aconnect(server.url) as client:
            with pytest.raises(RuntimeError, match="on the event loop"):
                await asyncio.to_thread(turnsync.monitor, client)

    asyncio.run(main())


def test_without_ipywidgets_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.delitem(sys.modules, "turnsync.display.widget", raising=False)
    with pytest.raises(turnsync.Unsupported, match=r"turnsync\[notebook\]"):
        turnsync.monitor(None)


def at(seconds):
    return START + timedelta(seconds=seconds)


def timeline_of(changes, window=600):
    timeline = Timeline(window)
    for second, state in changes:
        timeline.note(Session("s", state=State(state), started_at=at(0)), at(second))
    return timeline


def bars(timeline, second):
    """Each bar's state, left edge and width, in percent."""
    html = timeline.column(at(second)).cell(Session("s"))
    found = re.findall(r'ts-span ts-(\w+)" style="left:([\d.]+)%;width:([\d.]+)%', html)
    return [(state, float(left), float(width)) for state, left, width in found]


def test_the_timeline_draws_spans_to_scale_and_leaves_idle_time_empty():
    changes = [(0, "working"), (5, "working"), (10, "waiting"), (40, "idle"), (80, "retrying")]
    assert bars(timeline_of(changes), 100) == [("working", 0, 10), ("waiting", 10, 30), ("retrying", 80, 20)]


def test_a_turn_joined_late_is_drawn_from_its_start():
    assert bars(timeline_of([(75, "working")]), 100) == [("working", 0, 100)]
    assert bars(timeline_of([(75, "waiting")]), 100) == [("working", 0, 75), ("waiting", 75, 25)]


def test_the_timeline_stands_still_when_all_is_idle():
    timeline = timeline_of([(0, "working"), (10, "idle")])
    assert not timeline.moving
    assert bars(timeline, 10_000) == [("working", 0, 100)]


def test_spans_leave_with_the_window_and_with_their_session():
    timeline = timeline_of([(0, "working"), (10, "waiting"), (75, "working")], window=50)
    assert bars(timeline, 100) == [("waiting", 0, 50), ("working", 50, 50)]
    assert len(timeline.spans["s"]) == 2
    timeline.catch_up([], at(101))
    assert not timeline.spans
