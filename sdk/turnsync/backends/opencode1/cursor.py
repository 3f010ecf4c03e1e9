"""amicode's stream cursor: `<epoch>:<n>`, or from a relay `<name>=<epoch>:<n>;...`."""

import re
from enum import Enum, auto

_POSITION = re.compile(r"(?:^|;)(?:([^=;]*)=)?([^;]*):(\d{1,18})(?=;|$)")


class Step(Enum):
    NEXT = auto()
    REPEAT = auto()
    JUMP = auto()


class Cursor:
    def __init__(self) -> None:
        self.value: str | None = None
        self._positions: dict[str, tuple[str, int]] = {}

    def reset(self, value: str | None = None) -> None:
        usable = value if value and value.isascii() and value.isprintable() else None
        self.value, self._positions = usable, _parse(usable or "")

    def advance(self, value: str, *, control: bool) -> Step:
        """Move to a frame's id. A control frame repeats the current id, and an ordinary one adds 1."""
        positions = _parse(value)
        moved = 0
        for source, (epoch, number) in positions.items():
            known_epoch, known = self._positions.get(source, (epoch, number - (not control)))
            moved += max(0, number - known) if epoch == known_epoch else 2
        if positions and not moved:
            return Step.NEXT if control else Step.REPEAT
        self.reset(value)
        return Step.JUMP if moved > (not control) else Step.NEXT


def _parse(value: str) -> dict[str, tuple[str, int]]:
    return {source: (epoch, int(number)) for source, epoch, number in _POSITION.findall(value)}
