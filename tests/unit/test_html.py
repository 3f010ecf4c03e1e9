import re
from html.parser import HTMLParser

import pytest

from tests.clients import await_state
from turnsync import (
    CompactionPart,
    FilePart,
    Message,
    Outcome,
    Question,
    ReasoningPart,
    Request,
    RequestKind,
    Retry,
    Role,
    Session,
    State,
    TextPart,
    Todo,
    ToolPart,
    ToolState,
    Transcript,
    TurnResult,
)
from turnsync.display import html_sessions

EVIL = "\"'><script onload=x>\x1b[2J\u202e\ud83d"
SHOWN = "\"'><script onload=x>\\x1b[2J\\u202e\\ud83d"
OUR_TAGS = {
    "div",
    "span",
    "b",
    "br",
    "code",
    "details",
    "summary",
    "table",
    "thead",
    "tbody",
    "tr",
    "th",
    "td",
}


class Page(HTMLParser):
    """What a browser would make of a display. Anything but our own plain markup fails the test."""

    def __init__(self, value):
        super().__init__()
        self.html = value if isinstance(value, str) else value._repr_html_()
        self.text, self.classes = "", set()
        self.feed(re.sub("(?s)<style>.*?</style>", "", self.html, count=1))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag in OUR_TAGS
        assert attributes.keys() <= {"class", "style", "title"}
        self.classes.update(attributes.get("class", "").split())

    def handle_data(self, data):
        self.text += data


def said(*parts, **fields):
    return Message("m", Role.ASSISTANT, parts, **fields)


@pytest.mark.parametrize(
    "value",
    [
        *(Session("s", **{name: EVIL}) for name in ("title", "directory", "parent_id")),
        Session(EVIL),
        Session("s", retry=Retry(1, EVIL)),
        Session("s", todos=(Todo(EVIL, EVIL),)),
        Session("s", requests=(Request("r", "s", RequestKind.PERMISSION, EVIL, (EVIL,)),)),
        Session("s", requests=(Request("r", "s", RequestKind.PERMISSION, details={EVIL: [EVIL]}),)),
        Session("s", requests=(Request("r", "s", RequestKind.QUESTION, questions=(Question(EVIL),)),)),
        said(TextPart("p", EVIL)),
        said(TextPart("p", EVIL, synthetic=True)),
        said(ReasoningPart("p", EVIL)),
        said(FilePart("p", EVIL, EVIL, EVIL)),
        said(ToolPart("p", input={EVIL: EVIL})),
        *(said(ToolPart("p", **{name: EVIL})) for name in ("name", "title", "output", "error")),
        said(error=EVIL),
        said(model=EVIL),
        TurnResult(EVIL, Outcome.COMPLETED),
        TurnResult("s", Outcome.COMPLETED, text=EVIL),
        TurnResult("s", Outcome.FAILED, error=EVIL),
        html_sessions.table([Session(EVIL)]),
        html_sessions.table([Session("s", retry=Retry(1, EVIL))]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_a_server_says_shows_as_text(value):
    page = Page(value)
    assert SHOWN in page.text
    assert not set("\x1b\u202e\ud83d") & set(page.html)


def test_a_client_shows_its_connection_and_subagents_under_their_parents(server, connect):
    parent = server.start_turn(server.create_session("Parent"))
    server.create_session("Newer but idle")
    parent.subagent(title="Child").ask_permission("rm -rf build")
    client = connect(server.url)
    await_state(client, parent.session_id, "waiting")
    table = r"3 sessions · 2 waiting.*waitingParentbash: rm -rf build.*↳ Child.*idleNewer but idle"
    assert re.search(f"live opencode1.*{server.url}.*{table}", Page(client).text)
    assert re.search(table, Page(client.sessions).text)
    with server.outage():
        client.wait_until(lambda: client.connection.state == "reconnecting", 30)
        assert "last known states" in Page(client).text


def test_a_turn_shows_its_result_once_it_has_one(server, connect):
    turn = connect(server.url).send(server.create_session(), "Hello")
    script = server.next_turn()
    assert "running" in Page(turn).text
    script.say("All done.")
    script.finish()
    turn.wait(30)
    assert re.search("completed.*All done.*2 messages.*User.*Hello", Page(turn).text)


@pytest.mark.parametrize("state", ToolState)
def test_only_a_failed_tool_call_looks_like_an_error(state):
    page = Page(said(ToolPart("p", "bash", state, error="The reason")))
    assert state.replace("_", " ") in page.text
    assert "The reason" in page.text
    assert ("ts-failed" in page.classes) == (state is ToolState.FAILED)


@pytest.mark.parametrize("outcome", Outcome)
def test_only_a_failed_turn_looks_like_an_error(outcome):
    page = Page(TurnResult("s", outcome, error="The reason"))
    assert ("ts-failed" in page.classes) == (outcome is Outcome.FAILED)


@pytest.mark.parametrize(
    ("message", "mark"),
    [
        (said(TextPart("p", "Half", incomplete=True)), "incomplete"),
        (said(TextPart("p", "", incomplete=True)), "incomplete"),
        (said(TextPart("p", "Cut", truncated=True)), "truncated"),
        (said(ReasoningPart("p", "Cut", truncated=True)), "truncated"),
        (said(ToolPart("p", truncated=True)), "truncated"),
        (said(done=False, paused=True), "paused"),
        (said(done=False, interrupted=True, error="Stopped"), "interrupted"),
        (said(done=False), "running"),
        (said(CompactionPart("p")), "compacted"),
    ],
)
def test_content_that_is_not_whole_is_marked(message, mark):
    page = Page(message)
    assert mark in page.text
    assert "ts-failed" not in page.classes
    assert mark not in Page(said(TextPart("p", "Whole"))).text


def test_a_long_transcript_keeps_its_end_and_counts_the_rest():
    page = Page(Transcript(said(TextPart("p", f"<{number}>")) for number in range(5000)))
    assert "4,950 earlier messages not shown" in page.text
    assert re.findall(r"<(\d+)>", page.text) == [str(number) for number in range(4950, 5000)]


def test_huge_messages_give_a_small_display():
    huge = said(*[TextPart("p", "start" + "<" * 1_000_000 + "end")] * 500)
    page = Page(Transcript([huge] * 5000))
    assert len(page.html) < 250_000
    assert re.search(
        "4,999 earlier messages.*earlier parts.*start.*990,008 characters not shown.*end", page.text
    )


def test_a_long_table_keeps_every_busy_session_and_counts_the_rest():
    request = Request("r", "Asks", RequestKind.PERMISSION, "bash")
    sessions = [
        Session("Parent", state=State.WORKING, tree_working=True),
        *(Session(f"Child {number}", parent_id="Parent") for number in range(4998)),
        Session("Asks", state=State.WAITING, requests=(request,)),
    ]
    page = Page(html_sessions.table(sessions))
    assert re.search("Parent.*Child.*Asks.*4,975 more sessions not shown", page.text)
    assert len(page.html) < 20_000
