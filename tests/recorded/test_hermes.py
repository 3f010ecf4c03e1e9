"""Hermes Studio 0.6.23 as recorded, played to a blocking client that acts and an async one that watches."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import pytest

import turnsync
from tests.clients import PATIENCE, Blocking, Loop, only, until
from tests.rig.hermes import TOKEN, Studio
from tests.rig.hermes_replay import Replay
from tests.rig.proxy import FaultProxy
from turnsync import ReasoningPart, TextPart, ToolPart
from turnsync.events import SessionChanged, TextDelta, TurnEnded

RECORDINGS = Path(__file__).parent / "hermes"
HELLO, DONE = "Hello from the model.", "Tool done."
WORKS, ASKS = "working idle", "working waiting working idle"


def words(count, first=0):
    return "".join(f"w{n} " for n in range(first, count))


@dataclass
class Expected:
    states: str
    outcomes: str
    transcript: list
    """Of the recording's sessions, in order: each prompt, text, reasoning and tool call."""
    error: str | None = None
    unstored: str | None = None
    """Text that was streamed, and that the server then lost."""
    streamed: str | None = None
    """All text deltas, where the client was there for each."""


EXPECTED = {
    "abort": Expected(WORKS, "aborted", ["@slow:40:300 go", words(3)], streamed=words(3)),
    "abort_with_queue": Expected(
        WORKS,
        "aborted completed completed",
        ["@slow:20:400 one", words(2), "@text q-1", HELLO, "@text q-1", HELLO],
        streamed=words(2) + 2 * HELLO,
    ),
    "agent_killed": Expected(
        WORKS,
        "failed",
        ["@slow:20:400 go", words(2), "@text hi", HELLO],
        "connect ECONNREFUSED 127.0.0.1:4565",
    ),
    "approval_abort": Expected(ASKS, "aborted", ["@perm go", "terminal rejected"]),
    "approval_allow": Expected(ASKS, "completed", ["@perm go", "terminal completed", DONE], streamed=DONE),
    "approval_deny": Expected(ASKS, "completed", ["@perm go", "terminal rejected", DONE]),
    "approval_timeout": Expected(ASKS, "completed", ["@perm go", "terminal rejected", DONE]),
    "approval_two": Expected(
        "working waiting " + ASKS,
        "completed",
        ["@perm2 go", "terminal completed", "terminal completed", DONE],
    ),
    "clarify": Expected(ASKS, "completed", ["@clarify go", "clarify completed", DONE]),
    "disconnected_while_turn_ends": Expected(WORKS, "completed", ["@slow:5:400 go", words(5)]),
    "kill9_everything": Expected(WORKS, "interrupted", ["@slow:30:400 go", words(3)], unstored=words(3)),
    "kill9_pending_approval": Expected(
        ASKS, "completed", ["@perm go", "terminal rejected", DONE], streamed=DONE
    ),
    "kill9_run_ends_while_down": Expected(
        WORKS, "interrupted", ["@slow:5:400 go", words(2)], unstored=words(2)
    ),
    "kill9_run_survives": Expected(WORKS, "completed", ["@slow:12:800 go", words(12)]),
    "kill9_second_turn": Expected(
        f"{WORKS} {WORKS}", "completed completed", ["@text hi", HELLO, "@slow:10:800 go", words(10, first=3)]
    ),
    "login_connect_resume": Expected("", "", ["@text hi", HELLO]),
    "paging": Expected(
        WORKS,
        "completed",
        [
            *("@failtool 0", "terminal failed", DONE, "@failtool 1", "terminal failed", DONE),
            *("@failtool 2", "terminal interrupted", DONE),  # The recording leaves out the rows in between.
            *("@failtool 39", "terminal failed", DONE, "@text more", HELLO),
        ],
        streamed=HELLO,
    ),
    "prompt_while_busy": Expected(
        WORKS,
        "completed completed",
        ["@slow:4:500 one", words(4), "@text two", HELLO],
        streamed=words(4) + HELLO,
    ),
    "provider_error": Expected(WORKS, "failed", ["@e400 go"], "HTTP 400: scripted bad request"),
    "provider_retry": Expected(
        f"{WORKS} {WORKS}", "completed completed", ["@e429 go", HELLO, "@cut go", "Lost start " + HELLO]
    ),
    "reconnect_without_resume": Expected(
        WORKS, "completed", ["@slow:8:500 go", words(8)], streamed="w0 " + words(8, first=6)
    ),
    "run_before_resume": Expected(
        WORKS,
        "completed",
        ["@text hi", HELLO, "@slow:10:800 go", words(10, first=3), "@text third", HELLO],
        streamed=HELLO,
    ),
    "second_client_mid_turn": Expected(WORKS, "completed", ["@slow:8:400 go", words(8)], streamed=words(8)),
    "session_list": Expected(WORKS, "completed", ["@slow:4:600 go", words(4)], streamed=words(4)),
    "text_turn": Expected(WORKS, "completed", ["@text hi", HELLO], streamed=HELLO),
    "tool_turn": Expected(
        f"{WORKS} {WORKS} {WORKS}",
        "completed completed completed",
        [
            *("@saytool:2 go", "Let me look. ", "terminal completed", DONE),
            *("@failtool go", "terminal failed", DONE),
            *("@reason go", "(Let me think.)", HELLO),
        ],
        streamed="Let me look. " + 2 * DONE + HELLO,
    ),
}


