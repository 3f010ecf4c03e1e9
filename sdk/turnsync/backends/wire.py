"""Reading JSON that may be malformed. What is required raises; what is optional falls back."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeVar

from turnsync.store.text import well_formed

Json = Mapping[str, Any]
MAX_EVENT_BYTES = 32 * 2**20
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
"""What decoding a value of the wrong shape can raise."""

_Row = TypeVar("_Row")
_LATEST_MS = 9e12  # In 2255. Later times would overflow in pandas.
_DEEPEST = 64
_CUT = "[nested too deeply]"
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode
log = logging.getLogger("turnsync")


def parse(data: str | bytes | bytearray) -> Any:
    """JSON in which NaN is null, so that it can be compared and written again."""
    return _decode(data if isinstance(data, str) else data.decode("utf-8-sig", "replace"))


def name(value: object) -> str:
    """A required id or name."""
    if not isinstance(value, str) or not value:
        raise TypeError(f"expected a name, not {type(value).__name__}")
    return well_formed(value)


def text(value: object) -> str:
    return well_formed(value) if isinstance(value, str) else ""


def texts(value: object) -> tuple[str, ...]:
    """A list of strings, or a single one."""
    return tuple(text(each) for each in (value if isinstance(value, list) else [value]) if text(each))


def number(value: object) -> float | None:
    return value if (type(value) is int or type(value) is float) and abs(value) < 2**63 else None


def count(value: object) -> int:
    return int(number(value) or 0)


def moment(epoch_ms: object) -> datetime | None:
    value = number(epoch_ms)
    return datetime.fromtimestamp(value / 1000, UTC) if value and 0 < value < _LATEST_MS else None


def iso_time(value: object) -> datetime | None:
    with suppress(ValueError, OverflowError):
        at = datetime.fromisoformat(text(value)).astimezone(UTC)
        return at if 0 < at.timestamp() * 1000 < _LATEST_MS else None
    return None


def table(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def details(value: object, depth: int = 1) -> dict[str, Any]:
    """A table of any shape that users get to see, such as a tool's input. Deep nesting is cut."""
    return {text(key): _detail(each, depth) for key, each in table(value).items()}


def _detail(value: object, depth: int) -> object:
    if not isinstance(value, dict | list):
        return well_formed(value) if isinstance(value, str) else value
    if depth == _DEEPEST:
        return _CUT
    if isinstance(value, dict):
        return details(value, depth + 1)
    return [_detail(each, depth + 1) for each in value]


def items(value: object) -> list[Any]:
    """A required list."""
    if not isinstance(value, list):
        raise TypeError(f"expected a list, not {type(value).__name__}")
    return value


def rows(values: Iterable[Any], decode: Callable[[Any], _Row | None]) -> list[_Row]:
    """Decode each row. One that is malformed is logged and left out, so it cannot block the others."""
    decoded = []
    for value in values:
        try:
            if (row := decode(value)) is not None:
                decoded.append(row)
        except MALFORMED as error:
            log.warning("Skipped a malformed row in the server's answer (%s).", complaint(error))
    return decoded


def complaint(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error}")


def printable(value: str, limit: int = 300) -> str:
    """One short line that is safe in a log or an error."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in value[:limit])
