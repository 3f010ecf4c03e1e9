"""Turns that pause: when one is waiting, between two legs, or really over, and when an answer may go out."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import takewhile

from attrs import evolve, frozen

from turnsync.models import EndReason, Outcome, Request, Role, ToolPart, ToolState
from turnsync.store.facts import (
    Ending,
    MessageUpdated,
    RequestsSnapshot,
    Running,
    Snapshot,
    StatusSnapshot,
    TranscriptSnapshot,
)
from turnsync.store.fetches import Fetch, FetchKind
from turnsync.store.folding import fold, split_legs
from turnsync.store.legs import Gate, GateState, Ledger, Leg, Listing, Seen, answer_id
from turnsync.store.mirror import Mirror, Record
from turnsync.store.runs import Run
from turnsync.store.turns import mark_interrupted

RESUMES_WITHIN = timedelta(seconds=8)
FALLS_SILENT_AFTER = timedelta(seconds=60)
"""How long a leg without its lock may be silent: its log trails, and it learns of a stop late."""
LOCK_OUTLIVES_A_CRASH = timedelta(minutes=5)

ANSWER_LOST = "The server accepted the answer, but never resumed the turn. Send a new prompt to go on."
PROMPT_DROPPED = "The server dropped this prompt, since another turn was running. Send it again."


@frozen
class Standing:
    """Where a turn stands. It goes on unless it has an `ending`."""

    ending: Ending | None = None
    open_gates: Sequence[Gate] = ()
    executing: bool = False
    resuming: bool = False

    @property
    def paused(self) -> bool:
        return self.resuming or bool(self.open_gates)


@frozen
class Reading:
    """What a ledger comes to. `standing` is that of the newest turn, which begins with leg `turn_id`."""

    messages: Sequence[MessageUpdated]
    running: Running | None
    requests: Sequence[Request]
    standing: Standing
    turn_id: str | None


def read(ledger: Ledger, over: str | None = None) -> Reading:
    """`over` is a turn that was seen to end. It only decides what the ledger itself leaves open."""
    turns = split_legs(ledger.legs)
    _add_unwritten_leg(ledger, turns, over)
    dropped = _dropped(ledger, turns, over)
    newest = next((turn for turn in reversed(turns) if turn[0].id not in dropped), None)
    gates_of: dict[str, list[Gate]] = {}
    for gate in ledger.gates:
        gates_of.setdefault(gate.leg_id, []).append(gate)

    messages: list[MessageUpdated] = []
    standing = Standing(Ending(Outcome.COMPLETED))
    for turn in turns:
        gates = [gate for leg in turn for gate in gates_of.get(leg.id, ())]
        if turn[0].id in dropped:
            messages += _dropped_prompt(ledger, turn[0], dropped[turn[0].id])
            continue
        if turn is newest:
            standing = _standing(ledger, turn[-1], gates, was_over=turn[0].id == over)
        else:
            standing = _superseded(turn[-1], gates)
        messages += _messages(ledger.session_id, turn, gates, standing)
        if standing.ending is None:
            # A dropped prompt shows once the turn that it fell into is over, or it would seem to end it.
            break

    running = None
    if standing.ending is None and newest:
        running = Running(started_at=newest[-1].started_at and newest[0].started_at)
    elif ledger.locks.running:
        running = Running()
    turn_id = newest[0].id if newest else None
    message_id = turn_id and answer_id(turn_id)
    requests = [evolve(gate.request, message_id=message_id) for gate in standing.open_gates]
    return Reading(messages, running, requests, standing, turn_id)


def _add_unwritten_leg(ledger: Ledger, turns: list[list[Leg]], over: str | None) -> None:
    """The locks name a leg before the log does, and a short one can be over by then."""
    locks, now = ledger.locks, ledger.read_at
    if locks.leg_id is None or any(leg.id == locks.leg_id for leg in ledger.legs):
        return
    if not (locks.running or _is_recent(locks.changed_at, now)):
        return
    last = turns[-1][-1] if turns and turns[-1][0].id != over else None
    if last and last.parked:
        turns[-1].append(Leg(locks.leg_id))
    elif not (last and last.ended_at is None and _is_recent(last.written_at, now, LOCK_OUTLIVES_A_CRASH)):
        turns.append([Leg(locks.leg_id)])
    # Otherwise another leg is open, and this is a prompt that is being dropped.


def _dropped(ledger: Ledger, turns: Sequence[Sequence[Leg]], over: str | None) -> dict[str, bool]:
    """The unanswered prompts that came while a leg was open, each with whether that is certain."""
    dropped = {}
    host: Sequence[Leg] = ()
    for turn in turns:
        first = turn[0]
        sent = None if first.replied_at else first.started_at
        leg = sent and next((leg for leg in host if _was_open(leg, sent)), None)
        if not (sent and leg):
            host = turn
        elif leg.written_at and leg.written_at > sent:
            dropped[first.id] = True
        elif ledger.locks.leg_id == leg.id or (
            host[0].id != over and _is_recent(leg.written_at, sent, LOCK_OUTLIVES_A_CRASH)
        ):
            dropped[first.id] = False
        else:
            host = turn
    return dropped


def _was_open(leg: Leg, at: datetime) -> bool:
    return leg.started_at is not None and leg.started_at <= at and (leg.ended_at is None or leg.ended_at > at)


def _is_recent(moment: datetime | None, now: datetime, span: timedelta = FALLS_SILENT_AFTER) -> bool:
    return moment is not None and now - moment < span


def _standing(ledger: Ledger, leg: Leg, gates: Sequence[Gate], *, was_over: bool) -> Standing:
    locks, now = ledger.locks, ledger.read_at
    # Locks also expire, but only long after their leg has ended.
    stopped = (
        locks.released
        and locks.leg_id == leg.id
        and (leg.ended_at is None or (locks.changed_at is not None and locks.changed_at < leg.ended_at))
    )
    open_gates = [] if stopped else [gate for gate in gates if gate.state is GateState.OPEN]
    last_signs = (leg.written_at, None if was_over else locks.changed_at)
    stirring = locks.running or any(_is_recent(moment, now) for moment in last_signs)
    if leg.ended_at is None and stirring:
        return Standing(None, open_gates, executing=True)
    if leg.ended_at and stopped:
        return Standing(Ending(Outcome.ABORTED))
    if leg.ended_at and not leg.parked:
        return _superseded(leg, gates)
    resuming = any(_is_recent(gate.changed_at, now, RESUMES_WITHIN) for gate in _unresumed(leg, gates))
    if open_gates or resuming or locks.running:
        return Standing(None, open_gates, executing=resuming or locks.running, resuming=resuming)
    if stirring and not any(gate.leg_id == leg.id for gate in gates):
        # Its request was written after the requests were read.
        return Standing(None, executing=True)
    return _superseded(leg, gates)


def _unresumed(leg: Leg, gates: Sequence[Gate]) -> list[Gate]:
    """The answers that the turn's last leg cannot have acted on."""
    return [
        gate
        for gate in gates
        if (gate.state is GateState.ANSWERED and gate.leg_id == leg.id)
        or (
            gate.state in (GateState.ANSWERED, GateState.TAKEN)
            and (leg.ended_at and gate.changed_at and gate.changed_at > leg.ended_at)
        )
    ]


