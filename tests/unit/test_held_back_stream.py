"""A proxy can hold a new stream back, so that it greets with frames older than what polling has shown."""

from tests.stores import SID, Scene, at, part, prompt, step
from turnsync import Outcome, TextPart
from turnsync.store import facts

ANSWER = TextPart("p1", "Hi")


def test_its_backlog_does_not_take_the_answer_from_a_turn_that_polling_ended():
    scene = Scene()
    scene.feed(facts.Greeted())
    ticket = scene.store.prompts.open(SID, "u1", "Go")
    scene.feed(facts.RunStarted(SID, at(0)))
    scene.store.prompts.accepted(ticket, scene.now)
    scene.store.stream_lost(scene.now)
    scene.wait(2)
    scene.confirms(working=False)

    scene.feed(facts.Greeted())
    scene.says("busy")
    scene.feed(step(), part(ANSWER), step(outcome="completed"))
    scene.feed(facts.RunEnded(SID, facts.Ending(Outcome.COMPLETED)))
    scene.stores(prompt(), step("a1", ANSWER, outcome="completed"))

    assert (ticket.result.outcome, ticket.result.text) == ("completed", "Hi")
    assert [outcome for outcome, _ in scene.ends] == ["completed"]
