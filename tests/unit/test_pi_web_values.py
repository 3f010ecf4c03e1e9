"""The shapes of pi-web's messages, dialogs and frames that the stand-in never makes."""

import pytest

import turnsync
from turnsync.backends.pi_web import values
from turnsync.backends.pi_web.frames import Frames
from turnsync.store.facts import RunEnded, StatusReported, UnknownFrame

AT = 1_790_000_000_000


def load(*messages):
    rows = [{"raw": {"timestamp": AT + index, **each}} for index, each in enumerate(messages)]
    return [news.message for news in values.stored_messages("s", rows)]


def test_what_no_person_said_stays_out_of_the_exported_chat():
    messages = load(
        {"role": "system", "content": "The system prompt"},
        {"role": "branchSummary", "summary": "Earlier"},
        {"role": "custom", "content": "Hidden", "display": False},
        {"role": "custom", "content": "Shown", "display": True},
        {"role": "user", "content": "Hello"},
    )
    assert [message.text for message in messages] == ["Earlier", "Shown", "Hello"]
    assert turnsync.to_chat_messages(messages) == [{"role": "user", "content": "Hello"}]


def test_a_malformed_row_does_not_take_the_others_with_it():
    assert [each.text for each in load({"content": "No role"}, {"role": "user", "content": "Hi"})] == ["Hi"]


def test_two_messages_of_one_millisecond_stay_apart():
    first, second = load(*({"role": "user", "content": text, "timestamp": AT} for text in "ab"))
    assert first.id != second.id


def test_a_users_shell_command_is_a_tool_call():
    [message] = load({"role": "bashExecution", "command": "false", "output": "No", "exitCode": 1})
    [call] = message.parts
    assert (call.input, call.state, call.error) == ({"command": "false"}, "failed", "No")


def test_a_picture_is_a_file_and_text_at_the_length_limit_is_marked():
    picture = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
    prompt, answer = load(
        {"role": "user", "content": [picture]},
        {"role": "assistant", "content": [{"type": "text", "text": "It sho"}], "stopReason": "length"},
    )
    assert prompt.parts[0].url == "data:image/png;base64,AAAA"
    assert answer.parts[0].truncated


@pytest.mark.parametrize(
    ("stop", "state", "done"), [("toolUse", "pending", False), ("aborted", "interrupted", True)]
)
def test_a_call_without_a_result_is_open_unless_its_answer_was_cut(stop, state, done):
    call = {"type": "toolCall", "id": "c", "name": "bash", "arguments": {}}
    [message] = load({"role": "assistant", "content": [call], "stopReason": stop})
    assert (message.parts[0].state, message.done) == (state, done)


def test_an_editor_is_a_question_without_options_and_a_notice_is_no_request():
    frames, frame = Frames(), {"type": "extension_ui_request", "id": "d", "sessionId": "s"}
    [opened] = frames.decode(frame | {"method": "editor", "title": "Edit it", "prefill": "Draft"})
    request = opened.request
    assert (request.kind, request.title, request.questions[0].options) == ("question", "Edit it", ())
    assert request.details == {"kind": "editor", "prefill": "Draft"}
    assert [type(fact) for fact in frames.decode(frame | {"method": "notify"})] == [UnknownFrame]


def test_the_settling_of_a_prompt_that_a_retry_refused_does_not_end_the_retry():
    frames = Frames()

    def ends_after(kind):
        frames.decode({"type": "pi_event", "sessionId": "s", "event": {"type": kind}})
        idle = {"type": "session_runtime_changed", "sessionId": "s", "runtime": {"isRunning": False}}
        news = [*frames.decode(idle), *frames.decode(idle)]
        return any(isinstance(fact, RunEnded | StatusReported) for fact in news)

    assert [ends_after(kind) for kind in ("agent_start", "agent_settled", "agent_end")] == [
        False,
        False,
        True,
    ]
