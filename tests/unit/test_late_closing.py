"""A busy opencode 1.x closes a failed turn's last message seconds after its idle."""

from attrs import evolve

from tests.stores import SID, Scene, prompt, step
from turnsync.backends.opencode1 import Opencode1
from turnsync.store import facts


def idle_with_an_open_step():
    scene = Scene(evolve(Opencode1.traits, scope=facts.Scope.SERVER))
    scene.load()
    scene.feed(prompt(), step())
    scene.says("busy")
    scene.says("idle")
    scene.confirms(working=False)
    return scene


def let_pass(scene, seconds, *stored):
    scene.stores(*stored)
    scene.wait(seconds, lambda: scene.stores(*stored))


def test_a_step_that_closes_late_gives_its_outcome_and_holds_the_next_prompt():
    scene = idle_with_an_open_step()
    let_pass(scene, 5, prompt(), step())
    assert not scene.session.working
    assert not scene.store.prompts.may_send(SID, scene.now)
    let_pass(scene, 4, prompt(), step(outcome="failed", error="No"))
    assert [outcome for outcome, _ in scene.ends] == ["failed"]
    assert scene.store.prompts.may_send(SID, scene.now)


def test_a_step_that_never_closes_was_interrupted():
    scene = idle_with_an_open_step()
    let_pass(scene, Opencode1.traits.closes_within, prompt(), step())
    assert [outcome for outcome, _ in scene.ends] == ["interrupted"]
