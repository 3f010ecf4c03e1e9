"""Replays recordings of the OpenClaw Gateway 2026.9.6 through the real decoder and store."""

import json
from pathlib import Path

import pytest

from tests.stores import Bench
from turnsync import CompactionPart, RequestAsked, StatusChanged, ToolPart, TurnEnded, TurnStarted
from turnsync.backends.openclaw import OpenClaw, values
from turnsync.backends.openclaw.frames import Frames
from turnsync.events import Skipped, TextDelta
from turnsync.store import FetchKind, facts

RECORDINGS = Path(__file__).parent / "openclaw"
HELLO, COUNTED = "Hello from the model.", "w0 w1 w2 w3 w4 w5 w6 w7"
# The outcome of each turn. The recordings of crashes end by sending their prompt a second time.
OUTCOMES = {
    "abort": "aborted",
    "approval": "completed",
    "approval_abort": "aborted",
    "approval_no_client": "completed",
    "compaction": "completed completed completed",
    "connect_mid_turn": "completed",
    "empty_completion": "failed",
    "fast_stream": "completed",
    "graceful_stop": "",
    "handshake": "",
    "kill9_pending_approval": "completed completed",
    "kill9_restart": "completed failed",
    "model_fallback": "completed",
    "provider_error_400": "failed",
    "provider_error_500": "failed",
    "provider_retry": "completed",
    "reset": "completed aborted",
    "send_while_busy": "completed",
    "send_while_busy_followup": "completed completed",
    "stall_then_recover": "completed",
    "stalled_default_timeouts": "completed",
    "stalled_stream": "failed",
    "text_turn": "completed",
    "tool_turn": "completed",
}


def lines_of(name):
    return [json.loads(line) for line in (RECORDINGS / f"{name}.jsonl").read_text().splitlines()]


class Replay(Bench):
    """A client that listens on one recorded connection, and moves to the next that opens once that closes.

    Status follows the rows on any connection. History is answered when the recording holds an answer.
    """

    def __init__(self, name, first="A", loses=lambda frame: False, turn_timeout=600):
        super().__init__(OpenClaw.traits, turn_timeout=turn_timeout)
        self.key, self.first, self.loses = f"agent:main:{name}", first, loses
        self.frames, self.listening, self.row, self.history = Frames(), None, {}, None
        self.asked_for, self.false_idles = {}, []
        self.store.watch(self.key)
        before = 0
        for line in lines_of(name):
            # The recordings pause before they ask for history, which a client does at once.
            if self.row.get("hasActiveRun") or not self.asked(FetchKind.TRANSCRIPT):
                self.wait(line["t"] - before, self.answer_checks)
            before = line["t"]
            self.take(line["conn"], line["dir"], line["frame"])
            self.answer_checks()
        self.wait(5, lambda: self.serve(lambda fetch: self.respond(fetch, self.history)))

    def take(self, connection, direction, frame):
        payload = frame.get("payload")
        if direction == "out":
            self.asked_for[connection, frame["id"]] = frame["method"]
        elif direction == "close":
            if connection == self.listening:
                self.listening = None
                self.store.stream_lost(self.now)
        elif frame["type"] == "event":
            self.row = payload.get("session") or self.row
            if connection == self.listening and not self.loses(frame):
                self.feed(*self.frames.decode(frame))
                self.check_status(frame)
        elif frame["ok"]:
            self.take_answer(connection, self.asked_for[connection, frame["id"]], payload)

    def take_answer(self, connection, method, payload):
        if method == "connect" and not self.listening and self.first in (None, connection):
            self.first, self.listening = None, connection
            self.feed(*self.frames.greeted())
        elif method == "chat.history" and "kind" not in payload:
            self.history = payload
            self.serve(lambda fetch: self.respond(fetch, payload))

    def check_status(self, frame):
        is_output = frame["event"] == "agent" and frame["payload"]["data"].get("text")
        if is_output and not self.store.session(self.key).working:
            self.false_idles.append(frame)

    def answer_checks(self):
        if self.listening:
            self.serve(self.respond)

    def respond(self, fetch, history=None):
        rows = [self.row] if self.row else []
        match fetch.kind:
            case FetchKind.SESSIONS | FetchKind.SESSION:
                return [facts.SessionsSnapshot([values.session_info(row) for row in rows])]
            case FetchKind.STATUS:
                return [facts.StatusSnapshot("", dict(filter(None, map(values.running, rows))))]
            case FetchKind.TRANSCRIPT if history:
                return self.frames.transcript(self.key, history, history["messages"], whole=True)
        return None

    def outcomes(self):
        return [str(event.outcome) for event in self.seen(TurnEnded, self.key)]

    def messages(self):
        self.store.load(self.key)
        self.settle()
        self.serve(lambda fetch: self.respond(fetch, self.history))
        return self.store.messages(self.key)

    def turns(self):
        self.messages()
        return [(str(turn.outcome), turn.text) for turn in self.store.turns(self.key)]


