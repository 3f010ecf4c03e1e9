"""The status rules, on the store alone."""

import pytest

from tests.stores import SID, Scene, at, delta, part, prompt, step
from turnsync import (
    Outcome,
    ReasoningPart,
    Request,
    RequestKind,
    Resynced,
    StatusChanged,
    TextPart,
    ToolPart,
    ToolState,
    TurnStarted,
)
from turnsync.store import FetchKind, facts
from turnsync.store.facts import Ending, RunEnded, RunStarted, Scope, SessionInfo, Traits

OPEN_TEXT = TextPart("p1", done=False)
RUNNING_TOOL = ToolPart("t1", "bash", ToolState.RUNNING, call_id="call")
FAILURE = facts.ErrorReported(SID, Ending(Outcome.FAILED, "Boom"))
ASKED = facts.RequestOpened(SID, Request("r1", SID, RequestKind.PERMISSION, "bash"))


@pytest.fixture
def scene():
    return Scene()


@pytest.fixture
def working(scene):
    scene.feed(prompt())
    scene.says("busy")
    scene.feed(step())
    return scene


def test_a_turn_with_no_parts_works_and_then_clears_exactly_once(scene):
    scene.feed(RunStarted(SID), RunStarted(SID))
    scene.says("busy")
    assert (scene.session.turn_active, scene.session.status, scene.session.state) == (True, "busy", "working")
    done = RunEnded(SID, Ending(Outcome.COMPLETED))
    scene.feed(done, done)
    scene.says("idle")
    assert (scene.session.working, scene.session.state) == (False, "idle")
    assert len(scene.seen(TurnStarted)) == 1
    assert scene.ends == [("completed", "event")]


@pytest.mark.parametrize("only_part", [RUNNING_TOOL, ReasoningPart("p1", done=False)])
def test_a_turn_without_text_stays_working_across_a_stray_idle(working, only_part):
    working.feed(part(only_part))
    working.says("idle")
    assert (working.session.turn_active, working.session.working) == (False, True)
    working.confirms(True)
    assert (working.session.turn_active, working.session.state) == (True, "working")
    assert working.ends == []


@pytest.mark.parametrize(
    "open_work",
    [[RunStarted(SID), step(outcome="completed")], [], [step()], [step(continues=True)]],
    ids=["open execution", "no assistant message", "unfinished message", "asked for tools"],
)
def test_an_idle_during_open_work_is_checked_at_once(scene, open_work):
    scene.feed(prompt())
    scene.says("busy")
    scene.feed(*open_work)
    scene.says("idle")
    assert scene.session.working
    scene.confirms(False)
    assert not scene.session.working


def test_a_failed_check_of_a_doubtful_end_is_retried(working):
    working.says("idle")
    working.fail(*working.asked())
    assert working.session.working
    working.wait(0.2)
    working.confirms(False)
    assert not working.session.working


def test_a_new_prompt_settles_a_doubtful_idle_without_the_answer(working):
    working.says("idle")
    working.feed(prompt("u2", created=1))
    assert not working.session.working


@pytest.mark.parametrize("outcome", ["completed", "failed", "aborted"])
def test_a_terminal_event_clears(scene, outcome):
    scene.feed(RunStarted(SID), RunEnded(SID, Ending(Outcome(outcome))))
    assert (scene.session.turn_active, scene.session.status) == (False, "idle")
    assert scene.ends == [(outcome, "event")]


def test_an_error_clears_the_flag_and_ends_the_turn_once_the_server_agrees(working):
    working.feed(FAILURE)
    assert (working.session.turn_active, working.session.status) == (False, "busy")
    working.confirms(False)
    working.stores(prompt(), step(outcome="failed", error="Boom"))
    assert working.ends == [("failed", "error")]


def test_an_error_is_settled_by_the_last_message_closing_with_it(working):
    working.feed(FAILURE, step(outcome="failed", error="Boom"))
    assert working.ends == [("failed", "error")]


def test_a_turn_goes_on_after_an_error_that_the_server_recovers_from(working):
    working.feed(FAILURE, step(continues=True))
    working.confirms(True)
    working.feed(step("a2", outcome="completed"))
    working.says("idle")
    assert working.ends == [("completed", "idle")]


