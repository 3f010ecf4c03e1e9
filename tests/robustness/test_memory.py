"""A client that runs for months holds no more than one that has run for an hour."""

import asyncio
import gc
import json
import os
import re
import sys

import httpx
import pytest

import turnsync
from tests.clients import PATIENCE, await_state, until
from tests.rig import scripts
from tests.robustness.decks import DECKS
from tests.robustness.memory import reachable, size_of
from tests.robustness.servers import serving
from tests.robustness.tapes import FRAME, tapes
from turnsync.backends.openclaw import frames as openclaw_frames
from turnsync.client import subscriptions
from turnsync.client.driver import Driver
from turnsync.client.options import configure
from turnsync.store import facts, mirror
from turnsync.store.tombstones import Tombstones
from turnsync.testing import ScriptedServer

_IDS = re.compile(r"\b(?:ses|msg|prt|evt)_\w+|\b[0-9a-f]{8}-[0-9a-f-]{27}\b")
_SEQ = re.compile(r'(?<="seq": )\d+')


def pass_time(driver):
    """A deleted session's timer stays until it is due, which would take minutes."""
    with driver.editing() as store:
        store.mirror.now += 600
        list(store.mirror.expired())


class Turns:
    """Plays one recorded turn again and again, each time in a new session that is then deleted."""

    def __init__(self, deck, driver, tape):
        self.deck, self.driver, self.count, self.seq = deck, driver, 0, 0
        self.session_id = f"{tape.session_id}§"
        frames = [json.dumps(value) for source, value in tape.steps if source == FRAME]
        frames = [each for each in frames if not re.search('"server.connected"|"hello"|"sync"', each)]
        self.frames = [_IDS.sub(r"\g<0>§", each) for each in frames]
        self.frames = [re.sub(f"{tape.session_id}(?!§)", self.session_id, each) for each in self.frames]
        self.numbered = deck.backend.name in ("openclaw", "pi-web")

    def _renumbered(self, text):
        self.seq += '"seq"' in text
        return _SEQ.sub(str(self.seq), text)

    async def play_until(self, count):
        while self.count < count:
            self.count += 1
            suffix = f"{self.count:07}"
            session_id = self.deck.session_id = self.session_id.replace("§", suffix)
            self.driver.feed([facts.SessionInfo(session_id, "Title", "/project", fresh=True)])
            for frame in self.frames:
                text = frame.replace("§", suffix)
                await self.deck.play(self._renumbered(text) if self.numbered else text)
            self.driver.feed([facts.SessionDeleted(session_id)])
            await asyncio.sleep(0)

    async def measure(self):
        pass_time(self.driver)
        gc.collect()
        return size_of(self.driver), sys.getallocatedblocks()


async def no_news(fetch):
    return ()


async def memory_at(backend, counts):
    tape = next(each for each in tapes(backend) if each.name in ("text", "text_turn"))
    async with DECKS[backend](None) as deck:
        deck.backend.fetch = no_news
        driver = Driver(deck.backend, configure("127.0.0.1:1"))
        deck.sink, queue = driver.feed, driver.subscribe(None)
        driver.subscribe(None)  # This one is never read.
        turns, sizes = Turns(deck, driver, tape), []
        await turns.play_until(1)
        queue.close()
        ends = [each for each in queue.steps() if isinstance(each, turnsync.TurnEnded | turnsync.Skipped)]
        # Agenta's frames never end a turn, so there the deletion does.
        assert [each.outcome for each in ends] == ["aborted" if backend == "agenta" else "completed"]
        for count in counts:
            await turns.play_until(count)
            sizes.append(await turns.measure())
        assert not driver.ended
        await driver.close()
    print(backend, dict(zip(counts, sizes, strict=True)), "(bytes held, blocks in the process)")
    return sizes


