"""The rules for turns that pause, on a bare store."""

from datetime import UTC, datetime, timedelta

import pytest
from attrs import evolve

from turnsync import Message, Request, RequestKind, Role, TextPart, ToolPart, ToolState, TurnEnded
from turnsync.store import FetchKind, Store, pauses
from turnsync.store.facts import Outdated, Scope, SessionInfo, SessionsSnapshot, Traits
from turnsync.store.legs import Gate, GateState, Ledger, Leg, Listing, Locks

START = datetime(2027, 1, 1, tzinfo=UTC)


def at(seconds):
    return None if seconds is None else START + timedelta(seconds=seconds)


def call(call_id="c1", state=ToolState.RUNNING, command="touch a"):
    return ToolPart(f"part-{call_id}", "Bash", state, {"command": command}, call_id=call_id)


def result(call_id="c1", state=ToolState.COMPLETED):
    return ToolPart(f"part-{call_id}", state=state, call_id=call_id)


def leg(leg_id, start, *parts, prompt=None, end=None, parked=False):
    message = prompt and Message(leg_id, Role.USER, (TextPart(f"{leg_id}:p", prompt),), created_at=at(start))
    replied = at(start) if parts or end else None
    written = at(end or start)
    return Leg(leg_id, at(start), written, message, None, list(parts), replied, at(end), parked)


def gate(state, changed=1, request_id="r1", call_id="c1", **more):
    request = Request(request_id, "s", RequestKind.PERMISSION, "Bash", call_id=call_id)
    return Gate(request, "a", state, at(changed), **more)


def ledger(now, *legs, gates=(), running=False, released=False, changed=None, holder=None):
    changed_at = at(changed) if changed else legs[-1].written_at
    return Ledger(Locks("s", holder or legs[-1].id, running, released, changed_at), legs, gates, at(now))


ASKED = leg("a", 0, call(), prompt="Write", end=1, parked=True)
WAITING = ledger(2, ASKED, gates=[gate(GateState.OPEN)])
LOST = ledger(20, ASKED, gates=[gate(GateState.ANSWERED, 3)])
RESUMED = leg("b", 30, call(), result(), TextPart("t", "Done."), end=31)
FINISHED = ledger(32, ASKED, RESUMED, gates=[gate(GateState.TAKEN, 30, approved=True)])


class Mirrored:
    """A store whose one session is loaded, and whose server holds whatever `show` was last given."""

    def __init__(self):
        self.store = Store(Traits(Scope.SESSION, max_scopes=0, streams_status=False))
        self.store.apply([SessionInfo("s", "Title")], 0)
        self.store.load("s")
        self.ends = []

    def show(self, held):
        now = (held.read_at - START).total_seconds()
        self.store.apply([Outdated("s")], now)
        for moment in (now, now + 1):
            while fetches := self.store.due(moment):
                for fetch in fetches:
                    self.store.answer(fetch, [] if fetch.kind is FetchKind.REQUESTS else [held], moment)
        self.ends += [each for each in self.store.drain() if isinstance(each, TurnEnded)]
        return self

    @property
    def session(self):
        return self.store.session("s")

    @property
    def messages(self):
        return self.store.messages("s")

    def holds(self, request_id, *under_way):
        return pauses.holds_answer(self.store.mirror, self.store.request(request_id), under_way)


def states(held):
    return [part.state for part in pauses.read(held).messages[-1].message.parts]


def test_a_resume_that_finished_elsewhere_is_adopted_although_the_count_is_the_same():
    mirrored = Mirrored().show(WAITING)
    before = mirrored.messages
    assert (mirrored.session.state, before[-1].paused, before[-1].interrupted) == ("waiting", True, False)
    after = mirrored.show(FINISHED).messages
    assert [each.id for each in after] == [each.id for each in before]
    assert (after[-1].text, after[-1].paused, mirrored.session.state) == ("Done.", False, "idle")
    assert [each.outcome for each in mirrored.ends] == ["completed"]
    assert after == Mirrored().show(FINISHED).messages


