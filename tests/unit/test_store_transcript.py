"""The transcript rules, on the store alone."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.stores import SID, Scene, delta, part, prompt, step
from turnsync import Outcome, TextPart, ToolPart, ToolState
from turnsync.store import FetchKind, facts
from turnsync.store.cursor import TextCursor
from turnsync.store.text import TextBuffer

OPEN_TEXT = TextPart("p1", done=False)


class Streaming(Scene):
    """A loaded session in which our prompt's answer has opened a text part."""

    def __init__(self):
        super().__init__()
        self.load()
        self.ticket, self.cursor = self.store.prompts.open(SID, "u1", "Go"), TextCursor()
        self.feed(prompt(), facts.RunStarted(SID), step(), part(OPEN_TEXT))

    @property
    def answer_parts(self):
        return self.store.messages(SID)[1].parts

    def read(self):
        return self.cursor.read(self.ticket, self.store.mirror.records[SID].log)


@pytest.fixture
def scene():
    return Streaming()


def test_a_delta_appends_and_a_full_part_replaces(scene):
    scene.feed(delta("ha"), delta("ha"))
    assert scene.read() == "haha"
    scene.feed(part(TextPart("p1", "haha!")), delta("late"))
    assert scene.answer_parts == (TextPart("p1", "haha!"),)
    assert scene.read() == "!"


def test_a_snapshots_empty_open_part_does_not_erase_streamed_text(scene):
    scene.feed(delta("Hello"))
    scene.store.resync()
    scene.settle()
    scene.stores(prompt(), step("a1", OPEN_TEXT))
    scene.feed(delta(" there"))
    assert scene.answer_parts == (TextPart("p1", "Hello there", done=False),)


def test_a_finished_tool_never_runs_again(scene):
    scene.feed(part(ToolPart("t1", "bash", ToolState.COMPLETED, output="ok")))
    scene.feed(part(ToolPart("t1", "bash", ToolState.RUNNING)))
    assert (scene.answer_parts[1].state, scene.answer_parts[1].output) == ("completed", "ok")


@pytest.mark.parametrize("loss", [facts.Gap("test"), facts.Greeted()])
def test_text_stops_at_a_hole_until_its_full_text_arrives(scene, loss):
    scene.feed(delta("one "), loss, delta("three"))
    scene.stores(prompt(), step("a1", OPEN_TEXT))
    assert scene.answer_parts == (TextPart("p1", "one ", done=False, incomplete=True),)
    assert scene.read() == "one "
    scene.feed(part(TextPart("p1", "one two three")))
    assert scene.read() == "two three"


def test_a_served_cursor_leaves_no_hole(scene):
    scene.feed(delta("one "), facts.Greeted(resumed=True), delta("two"))
    assert scene.read() == "one two"


def test_text_that_follows_a_missed_message_waits_for_it(scene):
    first = step("a1", TextPart("p1", "One"), continues=True)
    scene.feed(first, facts.Greeted(), step("a3"), part(TextPart("p3", "Three"), "a3"))
    early = scene.read()
    scene.stores(prompt(), first, step("a2", TextPart("p2", "Two"), continues=True), step("a3"))
    assert early + scene.read() == "One\n\nTwo\n\nThree"


@pytest.mark.parametrize(("again", "streamed"), [("Hello there", " there"), ("Goodbye", "\n\nGoodbye")])
def test_text_that_the_server_discards_for_a_retry_is_not_repeated(scene, again, streamed):
    scene.feed(delta("Hello"))
    scene.read()
    scene.says("retry")
    scene.feed(part(TextPart("p2", again)))
    assert scene.read() == streamed
    assert scene.store.messages(SID)[1].text == again


def test_a_lost_turn_does_not_take_text_that_came_after_a_hole():
    scene = Scene()
    ticket = scene.store.prompts.open(SID, "u1", "Go")
    scene.feed(prompt(), facts.RunStarted(SID), facts.Gap("test"))
    scene.feed(step("a9", TextPart("p9", "Perhaps another turn's"), created=9))
    scene.wait(306)
    assert (ticket.result.outcome, ticket.result.text) == ("lost", "")


def test_an_answer_that_is_stored_after_its_turn_ended_is_no_turn_of_its_own():
    scene = Scene()
    scene.load()
    scene.feed(facts.RunStarted(SID), prompt(), facts.RunEnded(SID, facts.Ending(Outcome.FAILED, "Down")))
    scene.stores(prompt())
    scene.feed(step(outcome="failed", error="Down", created=1))
    [turn] = scene.store.turns(SID)
    assert (turn.outcome, turn.error, [each.id for each in turn.messages]) == ("failed", "Down", ["u1", "a1"])


def test_a_late_transcript_undoes_neither_a_new_message_nor_a_removal(scene):
    scene.store.resync()
    scene.settle()
    scene.feed(step(continues=True), step("a2"), facts.MessageRemoved(SID, "u1"))
    [fetch] = scene.asked(FetchKind.TRANSCRIPT)
    scene.answer(fetch, facts.TranscriptSnapshot(SID, [prompt(), step()]))
    assert [(each.id, each.done) for each in scene.store.messages(SID)] == [("a1", True), ("a2", False)]


def test_messages_that_were_removed_during_an_outage_go():
    scene = Scene()
    scene.load(prompt(), step(outcome="completed"), prompt("u2"), step("a2", outcome="completed"))
    scene.feed(facts.Greeted())
    scene.stores(prompt(), step(outcome="completed"))
    assert [each.id for each in scene.store.messages(SID)] == ["u1", "a1"]


def test_idle_transcripts_are_dropped_beyond_the_budget_but_watched_ones_are_not():
    scene = Scene(transcript_budget=25_000)
    names = ["watched", *(f"s{number}" for number in range(5))]
    scene.store.watch("watched")
    for name in names:
        scene.feed(facts.SessionInfo(name, fresh=True))
        scene.store.load(name)
        scene.settle()
        scene.serve(lambda fetch: [facts.TranscriptSnapshot(fetch.key, [prompt(text="x" * 10_000)])])
    assert [name for name in names if scene.store.messages(name)] == ["watched", "s3", "s4"]


@seed(1)
@settings(max_examples=100, deadline=None, database=None)
@given(st.text(st.sampled_from("ab é😀\u2028"), max_size=300), st.data())
def test_text_split_anywhere_even_inside_an_emoji_reads_the_same(text, data):
    units = text.encode("utf-16-le")
    buffer, start, read = TextBuffer(), 0, ""
    while start < len(units):
        end = start + 2 * data.draw(st.integers(1, 3))
        read += buffer.append(units[start:end].decode("utf-16-le", "surrogatepass"))
        start = end
    offset = data.draw(st.integers(0, len(text)))
    assert (read, buffer.since(offset), buffer.whole()) == (text, text[offset:], text)


def test_a_reconcile_completes_when_the_session_that_it_still_waits_for_is_deleted(scene):
    scene.store.resync()
    scene.settle()
    scene.serve(lambda fetch: None if fetch.kind is FetchKind.TRANSCRIPT else [])
    assert (len(scene.fetches), scene.store.resyncs) == (1, 0)
    scene.feed(facts.SessionDeleted(SID))
    assert scene.store.resyncs == 1
