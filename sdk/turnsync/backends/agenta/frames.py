"""The frames that only a prompt's sender gets, as facts under the ids that its records will have."""

from collections.abc import AsyncIterator, Sequence

from turnsync.backends import wire
from turnsync.backends.agenta import values
from turnsync.backends.base import FrameTooLarge
from turnsync.backends.wire import Json
from turnsync.models import Message, Role
from turnsync.store.facts import Delta, Fact, MessageUpdated, PartUpdated
from turnsync.store.legs import answer_id


async def events(chunks: AsyncIterator[bytes]) -> AsyncIterator[Json]:
    """The events of an NDJSON reply. Only a line feed ends one, whatever else its text holds."""
    unended = bytearray()
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, unended = unended + end, bytearray()
            if line.strip():
                frame = wire.parse(line)
                yield {**wire.table(frame.get("data")), "type": frame["type"]}
        unended += rest
        if len(unended) > wire.MAX_EVENT_BYTES:
            raise FrameTooLarge


class Frames:
    """One run's output. The records alone close its message, so that all clients see the same end."""

    def __init__(self, session_id: str, turn_id: str) -> None:
        self._session_id = session_id
        self._ids = values.PartIds(turn_id)
        self._message_id = answer_id(turn_id)
        self._open: dict[tuple[str, str], tuple[str, list[str]]] = {}

    def opening(self, prompt_id: str, text: str) -> Sequence[Fact]:
        prompt = values.prompt(self._ids.turn_id, {"text": text})
        return [
            MessageUpdated(self._session_id, prompt, prompt_id=prompt_id),
            MessageUpdated(self._session_id, Message(self._message_id, Role.ASSISTANT, done=False)),
        ]

    def decode(self, event: Json) -> Sequence[Fact]:
        kind, _, stage = event["type"].partition("_")
        if kind not in values.TEXT_KINDS or not stage:
            part = values.part(event, self._ids)
        elif stage == "start":
            part = values.TEXT_KINDS[kind](self._ids.next(kind), done=False)
            self._open[kind, event["id"]] = part.id, []
        elif stage == "delta":
            part_id, pieces = self._open[kind, event["id"]]
            pieces.append("" + event["delta"])
            return [Delta(self._session_id, part_id, pieces[-1])]
        elif stage == "end":
            part_id, pieces = self._open.pop((kind, event["id"]))
            part = values.TEXT_KINDS[kind](part_id, "".join(pieces))
        else:
            return ()
        return [PartUpdated(self._session_id, self._message_id, part)] if part else ()
