import subprocess
import sys
from datetime import UTC, datetime

import pandas
import pytest

import turnsync
from tests.clients import await_state
from turnsync import Message, Outcome, Role, Session, Tokens, Transcript, TurnResult, to_pandas


def test_sessions_become_one_row_each(server, connect):
    parent = server.start_turn(server.create_session("Parent"))
    child = parent.subagent()
    child.ask_permission("ls")
    client = connect(server.url)
    await_state(client, parent.session_id, "waiting")
    frame = to_pandas(client.sessions).set_index("id")
    assert set(frame.index) == {parent.session_id, child.session_id}
    row = frame.loc[parent.session_id]
    assert (row["title"], row["state"], row["working"], row["requests"]) == ("Parent", "waiting", True, 1)
    assert row["started_at"] == client.sessions[parent.session_id].started_at
    assert frame.loc[child.session_id, "parent_id"] == parent.session_id


def test_past_turns_and_messages_become_rows(server, connect):
    session_id = server.create_session()
    turn = server.start_turn(session_id, "First")
    turn.tool("bash", command="ls").finish("a.py")
    turn.say("One file.")
    turn.finish()
    server.start_turn(session_id, "Second").fail("Overloaded")
    client = connect(server.url)
    turns = to_pandas(client.turns(session_id))
    assert turns[["prompt", "outcome", "text", "tool_calls"]].values.tolist() == [
        ["First", "completed", "One file.", 1],
        ["Second", "failed", "", 0],
    ]
    assert turns["error"].isna().tolist() == [True, False]
    messages = to_pandas(client.messages(session_id))
    assert messages["id"].tolist() == [each.id for each in client.messages(session_id)]
    assert messages["tokens"].sum() == turns["tokens"].sum() > 0


def test_a_turn_adds_up_its_messages():
    start, end = (datetime(2030, 1, 1, 0, 0, second, tzinfo=UTC) for second in (0, 42))
    step = Message("m", Role.ASSISTANT, tokens=Tokens(input=10, output=3), cost=0.25, model="a/b")
    turn = TurnResult(
        "s", Outcome.COMPLETED, messages=Transcript([step, step]), started_at=start, ended_at=end
    )
    row = to_pandas(turn).iloc[0]
    assert row[["seconds", "cost", "tokens", "input_tokens", "model"]].tolist() == [42, 0.5, 26, 20, "a/b"]


@pytest.mark.parametrize(
    ("empty", "value"),
    [({}, Session("s")), ((), TurnResult("s", Outcome.LOST)), (Transcript(), Message("m", Role.USER))],
)
def test_columns_and_types_do_not_depend_on_the_rows(empty, value):
    assert to_pandas(empty).empty
    pandas.testing.assert_series_equal(to_pandas(empty).dtypes, to_pandas(iter([value])).dtypes)


def test_half_an_emoji_does_not_stop_the_export():
    assert to_pandas(Session("s", "cut \ud83d"))["title"].tolist() == ["cut ?"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("ses_1", "str"),
        (None, "NoneType"),
        ([Session("s"), TurnResult("s", Outcome.LOST)], "Session and Turn"),
    ],
)
def test_other_values_are_refused_by_name(values, named):
    with pytest.raises(TypeError, match=f"not {named}"):
        to_pandas(values)


def test_without_pandas_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(turnsync.Unsupported, match=r"turnsync\[pandas\]"):
        to_pandas([])


def test_importing_and_displaying_load_no_extra():
    program = (
        "import sys, turnsync; turnsync.Session('s')._repr_html_();"
        "print({'pandas', 'ipywidgets', 'IPython'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
