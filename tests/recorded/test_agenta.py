"""Recordings of the real Agenta v0.113.0, replayed over sockets."""

from itertools import cycle
from pathlib import Path

import pytest

import turnsync
from tests.clients import PATIENCE, only, read_text, until
from tests.rig.agenta import APPLICATION, KEY
from tests.rig.agenta_replay import Replay
from turnsync import ToolPart, TurnEnded, TurnStarted

RECORDINGS = Path(__file__).with_name("agenta")
WRITE, ASKING = "> Write a file #approve", "paused: I need to write. | touch a pending"
STEPS = (
    "Step 0. | step 0 completed | Step 1. | step 1 completed | Step 2. | step 2 completed | All steps done."
)
SLOW, HELLO, DROPPED = "> Three steps #slow", "done: Hello there, friend.", "> Second #text (error)"
LONG, DEPLOY, TWO = "> Work for a minute #long", "> Deploy #unknown", "> Two files #sibling"
PAUSING = {
    "at ended": ("waiting", WRITE),
    "paused": ("waiting", WRITE, ASKING),
    "just answered": ("working", WRITE, ASKING),
}
FIRST_RUNNING = ("working", SLOW, "open: Step 0.")
AFTER_HELLO = ("working", "> Hello #text", HELLO, *FIRST_RUNNING[1:])

# For each recording: its turns' outcomes, and the state and messages at each stage.
EXPECTED = {
    "text_turn": (
        ["completed"],
        {
            "running": ("working", "> Say hello #text"),
            "at ended": ("working", "> Say hello #text"),
            "settled": ("idle", "> Say hello #text", HELLO),
        },
    ),
    "tool_turn": (
        ["completed"],
        {
            "tool running 1.5 s": ("working", "> List files #tool", "open: Let me look."),
            "tool running 3.5 s": ("working", "> List files #tool", "open: Let me look."),
            "settled": ("idle", "> List files #tool", "done: Let me look. | ls completed | One file."),
        },
    ),
    "failed_turn": (["failed"], {"settled": ("idle", "> Break #fail", "done: Starting. (error)")}),
    "truncated_record": (
        ["completed"],
        {"settled": ("idle", "> Big #big", "done: cat big completed truncated | Read.")},
    ),
    "reconnect_mid_turn": (
        ["completed"],
        {
            "before drop": FIRST_RUNNING,
            "after ready": ("working", SLOW, "open: Step 0. | step 0 completed | Step 1."),
            "settled": ("idle", SLOW, f"done: {STEPS}"),
        },
    ),
    "approval_warm": (
        ["completed"],
        PAUSING
        | {
            "resumed": ("working", WRITE, "open: I need to write. | touch a running"),
            "settled": ("idle", WRITE, "done: I need to write. | touch a completed | Finished."),
        },
    ),
    "approval_cold": (
        ["completed"],
        PAUSING
        | {
            "resumed": ("working", WRITE, "open: I need to write. | touch a pending"),
            # The recorded agent really does repeat its sentence.
            "settled": (
                "idle",
                WRITE,
                "done: I need to write. | touch a completed | I need to write. | Finished.",
            ),
        },
    ),
    "approval_denied": (
        ["completed"],
        PAUSING
        | {
            "resumed": ("working", WRITE, "open: I need to write. | touch a rejected"),
            "settled": ("idle", WRITE, "done: I need to write. | touch a rejected | Finished."),
        },
    ),
    "approval_no_references": (
        ["failed"],
        {"10 s after answer": ("idle", WRITE, "cut: I need to write. | touch a interrupted (error)")},
    ),
    "approval_answered_while_running": (
        ["failed"],
        {
            "second approval pending, turn still running": (
                "waiting",
                DEPLOY,
                "paused: make deploy running | touch b pending",
            ),
            "16 s after the answer": (
                "idle",
                DEPLOY,
                "cut: make deploy outcome_unknown | touch b interrupted (error)",
            ),
        },
    ),
    "sentinel_deferred": (
        ["completed"],
        {
            "after turn 1": ("waiting", TWO, "paused: touch a pending | touch b deferred"),
            "after turn 2": ("waiting", TWO, "paused: touch a completed | touch b pending"),
            "after turn 3": ("idle", TWO, "done: touch a completed | touch b completed | Both handled."),
        },
    ),
    "sentinel_unknown": (
        [],
        {
            "after turn 1": ("waiting", DEPLOY, "paused: make deploy pending"),
            "after turn 2": ("waiting", DEPLOY, "paused: make deploy outcome_unknown | touch b pending"),
            "after turn 3": (
                "waiting",
                DEPLOY,
                "paused: make deploy outcome_unknown | touch b outcome_unknown | make deploy pending",
            ),
        },
    ),
    "cancel": (
        ["aborted"],
        {
            "running": ("working", LONG, "open: step 0 running"),
            "just cancelled": ("working", LONG, "open: step 0 running"),
            "12 s after cancel": ("working", LONG, "open: step 0 completed | step 1 completed"),
            "settled": (
                "idle",
                LONG,
                f"cut: {' | '.join(f'step {n} completed' for n in range(4))} | step 4 interrupted",
            ),
        },
    ),
    "cancel_while_paused": (
        ["aborted", "completed"],
        {
            "cancelled while paused": ("waiting", WRITE, ASKING),
            "new prompt while an approval was pending": (
                "idle",
                WRITE,
                "cut: I need to write. | touch a interrupted",
                "> Never mind #text",
                HELLO,
            ),
        },
    ),
    "busy_cold": (
        ["completed", "failed"],
        {
            "first running": FIRST_RUNNING,
            "after second": FIRST_RUNNING,
            "settled": ("idle", SLOW, f"done: {STEPS}", DROPPED),
        },
    ),
    "busy_warm": (
        ["completed", "failed", "failed"],
        {
            "first running": AFTER_HELLO,
            "after second": AFTER_HELLO,
            "settled": ("idle", *AFTER_HELLO[1:-1], "cut: Step 0. | step 0 interrupted (error)", DROPPED),
        },
    ),
}


