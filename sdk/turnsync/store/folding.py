"""Folds the legs of a turn into one answer, with one part for each tool call."""

from collections.abc import Sequence

from attrs import astuple, evolve

from turnsync.models import Message, Part, Role, Tokens, ToolPart, ToolState
from turnsync.store.legs import Gate, Leg, answer_id

_MAY_STILL_RUN = (ToolState.PENDING, ToolState.RUNNING, ToolState.DEFERRED)
_NOT_RESULTS = (ToolState.DEFERRED, ToolState.OUTCOME_UNKNOWN)


def split_legs(legs: Sequence[Leg]) -> list[list[Leg]]:
    """Each turn's legs. One without a prompt resumes the newest turn that was answered, if that is parked."""
    turns: list[list[Leg]] = []
    answered: list[Leg] = []
    for leg in legs:
        if leg.prompt is None and answered and answered[-1].parked:
            answered.append(leg)
        else:
            turns.append([leg])
            answered = turns[-1] if leg.replied_at else answered
    return turns


def fold(legs: Sequence[Leg], gates: Sequence[Gate]) -> Message:
    """The turn's answer so far. Whether it is paused or over is for the caller to say."""
    calls = _Calls(gates)
    for place, leg in enumerate(legs):
        for part in leg.parts:
            calls.add(part, place)
    calls.conclude(legs)
    return Message(
        answer_id(legs[0].id),
        Role.ASSISTANT,
        tuple(calls.parts.values()),
        done=False,
        error=legs[-1].error,
        created_at=legs[0].replied_at,
        tokens=Tokens(*map(sum, zip(*(astuple(leg.tokens) for leg in legs), strict=True))),
        cost=sum(leg.cost for leg in legs),
        trace_id=next((leg.trace_id for leg in reversed(legs) if leg.trace_id), None),
    )


class _Calls:
    def __init__(self, gates: Sequence[Gate]) -> None:
        self.parts: dict[str, Part] = {}
        self._gates = gates
        self._asked_as = {gate.resumed_as: gate.request.call_id for gate in gates if gate.resumed_as}
        self._part_ids: dict[str | None, str] = {}
        self._calls: dict[str, ToolPart] = {}
        self._mentioned_in: dict[str, int] = {}

    def add(self, part: Part, place: int) -> None:
        if not isinstance(part, ToolPart):
            self.parts[part.id] = part
            return
        first = self._earlier_mention(part, place)
        call = _merged(first, part) if first else part
        self._part_ids[part.call_id], self._mentioned_in[call.id] = call.id, place
        self.parts[call.id] = self._calls[call.id] = call

    def _earlier_mention(self, part: ToolPart, place: int) -> ToolPart | None:
        for call_id in (part.call_id, self._asked_as.get(part.call_id)):
            if call_id in self._part_ids:
                return self._calls[self._part_ids[call_id]]
        # A fresh agent makes the call again under a new id, some time before the link is on record.
        for call in self._calls.values() if place else ():
            left_open = call.state in _MAY_STILL_RUN and self._mentioned_in[call.id] < place
            if left_open and (call.name, call.input) == (part.name, part.input):
                return call
        return None

    def conclude(self, legs: Sequence[Leg]) -> None:
        """Say where each call without a result stands."""
        places = {leg.id: place for place, leg in enumerate(legs)}
        newest_gates = {
            self._part_ids.get(gate.request.call_id): gate
            for gate in sorted(self._gates, key=lambda gate: places[gate.leg_id])
        }
        for call in [each for each in self._calls.values() if not each.done]:
            state, gate = call.state, newest_gates.get(call.id)
            if gate and gate.approved is not None and places[gate.leg_id] < len(legs) - 1:
                state = ToolState.RUNNING if legs[-1].ended_at is None else ToolState.OUTCOME_UNKNOWN
                state = state if gate.approved else ToolState.REJECTED
            elif legs[self._mentioned_in[call.id]].parked:
                state = ToolState.PENDING
            self.parts[call.id] = evolve(call, state=state)


def _merged(first: ToolPart, again: ToolPart) -> ToolPart:
    if not again.done:
        if first.state not in _MAY_STILL_RUN:
            return first
        return evolve(
            first,
            state=again.state,
            name=first.name or again.name,
            input=first.input
            if again.state is ToolState.PENDING and first.input
            else again.input or first.input,
            call_id=again.call_id,
            truncated=first.truncated or again.truncated,
            ended_at=None,
        )
    if again.state in _NOT_RESULTS and first.state not in _MAY_STILL_RUN:
        return first
    return evolve(
        first,
        state=again.state,
        output=again.output,
        error=again.error,
        ended_at=again.ended_at,
        truncated=first.truncated or again.truncated,
    )