@pytest.mark.slow
@pytest.mark.timeout(0)
@pytest.mark.parametrize("backend", DECKS)
def test_memory_is_flat_over_ever_new_sessions_though_a_subscriber_never_reads(backend, monkeypatch):
    """The full run is TURNSYNC_TURNS=100000. The usual one has smaller bounds, so that it reaches them."""
    turns = int(os.environ.get("TURNSYNC_TURNS", 3000))
    if turns < 50_000:
        monkeypatch.setattr(mirror, "_REMEMBERED", 100)
        monkeypatch.setattr(subscriptions, "QUEUE_SIZE", 200)
        monkeypatch.setattr(openclaw_frames, "_REMEMBERED_SESSIONS", 100)
    (held, blocks), (later, later_blocks) = asyncio.run(memory_at(backend, (turns // 10, turns)))
    assert later < 1.05 * held
    assert later_blocks < blocks + 2000


@pytest.mark.parametrize("deleter", ["itself", "another client"])
@pytest.mark.parametrize("backend", ["opencode1", "hermes", "agenta", "pi-web"])
def test_nothing_but_a_tombstone_is_kept_of_a_session_that_was_used_and_deleted(backend, deleter, tmp_path):
    async def main(served):
        async with (
            turnsync.aconnect(served.url, **served.options) as client,
            turnsync.aconnect(served.url, **served.options) as other,
        ):
            session_id = (await client.create_session("Secret title")).id
            await (await client.send(session_id, secret)).wait(PATIENCE)
            assert "Secret words" in (await client.messages(session_id))[0].text
            await (client if deleter == "itself" else other).delete_session(session_id)
            await client.resync()
            await client.wait_until(lambda: session_id not in client.sessions, PATIENCE)
            # This takes the place of whatever is kept of the latest frame or answer only.
            await client.ask(other_prompt, timeout=PATIENCE)
            await client.resync()
            pass_time(client._commands.driver)
            held = reachable(client, stop_at=(Tombstones, httpx.AsyncClient))
            return [each for each in held if type(each) is str and (session_id in each or "Secret" in each)]

    with serving(backend, tmp_path) as served:
        secret, other_prompt = scripts.text("Secret words"), scripts.text()
        if backend == "agenta":
            served.server.scripts |= dict.fromkeys((secret, other_prompt), lambda agent: agent.say("Done"))
        assert asyncio.run(main(served)) == []


def test_only_the_latest_deletions_are_remembered(monkeypatch):
    monkeypatch.setattr(mirror, "_REMEMBERED", 50)
    store = turnsync.Store()

    def size_after(numbers):
        store.apply([facts.SessionDeleted(f"ses_{number}") for number in numbers], 0)
        return size_of(store)

    assert size_after(range(1000, 2000)) >= 0.9 * size_after(range(2000, 9000))


def test_idle_text_stays_within_the_budget_and_what_was_dropped_is_loaded_again(connect):
    size, budget = 10_000, 35_000
    with ScriptedServer(manual=True) as server:
        names = [server.create_session() for _ in range(10)]
        turns = [server.start_turn(each) for each in names]
        for letter, turn in zip("abcdefghij", turns, strict=True):
            turn.say(letter * size)
        working, waiting, watched, *idle = names
        turns[1].ask_permission("ls")
        for turn in turns[2:]:
            turn.finish()
        client = connect(server.url, transcript_budget=budget)
        subscription = client.events(watched)
        for name in names:
            client.messages(name)
        await_state(client, waiting, "waiting")
        store = client._commands.driver.store

        def idle_text():
            return sum(len(each.text) for name in idle for each in store.messages(name) or ())

        assert budget - size < idle_text() <= budget
        assert all(store.messages(each) for each in (working, waiting, watched))
        assert store.messages(idle[0]) is None
        assert client.messages(idle[0])[-1].text == "d" * size

        subscription.close()
        turns[0].finish()
        idle += [working, watched]
        await_state(client, working, "idle")
        until(client, lambda: idle_text() <= budget)
        letters = {each[0] for each in reachable(store) if type(each) is str and len(each) == size}
        assert len(letters - {"b"}) * size <= budget
