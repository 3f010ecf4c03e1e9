"""Our place in the server's one sequence of frames, across connections."""

from collections.abc import Sequence

from turnsync.backends.pi_web.frames import Frames
from turnsync.backends.wire import Json
from turnsync.store.facts import Fact, Gap, Greeted


class Cursor:
    """The server has no boot id, so after a restart it may replay unrelated frames for our number.

    So we ask for our last frame again, and take a replay only if it begins with that very frame.
    """

    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        self._last: Json | None = None
        self._resumed = False
        self._greeted = False

    def connecting(self) -> int:
        """The `lastSeq` for a new connection. With 0, nothing is replayed."""
        self._resumed = self._greeted = False
        return self._last["seq"] - 1 if self._last else 0

    def forget(self) -> None:
        self._last = None
        self._frames.forget()

    def decode(self, frame: Json) -> Sequence[Fact]:
        if self._greeted:
            return self._in_order(frame)
        if frame.get("replay"):
            if self._resumed:
                return self._in_order(frame)
            self._resumed = self._last is not None and frame == {**self._last, "replay": True}
            if not self._resumed:
                self.forget()
            return ()
        # The replay is over. Live frames can come before the server's own greeting.
        if not self._resumed:
            self.forget()
        news = self._in_order(frame)
        self._greeted = True
        return (Greeted(self._resumed), *news)

    def _in_order(self, frame: Json) -> Sequence[Fact]:
        # Neither is part of the sequence, and a greeting's state may be newer than its number.
        if frame["type"] in ("hello", "sync_required"):
            return ()
        seq = frame["seq"]
        if type(seq) is not int:
            raise TypeError("a frame's seq is not a number")
        lost = seq - self._last["seq"] - 1 if self._last else 0
        if lost < 0:
            return ()
        self._last = frame
        if not lost:
            return self._frames.decode(frame)
        self._frames.forget()
        return (Gap(f"{lost} lost frame(s)"), *self._frames.decode(frame))