def test_deletion_clears_and_late_frames_do_not_revive_the_session(working):
    working.feed(facts.SessionDeleted(SID), SessionInfo(SID, "Late"))
    working.says("busy")
    assert working.session is None
    assert working.ends == [("aborted", "deleted")]


def test_eviction_clears(working):
    working.store.evict(SID, working.now)
    working.settle()
    assert working.session is None
    assert working.ends == [("lost", "evicted")]


def test_the_server_disposing_of_its_instance_clears(working):
    working.feed(facts.ScopeDisposed())
    assert not working.session.working
    assert working.ends == [("interrupted", "evicted")]


def test_an_idle_frame_clears_without_a_request(working):
    working.feed(step(outcome="completed"))
    working.says("idle")
    assert working.ends == [("completed", "idle")]
    assert working.fetches == []


def test_a_part_update_never_clears(working):
    working.feed(part(TextPart("p1", "Done.")), step(outcome="completed"))
    assert working.session.turn_active


def test_the_timeout_clears_after_one_last_check(working):
    def refuse():
        for fetch in working.asked():
            working.fail(fetch)

    working.wait(299, refuse)
    assert working.session.working
    working.wait(7, refuse)
    assert working.session.state == "unknown"
    assert working.ends == [("lost", "timeout")]


def test_the_timeout_clears_although_the_last_check_hangs(working):
    working.wait(306)
    assert working.ends == [("lost", "timeout")]


def test_a_silent_turn_that_the_server_confirms_never_times_out_and_checks_back_off(working):
    times = []

    def confirm():
        for fetch in working.asked():
            times.append(working.now)
            working.confirms(True, fetch)

    working.wait(1000, confirm)
    assert working.session.working
    assert times[:6] == [2, 4, 8, 16, 26, 36]


def test_silent_sessions_share_one_check_per_scope(scene):
    for number in range(100):
        scene.feed(SessionInfo(f"s{number}", fresh=True), RunStarted(f"s{number}"))
    scene.wait(2)
    [fetch] = scene.asked()
    scene.answer(fetch, facts.StatusSnapshot("", {f"s{number}": facts.Running() for number in range(100)}))
    assert scene.asked() == []


def test_a_stale_seq_is_dropped(scene):
    scene.says("busy", 5)
    scene.says("idle", 5)
    scene.says("idle", 2)
    assert scene.session.turn_active
    scene.says("idle", 6)
    scene.says("busy", 4)
    assert not scene.session.working


def test_a_restarted_counter_is_not_dropped(scene):
    scene.says("idle", 9)
    scene.feed(facts.Greeted())
    scene.says("busy", 1)
    assert scene.session.working


def test_a_resumed_stream_keeps_its_counter(scene):
    scene.says("idle", 9)
    scene.feed(facts.Greeted(resumed=True))
    scene.says("busy", 1)
    assert not scene.session.working


def reconcile(scene):
    """Begin one, and answer its list of sessions."""
    scene.feed(facts.Greeted())
    [listing] = scene.asked(FetchKind.SESSIONS)
    scene.answer(listing, facts.SessionsSnapshot([SessionInfo(SID, "Title", "/project")]))


def test_a_late_idle_snapshot_does_not_end_a_newer_turn(scene):
    reconcile(scene)
    scene.says("busy")
    scene.confirms(False)
    assert scene.session.working


def test_a_late_busy_snapshot_does_not_revive_an_ended_turn(scene):
    scene.feed(RunStarted(SID))
    reconcile(scene)
    scene.feed(RunEnded(SID, Ending(Outcome.COMPLETED)))
    scene.confirms(True)
    assert not scene.session.working


def test_a_late_list_undoes_neither_a_rename_nor_a_deletion(scene):
    scene.feed(SessionInfo("gone", "Gone", fresh=True), facts.Greeted())
    scene.feed(SessionInfo(SID, "New"), facts.SessionDeleted("gone"))
    rows = [SessionInfo(SID, "Title"), SessionInfo("gone", "Gone")]
    scene.answer(*scene.asked(FetchKind.SESSIONS), facts.SessionsSnapshot(rows))
    assert [session.title for session in scene.store.sessions()] == ["New"]


