"""The reader that one writes first, for the demo to compare with."""

import json
import threading
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

import httpx
from httpx_sse import connect_sse

_RECONNECT_PAUSE = 0.1


class NaiveReader:
    """Believes each frame of opencode's event stream, and reconnects when the stream breaks."""

    def __init__(self, url: str) -> None:
        self.states: defaultdict[str, str] = defaultdict(lambda: "idle")
        self.texts: defaultdict[str, str] = defaultdict(str)
        self.seen: set[str] = set()
        """The types of the frames read so far."""
        self.changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._read, args=(url,), name="turnsync-naive", daemon=True).start()

    def close(self) -> None:
        """It stops when its stream next ends."""
        self._closed = True

    def _read(self, url: str) -> None:
        with httpx.Client(timeout=None, trust_env=False) as http:
            while not self._closed:
                with suppress(httpx.HTTPError), connect_sse(http, "GET", f"{url}/global/event") as stream:
                    for frame in stream.iter_sse():
                        with self.changed:
                            self._believe(json.loads(frame.data)["payload"])
                            self.changed.notify_all()
                time.sleep(_RECONNECT_PAUSE)

    def _believe(self, event: dict[str, Any]) -> None:
        kind, body = event["type"], event.get("properties", {})
        self.seen.add(kind)
        if kind == "session.status":
            self.states[body["sessionID"]] = "idle" if body["status"]["type"] == "idle" else "working"
        elif kind in ("permission.asked", "permission.replied"):
            self.states[body["sessionID"]] = "waiting" if kind == "permission.asked" else "working"
        elif kind == "message.part.delta":
            self.texts[body["sessionID"]] += body["delta"]
