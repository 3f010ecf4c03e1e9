"""A peer package's plain loop, in its own environment, behind as much of a client as a chaos run needs."""

import json
import subprocess
import threading
from concurrent import futures
from types import SimpleNamespace

from tests.benchmarks import environments
from tests.chaos.truth import once_up

_SERVER_OF = {
    "opencode-ai": "opencode1",
    "opencode-py": "opencode1",
    "opencode-client-python": "opencode1",
    "opencode-python-sdk": "opencode2",
}
HANG = 30
"""Seconds. The loops never ask the server, so an end that they missed stays missed."""


def of(server):
    return [name for name, spoken in _SERVER_OF.items() if spoken == server]


class GaveUp(Exception):
    """The loop raised, or its stream ended before the turn did."""


class Peer:
    def __init__(self, name, harness):
        self._server, self._turns, self._lock = harness.server, {}, threading.Lock()
        arguments = [name, harness.url, harness.server.url]
        self._process = subprocess.Popen(
            [environments.peer(name), "-m", "tests.chaos.peer_loops", *arguments],
            env=environments.variables() | {"OPENCODE_PASSWORD": harness.server.password},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._process:
            self._process.kill()
            self._reader.join()

    def create_session(self, title="Chaos"):
        return SimpleNamespace(id=once_up(self._server, lambda: self._server.create_session(title)))

    def send(self, session_id, prompt, on_request):
        turn = self._turns[session_id] = _Turn(self._server, session_id, on_request)
        with self._lock:
            print(json.dumps([session_id, prompt]), file=self._process.stdin, flush=True)
        turn.prompted.result(4 * HANG)
        return turn

    def _read(self):
        for line in self._process.stdout:
            session_id, news, value = json.loads(line)
            self._turns[session_id].hear(news, value)


class _Turn:
    def __init__(self, server, session_id, on_request):
        self._server, self._session_id, self._on_request = server, session_id, on_request
        self.prompted, self._ended = futures.Future(), futures.Future()

    def hear(self, news, value):
        if news == "prompted":
            self.prompted.set_result(None)
        elif news == "asked":
            self._on_request(value)
        elif news == "ended":
            self._ended.set_result(SimpleNamespace(**value))
        else:
            (self._ended if self.prompted.done() else self.prompted).set_exception(GaveUp(value))

    @property
    def text_stream(self):
        """Only the final text is judged."""
        if not self._ended.exception(2 * HANG):
            yield self._ended.result().text

    def abort(self):
        once_up(self._server, lambda: self._server.abort(self._session_id))

    def wait(self, timeout):
        if not futures.wait([self._ended], min(timeout, HANG)).done:
            raise TimeoutError(f"no result in {HANG} s")
        return self._ended.result()
