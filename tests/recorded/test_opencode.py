"""Replays recordings of opencode 1.19.5 and 2.2.5 through the real decoders and store."""

import json
import re
from pathlib import Path

import pytest

from tests.stores import Bench
from turnsync import StatusChanged, ToolPart, TurnEnded, TurnStarted
from turnsync.backends import opencode1, opencode2
from turnsync.backends.sse import FrameReader
from turnsync.events import Skipped
from turnsync.store import FetchKind, facts

HERE = Path(__file__).parent
# The main session's turns, where they are not one completed turn.
OUTCOMES = {
    "opencode1": {
        "aborted": """abort-before-token abort-during-retry abort-mid-text abort-mid-tool delete-mid-turn
            delete-while-asking instance-dispose instance-dispose-global permission-abort
            permission-ghost-allow
            permission-reject permission-reject-cascade prompt-while-busy-abort prompt-while-busy-reject
            question-abort question-reject subagent-abort""",
        "interrupted": "kill-restart kill-restart-tool",
        "": "bad-agent",
        "aborted aborted": "permission-ghost-reject",
        "aborted completed": "reprompt-after-abort-perm",
        "failed": "bad-model content-filter error-400 retry-exhausted reprompt-after-e400",
    },
    "opencode2": {
        "aborted": """deleted-mid-turn deleted-pending-permission interrupt-before-token
            interrupt-during-retry
            interrupt-mid-text interrupt-mid-tool interrupt-with-queued permission-interrupt permission-reject
            permission-two-reject-one question-cancel question-interrupt""",
        "failed": "error-400 error-unknown-model refusal retry-exhausted",
        "": "user-shell",
        "aborted completed": "interrupt-resume-steer",
        "completed completed": """background-shell background-subagent compaction compaction-auto
            prompt-duplicate-id revert""",
        "interrupted completed": "kill9-mid-text kill9-pending-permission sigterm-mid-text",
    },
}
RECORDINGS = [
    pytest.param(path, id=f"{path.parent.name}/{path.stem}")
    for path in sorted(HERE.glob("opencode[12]/*.sse"))
    if "." not in path.stem and path.stem != "session-log-follow"
]


class Replay(Bench):
    """The server's status follows its own frames. Its transcript is known only once the stream is over."""

    def __init__(self, path):
        self.path, self.is_v1 = path, path.parent.name == "opencode1"
        super().__init__((opencode1.Opencode1 if self.is_v1 else opencode2.Opencode2).traits)
        self.running = {}
        self.main = None
        self.false_idles = []

    def rows(self, suffix=".messages.json"):
        body = json.loads(self.path.with_suffix(suffix).read_text())
        return body if isinstance(body, list) else body.get("data") if not self.is_v1 else None

    def stored(self, rows):
        if self.is_v1:
            return [opencode1.values.stored_message(row) for row in rows]
        return opencode2.values.stored_messages(self.main, rows)

    def respond(self, fetch, rows=None):
        match fetch.kind:
            case FetchKind.SESSION:
                return [facts.SessionInfo(fetch.key, directory="/project")]
            case FetchKind.STATUS:
                return [facts.StatusSnapshot(fetch.key, dict(self.running))]
            case FetchKind.TRANSCRIPT if rows is None:
                return None
            case FetchKind.TRANSCRIPT:
                messages = self.stored(rows) if fetch.key == self.main else []
                return [facts.TranscriptSnapshot(fetch.key, messages, may_lag=fetch.key != self.main)]
        return []

    def play(self, path):
        reader = FrameReader((opencode1 if self.is_v1 else opencode2).Frames().decode)
        for line in path.read_bytes().splitlines(keepends=True):
            for fact in reader.feed(line):
                self._note(fact)
                self.feed(fact)
                if self.main is None and isinstance(fact, facts.SessionInfo):
                    self.main = fact.session_id
                    self.store.load(self.main)
                    self.settle()
                    self.serve(lambda fetch: self.respond(fetch, []))
                self.serve(self.respond)
                self.wait(0.001)
                shown = filter(None, map(self.store.session, self.running))
                self.false_idles += [fact for session in shown if not session.working]

    def _note(self, fact):
        if isinstance(fact, facts.StatusReported) and fact.status != "idle":
            self.running[fact.session_id] = facts.Running(fact.status, fact.retry)
        elif isinstance(fact, facts.RunStarted):
            self.running[fact.session_id] = facts.Running(None)
        elif isinstance(fact, facts.StatusReported | facts.RunEnded):
            self.running.pop(fact.session_id, None)

    def catch_up(self, rows):
        def serve():
            self.serve(lambda fetch: self.respond(fetch, rows))

        serve()
        self.wait(5, serve)

    def join(self):
        """Connect as the recorder did: mid-turn, with the snapshot that it took."""
        rows = self.rows(".snapshot.json" if self.is_v1 else ".mid.messages.json")
        self.main = re.search(r"ses_\w+", self.path.read_text()).group()
        self.running[self.main] = facts.Running()
        self.feed(facts.SessionInfo(self.main, directory="/project"))
        self.store.load(self.main)
        self.settle()
        self.serve(lambda fetch: self.respond(fetch, rows))

    def play_all(self):
        if self.path.stem == "join-mid-turn":
            self.join()
        self.play(self.path)
        after = self.path.with_suffix(".after-restart.sse")
        if "kill" in self.path.stem or after.exists():
            if "service" not in self.path.stem:
                self.running.clear()
                self.feed(facts.Greeted())
                self.catch_up(self.rows(".stale.messages.json" if after.exists() else ".messages.json"))
            if after.exists():
                self.play(after)


