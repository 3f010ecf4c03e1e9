"""The wording and order that displays share."""

import unicodedata
from datetime import UTC, datetime, timedelta

import pytest

from turnsync import Request, RequestKind, Retry, Session
from turnsync.display.text import duration, elapsed, inert, one_line, tree, waiting_for

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def ago(seconds):
    return NOW - timedelta(seconds=seconds)


def outline(*sessions):
    return [(depth, session.id) for depth, session in tree(sessions)]


def test_no_control_character_but_tab_and_newline_survives():
    shown = inert("".join(map(chr, range(0x10000))))
    assert {each for each in shown if unicodedata.category(each) in ("Cc", "Cs")} == {"\t", "\n"}


def test_controls_are_spelt_out_and_other_text_is_kept():
    assert inert("\x1b[2J\u202egnp.exe\rx") == r"\x1b[2J\u202egnp.exe\rx"
    assert inert("é 日本語 👩\u200d💻 שלום\r\n\t[b]") == "é 日本語 👩\u200d💻 שלום\n\t[b]"


def test_one_line_has_no_break_of_any_kind():
    assert one_line(" a\n\tb\u2028c\x85 ") == r"a b c\x85"


@pytest.mark.parametrize(
    ("seconds", "text"), [(-3, "0s"), (59.9, "59s"), (60, "1m 00s"), (3599, "59m 59s"), (90_060, "25h 01m")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_only_a_running_turn_has_an_elapsed_time():
    assert elapsed(Session("a", started_at=ago(65)), NOW) == "1m 05s"
    assert elapsed(Session("a"), NOW) == ""


def test_a_request_is_named_before_a_retry():
    request, retry = Request("r", "a", RequestKind.PERMISSION, "bash", ("ls",)), Retry(2, "Overloaded")
    assert waiting_for(Session("a", requests=(request, request), retry=retry)) == "bash: ls (+1 more)"
    assert waiting_for(Session("a", retry=retry)) == "attempt 2: Overloaded"
    assert waiting_for(Session("a")) == ""


def test_busy_sessions_come_first_then_the_newest_with_subagents_under_their_parents():
    assert outline(
        Session("child", parent_id="old", last_activity_at=ago(0)),
        Session("old", last_activity_at=ago(50)),
        Session("new", last_activity_at=ago(5)),
        Session("busy", tree_working=True, last_activity_at=ago(99)),
    ) == [(0, "busy"), (0, "new"), (0, "old"), (1, "child")]


def test_orphans_and_parent_cycles_are_each_listed_once():
    parents = {"orphan": "gone", "a": "b", "b": "a", "self": "self"}
    listed = outline(*(Session(name, parent_id=parent) for name, parent in parents.items()))
    assert sorted(name for _, name in listed) == sorted(parents)


def test_a_very_deep_tree_is_walked():
    chain = [Session(str(number), parent_id=str(number - 1)) for number in range(5000)]
    assert outline(*chain)[-1] == (4999, "4999")
