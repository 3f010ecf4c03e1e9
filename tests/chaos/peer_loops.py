"""The plain loop of a bot on each peer package. It runs in that package's environment.

For each turn it subscribes, prompts, joins text, approves when asked and stops at the end event.
Only the events come through the faults: prompts and approvals go straight to the server.
"""

import json
import os
import sys
import threading
import time
from contextlib import closing, suppress

import httpx

AUTH = ("opencode", os.environ.get("OPENCODE_PASSWORD", ""))
_printing = threading.Lock()


def _opencode_ai(url):
    from opencode_ai import Opencode

    with Opencode(base_url=url, http_client=httpx.Client(auth=AUTH)) as client, client.event.list() as stream:
        for event in stream:
            yield event.to_dict(warnings=False)


def _opencode_py(url):
    from opencode import OpencodeClient, parse_stream_event

    with httpx.Client(auth=AUTH, timeout=300) as http:
        for line in OpencodeClient(base_url=url, httpx_client=http).event_subscribe().iter_lines():
            if line.startswith("data: "):
                event = parse_stream_event(line[6:])
                yield {"type": event.type, "properties": event.properties}


def _opencode_client_python(url):
    from opencode_client import OpenCodeClient

    with OpenCodeClient(url, password=AUTH[1]) as client, client.server.stream_events() as stream:
        for event in stream.iter_events():
            yield {"type": event.type, "properties": event.properties}


def _opencode_python_sdk(url):
    from opencode import EventHub, Opencode

    with Opencode(url, password=AUTH[1]) as client, EventHub(client, reconnect=True).subscribe() as stream:
        for event in stream:
            yield event.model_dump(by_alias=True, warnings=False)


class _Bot:
    def __init__(self, http, session_id):
        self.http, self.session_id = http, session_id
        self.text, self.outcome = "", "completed"

    def tell(self, news, value=None):
        with _printing:
            print(json.dumps([self.session_id, news, value]), flush=True)

    def post(self, path, body):
        while True:
            with suppress(httpx.ConnectError):  # The server is restarting, and has seen nothing.
                if (response := self.http.post(path, json=body)).status_code != 503:
                    return response.raise_for_status()
            time.sleep(0.2)

    def converse(self, subscribe, prompt):
        try:
            with closing(events := _greeted(subscribe)):
                self.prompt(prompt)
                self.tell("prompted")
                for event in events:
                    data = event.get("properties") or event.get("data") or {}
                    if data.get("sessionID") == self.session_id and self.is_last(event["type"], data):
                        return self.tell("ended", {"outcome": self.outcome, "text": self.text, "error": None})
            return self.tell("gave up", "The stream ended before the turn.")
        except Exception as error:
            return self.tell("gave up", repr(error))


class _Bot1(_Bot):
    def prompt(self, text):
        self.post(f"/session/{self.session_id}/prompt_async", {"parts": [{"type": "text", "text": text}]})

    def is_last(self, kind, data):
        if kind == "message.part.delta":
            self.text += data["delta"]
        elif kind == "message.part.updated" and data["part"]["type"] == "text":
            if "end" in (data["part"].get("time") or {}):
                self.text = data["part"]["text"]
        elif kind == "permission.asked":
            self.tell("asked", data["id"])
            self.post(f"/permission/{data['id']}/reply", {"reply": "once"})
        elif kind == "session.error":
            self.outcome = "aborted" if data["error"]["name"] == "MessageAbortedError" else "failed"
        return kind == "session.idle"


class _Bot2(_Bot):
    def prompt(self, text):
        self.post(f"/api/session/{self.session_id}/prompt", {"text": text})

    def is_last(self, kind, data):
        if kind == "session.text.delta":
            self.text += data["delta"]
        elif kind == "session.text.ended":
            self.text = data["text"]
        elif kind == "permission.asked":
            self.tell("asked", data["id"])
            self.post(f"/api/session/{self.session_id}/permission/{data['id']}/reply", {"decision": "once"})
        self.outcome = _ENDS.get(kind.removeprefix("session.execution."))
        return self.outcome


_ENDS = {"succeeded": "completed", "failed": "failed", "interrupted": "aborted"}
_LOOPS = {
    "opencode-ai": (_opencode_ai, _Bot1),
    "opencode-py": (_opencode_py, _Bot1),
    "opencode-client-python": (_opencode_client_python, _Bot1),
    "opencode-python-sdk": (_opencode_python_sdk, _Bot2),
}


def _greeted(subscribe):
    """A turn begins only on a stream that works, so faults between turns cost a peer nothing."""
    for _ in range(300):
        with suppress(Exception):
            next(events := subscribe())
            return events
        time.sleep(0.2)
    next(events := subscribe())
    return events


def main(name, faulty_url, direct_url):
    subscribe, bot = _LOOPS[name]
    limits = httpx.Limits(max_keepalive_connections=0)  # None goes stale across a restart.
    http = httpx.Client(base_url=direct_url, auth=AUTH, timeout=60, limits=limits)
    for line in sys.stdin:
        session_id, prompt = json.loads(line)
        arguments = (lambda: subscribe(faulty_url), prompt)
        threading.Thread(target=bot(http, session_id).converse, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
