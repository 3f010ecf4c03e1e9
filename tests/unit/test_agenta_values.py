"""Agenta's rows and frames, in the shapes that its source allows and no recording has."""

import asyncio
import json
from datetime import UTC, datetime

import pytest

from turnsync import FilePart, ReasoningPart, TextPart
from turnsync.backends.agenta import frames, values
from turnsync.store.legs import GateState

NOW = datetime(2027, 1, 9, tzinfo=UTC)


def record(source="agent", **attributes):
    return {"turn_id": "t", "timestamp": NOW.isoformat(), "record_source": source, "attributes": attributes}


def gate(arguments, created="2027-01-08T00:00:00Z", kind="user_approval"):
    row = {"id": "r", "session_id": "s", "turn_id": "t", "token": "k", "kind": kind, "status": "pending"}
    data = {"request": {"tool": "Write", "args": arguments}}
    [found] = values.gates([row | {"created_at": created, "data": data}], [], NOW)
    return found


def test_thoughts_files_and_attachments_become_parts():
    [leg] = values.legs(
        [
            record("user", type="message", text="Look", attachments=[{"filename": "a.png"}]),
            record(type="thought", text="Hmm."),
            record(type="file", url="https://example.com/b", mediaType="image/png"),
            record(type="new_in_a_later_version"),
            record(type="message", text="Long…[truncated]", _truncated={"fields": ["text"]}),
        ]
    )
    assert leg.prompt.parts[1].name == "a.png"
    assert [type(part) for part in leg.parts] == [ReasoningPart, FilePart, TextPart]
    assert (leg.parts[2].text, leg.parts[2].truncated) == ("Long", True)


def test_a_call_of_which_only_the_id_was_kept_is_marked_truncated():
    [leg] = values.legs([record(type="tool_call", id="c", _truncated=True)])
    assert [(part.name, part.truncated) for part in leg.parts] == [("tool", True)]


@pytest.mark.parametrize(
    ("output", "is_error", "state"),
    [
        ("No such file", True, "failed"),
        ("grep found DEFERRED_NOT_EXECUTED: in a file", True, "failed"),
        ("DEFERRED_NOT_EXECUTED: is what the file says", False, "completed"),
    ],
)
def test_only_an_error_that_begins_with_a_sentinel_is_one(output, is_error, state):
    [leg] = values.legs([record(type="tool_result", id="c", output=output, isError=is_error)])
    assert leg.parts[0].state == state


def test_a_malformed_record_is_logged_and_costs_no_other(caplog):
    [leg] = values.legs([None, record() | {"timestamp": "soon"}, record(type="message", text="Kept")])
    assert [part.text for part in leg.parts] == ["Kept"]
    assert len(caplog.records) == 2


def test_a_request_shows_all_its_arguments():
    assert gate({"command": "ls"}).request.title == "Write: ls"
    assert gate({"path": "a", "mode": 7}).request.title == 'Write: {"path": "a", "mode": 7}'
    assert gate({"force": True}).request.title == 'Write: {"force": true}'


def test_a_request_that_the_server_no_longer_offers_is_withdrawn():
    assert gate({}).state is GateState.OPEN
    assert gate({}, created="2027-01-01T00:00:00Z").state is GateState.WITHDRAWN


def test_frames_survive_any_chunking_and_unicode_line_breaks():
    sent = {"type": "message_delta", "delta": "é\u2028😀\x85"}
    body = (json.dumps({"type": sent["type"], "data": sent}, ensure_ascii=False) + "\n\n").encode() * 2

    async def read():
        async def one_by_one():
            for byte in body:
                yield bytes([byte])

        return [event async for event in frames.events(one_by_one())]

    assert asyncio.run(read()) == [sent, sent]