def test_a_lagging_log_neither_replaces_a_newer_one_nor_revives_its_turn():
    mirrored = Mirrored().show(FINISHED)
    newer = mirrored.messages
    mirrored.show(ledger(40, ASKED, gates=FINISHED.gates, holder="b", changed=31))
    assert (mirrored.messages, mirrored.session.state) == (newer, "idle")


def test_messages_that_the_server_has_removed_are_removed():
    later = leg("c", 40, TextPart("u", "Hi."), prompt="Hello", end=41)
    mirrored = Mirrored().show(FINISHED).show(ledger(42, later))
    assert [each.text for each in mirrored.messages] == ["Hello", "Hi."]


@pytest.mark.parametrize("third_runs", [False, True])
def test_turns_that_passed_between_two_readings_each_end_once(third_runs):
    second = evolve(leg("c", 40, prompt="Break", end=41), error="Broken.")
    third = leg("d", 42, TextPart("u", "Hi."), prompt="Hello", end=None if third_runs else 43)
    mirrored = Mirrored().show(FINISHED)
    mirrored.show(ledger(44, *FINISHED.legs, second, third, gates=FINISHED.gates, running=third_runs))
    assert [each.outcome for each in mirrored.ends] == ["failed", "completed"][: 2 - third_runs]
    assert mirrored.session.state == ("working" if third_runs else "idle")
    assert mirrored.session.started_at == (at(42) if third_runs else None)


def test_locks_that_outlast_a_finished_turn_begin_no_other():
    mirrored = Mirrored().show(FINISHED).show(ledger(33, *FINISHED.legs, running=True)).show(FINISHED)
    assert mirrored.ends == []


def test_an_answer_that_never_resumes_fails_its_turn_and_says_so():
    mirrored = Mirrored().show(WAITING).show(ledger(10, ASKED, gates=LOST.gates))
    assert (mirrored.session.state, mirrored.ends) == ("working", [])
    mirrored.show(LOST)
    assert [(each.outcome, each.error) for each in mirrored.ends] == [("failed", pauses.ANSWER_LOST)]
    assert (mirrored.session.state, mirrored.messages[-1].error) == ("idle", pauses.ANSWER_LOST)


def test_a_resume_that_comes_after_all_still_folds_into_its_message():
    mirrored = Mirrored().show(WAITING).show(LOST)
    mirrored.show(ledger(29, ASKED, gates=LOST.gates, running=True, holder="b", changed=29))
    going_on = ledger(30, ASKED, leg("b", 30, call()), gates=FINISHED.gates, running=True)
    assert mirrored.show(going_on).messages == Mirrored().show(going_on).messages
    assert mirrored.show(FINISHED).messages == Mirrored().show(FINISHED).messages
    assert [each.outcome for each in mirrored.ends] == ["failed", "completed"]


def test_a_slow_resume_is_not_taken_for_a_lost_answer():
    mirrored = Mirrored().show(WAITING)
    mirrored.show(ledger(200, ASKED, gates=LOST.gates, running=True, holder="b", changed=184))
    assert (mirrored.session.state, mirrored.messages[-1].error, mirrored.ends) == ("working", None, [])


CRASHED = leg("a", 0, call(), prompt="Write")


@pytest.mark.parametrize("ended", [LOST, ledger(90, CRASHED)], ids=["lost answer", "crash"])
def test_a_new_prompt_does_not_reopen_the_turn_that_was_given_up(ended):
    mirrored = Mirrored().show(ended)
    before, new = mirrored.messages, leg("c", 100, prompt="Again")
    mirrored.show(ledger(100, *ended.legs, gates=ended.gates, running=True, holder="c", changed=100))
    assert (mirrored.session.state, mirrored.messages) == ("working", before)
    mirrored.show(ledger(102, *ended.legs, new, gates=ended.gates, running=True))
    assert mirrored.messages == (*before, new.prompt)
    assert (mirrored.session.started_at, mirrored.ends) == (at(100), [])


def test_a_prompt_long_after_a_crash_is_a_turn_of_its_own_in_a_cold_load():
    cold = Mirrored().show(ledger(1001, CRASHED, leg("c", 1000, prompt="Again"), running=True))
    assert [each.interrupted for each in cold.messages] == [False, True, False]
    assert cold.session.started_at == at(1000)


