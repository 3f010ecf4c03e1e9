"""Drives a `Store` by hand, on an injected clock."""

from datetime import UTC, datetime

from turnsync import Message, Outcome, Role, Status, Store, TextPart, TurnEnded
from turnsync.store import FetchKind, facts

EPOCH = 1_800_000_000.0
SID = "ses"


class Bench:
    def __init__(self, traits=None, **options):
        self.store = Store(traits, epoch=EPOCH, **options)
        self.now = 0.0
        self.events = []
        self.fetches = []
        """Handed out by the store, and not answered yet."""

    def settle(self):
        self.fetches += self.store.due(self.now)
        self.events += self.store.drain()

    def feed(self, *facts):
        self.store.apply(facts, self.now)
        self.settle()

    def wait(self, seconds, on_tick=lambda: None):
        """Let time pass, waking the store only when it asks to be woken."""
        end = self.now + seconds
        while (at := self.store.next_due) <= end:
            self.now = max(self.now, at)
            self.settle()
            on_tick()
        self.now = end
        self.settle()

    def asked(self, kind=FetchKind.STATUS):
        return [fetch for fetch in self.fetches if fetch.kind is kind]

    def answer(self, fetch, *snapshots):
        self.fetches.remove(fetch)
        self.store.answer(fetch, snapshots, self.now)
        self.settle()

    def fail(self, fetch):
        self.fetches.remove(fetch)
        self.store.fail(fetch, self.now)
        self.settle()

    def serve(self, respond):
        """Answer fetches, and those that follow, for as long as `respond` has answers. None is no answer."""
        while ready := next(
            ((each, got) for each in self.fetches if (got := respond(each)) is not None), None
        ):
            self.answer(ready[0], *ready[1])

    def seen(self, kind, session_id=None):
        found = (event for event in self.events if isinstance(event, kind))
        return [event for event in found if session_id is None or event.session_id == session_id]


class Scene(Bench):
    """One idle session, `ses`, with short ways to say what its server does."""

    def __init__(self, traits=None, **options):
        super().__init__(traits, **options)
        self.feed(facts.SessionInfo(SID, "Title", "/project", fresh=True))

    @property
    def session(self):
        return self.store.session(SID)

    @property
    def ends(self):
        return [(event.outcome, event.reason) for event in self.seen(TurnEnded)]

    def says(self, status, seq=None):
        self.feed(facts.StatusReported(SID, Status(status), seq))

    def confirms(self, working, fetch=None):
        """Answer a status check: the given one, or the only one that is open."""
        [fetch] = [fetch] if fetch else self.asked()
        self.answer(fetch, facts.StatusSnapshot(fetch.key, {SID: facts.Running()} if working else {}))

    def stores(self, *messages):
        """Answer all fetches but status checks, from this transcript."""
        snapshot = [facts.TranscriptSnapshot(SID, messages)]
        answers = {FetchKind.STATUS: None, FetchKind.TRANSCRIPT: snapshot}
        self.serve(lambda fetch: answers.get(fetch.kind, []))

    def load(self, *messages):
        self.store.load(SID)
        self.settle()
        self.stores(*messages)


def at(seconds):
    return datetime.fromtimestamp(EPOCH + seconds, UTC)


def prompt(message_id="u1", text="Go", created=0):
    parts = (TextPart(f"{message_id}.0", text),)
    return facts.MessageUpdated(SID, Message(message_id, Role.USER, parts, created_at=at(created)))


def step(message_id="a1", *parts, outcome=None, continues=False, created=0, error=None):
    """An assistant message. It is closed if it has an outcome or continues."""
    done = bool(outcome or continues)
    times = {"created_at": at(created), "completed_at": at(created) if done else None}
    message = Message(message_id, Role.ASSISTANT, parts, done, error, **times)
    return facts.MessageUpdated(SID, message, outcome and Outcome(outcome), continues)


def part(value, message_id="a1", live=False):
    return facts.PartUpdated(SID, message_id, value, live)


def delta(text, part_id="p1"):
    return facts.Delta(SID, part_id, text)