def outline(client, session_ids):
    shown = {
        TextPart: lambda part: part.text,
        ReasoningPart: lambda part: f"({part.text})",
        ToolPart: lambda part: f"{part.name} {part.state}",
    }
    messages = [message for each in session_ids for message in client.messages(each)]
    assert all(message.done for message in messages)
    return [shown[type(part)](part) for message in messages for part in message.parts]


@pytest.mark.parametrize("name", sorted(path.stem for path in RECORDINGS.glob("*.jsonl")))
def test_a_recording_replays_to_the_right_states_and_transcript(name):
    expected = EXPECTED[name]
    with Studio() as studio, FaultProxy(studio.url) as proxy, closing(Loop()) as loop, ExitStack() as stack:
        replay = Replay(RECORDINGS / f"{name}.jsonl", studio, proxy)
        # Without routine checks, nothing mends what the events got wrong.
        options = {"token": TOKEN, "recheck_after": PATIENCE}
        clients = [
            stack.enter_context(turnsync.connect(proxy.url, **options)),
            stack.enter_context(Blocking(loop.run(turnsync.aconnect(proxy.url, **options)), loop)),
        ]
        followed = [client.events() for client in clients]
        for client in clients:
            outline(client, replay.sessions)
        replay.play(*clients)
        results = [turn.wait(PATIENCE) for turn in replay.turns]

        cold = stack.enter_context(turnsync.connect(proxy.url, **options))
        assert outline(cold, replay.sessions) == [
            each for each in expected.transcript if each != expected.unstored
        ]
        for client, events in zip(clients, followed, strict=True):
            until(
                client, lambda client=client: all(each.state == "idle" for each in client.sessions.values())
            )
            client.resync()
            assert outline(client, replay.sessions) == expected.transcript
            for each in replay.sessions:
                assert [message.id for message in client.messages(each)] == [
                    m.id for m in cold.messages(each)
                ]
            client.close()
            check_events(list(events), expected)

    texts = [each for result in results for each in result.text.split("\n\n") if each]
    assert set(texts) <= set(expected.transcript)
    assert [result.outcome for result in results] == expected.outcomes.split()[: len(results)]
    assert bool(results) == bool(expected.outcomes)


def check_events(events, expected):
    ends = only(events, TurnEnded)
    assert [(each.outcome, each.error) for each in ends] == [
        (each, expected.error) for each in expected.outcomes.split()
    ]
    states = []
    for session_id in dict.fromkeys(each.session_id for each in ends):
        changes = (
            each.session.state for each in only(events, SessionChanged) if each.session_id == session_id
        )
        states += [state for state, _ in groupby(["idle", *changes])][1:]
    assert states == expected.states.split()
    if expected.streamed:
        assert "".join(each.text for each in only(events, TextDelta)) == expected.streamed
