"""Sends prompts, streams their replies, and finds them again in the log, which keeps no id of ours."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress

import httpx
from attrs import define, field

from turnsync.backends import wire
from turnsync.backends.agenta import values
from turnsync.backends.agenta.api import Api
from turnsync.backends.agenta.frames import Frames, events
from turnsync.backends.base import Prompt, Sink
from turnsync.backends.http import NoEffect
from turnsync.backends.wire import Json
from turnsync.errors import ConnectError, TurnsyncError
from turnsync.models import Outcome
from turnsync.store import pauses
from turnsync.store.facts import Ending, ErrorReported, Outdated
from turnsync.store.legs import Ledger

log = logging.getLogger("turnsync")
_INVOKE = "/services/agent/v0/invoke"
_NDJSON = "application/x-ndjson"
_ACCEPTS_WITHIN = 30.0
# A reply has no heartbeat. If it dies unnoticed, the text still comes with the records.
_LONGEST_SILENCE = 3600.0
# Each holds a connection from the pool that fetches need too.
_MOST_REPLIES = 32


@define
class _Sent:
    id: str
    text: str = field(repr=False)
    earlier_turns: set[str | None]
    turn_id: str | None = None


class Prompts:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._sent: dict[str, _Sent] = {}
        self._replies: set[asyncio.Task[None]] = set()
        self.sink: Sink = lambda facts: None

    async def close(self) -> None:
        for task in self._replies:
            task.cancel()
        await asyncio.gather(*self._replies, return_exceptions=True)

    def forget(self, session_id: str) -> None:
        self._sent.pop(session_id, None)

    async def send(self, session_id: str, prompt: Prompt) -> None:
        row, ledger = await self._api.read(session_id)
        if pauses.read(ledger).running:
            raise NoEffect("Another client's turn has just begun, and the server would drop this prompt.")
        text = values.CONTINUATION * prompt.continuation + prompt.text
        body = {
            "session_id": session_id,
            "references": await self._references(row, prompt.agent),
            "data": {"inputs": {"messages": [{"role": "user", "content": text}]}},
        }
        earlier = {None, ledger.locks.leg_id, *(leg.id for leg in ledger.legs)}
        sent = self._sent[session_id] = _Sent(prompt.id, text, earlier)
        http = self._api.http
        async with AsyncExitStack() as reply:
            opening = http.open(
                "POST", _INVOKE, body=body, headers={"Accept": _NDJSON}, read_timeout=_LONGEST_SILENCE
            )
            try:
                async with asyncio.timeout(_ACCEPTS_WITHIN):
                    response = await reply.enter_async_context(opening)
            except TimeoutError:
                raise ConnectError(f"{http.root} did not accept the prompt in time.") from None
            if _NDJSON not in response.headers.get("content-type", ""):
                raise http.wrong_kind("POST", _INVOKE, response, "NDJSON")
            task = asyncio.create_task(self._follow(session_id, sent, response, reply.pop_all()))
            self._replies.add(task)
            task.add_done_callback(self._replies.discard)

    async def _references(self, row: Json, agent: str | None) -> Json:
        """A prompt always names its agent, since a turn that has none cannot be resumed."""
        if not agent and (own := values.references(row)):
            return own
        # Looked up here, so that a mistyped name fails before anything runs.
        applications = wire.items((await self._api.query("/api/applications", {}))[0]["applications"])
        named = [each for each in applications if not agent or agent in (each["id"], each.get("slug"))]
        if len(named) == 1:
            return {"application": {"id": named[0]["id"]}}
        if not applications:
            raise TurnsyncError("This project has no agent. Create one in Agenta first.")
        problem = f"This project has no agent {agent!r}" if agent else "This session has no agent yet"
        slugs = wire.printable(", ".join(wire.text(each.get("slug")) for each in applications))
        raise TurnsyncError(f"{problem}. Pass agent= with the slug or id of one of: {slugs}.")

    async def _follow(
        self, session_id: str, sent: _Sent, response: httpx.Response, reply: AsyncExitStack
    ) -> None:
        chunks = response.aiter_bytes()
        with suppress(TurnsyncError):
            async with reply:
                if len(self._replies) > _MOST_REPLIES:
                    await anext(chunks, None)
                    return
                try:
                    await self._relay(session_id, sent, chunks)
                except (TurnsyncError, *wire.MALFORMED) as error:
                    why = self._api.http.quote(wire.complaint(error))
                    log.info(
                        "The rest of session %r's reply will come from its records (%s).", session_id, why
                    )
                self.sink([Outdated(session_id)])
                # The server discards the agent's sandbox if its caller hangs up.
                async for _ in chunks:
                    pass

    async def _relay(self, session_id: str, sent: _Sent, chunks: AsyncIterator[bytes]) -> None:
        frames = None
        async for event in events(chunks):
            # What follows the first `done` is never stored.
            if event["type"] == "done":
                return
            if event["type"] == "data":
                continue
            if frames is None:
                # No frame names its run, but the run holds the session by the time it has any output.
                turn_id = values.locks(await self._api.row(session_id)).leg_id
                if turn_id is None or turn_id in sent.earlier_turns:
                    if event["type"] == "error":
                        self.sink([ErrorReported(session_id, Ending(Outcome.FAILED, values.error(event)))])
                    return
                sent.turn_id = sent.turn_id or turn_id
                frames = Frames(session_id, sent.turn_id)
                self.sink(frames.opening(sent.id, sent.text))
            self.sink(frames.decode(event))

    def label(self, ledger: Ledger) -> None:
        """Mark the run that our newest prompt began."""
        if (sent := self._sent.get(ledger.session_id)) is None:
            return
        for leg in ledger.legs:
            if sent.turn_id is None and leg.prompt and leg.id not in sent.earlier_turns:
                stored = leg.prompt.text.strip()
                cut = any(getattr(part, "truncated", False) for part in leg.prompt.parts)
                if sent.text.strip().startswith(stored) if cut else sent.text.strip() == stored:
                    sent.turn_id = leg.id
            if leg.id == sent.turn_id:
                leg.prompt_id = sent.id

    async def has_begun(self, session_id: str, prompt: Prompt) -> bool:
        """Whether a run has begun since the prompt went out, and is either its own or not yet on record."""
        sent = self._sent.get(session_id)
        if sent is None or sent.id != prompt.id:
            return False
        _, ledger = await self._api.read(session_id)
        self.label(ledger)
        return bool(sent.turn_id) or ledger.locks.leg_id not in sent.earlier_turns | {
            leg.id for leg in ledger.legs
        }