def test_a_late_list_of_requests_undoes_nothing_either_way(working):
    working.feed(ASKED)
    working.wait(2)
    working.confirms(True)
    newer = Request("r2", SID, RequestKind.PERMISSION, "edit")
    working.feed(facts.RequestClosed(SID, "r1"), facts.RequestOpened(SID, newer))
    working.answer(*working.asked(FetchKind.REQUESTS), facts.RequestsSnapshot("", [ASKED.request]))
    assert working.session.requests == (newer,)


def test_an_idle_resume_clears_a_stale_stream_entry_its_start_time_and_its_requests(working):
    working.load(prompt(), step())
    working.feed(part(RUNNING_TOOL), part(OPEN_TEXT), delta("Half"), ASKED)
    assert (working.session.state, working.session.started_at) == ("waiting", at(0))
    reconcile(working)
    working.confirms(False)
    assert (working.session.state, working.session.started_at, working.session.requests) == ("idle", None, ())
    working.wait(2, lambda: working.stores(prompt(), step("a1", RUNNING_TOOL, OPEN_TEXT)))
    answer = working.store.messages(SID)[1]
    assert (answer.interrupted, answer.text, answer.parts[0].state) == (True, "Half", "interrupted")
    assert working.ends == [("interrupted", "snapshot")]
    working.feed(delta(" more"))
    assert not working.session.working


def test_an_end_learnt_from_a_snapshot_is_announced_only_with_its_tail(working):
    reconcile(working)
    working.confirms(False)
    assert working.ends == []
    working.stores(prompt(), step(outcome="failed", error="Boom"))
    assert working.ends == [("failed", "snapshot")]


def test_both_are_announced_when_one_turn_ended_and_another_began_unseen(working):
    reconcile(working)
    working.confirms(True)
    working.stores(prompt(), step(outcome="completed"), prompt("u2", created=7), step("a2", created=7))
    assert working.ends == [("completed", "next_turn")]
    assert [event.started_at for event in working.seen(TurnStarted)] == [at(0), at(7)]
    assert working.session.working


def test_triggers_during_a_fetch_cause_exactly_one_more(scene):
    scene.feed(facts.Greeted())
    for _ in range(5):
        scene.feed(facts.Gap("test"))
    lists = 0
    while asked := scene.asked(FetchKind.SESSIONS):
        lists += 1
        scene.answer(*asked, facts.SessionsSnapshot([SessionInfo(SID)]))
    assert lists == 2


def test_a_failed_fetch_is_no_answer_and_the_resync_waits_for_it(working):
    reconcile(working)
    working.stores(prompt(), step())
    working.fail(*working.asked())
    assert working.session.working
    assert working.seen(Resynced) == []
    working.wait(0.2)
    working.confirms(True)
    working.stores(prompt(), step())
    assert working.seen(Resynced) == [Resynced(1)]


def test_absence_means_idle_only_in_the_scope_that_was_asked_and_old_scopes_stay_unknown():
    scene = Scene(Traits(scope=Scope.DIRECTORY))
    scene.feed(RunStarted(SID), facts.Greeted())
    rows = [
        SessionInfo(SID, "", "/project"),
        SessionInfo("recent", "", "/recent", updated_at=at(-60)),
        SessionInfo("old", "", "/old", updated_at=at(-(10**6))),
    ]
    scene.answer(*scene.asked(FetchKind.SESSIONS), facts.SessionsSnapshot(rows))
    asked = {fetch.key: fetch for fetch in scene.asked()}
    assert asked.keys() == {"/project", "/recent"}
    scene.confirms(False, asked["/recent"])
    assert [session.state for session in scene.store.sessions()] == ["working", "idle", "unknown"]
    scene.store.watch("old")
    scene.settle()
    assert "/old" in [fetch.key for fetch in scene.asked()]


@pytest.mark.parametrize("catches_up", [True, False])
def test_a_stream_that_a_check_contradicts_is_dropped_unless_it_catches_up(working, catches_up):
    working.wait(2)
    working.confirms(False)
    if catches_up:
        working.says("busy")
        working.says("idle")
    working.wait(1)
    assert working.store.stream_is_late is not catches_up
    assert not working.session.working


