"""Bubbles, request wording and the view of a page."""

from html.parser import HTMLParser

import pytest

from tests.clients import Blocking, await_state, until
from turnsync import (
    CompactionPart,
    FilePart,
    Message,
    Question,
    ReasoningPart,
    Request,
    RequestKind,
    Role,
    TextPart,
    ToolPart,
    ToolState,
    chat,
)
from turnsync.testing import ScriptedServer


def user(key, text, **fields):
    return Message(key, Role.USER, (TextPart(key, text),), **fields)


def agent(*parts, **fields):
    return Message("a", Role.ASSISTANT, parts, **fields)


def outline(bubbles):
    return [(each.role, [block.title or block.text for block in each.blocks]) for each in bubbles]


def test_steps_share_a_bubble_prompts_do_not_and_what_nobody_said_is_left_out():
    messages = [
        user("1", "One"),
        Message("2", Role.USER, (TextPart("t", "Two"), TextPart("s", "added", synthetic=True))),
        agent(ReasoningPart("r", "Hm"), ToolPart("t", "read", ToolState.COMPLETED, {"path": "a.py"})),
        Message("3", Role.USER, (CompactionPart("c"),), synthetic=True),
        agent(TextPart("s", "A summary"), summary=True),
        user("4", "Continue", synthetic=True),
        agent(TextPart("e", " "), TextPart("t", "Done", incomplete=True)),
    ]
    notes = ["The conversation was condensed here.", "Done", "Part of this text has not arrived."]
    assert outline(chat.bubbles(messages)) == [
        ("user", ["One"]),
        ("user", ["Two"]),
        ("assistant", ["Reasoning", "read · a.py · done", *notes]),
    ]


@pytest.mark.parametrize("state", ToolState)
def test_only_a_failed_tool_call_is_an_error(state):
    ((block,),) = [each.blocks for each in chat.bubbles([agent(ToolPart("t", "bash", state, error="Oops"))])]
    assert (block.kind == "error") == ("Oops" in block.text) == (state is ToolState.FAILED)
    assert "_" not in block.title


def test_long_tool_output_keeps_both_ends_and_is_unfolded_while_it_prints():
    tool = ToolPart("t", "bash", ToolState.RUNNING, output="first" + "." * 20_000 + "last")
    block = chat.bubbles([agent(tool)])[0].blocks[0]
    assert block.text.startswith("first") and block.text.endswith("last")
    assert "[10009 characters not shown]" in block.text
    assert " open>" in block.html()


def test_html_holds_markup_and_escapes_as_text():
    text = "<img src=x></pre>&amp;\x1b\u202e"
    tool = ToolPart("t", text, ToolState.FAILED, {text: [text]}, text, text, text)
    answer = agent(TextPart("t", text), ReasoningPart("r", text), tool, FilePart("f", text, url="http://x"))
    blocks = [block for each in chat.bubbles([user("1", text), answer]) for block in each.blocks]
    assert len(blocks) == 5
    for block in blocks:
        parser, tags, shown = HTMLParser(), set(), []
        parser.handle_starttag, parser.handle_data = lambda tag, _, tags=tags: tags.add(tag), shown.append
        parser.feed(block.html())
        assert tags <= {"div", "details", "summary", "pre"}
        assert "<img src=x></pre>&amp;\\x1b\\u202e" in "".join(shown)
        assert not {"\x1b", "\u202e"} & set(block.html())


def test_only_answers_go_through_the_markdown_renderer():
    found = chat.bubbles([user("1", "prompt"), agent(TextPart("t", "answer"))])
    assert ["ANSWER" in each.blocks[0].html(str.upper) for each in found] == [False, True]
    assert "prompt" in found[0].blocks[0].html(str.upper)


def test_a_request_is_described_in_full():
    details = {"command": "cd / && rm x\x1b"}
    request = Request("r", "s", RequestKind.PERMISSION, "bash", ("rm x",), details=details)
    assert chat.describe(request) == "Allow bash?\nrm x\n\ncd / && rm x\\x1b"
    question = Question("Which?", options=("A", "B"), descriptions=("Fast", ""))
    assert (
        chat.describe(Request("r", "s", RequestKind.QUESTION, questions=(question,))) == "Which?\n• A: Fast"
    )


@pytest.fixture
def server():
    with ScriptedServer(manual=True) as server:
        yield server


def look(client, session_id, **options):
    if isinstance(client, Blocking):
        return client._loop.run(chat.aview(client.target, session_id, **options))
    return chat.view(client, session_id, **options)


def test_a_view_follows_a_turn_from_its_request_to_its_failure(connect, server):
    session_id = server.create_session("Two\nlines")
    turn = server.start_turn(session_id, "Clean")
    request = turn.ask_permission("rm -rf build")
    client = connect(server.url)
    view = look(client, session_id)
    assert view.sessions == ((session_id, "Two lines", "waiting"),)
    assert view.status.startswith("Waiting for you · ")
    assert outline(view.bubbles)[1] == ("assistant", ["bash · rm -rf build · waiting for you"])
    assert ([each.id for each in view.requests], view.can_stop, view.can_retry) == ([request.id], True, False)

    followed = client.follow(session_id)
    request.approve()
    turn.fail("No credit")
    followed.wait(30)
    view = look(client, session_id)
    assert view.bubbles[-1].blocks[-1] == chat.Block(chat.BlockKind.ERROR, "Failed: No credit")
    assert (view.status, view.requests, view.can_stop, view.can_retry) == ("", (), False, True)

    server.requests.clear()
    assert look(client, session_id) == view
    assert not server.requests_to("GET /session/*/message")


def test_the_list_holds_busy_and_recent_top_level_sessions_and_the_chosen_one(connect, server):
    busy, old, _, new = (server.create_session(str(age), age=age) for age in (40, 30, 20, 10))
    server.start_turn(busy).subagent()
    client = connect(server.url)
    await_state(client, busy, "working")
    assert [row[0] for row in look(client, old, listed=2).sessions] == [busy, new, old]
    assert look(client, "ses_deleted").session is None


def test_a_view_says_what_is_wrong_and_does_not_wait_for_an_absent_server(connect, server):
    session_id = server.create_session()
    client = connect(server.url)
    with server.outage():
        until(client, lambda: client.connection.state == "reconnecting")
        view = look(client, session_id)
        assert view.notice.startswith("Reconnecting")
        assert view.session.id == session_id
    until(client, lambda: client.connection.state == "live")
    with server.fail_next("GET /session/*/message", 400, times=None):
        assert look(client, session_id).notice.startswith("This session could not be loaded.")
