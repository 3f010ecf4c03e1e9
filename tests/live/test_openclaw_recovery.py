"""Stall recovery on the real Gateway, beside its own retries and fallbacks."""

import asyncio
import threading
import uuid

import pytest

from tests.clients import PATIENCE, only, until
from tests.rig import scripts
from tests.rig.openclaw import FALLBACK_AGENT as AGENT
from tests.rig.openclaw import OTHER_MODEL, Gateway
from tests.transcripts import prompts_of
from turnsync import CompactionPart, StallRecovered, StallRecovery
from turnsync.backends.openclaw import OpenClaw

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def gateway():
    with Gateway(fallback_agent=True) as gateway:
        yield gateway


@pytest.fixture
def client(gateway, connect):
    yield connect(gateway.url, **gateway.options)
    gateway.release_gates()


@pytest.fixture
def may_judge(monkeypatch):
    """A stall is judged on a fresh transcript, so clearing this holds the verdict back."""
    gate, fetch_transcript = threading.Event(), OpenClaw.fetch_transcript

    async def held(backend, fetch):
        while not gate.is_set():
            await asyncio.sleep(0.05)
        return await fetch_transcript(backend, fetch)

    monkeypatch.setattr(OpenClaw, "fetch_transcript", held)
    gate.set()
    return gate


def test_only_a_silent_compacted_direct_chat_is_recovered(gateway, client, may_judge):
    def start(name, prompt, calls=1, compacted_only=False, **options):
        key = gateway.call("sessions.create", key=f"agent:{AGENT}:{name}-{uuid.uuid4().hex}")["key"]
        turn = client.send(key, prompt, recover=StallRecovery(0.1, compacted_only), **options)
        gateway.model.wait_called(prompt, calls, 2 * PATIENCE)
        return key, prompt, turn

    old = gateway.call("sessions.create", agentId=AGENT)["key"]
    for _ in range(2):
        earlier = client.send(old, scripts.text(), model=OTHER_MODEL).wait(2 * PATIENCE)
        assert earlier.outcome == "completed", earlier.error
    assert gateway.call("sessions.compact", key=old)["compacted"]
    # The compaction counts as a turn, and a prompt is held until its tail has been fetched.
    client.resync()
    until(client, lambda: not client._commands.driver.store.mirror.records[old].runs)
    events, prompt = client.events(), scripts.stall(once=True)

    may_judge.clear()
    left_alone = [
        start("never-compacted", scripts.stall(gate="stall"), compacted_only=True),
        start("telegram:group:1", scripts.stall(gate="stall")),
        start("retried", scripts.flaky(500, then=scripts.stall(gate="stall")), calls=2, model=OTHER_MODEL),
        start("fell-back", scripts.flaky(404, then=scripts.stall(gate="stall")), calls=2),
        start("spoke", scripts.gated("stall")),
    ]
    stalled = client.send(old, prompt, recover=StallRecovery(0.1))
    gateway.model.wait_called(prompt, timeout=2 * PATIENCE)
    may_judge.set()

    result = stalled.wait(2 * PATIENCE)
    assert (result.outcome, result.text) == ("completed", scripts.answer(prompt))
    assert result.session_id.startswith(f"agent:{AGENT}:")
    assert [f"lab/{call.model}" for call in gateway.model.calls(prompt)] == [OTHER_MODEL] * 2
    assert prompts_of(client.messages(result.session_id)) == [prompt]
    assert any(isinstance(part, CompactionPart) for each in client.messages(old) for part in each.parts)

    gateway.model.gate("stall").release()
    for key, prompt, turn in left_alone:
        answered = turn.wait(2 * PATIENCE)
        assert (answered.session_id, answered.text) == (key, scripts.answer(prompt))
    client.close()
    assert only(events, StallRecovered) == [StallRecovered(old, result.session_id)]