def test_every_recording_is_replayed():
    assert {path.stem for path in RECORDINGS.glob("*.jsonl")} == OUTCOMES.keys()


@pytest.mark.parametrize("name", OUTCOMES)
def test_a_recording_replays_to_its_outcomes_and_ends_idle(name):
    replay = Replay(name, first=None)
    expected = OUTCOMES[name].split()
    assert replay.outcomes() == expected
    assert len(replay.seen(TurnStarted, replay.key)) == len(expected)
    assert (replay.false_idles, replay.seen(Skipped)) == ([], [])
    assert [(each.state, each.requests) for each in replay.store.sessions() if each.id == replay.key] == (
        [("idle", ())] if expected else []
    )


@pytest.mark.parametrize(
    ("name", "turns"),
    [
        ("abort", [("aborted", "w0 w1")]),
        ("approval_abort", [("aborted", "Let me look.")]),
        ("empty_completion", [("failed", "")]),
        ("model_fallback", [("completed", HELLO)]),
        ("provider_error_400", [("failed", "")]),
        ("send_while_busy", [("completed", f"{COUNTED}\n\n{HELLO}")]),
        ("send_while_busy_followup", [("completed", COUNTED), ("completed", HELLO)]),
        ("tool_turn", [("completed", f"Let me look.\n\n{HELLO}")]),
    ],
)
@pytest.mark.parametrize("hears_events", [True, False], ids=["live", "cold"])
def test_history_alone_gives_the_same_turns_as_the_stream(name, turns, hears_events):
    replay = Replay(name, loses=lambda frame: not hears_events)
    assert replay.turns() == turns
    assert not [message for message in replay.messages() if not message.done]


@pytest.mark.parametrize(
    "name", ["text_turn", "tool_turn", "abort", "provider_error_400", "empty_completion"]
)
def test_a_lost_event_is_a_gap_and_never_changes_the_result(name):
    whole = Replay(name)
    events = [line["frame"] for line in lines_of(name) if line["conn"] == "A" and "seq" in line["frame"]]
    for lost in events[:-1]:
        replay = Replay(name, loses=lost.__eq__)
        assert len(replay.seen(Skipped)) == 1, lost
        assert (replay.outcomes(), replay.messages()) == (whole.outcomes(), whole.messages()), lost


@pytest.mark.parametrize("connection", ["A", "B"], ids=["sender", "onlooker"])
def test_a_tool_call_and_its_result_are_one_part(connection):
    messages = Replay("tool_turn", first=connection).messages()
    [call] = [part for message in messages for part in message.parts if isinstance(part, ToolPart)]
    assert (call.name, call.input, call.state) == ("read", {"path": "note.txt"}, "completed")
    assert call.output == "note body\n"


def test_text_streams_as_deltas():
    assert [event.text for event in Replay("text_turn").seen(TextDelta)] == ["Hello", " from", " the model."]


@pytest.mark.parametrize(
    "name", ["provider_retry", "model_fallback", "stall_then_recover", "empty_completion"]
)
def test_another_attempt_shows_as_a_retry_within_one_turn(name):
    assert [event.status for event in Replay(name).seen(StatusChanged)] == ["busy", "retry", "busy", "idle"]


def test_a_silent_run_that_the_rows_confirm_does_not_time_out():
    assert Replay("stalled_default_timeouts", turn_timeout=30).outcomes() == ["completed"]


def test_an_approval_says_what_it_would_run():
    [asked] = Replay("approval_abort").seen(RequestAsked)
    assert (asked.request.title, asked.request.always) == ("exec: touch made.txt", ())


def test_a_compaction_is_marked_and_a_reset_empties_the_transcript():
    assert [type(part) for part in Replay("compaction").messages()[-1].parts] == [CompactionPart]
    assert [(message.role, message.text) for message in Replay("reset").messages()] == [("system", "Reset")]


def test_the_message_that_resumes_a_run_after_a_crash_is_no_prompt():
    prompts = [message for message in Replay("kill9_restart").messages() if message.role == "user"]
    assert [message.synthetic for message in prompts] == [False, True]
