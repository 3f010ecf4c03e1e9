"""Spoils every kind of server's frames and answers, and follows them through the store to the displays."""

import asyncio
import json
import os
import random
import re
import types
import typing
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache

import attrs
import pytest

import turnsync
from tests.robustness.decks import DECKS
from tests.robustness.tapes import FRAME, tapes
from tests.stores import SID, Bench, Scene, prompt, step
from turnsync.backends import wire
from turnsync.backends.hermes import channel
from turnsync.chat.blocks import bubbles
from turnsync.cli import table
from turnsync.cli.records import to_json
from turnsync.display import html, html_sessions
from turnsync.display.text import tree
from turnsync.store import facts

# As JSON text, since some are too deep for `json.dumps`.
ODD = [
    *("null", "true", "false", "0", "-1", "1.5", "1e308", "NaN", "-Infinity", "9" * 40, "9" * 18),
    *("1e13", "2.1e14", '""', '" "', '".."', '"x"', '"\\ud83d"', '"\\ude00a"', '"\\u2028\\u0000"'),
    *('"0001-01-01T00:00:00Z"', '"9999-12-31T23:59:59Z"', '"<script>\\u001b[2J\\r\\n"', f'"{"a" * 70_000}"'),
    *("[]", "{}", "[null]", "[[]]", '["x"]', "[1]", "[{}]", '{"x":null}', '{"\\ud83d":{"type":[]}}'),
    *("[" * 700 + "]" * 700, '{"x":' * 700 + "1" + "}" * 700, "[" * 5000 + "]" * 5000),
]
_MARK = "@@odd@@"
_FETCHES_PER_STEP = 12


def places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from places(value)


def spoil(value, rng):
    """JSON text in which one value is missing, is another one of its own, or is odd."""
    root = json.loads(json.dumps([value]))
    spots = list(places(root))
    holder, key = rng.choice(spots)
    way = rng.random()
    if way < 0.15 and holder is not root:
        del holder[key]
    elif way < 0.3:
        other, name = rng.choice(spots)
        holder[key] = json.loads(json.dumps(other[name]))
    else:
        holder[key] = _MARK
    return json.dumps(root[0]).replace(f'"{_MARK}"', rng.choice(ODD))


def change_fields(value, changes):
    """JSON text as from a server on which these fields are always odd."""
    root = json.loads(json.dumps([value]))
    for holder, key in list(places(root)):
        if key in changes:
            holder[key] = _MARK + key
    text = json.dumps(root[0])
    for key, odd in changes.items():
        text = text.replace(json.dumps(_MARK + key), odd)
    return text


