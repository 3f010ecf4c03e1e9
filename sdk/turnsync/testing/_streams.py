"""Event streams: envelopes, cursors, heartbeats, and frames that are lost or late."""

import socket
import threading
import time
from collections import deque
from contextlib import suppress
from fnmatch import fnmatchcase
from queue import Empty, SimpleQueue

import attrs

from ._base import PROJECT_ID, Json, Monitor, encode, new_id, now_ms
from ._http import cut


def _frame(data: Json, cursor: str | None = None) -> bytes:
    return (f"id: {cursor}\n".encode() if cursor else b"") + b"data: " + encode(data) + b"\n\n"


def event(kind: str, properties: Json) -> Json:
    return {"id": new_id("evt"), "type": kind, "properties": properties}


@attrs.define(eq=False)
class Stream:
    """One subscriber. `directory` is `None` on the global stream."""

    connection: socket.socket
    directory: str | None
    silences: int = 0
    holds: int = 0
    backlog: list[bytes] = attrs.Factory(list)
    outbox: SimpleQueue[bytes | None] = attrs.Factory(SimpleQueue)
    written: threading.Event = attrs.Factory(threading.Event)

    def send(self, data: bytes) -> None:
        """Queue `data` as one HTTP chunk. An empty chunk ends the response cleanly."""
        if self.holds and not self.silences:
            self.backlog.append(data)
        elif not self.silences:
            self.outbox.put(data)

    def release(self) -> None:
        self.holds -= 1
        backlog, self.backlog = self.backlog, []
        for data in backlog:
            self.send(data)


class Hub:
    """Fans events out to the open streams. Callers hold the monitor, except for `subscribe`."""

    def __init__(self, monitor: Monitor, heartbeat: float | None, cursors: bool, replay_limit: int) -> None:
        self.streams: list[Stream] = []
        self.swallowed: list[str] = []
        self.buffering = 0
        self._monitor = monitor
        self._heartbeat = heartbeat
        self._cursors = cursors
        self._replay: deque[list[bytes]] = deque(maxlen=replay_limit)
        self.start_epoch()

    def start_epoch(self) -> None:
        self._epoch = new_id("")[1:]
        self._count = 0
        self._replay.clear()

    def publish(self, payload: Json, directory: str, twin: Json | None = None) -> None:
        """Send an event, and on the global stream the `sync` twin that follows a stored change."""
        self._count += 1
        wrapped = [
            _frame({"directory": directory, "project": PROJECT_ID, "payload": each}, self._cursor)
            for each in ([payload, twin] if twin else [payload])
        ]
        if self._cursors:
            self._replay.append(wrapped)
        self._monitor.notify_all()
        if self._swallows(str(payload.get("type"))):
            return
        for stream in self.streams:
            if stream.directory is None:
                for frame in wrapped:
                    stream.send(frame)
            elif stream.directory == directory:
                stream.send(_frame(payload))

    def end(self, stream: Stream, *, cleanly: bool = False) -> None:
        """Close a stream once what was already sent has been written."""
        if stream in self.streams:
            self.streams.remove(stream)
            if cleanly:
                stream.outbox.put(b"")
            stream.outbox.put(None)
            self._monitor.notify_all()

    def subscribe(self, connection: socket.socket, directory: str | None, resume: str | None) -> None:
        """Serve a stream until either side hangs up."""
        stream = Stream(connection, directory)
        with self._monitor:
            if self._monitor.closed:
                return
            stream.holds = self.buffering
            self.streams.append(stream)
            if resume and self._cursors and directory is None:
                self._resume(stream, resume)
            else:
                self._control(stream, "server.connected", {})
            self._monitor.spawn("stream", lambda: self._write(stream))
            self._monitor.notify_all()
        with suppress(OSError):
            while connection.recv(4096):
                pass
        with self._monitor:
            self.end(stream)
        cut(connection)
        stream.written.wait()

    @property
    def _cursor(self) -> str | None:
        return f"{self._epoch}:{self._count}" if self._cursors else None

    def _swallows(self, kind: str) -> bool:
        return any(fnmatchcase(kind, pattern) for pattern in self.swallowed)

    def _control(self, stream: Stream, kind: str, properties: Json, cursor: str | None = None) -> None:
        payload, cursor = event(kind, properties), cursor or self._cursor
        stream.send(_frame(payload) if stream.directory else _frame({"payload": payload}, cursor))

    def _resume(self, stream: Stream, cursor: str) -> None:
        epoch, _, seen = cursor.partition(":")
        missed = self._count - int(seen) if epoch == self._epoch and seen.isdecimal() else -1
        if not 0 <= missed <= len(self._replay):
            self._control(stream, "server.cursor.unservable", {"epoch": self._epoch, "seq": self._count})
            self._control(stream, "server.connected", {})
            return
        self._control(stream, "server.connected", {}, cursor)
        for frames in list(self._replay)[len(self._replay) - missed :]:
            for frame in frames:
                stream.send(frame)

    def _write(self, stream: Stream) -> None:
        interval = self._heartbeat or threading.TIMEOUT_MAX / 2
        next_beat = time.monotonic() + interval
        with suppress(OSError):
            while True:
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + interval
                    with self._monitor:
                        beat = {"time": now_ms(), "seq": self._count} if self._cursors else {}
                        self._control(stream, "server.heartbeat", beat)
                with suppress(Empty):
                    data = stream.outbox.get(timeout=max(0, next_beat - time.monotonic()))
                    if data is None:
                        break
                    stream.connection.sendall(b"%x\r\n%b\r\n" % (len(data), data))
        cut(stream.connection)
        stream.written.set()