def _superseded(leg: Leg, gates: Sequence[Gate]) -> Standing:
    """How a turn ended, given that this leg was its last."""
    if leg.ended_at is None:
        ending = Ending(Outcome.FAILED, leg.error) if leg.error else Ending(Outcome.INTERRUPTED)
    elif leg.parked:
        ending = Ending(Outcome.FAILED, ANSWER_LOST) if _unresumed(leg, gates) else Ending(Outcome.ABORTED)
    elif any(isinstance(part, ToolPart) and part.state is ToolState.INTERRUPTED for part in leg.parts):
        ending = Ending(Outcome.ABORTED)
    else:
        ending = Ending(Outcome.FAILED, leg.error) if leg.error else Ending(Outcome.COMPLETED)
    return Standing(ending)


def _messages(
    session_id: str, turn: Sequence[Leg], gates: Sequence[Gate], standing: Standing
) -> Iterator[MessageUpdated]:
    first, last, ending = turn[0], turn[-1], standing.ending
    if first.prompt:
        ends = None if first.replied_at else ending
        yield MessageUpdated(session_id, first.prompt, ends=ends, prompt_id=first.prompt_id)
    if not first.replied_at:
        return
    answer = fold(turn, gates)
    if ending is None:
        yield MessageUpdated(session_id, evolve(answer, paused=standing.paused))
        return
    # What was only given up on stays open, since the server may yet go on with it.
    done = last.ended_at is not None and ending.error != ANSWER_LOST
    answer = evolve(answer, done=done, error=ending.error, completed_at=last.ended_at if done else None)
    yield MessageUpdated(session_id, answer, ending.outcome, ends=ending)


def _dropped_prompt(ledger: Ledger, leg: Leg, certainly: bool) -> Iterator[MessageUpdated]:
    ending = Ending(Outcome.FAILED, PROMPT_DROPPED) if certainly else Ending(Outcome.INTERRUPTED)
    if leg.prompt:
        prompt = evolve(leg.prompt, error=ending.error)
        yield MessageUpdated(ledger.session_id, prompt, ends=ending, prompt_id=leg.prompt_id)


def _seen(record: Record) -> Seen:
    if record.seen is None:
        record.seen = Seen()
    return record.seen


def snapshots(mirror: Mirror, news: Ledger | Listing, fetch: Fetch) -> Iterator[Snapshot]:
    """The ordinary snapshots that this one stands for. Apply each before taking the next."""
    return _on_ledger(mirror, news, fetch) if isinstance(news, Ledger) else _on_listing(mirror, news, fetch)


