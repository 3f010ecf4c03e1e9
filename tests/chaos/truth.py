"""What an opencode server has stored of each turn, read past the proxy and without turnsync."""

from contextlib import suppress
from dataclasses import dataclass

import httpx

from tests.rig.opencode import Starting
from tests.rig.process import wait_for


@dataclass
class Stored:
    prompt: str
    created: float
    text: str = ""
    outcome: str | None = None
    """None while the server has no end on record."""


def _text(parts):
    return "".join(part["text"] for part in parts if part["type"] == "text")


def _outcome(step, error_name):
    if error_name:
        return "aborted" if "aborted" in error_name.lower() else "failed"
    return "completed" if step.get("finish") == "stop" and "completed" in step["time"] else None


def _opencode1(messages):
    turns = []
    for message in messages:
        info, text = message["info"], _text(message["parts"])
        if info["role"] == "user":
            turns.append(Stored(text, info["time"]["created"] / 1000))
        else:
            turns[-1].text += text
            turns[-1].outcome = _outcome(info, info.get("error", {}).get("name"))
    return turns


def _opencode2(messages):
    turns = []
    for message in messages:
        if message["type"] == "user":
            turns.append(Stored(message["text"], message["time"]["created"] / 1000))
        elif message["type"] == "assistant":
            turns[-1].text += _text(message["content"])
            turns[-1].outcome = _outcome(message, message.get("error", {}).get("type"))
    return turns


READERS = {"opencode1": _opencode1, "opencode2": _opencode2}


def once_up(server, ask):
    """The answer, as soon as the server is there. One that is still starting may never answer."""

    def attempt():
        with suppress(httpx.TransportError, Starting):
            return server.is_up.wait(1) and [ask()]

    return wait_for(attempt, 180, "the server to come back")[0]


def stored_turns(server, session_id):
    return READERS[server.backend](once_up(server, lambda: server.messages(session_id)))
