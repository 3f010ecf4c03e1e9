"""Programs that drive a `Store` alone, for costs that a socket's would drown."""

from itertools import pairwise

from attrs import evolve

from tests.benchmarks import load
from tests.stores import SID, Scene, prompt, step
from turnsync import TextPart
from turnsync.store import facts


def _exchange(number):
    answer = TextPart(f"p{number}", load.piece(number, 1000))
    return (
        prompt(f"u{number}", created=2 * number),
        step(f"a{number}", answer, outcome="completed", created=2 * number + 1),
    )


def turns(url, history, count):
    """Whole turns, each checked by a fetched tail, in a session that has so many messages loaded."""
    scene, first = Scene(), history // 2
    scene.load(*(message for number in range(first) for message in _exchange(number)))
    exchanges = [_exchange(number) for number in range(first - 1, first + count)]
    with load.cpu_time() as figures:
        for (_, before), (asked, answered) in pairwise(exchanges):
            opening = facts.MessageUpdated(SID, evolve(answered.message, parts=(), done=False))
            scene.feed(asked)
            scene.says("busy")
            scene.feed(opening, answered)
            scene.says("idle")
            scene.serve(
                lambda _, tail=(before, asked, answered): [facts.TranscriptSnapshot(SID, tail, False)]
            )
    assert [outcome for outcome, _ in scene.ends] == ["completed"] * count
    assert len(scene.store.messages(SID)) == 2 * (first + count)
    return figures


if __name__ == "__main__":
    load.serve_probe(globals())