def test_a_leg_without_its_lock_works_until_it_has_been_silent_for_long():
    mirrored = Mirrored().show(ledger(59, CRASHED))
    assert mirrored.session.state == "working"
    mirrored.show(ledger(61, CRASHED))
    assert [each.outcome for each in mirrored.ends] == ["interrupted"]
    assert mirrored.show(ledger(70, CRASHED, changed=70)).session.state == "idle", "a rename is no work"


def test_an_approval_outlives_the_locks_that_expired_while_it_waited():
    expired = ledger(1900, ASKED, gates=WAITING.gates, released=True, changed=1800)
    assert Mirrored().show(expired).session.state == "waiting"


def test_what_a_stopped_agent_goes_on_to_ask_is_dead():
    mirrored = Mirrored().show(ledger(0.6, CRASHED, gates=WAITING.gates, released=True, changed=0.5))
    assert mirrored.session.state == "working"
    mirrored.show(ledger(2, ASKED, gates=WAITING.gates, released=True, changed=0.5))
    assert (mirrored.session.state, [each.outcome for each in mirrored.ends]) == ("idle", ["aborted"])


def test_a_pause_whose_request_is_not_readable_yet_is_not_an_end():
    assert Mirrored().show(ledger(1, ASKED)).session.state == "working"


def test_a_call_made_again_under_a_new_id_merges_before_the_link_is_on_record():
    held = ledger(4, ASKED, leg("b", 3, call("c2")), gates=LOST.gates, running=True)
    assert states(held) == ["running"]


def test_a_linked_call_merges_although_its_input_changed():
    again = leg("b", 3, call("c2", command="touch ./a"), result("c2"), end=4)
    assert states(ledger(5, ASKED, again, gates=[gate(GateState.TAKEN, 3, resumed_as="c2")])) == ["completed"]


def test_equal_calls_stay_apart_unless_one_was_left_open_by_an_earlier_leg():
    first = leg("a", 0, call(), result(), call("c2"), call("c3"), prompt="Write", end=1, parked=True)
    second = leg("b", 3, call("c4"), call("c5"), call("c6"))
    assert states(ledger(4, first, second, running=True)) == ["completed", "running", "running", "running"]


def test_a_finished_call_keeps_its_result_when_it_is_mentioned_again():
    first = leg("a", 0, call(), result(), prompt="Write", end=1, parked=True)
    second = leg("b", 3, call(), result(state=ToolState.DEFERRED))
    assert states(ledger(4, first, second, running=True)) == ["completed"]


def test_answers_go_one_at_a_time_and_only_while_nothing_runs():
    both = [gate(GateState.OPEN), gate(GateState.OPEN, request_id="r2", call_id="c2")]
    mirrored = Mirrored().show(ledger(1, CRASHED, gates=both, running=True))
    assert mirrored.session.state == "waiting"
    assert mirrored.holds("r1")
    mirrored.show(ledger(3, ASKED, gates=both))
    assert not mirrored.holds("r1")
    assert mirrored.holds("r2", "r1")
    assert mirrored.show(ledger(5, ASKED, gates=[gate(GateState.ANSWERED, 4), both[1]])).holds("r2")
    parked_again = leg("b", 6, call(), result(), end=7, parked=True)
    assert not mirrored.show(ledger(8, ASKED, parked_again, gates=[gate(GateState.TAKEN, 6), both[1]])).holds(
        "r2"
    )


def test_a_listing_checks_only_the_sessions_that_may_be_at_work():
    store = Store(Traits(Scope.SESSION, max_scopes=0, streams_status=False))
    locks = [
        Locks("old", "a", False, False, at(0)),
        Locks("asking", "a", False, False, at(0)),
        Locks("running", "a", True, False, at(0)),
        Locks("recent", "a", False, False, at(990)),
    ]
    store.resync()
    [fetch] = store.due(0)
    infos = [SessionInfo(each.session_id, "Title") for each in locks]
    store.answer(fetch, [SessionsSnapshot(infos), Listing(locks, frozenset({"asking"}), at(1000))], 0)
    assert {each.key for each in store.due(0)} == {"asking", "running", "recent"}
    assert [each.state for each in store.sessions()] == ["idle", "unknown", "unknown", "unknown"]
