import pytest

from turnsync import FilePart, Message, ReasoningPart, Role, TextPart, ToolPart, ToolState, to_chat_messages


def said(*parts, role=Role.ASSISTANT, **fields):
    return Message("m", role, parts, **fields)


def note(state, **fields):
    [message] = to_chat_messages([said(ToolPart("t", "bash", state, {"command": "make é"}, **fields))])
    return message["content"]


def test_the_steps_of_an_answer_join_and_prompts_stay_apart():
    prompts = [said(TextPart("p", text), role=Role.USER) for text in ("One", "Two")]
    assert to_chat_messages([*prompts, said(TextPart("a", "First.")), said(TextPart("b", "Second."))]) == [
        {"role": "user", "content": "One"},
        {"role": "user", "content": "Two"},
        {"role": "assistant", "content": "First.\n\nSecond."},
    ]


def test_what_nobody_said_is_left_out():
    unsaid = [
        said(ReasoningPart("r", "Hmm.")),
        said(TextPart("s", "Summary"), summary=True),
        said(TextPart("c", "Continue"), role=Role.USER, synthetic=True),
        said(TextPart("c", "Context", synthetic=True), role=Role.USER),
    ]
    assert to_chat_messages(unsaid) == []


def test_a_model_is_told_opposite_things_of_a_deferred_call_and_one_of_unknown_outcome():
    deferred, unknown = note(ToolState.DEFERRED), note(ToolState.OUTCOME_UNKNOWN)
    assert "did not run. Issue it again." in deferred and "Do not repeat" not in deferred
    assert "may have run" in unknown and "Do not repeat it if it has side effects" in unknown
    assert "again" not in unknown


@pytest.mark.parametrize("state", ToolState)
def test_only_a_failed_call_reads_as_an_error_and_only_a_completed_one_as_a_result(state):
    text = note(state, output="the output", error="the error")
    assert text.startswith('[Tool call bash {"command": "make é"} ')
    assert ("fail" in text or "error" in text) == (state is ToolState.FAILED)
    assert ("the output" in text) == (state is ToolState.COMPLETED)


def test_truncated_content_is_marked():
    assert note(ToolState.COMPLETED, output="xx", truncated=True).endswith("xx] [truncated by the server]")
    [message] = to_chat_messages([said(TextPart("a", "Long", truncated=True))])
    assert message["content"] == "Long [truncated by the server]"


def test_tool_calls_can_be_left_out_and_files_are_named():
    message = said(ToolPart("t", "bash"), FilePart("f", "a.png", url="data:secret"), TextPart("a", "See."))
    assert to_chat_messages([message], tools=False) == [
        {"role": "assistant", "content": "[Attached file: a.png]\n\nSee."}
    ]
