"""Compares what a client reported with what happened, and keeps the count."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from tests.chaos import truth
from tests.clients import PATIENCE
from tests.contract.harness import Case

MISTAKES = (
    "wrong outcomes",
    "wrong texts",
    "repeated prompts",
    "missed approvals",
    "stuck sessions",
    "raised errors",
    "wrong transcripts",
)


@dataclass
class Tally:
    turns: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    kills: list[float] = field(default_factory=list)
    cut_off: list[str] = field(default_factory=list)
    """The turns that died with the server."""
    mistakes: list[tuple[str, str, str]] = field(default_factory=list)
    """Its kind, the turn or session, and the details."""

    def expect(self, mistake, got, wanted, where):
        if got != wanted:
            self.mistakes.append((mistake, where, f"got {got!r}, wanted {wanted!r}"))

    def killed_since(self, moment):
        return any(moment <= kill for kill in self.kills)

    def __str__(self):
        counts = Counter(mistake for mistake, _, _ in self.mistakes)
        return "\n".join(
            [
                *(": ".join(mistake) for mistake in self.mistakes),
                f"{len(self.turns)} turns, {len(self.cut_off)} ended by a kill: {dict(Counter(self.turns))}",
                f"{len(self.faults)} faults: {dict(Counter(self.faults))}",
                ", ".join(f"{counts[mistake]} {mistake}" for mistake in MISTAKES),
                f"{len({where for _, where, _ in self.mistakes})} turns or sessions had a mistake",
            ]
        )


@dataclass
class Attempt:
    """One turn, as its caller saw it."""

    session_id: str
    kind: str
    case: Case
    sent_at: float
    asked: list = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    abort_asked: bool = False
    may_be_unstored: bool = False

    def __str__(self):
        return f"{self.kind} turn {self.case.prompt[:50]!r} of {self.session_id}"


def judge_turn(harness, attempt, result, tally):
    """Call before the session's next prompt, which makes opencode 2.x close what a kill left open."""
    kind, case, where = attempt.kind, attempt.case, str(attempt)
    outcomes = {"failed": "failed", "empty": harness.empty_outcome, "aborted": "aborted"}
    outcome, stored_text = outcomes.get(kind, "completed"), ""
    cut_off = _left_by_kill(harness, attempt, tally)
    if cut_off:
        tally.cut_off.append(where)
        stored_text = cut_off.text
        outcome = "aborted" if attempt.abort_asked and result.outcome == "aborted" else "interrupted"
    tally.expect("wrong outcomes", (str(result.outcome), result.error), (outcome, result.error), where)

    text = case.head if kind == "aborted" else case.answer
    if cut_off or kind == "aborted":
        text = text[: max(len(result.text), len(stored_text))]  # As much as had arrived or was stored.
    tally.expect("wrong texts", (result.text, "".join(attempt.pieces)), (text, text), where)

    if kind == "approval":
        seen = len(attempt.asked), case.has_run()
        if not (cut_off and seen in ((0, False), (1, False))):
            tally.expect("missed approvals", seen, (1, True), where)


def _left_by_kill(harness, attempt, tally):
    """What is stored of the turn if a kill ended it. None if it ran to its end, or runs still."""
    if not tally.killed_since(attempt.sent_at):
        return None
    server, prompt = harness.server, attempt.case.prompt
    turns = truth.stored_turns(server, attempt.session_id)
    stored = next((each for each in turns if each.prompt == prompt), None)
    if stored is None:
        # Both versions accept a prompt before it is in the transcript.
        attempt.may_be_unstored = not server.model.calls(prompt)
        stored = truth.Stored(prompt, attempt.sent_at)
    if stored.outcome or not tally.killed_since(stored.created):
        return None
    return None if truth.once_up(server, lambda: server.busy(attempt.session_id)) else stored


def judge_failure(attempt, error, tally):
    """The turn gave no result."""
    mistake = "stuck sessions" if isinstance(error, TimeoutError) else "raised errors"
    tally.mistakes.append((mistake, str(attempt), str(error)))
    if attempt.kind == "approval" and not tally.killed_since(attempt.sent_at):
        tally.expect("missed approvals", len(attempt.asked), 1, str(attempt))


def count_repeats(server, session_id, attempts, tally):
    prompts = [turn.prompt for turn in truth.stored_turns(server, session_id)]
    for attempt in attempts:
        prompt, steps = attempt.case.prompt, 2 if attempt.kind in ("tool", "approval") else 1
        copies, calls = sum(each.count(prompt) for each in prompts), len(server.model.calls(prompt))
        if copies > 1 or calls > steps:
            details = f"stored {copies} times, with {calls} model calls for {steps} steps"
            tally.mistakes.append(("repeated prompts", str(attempt), details))


def judge_mirror(client, cold, session_id, attempts, tally):
    """Once the faults are over, the client that went through them must agree with a new one."""
    with suppress(TimeoutError):
        client.wait_until(
            lambda: client.connection.state == "live" and client.sessions[session_id].state == "idle",
            PATIENCE,
        )
    tally.expect("stuck sessions", str(client.sessions[session_id].state), "idle", session_id)
    stored = cold.messages(session_id)
    # A kill can fall between the storing of a message and of its text.
    prompts = [each.text for each in stored if each.role == "user" and each.text and not each.synthetic]
    sent = [each.case.prompt for each in attempts if each.case.prompt in prompts or not each.may_be_unstored]
    tally.expect("repeated prompts", prompts, sent, session_id)
    ids = [message.id for message in client.messages(session_id)]
    tally.expect("wrong transcripts", ids, [message.id for message in stored], session_id)
