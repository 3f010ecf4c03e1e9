"""Values as JSON."""

import json
from datetime import datetime
from typing import Any

from attrs import asdict, has


def to_json(value: object, indent: int | None = None) -> str:
    """All ASCII, so it is safe on any terminal and in any encoding."""
    return json.dumps(value, default=_plain, indent=indent)


def _plain(value: Any) -> object:
    if has(type(value)):
        return asdict(value, recurse=False)
    return value.isoformat() if isinstance(value, datetime) else str(value)