def spoiler(tape, rng):
    if rng.random() < 0.5:
        rate = rng.choice((0.05, 0.2, 0.5))
        return lambda value: spoil(value, rng) if rng.random() < rate else json.dumps(value)
    names = sorted({key for _, key in places([value for _, value in tape.steps]) if isinstance(key, str)})
    changes = {name: rng.choice(ODD) for name in rng.sample(names, len(names) // 12)}
    return lambda value: change_fields(value, changes)


_hints = cache(typing.get_type_hints)


def has_type(value, hint):
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is typing.Any:
        return True
    if origin in (types.UnionType, typing.Union):
        return any(has_type(value, each) for each in inner)
    if not isinstance(value, int | float if origin is float else origin):
        return False
    if attrs.has(type(value)):
        check_types(value)
    if inner and isinstance(value, Mapping):
        return all(has_type(each, inner[1]) for each in value.values())
    return not (inner and isinstance(value, Collection)) or all(has_type(each, inner[0]) for each in value)


def check_types(value):
    for field in attrs.fields(type(value)):
        held = getattr(value, field.name)
        assert has_type(held, _hints(type(value))[field.name]), f"{type(value).__name__}.{field.name}"


def no_constant(word):
    raise AssertionError(f"{word} is not JSON")


def show(store, events):
    """Whatever is shown must be text that can be written out."""
    sessions = store.sessions()
    shown = [html_sessions.table(sessions), *table.whole(list(tree(sessions))), *map(repr, events)]
    for session in sessions:
        messages, turns = store.messages(session.id) or turnsync.Transcript(()), store.turns(session.id)
        shown += [html.render(each) for each in (session, messages, *turns)]
        shown += [each["content"] for each in turnsync.to_chat_messages(messages)]
        shown += [session.id, session.title, *(each.title for each in session.requests)]
        for bubble in bubbles(messages, turns, session.requests):
            shown += [each for block in bubble.blocks for each in attrs.astuple(block) if type(each) is str]
        json.loads(to_json([session, messages]), parse_constant=no_constant)
        for values in ([session], messages, turns):
            assert len(turnsync.to_pandas(values)) == len(values)
    assert "<script>" not in shown[0]
    return "".join(shown).encode()


class Run(Bench):
    def __init__(self, deck, tally):
        super().__init__(deck.backend.traits)
        self.deck, self.tally, deck.sink = deck, tally, self.take

    def take(self, news):
        for fact in news:
            check_types(fact)
        self.feed(*news)

    async def step(self, seconds):
        self.wait(seconds)
        session_id = self.deck.session_id
        if self.store.session(session_id) and not self.store.mirror.records[session_id].used:
            self.store.load(session_id)
        for _ in range(_FETCHES_PER_STEP):
            if self.fetches:
                await self._fetch(self.fetches[0])

    async def _fetch(self, fetch):
        try:
            snapshots = await self.deck.backend.fetch(fetch)
        except (turnsync.TurnsyncError, *wire.MALFORMED):
            self.fail(fetch)
        else:
            for snapshot in snapshots:
                check_types(snapshot)
            self.tally["snapshots"] += len(snapshots)
            self.answer(fetch, *snapshots)


async def fuzz(backend, seed, tally):
    rng = random.Random(seed)
    tape = rng.choice(tapes(backend))
    await play(backend, tape, spoiler(tape, rng), rng, tally)


async def play(backend, tape, as_text, rng, tally):
    async with DECKS[backend](tape.session_id) as deck:
        deck.answers = {source: json.dumps(value) for source, value in reversed(tape.steps)}
        run, midway = Run(deck, tally), rng.randrange(len(tape.steps))
        run.store.watch(tape.session_id)
        run.feed(facts.Greeted())
        for at, (source, value) in enumerate(tape.steps):
            text = as_text(value)
            tally["spoilt"] += text != json.dumps(value)
            if source == FRAME:
                await deck.play(text)
            else:
                deck.answers[source] = text
                run.store.resync()
            if rng.random() < 0.3:
                await run.step(rng.choice((0.01, 0.01, 3)))
            if at == midway:
                show(run.store, ())
        for seconds in (0.1, 3, 400):
            await run.step(seconds)
        tally["turns"] += len(run.seen(turnsync.TurnEnded))
        return show(run.store, run.events)


@pytest.fixture(autouse=True)
def _no_waiting_for_a_tape(monkeypatch):
    monkeypatch.setattr(channel, "_SNAPSHOT_TIMEOUT", 0)
    monkeypatch.setattr(channel, "_COLD_START", 0)


@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    "runs", [4, pytest.param(int(os.environ.get("TURNSYNC_FUZZ_RUNS", 60)), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("backend", DECKS)
def test_no_spoilt_value_crashes_a_decoder_the_store_or_a_display(backend, runs):
    tally = Counter(runs=runs)
    for seed in range(runs):
        try:
            asyncio.run(fuzz(backend, seed, tally))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(backend, dict(tally))
    assert min(tally["spoilt"], tally["snapshots"], tally["turns"]) > 0


@pytest.mark.parametrize("backend", DECKS)
def test_half_a_character_in_a_tools_input_is_shown_as_the_replacement_character(backend):
    tape = next(each for each in tapes(backend) if each.name in ("tool_turn", "permission-allow", "approval"))

    def as_text(value):
        return re.sub(r'command(\\?)": ?\\?"', r"\g<0>half\1\\ud83d", json.dumps(value))

    assert "half\ufffd".encode() in asyncio.run(play(backend, tape, as_text, random.Random(0), Counter()))


def test_turns_that_are_stored_in_another_order_than_they_ran_each_end_once():
    scene = Scene()
    scene.load()
    turns = [(prompt(f"u{at}", created=at), step(f"a{at}", created=at)) for at in (1, 2)]
    for turn in turns:
        scene.feed(facts.RunStarted(SID), *turn, facts.RunEnded(SID, facts.Ending(turnsync.Outcome.ABORTED)))
    scene.stores(*turns[1], *turns[0])
    scene.wait(5)
    assert [outcome for outcome, _ in scene.ends] == ["aborted", "aborted"]