def test_a_continued_run_that_the_server_calls_idle_works_through_a_long_tool_and_ends_once(scene):
    scene.feed(step(), part(OPEN_TEXT), delta("Again"), part(TextPart("p1", "Again")), part(RUNNING_TOOL))
    states = set()

    def call_it_idle():
        for fetch in scene.asked():
            scene.confirms(False, fetch)
        scene.stores(step("a1", TextPart("p1", "Again"), RUNNING_TOOL))
        states.add((scene.session.state, scene.session.status))

    scene.wait(120, call_it_idle)
    assert states == {("working", "idle")}
    scene.feed(part(ToolPart("t1", state=ToolState.COMPLETED)), step(continues=True), step("a2"))
    assert scene.session.working
    scene.feed(step("a2", outcome="completed"))
    assert scene.ends == [("completed", "last_step")]
    assert scene.seen(StatusChanged) == []


@pytest.mark.parametrize("live", [True, False])
def test_a_tool_start_raises_the_flag_unless_it_may_be_a_copy(scene, live):
    scene.feed(step(), part(RUNNING_TOOL, live=live))
    assert scene.session.working is live


def test_routine_checks_are_no_sign_of_life_for_a_run_that_they_call_idle(scene):
    scene.feed(step(), part(OPEN_TEXT), delta("Again"))
    scene.wait(310, lambda: [scene.confirms(False, fetch) for fetch in scene.asked()])
    assert scene.ends == [("lost", "timeout")]


def test_status_changed_fires_on_the_real_idle_only(working):
    working.says("busy")
    working.says("idle")
    working.confirms(True)
    working.feed(FAILURE)
    working.confirms(True)
    assert [event.status for event in working.seen(StatusChanged)] == ["busy"]
    working.feed(step(outcome="completed"))
    working.says("idle")
    working.says("idle")
    assert [event.status for event in working.seen(StatusChanged)] == ["busy", "idle"]


def test_a_late_join_takes_its_start_time_from_the_server(scene):
    scene.wait(100)
    reconcile(scene)
    scene.confirms(True)
    scene.stores(prompt(created=40), step(created=41))
    assert scene.session.started_at == at(40)


def send(scene):
    ticket = scene.store.prompts.open(SID, "u1", "Go")
    scene.store.prompts.accepted(ticket, scene.now)
    scene.settle()
    return ticket


def test_no_idle_ends_an_accepted_prompt_until_it_starts_or_five_seconds_pass(scene):
    ticket = send(scene)

    def call_it_idle():
        if scene.asked():
            scene.confirms(False)
        scene.stores()

    scene.says("idle", 1)
    scene.feed(RunEnded(SID, Ending(Outcome.ABORTED)))
    scene.wait(4.9, call_it_idle)
    assert scene.session.working
    scene.wait(0.2, call_it_idle)
    assert not scene.session.working
    assert ticket.result.outcome == "interrupted"


def test_a_prompt_whose_frames_beat_the_reply_does_not_start_a_second_turn(scene):
    ticket = scene.store.prompts.open(SID, "u1", "Go")
    turn = [prompt(), step("a1", TextPart("p1", "Hi"), outcome="completed")]
    scene.feed(RunStarted(SID), *turn, RunEnded(SID, Ending(Outcome.COMPLETED)))
    scene.store.prompts.accepted(ticket, scene.now)
    scene.stores(*turn)
    assert not scene.session.working
    assert (ticket.result.text, len(scene.seen(TurnStarted))) == ("Hi", 1)


def test_work_and_requests_roll_up_to_every_ancestor_even_in_a_cycle(scene):
    scene.feed(
        RunStarted("grandchild"),
        facts.RequestOpened("grandchild", Request("r1", "grandchild", RequestKind.PERMISSION)),
        SessionInfo("grandchild", "", parent_id="child"),
        SessionInfo("child", "", parent_id=SID, fresh=True),
        SessionInfo(SID, parent_id="grandchild"),
        SessionInfo("other", "", fresh=True),
    )
    root = scene.session
    assert (root.working, root.tree_working, root.state, len(root.requests)) == (False, True, "waiting", 1)
    assert scene.store.session("other").state == "idle"
    scene.feed(RunEnded("grandchild", Ending(Outcome.COMPLETED)))
    assert {session.state for session in scene.store.sessions()} == {"idle"}
