"""The judge of chaos runs notices mistakes, and a kill excuses only the turns that it ended."""

from types import SimpleNamespace

import pytest

from tests.chaos import judge
from tests.contract.harness import Case

SENT, STORED = 10, 12
PROMPT = {"type": "user", "text": "Go", "time": {"created": STORED * 1000}}
OPEN = {"type": "assistant", "content": [], "time": {}}
CLOSED = OPEN | {"content": [{"type": "text", "text": "Done"}], "finish": "stop", "time": {"completed": 1}}


def server_with(*messages, busy=False, calls=1):
    model = SimpleNamespace(calls=lambda _: [None] * calls)
    is_up = SimpleNamespace(wait=lambda _: True)
    return SimpleNamespace(
        backend="opencode2", is_up=is_up, messages=lambda _: messages, busy=lambda _: busy, model=model
    )


def attempt(kind="text", text="", ran=False):
    return judge.Attempt("ses", kind, Case("Go", "Done", has_run=lambda: ran), SENT, pieces=[text])


def mistakes(outcome, text, server, kills, kind="text"):
    tally, harness = judge.Tally(kills=kills), SimpleNamespace(server=server, empty_outcome="completed")
    judge.judge_turn(
        harness, attempt(kind, text), SimpleNamespace(outcome=outcome, text=text, error=None), tally
    )
    return [mistake for mistake, _, _ in tally.mistakes]


def test_a_turn_that_a_kill_ended_must_be_interrupted_with_a_part_of_its_text():
    server, kills = server_with(PROMPT, OPEN), [STORED + 1]
    assert mistakes("interrupted", "Do", server, kills) == []
    assert mistakes("completed", "Do", server, kills) == ["wrong outcomes"]
    assert mistakes("interrupted", "DoDo", server, kills) == ["wrong texts"]


@pytest.mark.parametrize(
    ("server", "kills"),
    [
        pytest.param(server_with(PROMPT, OPEN), [], id="no kill"),
        pytest.param(server_with(PROMPT, OPEN), [STORED - 1], id="killed before the prompt arrived"),
        pytest.param(server_with(PROMPT, CLOSED), [STORED + 1], id="killed after the end"),
        pytest.param(server_with(PROMPT, OPEN, busy=True), [STORED + 1], id="still running"),
    ],
)
def test_any_other_turn_must_be_whole(server, kills):
    assert mistakes("interrupted", "Do", server, kills) == ["wrong outcomes", "wrong texts"]


def test_an_approval_that_was_never_asked_for_is_missed():
    assert mistakes("completed", "Done", server_with(), [], "approval") == ["missed approvals"]


@pytest.mark.parametrize(("copies", "calls", "repeats"), [(1, 1, 0), (2, 1, 1), (1, 2, 1)])
def test_repeats_are_counted_by_stored_messages_and_by_model_calls(copies, calls, repeats):
    tally = judge.Tally()
    judge.count_repeats(server_with(*[PROMPT] * copies, calls=calls), "ses", [attempt()], tally)
    assert len(tally.mistakes) == repeats