def _on_ledger(mirror: Mirror, ledger: Ledger, fetch: Fetch) -> Iterator[Snapshot]:
    record = mirror.records.get(session_id := ledger.session_id)
    if record is None:
        return
    seen, for_transcript = _seen(record), fetch.kind is FetchKind.TRANSCRIPT
    written_at = ledger.written_at
    lags = seen.written_at is not None and (written_at is None or written_at < seen.written_at)
    if lags and for_transcript and record.log and record.log.entries:
        yield TranscriptSnapshot(session_id, (), may_lag=True)
        return
    if lags and not for_transcript and record.confirmed and not ledger.locks.running:
        yield StatusSnapshot(session_id, {}, unconfirmed={session_id})
        return
    reading = read(ledger, seen.over)
    seen.written_at = seen.written_at if lags else written_at
    # Locks that outlast a turn's end keep that turn working, but do not begin one.
    running = reading.running if record.live or not reading.standing.ending else None
    # Work is reported before its messages, or they would be taken for the remains of a dead turn.
    if not for_transcript or (running and not record.live):
        standing = reading.standing
        if standing.ending or seen.over == reading.turn_id:
            seen.over = reading.turn_id if standing.ending else None
        seen.resuming = standing.resuming
        seen.answerable = frozenset(() if standing.executing else (each.id for each in reading.requests))
        _revive(record, reading)
        yield StatusSnapshot(session_id, {session_id: running} if running else {})
        yield RequestsSnapshot(session_id, reading.requests)
    if for_transcript:
        _claim_unseen(mirror, record, reading, fetch)
        yield TranscriptSnapshot(session_id, reading.messages, may_lag=reading.running is not None)
        held = record.log.by_id if record.log else {}
        ended = [held[news.message.id] for news in reading.messages if news.ends and news.message.id in held]
        mark_interrupted(mirror, record, ended)


def _revive(record: Record, reading: Reading) -> None:
    """A turn that was given up on goes on after all."""
    if reading.standing.ending is None and record.log:
        for news in reading.messages[-2:]:
            entry = record.log.by_id.get(news.message.id)
            if entry and entry.ends and not news.ends:
                entry.ends = record.settled_at = None
                entry.set_interrupted(False)


def _claim_unseen(mirror: Mirror, record: Record, reading: Reading, fetch: Fetch) -> None:
    """Whole turns can pass between two readings. Given a run for the first, the rest are found from it."""
    log = record.log
    if log is None or not (record.loaded or log.verified) or record.tickets:
        return
    unseen = [*takewhile(lambda news: news.message.id not in log.by_id, reversed(reading.messages))]
    if not unseen or unseen[-1].message.role is not Role.USER or any(run.entries for run in record.runs):
        return
    if not record.runs:
        run = Run(mirror.wall(mirror.now), mirror.tick, reason=EndReason.SNAPSHOT, ended_at=mirror.now)
        record.runs = (run,)
    record.runs[0].entries = [log.add(unseen[-1].message, fetch.tick)]


def _on_listing(mirror: Mirror, listing: Listing, fetch: Fetch) -> Iterator[Snapshot]:
    """Check the sessions that may be at work, and confirm the others as idle without asking."""
    for locks in listing.locks:
        session_id = locks.session_id
        record = mirror.records.get(session_id)
        if record is None:
            if locks.running and session_id in mirror.deleted:
                # A prompt brings an ended session back, unless this list is only older than its end.
                mirror.deleted.discard(session_id)
                mirror.fetches.want(FetchKind.SESSION, session_id)
            continue
        seen = _seen(record)
        before, seen.listed = seen.listed, locks
        moved_on = before is not None and before != locks
        stirring = locks.running or _is_recent(locks.changed_at, listing.read_at)
        if moved_on or stirring or record.runs or listing.asking is None or session_id in listing.asking:
            if before != locks or fetch.reconcile or (fetch.whole and not record.confirmed):
                mirror.fetches.want(FetchKind.STATUS, session_id, reconcile=fetch.reconcile)
        elif not record.confirmed:
            yield StatusSnapshot(session_id, {})


def is_between_legs(mirror: Mirror, record: Record) -> bool:
    """An answer is in and its leg has not begun, so there is nothing that a stop would reach."""
    seen = record.seen
    return seen is not None and (seen.resuming or not seen.answerable <= mirror.requests.keys())


def holds_answer(mirror: Mirror, request: Request, under_way: Collection[str]) -> bool:
    """An answer that comes while a leg runs, or is about to, is accepted and then lost."""
    record = mirror.records.get(request.session_id)
    if record is None or record.seen is None or request.id not in mirror.requests:
        return False
    answerable = record.seen.answerable
    return (
        request.id not in answerable
        or is_between_legs(mirror, record)
        or not answerable.isdisjoint(under_way)
    )
