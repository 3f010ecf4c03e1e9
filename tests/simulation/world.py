"""A model server, a faulty network, and the real decoders and store, on an injected clock."""

from collections import deque
from dataclasses import dataclass, field

from httpx_sse import ServerSentEvent

from tests.simulation.server import DIRECTORY, KINDS, MODELS, Frame, TurnRecord
from tests.stores import EPOCH, Bench
from turnsync import TurnEnded, TurnStarted
from turnsync.backends import opencode1, opencode2
from turnsync.store import FetchKind, facts
from turnsync.store.cursor import TextCursor
from turnsync.store.runs import Ticket

SESSIONS = ("ses_a", "ses_b")
"""The first one's transcript is loaded. Of the second the client holds only what it must."""
PAUSES = (0.05, 0.3, 0.6, 1.1, 2.1, 6.0)
TURN_TIMEOUT = 300
TAIL_PAGE = 3


@dataclass
class OwnPrompt:
    ticket: Ticket
    turn: TurnRecord
    cursor: TextCursor = field(default_factory=TextCursor)
    streamed: str = ""
    finished: bool = False


class World(Bench):
    def __init__(self, wire, strict=False):
        self.wire, self.strict = wire, strict
        self.dialect = opencode2 if wire == "opencode2" else opencode1
        super().__init__((opencode2.Opencode2 if wire == "opencode2" else opencode1.Opencode1).traits)
        self.server = MODELS[wire](SESSIONS, lambda: EPOCH + self.now)
        self.frames = self.dialect.Frames()
        self.pipe = None
        self.last_frame = None
        self.answers = {}
        self.prompts = []
        self.heard_start = set()
        self.lost_silently = False
        self.misled = set()
        """Turns in which a stray idle came when nothing that we had could show it to be false."""
        self.restarted = set()
        self._was_working = dict.fromkeys(SESSIONS, False)
        self._hurried, self._torn, self._strayed = set(), set(), set()
        self.connect()
        self.flush()
        self.store.load(SESSIONS[0])
        self.flush()

    # What the server does.

    def work(self, index, amount):
        session = self.server.sessions[SESSIONS[index % 2]]
        if session.script is None:
            self.server.prompt(session.id, KINDS[amount % len(KINDS)])
        for _ in range(1 + amount % 7):
            self._step(session)

    def _step(self, session):
        self._hurried.discard(session.id)
        pause = next(session.script, "over") if session.script else "over"
        if pause == "over":
            session.script = None
        elif pause == "brief":
            self._hurried.add(session.id)

    def restart(self, *_):
        self._finish_brief_pauses()
        self.restarted |= {each.turns[-1] for each in self.server.sessions.values() if each.script}
        # A turn that dies between steps looks as if the next prompt had steered it.
        self.misled |= {each for each in self.restarted if not each.in_step}
        self.server.restart()
        self.disconnect()

    def _finish_brief_pauses(self):
        for session_id in sorted(self._hurried):
            self._step(self.server.sessions[session_id])

    # What the client's user does.

    def send(self, index, amount):
        session = self.server.sessions[SESSIONS[index % 2]]
        if session.script is None and self.store.prompts.may_send(session.id, self.now):
            prompt_id = self.server.new_id("msg")
            ticket = self.store.prompts.open(session.id, prompt_id, "Go")
            turn = self.server.prompt(session.id, KINDS[amount % len(KINDS)], prompt_id)
            self.prompts.append(OwnPrompt(ticket, turn))
            self._hurried.add(session.id)
            if amount & 8:
                self.reply()

    def reply(self, *_):
        for prompt in self.prompts:
            if not prompt.ticket.accepted:
                self.store.prompts.accepted(prompt.ticket, self.now)
                self.settle()

    # What the network does.

    def connect(self, *_):
        self.subscribe()
        if self.pipe and self.pipe[0].body["type"] == "server.connected":
            self.deliver()

    def subscribe(self, *_):
        """The server starts to send, but even its greeting is still on the way."""
        if self.pipe is None:
            cursor = getattr(self.frames, "cursor", None)
            self.pipe = deque(self.server.greeting(cursor and cursor.value))
            self.server.listener = self.pipe.append

    def disconnect(self, *_):
        self.pipe = self.server.listener = self.last_frame = None
        self.store.stream_lost(self.now)
        self.settle()

    def deliver(self, _=0, amount=0):
        for _ in range(1 + amount):
            if not self.pipe:
                return
            self._receive(self.pipe.popleft())

    def _receive(self, frame):
        self.last_frame = frame
        # A fresh copy of the id, as the parser makes for each frame that has one.
        news = self.frames.decode(frame.body, ServerSentEvent(id="".join(list(frame.cursor))))
        if frame.says_working and news:
            self.heard_start.add(frame.turn)
        self.feed(*news)

    def drop(self, _, amount):
        for _ in range(1 + amount % 4):
            if self.pipe and self.store.mirror.streaming:
                self._torn.add(self.pipe.popleft().turn)
                self.lost_silently = True

    def gap(self, _, amount):
        if self.pipe is not None and self.store.mirror.streaming:
            for _ in range(min(amount, len(self.pipe))):
                self.pipe.popleft()
            if self.wire == "opencode2":
                self.last_frame = None
                self.feed(facts.Gap("test"))
            else:
                self._receive(Frame({"type": "amicode.sync.gap"}))

    def repeat(self, *_):
        # Without a cursor, nothing tells a repeated delta from the model saying a word twice.
        if (
            self.last_frame
            and self.last_frame.turn
            and (self.last_frame.cursor or not self.last_frame.is_delta)
        ):
            self._receive(self.last_frame)

    def stray_idle(self, index, _):
        session = self.server.sessions[SESSIONS[index % 2]]
        if self.pipe is None or self.wire == "opencode2" or not session.turns:
            return
        body = {"sessionID": session.id, "status": {"type": "idle"}}
        if self.wire == "amicode":
            body["seq"] = 0
        if session.turns[-1].outcome or (
            self.wire == "amicode" and not self.store.mirror.records[session.id].seq
        ):
            self.misled.add(session.turns[-1])
        self._strayed.add(session.turns[-1])
        self.pipe.append(Frame({"type": "session.status", "properties": body}))

    def read(self, index, _=0):
        """The server computes an answer, which may then take any time to arrive."""
        if unread := [fetch for fetch in self.fetches if fetch not in self.answers]:
            fetch = unread[index % len(unread)]
            self.answers[fetch] = self._respond(fetch)

    def land(self, index, _=0):
        if self.answers:
            fetch = list(self.answers)[index % len(self.answers)]
            self.answer(fetch, *self.answers.pop(fetch))

    def fetch(self, index, _=0):
        self.read(index)
        self.land(-1)

    def refuse(self, index, _):
        if self.fetches:
            fetch = self.fetches[index % len(self.fetches)]
            self.answers.pop(fetch, None)
            self.fail(fetch)

    def pause(self, _, amount):
        self._finish_brief_pauses()
        self.wait(PAUSES[amount % len(PAUSES)])

    def sleep(self, _, amount):
        """The machine sleeps. On waking, the driver drops the stream."""
        self._finish_brief_pauses()
        self.now += 100 * (1 + amount % 6)
        self.disconnect()

    def _respond(self, fetch):
        sessions, values = self.server.sessions, self.dialect.values
        match fetch.kind:
            case FetchKind.SESSIONS:
                return [facts.SessionsSnapshot([facts.SessionInfo(each, "", DIRECTORY) for each in SESSIONS])]
            case FetchKind.STATUS:
                working = {each.id: each.status for each in sessions.values() if each.status}
                if self.dialect is opencode2:
                    return [facts.StatusSnapshot("", dict.fromkeys(working, facts.Running(None)))]
                return [facts.StatusSnapshot(fetch.key, values.running(working))]
            case FetchKind.REQUESTS:
                decode = values.permission if self.dialect is opencode2 else values.request
                return [
                    facts.RequestsSnapshot(
                        fetch.key, [decode(each.request) for each in sessions.values() if each.request]
                    )
                ]
            case FetchKind.TRANSCRIPT:
                rows = sessions[fetch.key].rows
                start = 0 if fetch.whole else self._tail_start(rows, fetch.since)
                return [facts.TranscriptSnapshot(fetch.key, self.stored(fetch.key, rows[start:]), start == 0)]
        return []

    def _tail_start(self, rows, since):
        heads = [row.get("info", row) for row in rows]
        reached = [
            at for at, each in enumerate(heads) if (each["id"] == since if since else "user" in each.values())
        ]
        return max(0, min(reached[-1] if reached else 0, len(rows) - TAIL_PAGE))

    def stored(self, session_id, rows):
        if self.dialect is opencode2:
            return opencode2.values.stored_messages(session_id, rows)
        return [opencode1.values.stored_message(row) for row in rows]

    def flush(self, *_):
        """Everything that is on its way arrives."""
        self.reply()
        self.settle()
        for _ in range(200):
            if not (self.pipe or self.fetches):
                return
            self.deliver(0, 1000)
            self.land(0) if self.answers else self.fetch(0)
        raise AssertionError(f"The store keeps fetching while nothing changes: {self.fetches}")

    # The invariants.

    def settle(self):
        super().settle()
        for session_id, was_working in self._was_working.items():
            session = self.store.session(session_id)
            self._was_working[session_id] = working = bool(session and session.working)
            if was_working and not working and session.state != "unknown":
                self._check_idle_is_true(self.server.sessions[session_id])
        for prompt in self.prompts:
            self._check_text(prompt)
        if not self.lost_silently:
            self._check_no_text_spans_a_hole()
        if self.store.stream_is_late and self.pipe is not None:
            self.disconnect()
            self.connect()

    def _check_idle_is_true(self, session):
        turn = session.turns[-1]
        if turn in self._torn and turn in self._strayed and not self.strict:
            self.misled.add(
                turn
            )  # Without its first frames, the turn before it seems to be the one that idles.
        if session.status and turn in self.heard_start and not turn.outcome and turn not in self.misled:
            raise AssertionError(f"{session.id} reads idle while the server works on {turn}")

    def _check_no_text_spans_a_hole(self):
        said = [turn.text for turn in self.server.sessions[SESSIONS[0]].turns]
        for message in self.store.messages(SESSIONS[0]) or ():
            if message.role == "assistant" and message.text:
                assert any(text.startswith(message.text) for text in said), f"{message.text!r} of {said}"

    def _check_text(self, prompt):
        result, turn = prompt.ticket.result, prompt.turn
        if prompt.finished:
            return
        log = self.store.mirror.records[turn.session_id].log
        prompt.streamed += (
            prompt.cursor.finish(result.text) if result else prompt.cursor.read(prompt.ticket, log)
        )
        prompt.finished = result is not None
        if not self.lost_silently and turn not in self.misled:
            assert turn.text.startswith(prompt.streamed), f"Streamed {prompt.streamed!r} of {turn}"
            assert not result or prompt.streamed == result.text
        if result is None or result.outcome == "lost" or turn in self.misled:
            return
        # Frames can vanish so that what is left looks whole, and only the transcript could tell.
        if self.lost_silently and prompt.ticket.run.tail_after and not self.strict:
            return
        if turn in self.restarted:
            assert result.outcome == "interrupted", f"{result} for {turn}"
        else:
            assert (result.outcome, result.text) == (turn.outcome, turn.text), f"{result} for {turn}"

    def recover(self, seconds):
        """Faults stop. The server stays where it is."""
        self._finish_brief_pauses()
        self.connect()
        self.flush()
        self.wait(seconds, self.flush)

    def check_status(self):
        for model in self.server.sessions.values():
            session = self.store.session(model.id)
            assert session.working == bool(model.status), f"{session} against {model.status}"
            assert session.state != "unknown"
            assert [each.id for each in session.requests] == ([model.request["id"]] if model.request else [])

    def finish(self):
        """Once faults stop, the mirror equals the server: both mid-turn and after the turns have ended."""
        self.recover(12)
        # A frame that vanishes without a trace on an idle session is missed until something prompts a look.
        if self.lost_silently or self.misled:
            self.store.apply([facts.Gap("test")], self.now)
            self.recover(2)
        self.check_status()
        for session in self.server.sessions.values():
            while session.script:
                self._step(session)
        self.recover(4)
        self.check_status()
        assert all(prompt.finished for prompt in self.prompts)
        self._check_transcript(self.server.sessions[SESSIONS[0]])
        for session in self.server.sessions.values():
            self._check_edges(session)

    def _check_transcript(self, model):
        mirrored, stored = self.store.messages(model.id), self.stored(model.id, model.rows)
        assert [each.id for each in mirrored] == [each.message.id for each in stored]
        for here, there in zip(mirrored, (each.message for each in stored), strict=True):
            assert here.done == there.done, (here, there)
            assert here.interrupted == (not there.done) or there.error, (here, there)
            if there.done:
                assert (here.text, here.error) == (there.text, there.error)

    def _check_edges(self, model):
        edges = self.seen(TurnStarted | TurnEnded, model.id)
        assert [type(each) for each in edges] == [TurnStarted, TurnEnded] * (len(edges) // 2)
        ends = [each for each in edges if isinstance(each, TurnEnded) and each.outcome != "lost"]
        assert len(ends) <= len(model.turns) + len(self.misled), f"{ends} for {model.turns}"


# Each is listed as often as it should be drawn.
ROUTINE = (
    *["work"] * 7,
    *["deliver"] * 6,
    *["pause"] * 4,
    *["fetch"] * 3,
    *["flush", "read", "land", "send", "connect"] * 2,
    *["reply", "subscribe"],
)
FAULTS = ("drop", "gap", "repeat", "stray_idle", "refuse", "disconnect", "restart", "sleep")


def run(wire, schedule, strict=False):
    """A `strict` schedule leaves a trace of each loss, so an end that was not checked is no excuse."""
    world = World(wire, strict)
    for action, index, amount in schedule:
        getattr(world, action)(index, amount)
    world.finish()
