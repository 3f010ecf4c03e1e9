"""Paging and paced edits, on an event loop whose clock jumps over every wait."""

import asyncio
import itertools
import random
import selectors

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnsync.chat import Outbox, pages

LIMIT = 200


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, timeout):
        assert timeout is not None, "Everything waits for something else."
        self.now += timeout
        return []

    def time(self):
        return self.now


class Fault(Exception):
    """`wait` is what `retry_after` gives. A call can take effect and still fail, as in a timeout."""

    def __init__(self, wait, *, takes_effect=False):
        super().__init__("https://platform.invalid/bot-secret")
        self.wait, self.takes_effect = wait, takes_effect


class Platform(Outbox):
    def __init__(self, **faults):
        super().__init__(limit=LIMIT)
        self.faults = {name: iter(each) for name, each in faults.items()}
        self.calls, self.messages = [], {}

    def _call(self, name, message_id, text):
        self.calls.append((asyncio.get_running_loop().time(), name, text))
        fault = next(self.faults.get(name, iter(())), None)
        if name != "typing" and (fault is None or fault.takes_effect):
            self.messages[message_id] = text
        if fault:
            raise fault
        return message_id

    async def send(self, text, buttons):
        self.buttons = buttons
        return self._call("send", len(self.messages), text)

    async def edit(self, message_id, text):
        self._call("edit", message_id, text)

    async def delete(self, message_id):
        self._call("delete", message_id, None)

    async def typing(self):
        self._call("typing", None, None)

    def retry_after(self, error):
        return error.wait

    @property
    def texts(self):
        return [text for text in self.messages.values() if text is not None]


def run(*work):
    async def together():
        await asyncio.gather(*work)

    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        runner.run(together())


async def timed(*texts, every=0.3):
    for text in texts:
        yield text
        await asyncio.sleep(every)


def growing(count):
    return list(itertools.accumulate(f"word{number} " for number in range(count)))


def units(text):
    return len(text.encode("utf-16-le")) // 2


@settings(derandomize=True, deadline=None)
@given(st.text("ab \n🙂", max_size=80), st.text("a \n🙂", max_size=9), st.integers(2, 20))
def test_pages_fit_lose_only_white_space_and_stay_put_as_text_grows(text, more, limit):
    found = pages(text, limit)
    assert all(page.strip() and units(page) <= limit for page in found)
    assert "".join("".join(found).split()) == "".join(text.split())
    assert pages(text + more, limit)[: len(found[:-1])] == found[:-1]


def test_pages_prefer_paragraphs_then_lines_then_words():
    assert pages("one two three\n\nfour\nfive six", 22) == ["one two three", "four\nfive six"]
    assert pages("one two three\n  four five six", 22) == ["one two three", "  four five six"]
    assert pages("one two three four five six", 22) == ["one two three four", "five six"]


def test_limits_that_nothing_fits_in_are_refused():
    with pytest.raises(ValueError, match="limit"):
        pages("🙂", 1)
    with pytest.raises(ValueError, match="limit"):
        Outbox.__init__(Platform(), limit=10)


def test_edits_are_paced_and_the_first_text_is_not_held_back():
    platform = Platform()
    run(platform.stream(timed(*growing(20))))
    assert [time for time, _, _ in platform.calls] == pytest.approx(range(7))
    assert platform.texts == [growing(20)[-1].strip()]


def test_a_429_pauses_everything_for_its_time_and_then_only_the_newest_text_goes():
    platform = Platform(edit=[Fault(30)])

    async def meanwhile():
        await asyncio.sleep(5)
        await platform.show_typing(lambda: True)

    run(platform.stream(timed(*growing(20))), meanwhile())
    assert [(time, name) for time, name, _ in platform.calls] == [
        (0, "send"),
        (1, "edit"),
        (31, "edit"),
        (32, "typing"),
    ]
    assert platform.calls[2][2] == growing(20)[-1].strip()


@pytest.mark.parametrize("refused", ["send", "edit"])
def test_the_final_text_arrives_after_a_refusal_has_stopped_the_previews(refused):
    platform = Platform(**{refused: [Fault(None)]})
    run(platform.stream(timed(*growing(60))))
    assert platform.texts == pages(growing(60)[-1], LIMIT)
    assert [name for _, name, _ in platform.calls].count("edit") == (refused == "edit")


def test_the_final_text_arrives_when_only_its_own_edit_is_refused_and_nothing_can_be_deleted():
    platform = Platform(edit=[Fault(None)], delete=[Fault(None)])
    run(platform.stream(timed("Half", "Half and whole")))
    assert platform.texts == ["Half", "Half and whole"]


def test_text_past_the_cap_is_paged_and_no_call_repeats_what_is_shown():
    platform = Platform()
    texts = [each for text in growing(90) for each in (text, text + "\n")]
    run(platform.stream(timed(*texts, every=2)))
    sent = [text for _, _, text in platform.calls]
    assert len(sent) == len(set(sent))
    assert len(platform.texts) == 4
    assert " ".join(platform.texts) == texts[-1].strip()


def test_pages_that_a_shorter_text_no_longer_needs_are_removed():
    platform = Platform()
    run(platform.stream(timed("draft " * 90, "Second try.", every=9)))
    assert platform.texts == ["Second try."]


def test_an_edit_that_timed_out_is_not_trusted_either_way():
    platform = Platform(edit=[Fault(0, takes_effect=True)])
    run(platform.stream(timed("final", "discarded", "final", every=0.9)))
    assert platform.texts == ["final"]


def test_an_outage_is_waited_out_with_a_capped_backoff_and_its_errors_are_not_quoted(caplog):
    caplog.set_level("INFO")
    platform = Platform(send=[Fault(0)] * 9)
    run(platform.say("Done"))
    gaps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(platform.calls)]
    assert gaps == [1, 1, 2, 4, 8, 16, 30, 30, 30]
    assert platform.texts == ["Done"]
    assert "Fault" in caplog.text
    assert "secret" not in caplog.text


def test_a_chat_that_takes_no_messages_raises():
    with pytest.raises(Fault):
        run(Platform(send=itertools.repeat(Fault(None))).stream(timed("a", "ab")))


def test_a_source_that_fails_raises_after_its_text_has_arrived():
    async def failing():
        yield "So far"
        raise LookupError

    platform = Platform()
    with pytest.raises(LookupError):
        run(platform.stream(failing()))
    assert platform.texts == ["So far"]


def test_a_long_request_is_shown_whole_and_its_verdict_still_fits():
    async def verdict():
        assert platform.buttons == {"y": "Yes"}
        return "🙂" * 500

    platform = Platform()
    run(platform.ask("x" * 590, {"y": "Yes"}, verdict))
    assert "".join(platform.texts).count("x") == 590
    assert platform.texts[-1].endswith("🙂")
    assert max(map(units, platform.texts)) <= LIMIT


@pytest.mark.parametrize("seed", range(40))
def test_whatever_fails_on_the_way_the_chat_ends_up_equal_to_the_last_text(seed):
    chance = random.Random(seed)
    passing = [None, None, Fault(0), Fault(7)]
    edits = [*passing, Fault(None), Fault(0, takes_effect=True)]
    platform = Platform(send=chance.choices(passing, k=9), edit=chance.choices(edits, k=9))
    texts = [*growing(chance.randrange(90)), *growing(chance.randrange(1, 90))]
    run(platform.stream(timed(*texts, every=chance.random())))
    assert platform.texts == pages(texts[-1], LIMIT)