def summary(messages):
    return [
        (each.id, each.text, [(part.name, part.output) for part in each.parts if isinstance(part, ToolPart)])
        for each in messages
    ]


def raw_summary(rows):
    """The same, read straight from the server's JSON without the code under test."""
    found = []
    for row in rows:
        if row.get("type") == "idle":
            continue
        parts = row.get("parts", row.get("content", []))
        texts = [
            row.get("text"),
            row.get("summary"),
            *(each["text"] for each in parts if each["type"] == "text"),
        ]
        calls = [("shell", row["output"]["output"])] if row.get("type") == "shell" else []
        for call in (each for each in parts if each["type"] == "tool"):
            state = call["state"]
            output = state.get("output", state.get("metadata", {}).get("output"))
            output = (
                "\n".join(each["text"] for each in state.get("content", [])) if output is None else output
            )
            calls.append((call.get("tool") or call["name"], output))
        found.append((row.get("info", row)["id"], "\n\n".join(filter(None, texts)), calls))
    return found


@pytest.mark.parametrize("path", RECORDINGS)
def test_a_recording_replays_to_the_right_status_and_transcript(path):
    replay = Replay(path)
    replay.play_all()
    rows, live = replay.rows(), replay.store.messages(replay.main)
    replay.running.clear()
    replay.catch_up(rows or [])

    table = OUTCOMES[path.parent.name]
    outcomes = next((key for key, names in table.items() if path.stem in names.split()), "completed").split()
    assert [event.outcome for event in replay.seen(TurnEnded, replay.main)] == outcomes
    assert not replay.false_idles
    assert not replay.seen(Skipped)
    assert all(session.state == "idle" for session in replay.store.sessions())
    for session_id in {event.session_id for event in replay.seen(TurnStarted)}:
        edges = [type(event) for event in replay.seen(TurnStarted | TurnEnded, session_id)]
        assert edges == [TurnStarted, TurnEnded] * (len(edges) // 2)
    idles = [event for event in replay.seen(StatusChanged, replay.main) if event.status == "idle"]
    assert len(idles) == len(outcomes)

    if rows is None:
        assert replay.store.session(replay.main) is None
        return
    mirrored, expected = replay.store.messages(replay.main), raw_summary(rows)
    # A message that was cut off keeps the text that was streamed, of which the server stored none.
    kept = {each.id: each.text for each in mirrored if each.interrupted}
    expected = [(key, text or kept.get(key, ""), calls) for key, text, calls in expected]
    assert summary(mirrored) == expected
    assert all(part.done for each in mirrored for part in each.parts if isinstance(part, ToolPart))
    # In that one recording, the server wrote a message before the client could reconnect.
    if not path.stem.startswith("kill9-service"):
        assert summary(live) == expected


@pytest.mark.parametrize("version", OUTCOMES)
def test_a_killed_turn_keeps_its_streamed_text(version):
    replay = Replay(HERE / version / ("kill-restart.sse" if version == "opencode1" else "kill9-mid-text.sse"))
    replay.play_all()
    replay.catch_up(replay.rows())
    answer = replay.store.messages(replay.main)[1]
    assert answer.interrupted
    assert answer.text.startswith("w0 w1")


def test_the_session_log_holds_no_events():
    reader = FrameReader(opencode2.Frames().decode)
    [fact] = reader.feed((HERE / "opencode2/session-log-follow.sse").read_bytes())
    assert fact == facts.UnknownFrame("log.synced", {})
