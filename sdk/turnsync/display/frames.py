"""Sessions, turns and messages as pandas data frames. pandas is imported only when one is made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from attrs import fields

from turnsync.extras import needs_extra
from turnsync.models import Message, Role, Session, Tokens, ToolPart, Transcript, TurnResult

if TYPE_CHECKING:
    import pandas

_Row = Session | TurnResult | Message
_Columns = dict[str, tuple[str, Callable[[Any], object]]]
_TEXT, _TIME, _COUNT, _REAL, _FLAG = "string", "datetime64[us, UTC]", "int64", "float64", "bool"


def _attributes(**dtypes: str) -> _Columns:
    def read(name: str) -> Callable[[Any], object]:
        return lambda row: getattr(row, name)

    return {name: (dtype, read(name)) for name, dtype in dtypes.items()}


def _usage(spenders: Callable[[Any], Iterable[Session | Message]]) -> _Columns:
    def total(kind: str) -> tuple[str, Callable[[Any], object]]:
        return _COUNT, lambda row: sum(getattr(each.tokens, kind) for each in spenders(row))

    by_kind = {f"{kind.name}_tokens": total(kind.name) for kind in fields(Tokens)}
    return _attributes(cost=_REAL) | {"tokens": total("total")} | by_kind


def _tool_calls(messages: Iterable[Message]) -> int:
    return sum(isinstance(part, ToolPart) for each in messages for part in each.parts)


def _prompt(turn: TurnResult) -> str | None:
    return next((each.text for each in turn.messages if each.role is Role.USER), None)


def _model(turn: TurnResult) -> str | None:
    return next((each.model for each in reversed(turn.messages) if each.model), None)


def _seconds(turn: TurnResult) -> float | None:
    return (turn.ended_at - turn.started_at).total_seconds() if turn.started_at and turn.ended_at else None


_COLUMNS: dict[type, _Columns] = {
    Session: {
        **_attributes(id=_TEXT, title=_TEXT, state=_TEXT, working=_FLAG, directory=_TEXT, parent_id=_TEXT),
        "requests": (_COUNT, lambda session: len(session.requests)),
        **_attributes(created_at=_TIME, started_at=_TIME, last_activity_at=_TIME),
        **_usage(lambda session: [session]),
    },
    TurnResult: {
        **_attributes(session_id=_TEXT, outcome=_TEXT),
        "prompt": (_TEXT, _prompt),
        **_attributes(text=_TEXT, error=_TEXT, started_at=_TIME, ended_at=_TIME),
        "seconds": (_REAL, _seconds),
        "model": (_TEXT, _model),
        "tool_calls": (_COUNT, lambda turn: _tool_calls(turn.messages)),
        **_usage(lambda turn: turn.messages),
    },
    Message: {
        **_attributes(id=_TEXT, role=_TEXT, text=_TEXT, error=_TEXT, model=_TEXT, agent=_TEXT),
        **_attributes(done=_FLAG, paused=_FLAG, interrupted=_FLAG, synthetic=_FLAG, summary=_FLAG),
        **_attributes(created_at=_TIME, completed_at=_TIME),
        "tool_calls": (_COUNT, lambda message: _tool_calls([message])),
        **_usage(lambda message: [message]),
    },
}


def to_pandas(values: Mapping[str, Session] | Iterable[_Row] | _Row) -> pandas.DataFrame:
    """One row for each session, turn result or message. Needs the extra `pandas`.

    Pass `client.sessions`, `client.turns(id)`, `client.messages(id)`, or your own list of one kind.
    Columns and their types are the same with no rows; an empty list counts as one of turns.
    """
    with needs_extra("pandas", "turnsync.to_pandas"):
        import pandas

    found = values.values() if isinstance(values, Mapping) else values
    rows = list(found) if isinstance(found, Iterable) else [found]
    usual = (
        Session if isinstance(values, Mapping) else Message if isinstance(values, Transcript) else TurnResult
    )
    kinds = {type(row) for row in rows} or {usual}
    if len(kinds) > 1 or not kinds <= _COLUMNS.keys():
        raise TypeError(
            f"to_pandas takes sessions, turn results or messages, all of one kind, not "
            f"{' and '.join(sorted(kind.__name__ for kind in kinds))}. "
            "Pass client.sessions, client.turns(id), client.messages(id) or results of turn.wait()."
        )
    return pandas.DataFrame(
        {
            name: pandas.Series([_plain(read(row)) for row in rows], dtype=dtype)
            for name, (dtype, read) in _COLUMNS[kinds.pop()].items()
        }
    )


def _plain(value: object) -> Any:
    """Enums become strings, and half an emoji is replaced, since Arrow refuses to store one."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