def outline(message):
    def brief(part):
        if isinstance(part, ToolPart):
            return f"{part.input['command']} {part.state}{' truncated' * part.truncated}"
        return part.text

    marks = {">": message.role == "user", "paused:": message.paused, "cut:": message.interrupted}
    mark = next(filter(marks.get, marks), "done:" if message.done else "open:")
    return f"{mark} {' | '.join(map(brief, message.parts))}{' (error)' * bool(message.error)}"


def view(client, session_id):
    session = client.sessions[session_id]
    return session.state, session.started_at, session.requests, client.messages(session_id)


def cold_view(replay):
    with turnsync.connect(replay.url, token=KEY, backend="agenta") as cold:
        return view(cold, replay.session_id)


def await_view(client, session_id, wanted):
    """Changes to wait for come from the server's frames alone: nothing here asks for a resync."""
    with client.events(session_id) as events:
        while view(client, session_id) != wanted:
            next(events)


def test_every_recording_has_its_expectations():
    assert {path.stem for path in RECORDINGS.iterdir()} == {*EXPECTED, "listing"}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_watcher_and_a_cold_load_agree_at_each_stage(name):
    outcomes, stages = EXPECTED[name]
    with Replay(RECORDINGS / f"{name}.jsonl") as replay, turnsync.connect(replay.url, token=KEY) as client:
        session_id, seen = replay.session_id, {}
        events = client.events(session_id)
        assert client.messages(session_id) == ()
        replay.wait(lambda: replay.watchers.get(session_id))
        for label in replay.stages():
            cold = cold_view(replay)
            seen[label] = (cold[0], *map(outline, cold[-1]))
            assert seen[label] == stages[label]
            await_view(client, session_id, cold)
        assert seen.keys() == stages.keys()
        client.resync()
    events = list(events)
    ended = [event.outcome for event in only(events, TurnEnded) if event.reason != "disconnected"]
    assert ended == outcomes
    assert len(only(events, TurnStarted)) == max(len(outcomes), 1)


class Player:
    """Makes a recording's prompts and answers through a client."""

    def __init__(self, client, session_id):
        self.client, self.session_id, self.turns = client, session_id, []

    def prompt(self, body):
        [message] = body["data"]["inputs"]["messages"]
        turn = self.client.send(self.session_id, message["content"], agent=APPLICATION["id"])
        self.turns.append((turn, turn.text_stream))

    def answer(self, request_id, approved):
        def listed():
            return [each for each in self.client.sessions[self.session_id].requests if each.id == request_id]

        until(self.client, listed)
        assert not self.turns[-1][0].result
        return (self.client.approve if approved else self.client.reject)(*listed())


# The others hold what this client never does: prompt or answer during a turn, or leave one unfinished.
PLAYABLE = EXPECTED.keys() - {
    "approval_answered_while_running",
    "busy_warm",
    "cancel_while_paused",
    "sentinel_unknown",
}


@pytest.mark.parametrize(
    ("name", "connect"), list(zip(sorted(PLAYABLE), cycle(["blocking", "async"]))), indirect=["connect"]
)
def test_a_sender_gets_one_turn_and_ends_with_the_cold_view(name, connect):
    with Replay(RECORDINGS / f"{name}.jsonl") as replay:
        client, session_id = connect(replay.url, token=KEY), replay.session_id
        player = Player(client, session_id)
        list(replay.stages(player))
        [(turn, stream)] = player.turns
        result, cold = turn.wait(PATIENCE), cold_view(replay)
        assert result.outcome == EXPECTED[name][0][0]
        assert "".join(stream) == result.text == cold[-1][1].text
        assert list(map(outline, result.messages)) == list(map(outline, cold[-1][:2]))
        await_view(client, session_id, cold)


def test_a_sender_reads_the_text_before_the_server_has_stored_it(connect):
    with Replay(RECORDINGS / "text_turn.jsonl") as replay:
        player = Player(connect(replay.url, token=KEY), replay.session_id)
        stages = replay.stages(player)
        assert next(stages) == "running"
        [(turn, stream)] = player.turns
        assert next(stream) == "Hello "
        assert next(stages) == "at ended"
        read_text(stream, "there, friend.")
        player.client.resync()
        assert not turn.result
        assert next(stages) == "settled"
        assert turn.wait(PATIENCE).messages[-1].tokens.total == 15


def test_the_resume_that_ends_a_turn_gives_it_its_trace_id():
    with Replay(RECORDINGS / "approval_warm.jsonl") as replay:
        ids = {label: cold_view(replay)[-1][-1].trace_id for label in replay.stages()}
        last_record = replay.sessions[replay.session_id].records[-1]
    assert ids["paused"] == ids["resumed"] == "f29bca1db87724685588a193c67d09d8"
    assert ids["settled"] == last_record["attributes"]["traceId"] != ids["paused"]


def test_a_killed_session_leaves_the_mirror_after_its_two_turns():
    with Replay(RECORDINGS / "listing.jsonl") as replay, turnsync.connect(replay.url, token=KEY) as client:
        player = Player(client, replay.session_id)
        player.prompt = lambda body: player.turns.append(client.messages(replay.session_id))
        assert list(replay.stages(player)) == ["killed"]
        until(client, lambda: replay.session_id not in client.sessions)
