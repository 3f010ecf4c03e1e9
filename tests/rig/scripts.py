"""Prompts that tell the scripted model what to do. Each builder returns a new, unique prompt string.

    prompt = scripts.words(50)
    assert client.ask(prompt).text == scripts.answer(prompt)

| Builder                        | The model...                                                          |
|--------------------------------|-----------------------------------------------------------------------|
| any other string               | answers in one line                                                   |
| `text(say=None)`               | answers in one line, or with exactly `say`                            |
| `words(count, pause=0)`        | streams `count` words, one per chunk, `pause` seconds apart           |
| `gated(gate, before, after)`   | streams `head(prompt)`, waits at `model.gate(gate)`, streams the rest |
| `reasoning()`                  | streams `thought(prompt)` as reasoning, then answers                  |
| `empty()`                      | finishes with no content                                              |
| `error(status=400)`            | always fails with `ERROR_MESSAGE`                                     |
| `flaky(status, times, ...)`    | fails with a status that the server retries, then runs `then`         |
| `fail_then(then)`              | fails the turn; the next message without a script runs `then`         |
| `stall(once=False, gate=None)` | sends nothing, on every call or the first, until `gate` is released   |
| `overflow(then=None)`          | reports a context overflow once; after compaction runs `then`         |
| `shell(*commands)`             | runs commands, then answers; only `ASK_PATTERN` needs approval        |
| `prefaced(text, gate, cmd)`    | streams `text`, waits at the gate, runs the command, then answers     |
| `approval(*paths)`             | asks to create each file, all at once, then answers                   |
| `question()`                   | asks `QUESTION` with `OPTIONS`, then answers                          |
| `subagent(child)`              | gives the prompt `child` to a subagent, then answers                  |
| `todos(*items)`                | writes a todo list (opencode 1.x only), then answers                  |
| `write(path, content)`         | writes a file, then answers                                           |

opencode 2.x waits about 2 s before a retry, however short `retry_after` is.
`answer(prompt)` is the final text of any of them. `then` and `child` are prompts too, so scripts nest.
A later user message with no script of its own continues a `fail_then` or `overflow` that has not
answered yet; anywhere else it gets its own one-line answer.
That answer depends on the exact message, so use `text()` with attachments or with OpenClaw, which add to it.
"""

import hashlib
import json
import secrets
import shlex
from pathlib import Path
from typing import Any

Script = dict[str, Any]

ASK_PATTERN = "touch *"  # the shell commands for which servers are configured to ask
ERROR_MESSAGE = "The scripted model failed on purpose"
QUESTION = "Which colour?"
OPTIONS = ("Red", "Blue")
TITLE = "Scripted title"
SUMMARY = "## Objective\n- Scripted summary"  # opencode 2.x refuses one without its headings

_MARKER = "SCRIPT="


def _prompt(kind: str, **arguments: Any) -> str:
    return render({"kind": kind, "id": secrets.token_hex(4), **arguments})


def render(script: Script) -> str:
    return _MARKER + json.dumps(script)


def parse(message: str) -> Script:
    """The last script in a user message, which a server may have wrapped in text of its own."""
    found, end = None, 0
    while (start := message.find(_MARKER, end)) >= 0:
        end = start + len(_MARKER)
        try:
            found, end = json.JSONDecoder().raw_decode(message, end)
        except ValueError:
            continue  # cut short, as in a title or preview
    return found or {"kind": "plain", "id": hashlib.sha256(message.strip().encode()).hexdigest()[:8]}


def text(say: str | None = None) -> str:
    return _prompt("text") if say is None else _prompt("text", say=say)


def words(count: int, pause: float = 0) -> str:
    return _prompt("text", count=count, pause=pause)


def gated(gate: str, before: int = 3, after: int = 3) -> str:
    return _prompt("text", count=before + after, gate=gate, before=before)


def reasoning() -> str:
    return _prompt("text", think=True)


def empty() -> str:
    return _prompt("text", say="")


def error(status: int = 400) -> str:
    return _prompt("error", status=status, say="")


def flaky(status: int = 429, times: int = 1, retry_after: float = 0.2, then: str | None = None) -> str:
    return _prompt("flaky", status=status, times=times, retry_after=retry_after, then=parse(then or text()))


def fail_then(then: str) -> str:
    return _prompt("fail_then", then=parse(then))


def stall(once: bool = False, gate: str | None = None, then: str | None = None) -> str:
    return _prompt("stall", once=once, gate=gate, then=parse(then or text()))


def overflow(then: str | None = None) -> str:
    return _prompt("overflow", then=parse(then or text()))


def shell(*commands: str) -> str:
    return _prompt("shell", commands=commands)


def prefaced(preface: str, gate: str, command: str) -> str:
    return _prompt("shell", commands=[command], preface=preface, preface_gate=gate)


def approval(path: str | Path, *more: str | Path) -> str:
    """A relative path is in the session's directory. Two paths make two requests at once."""
    return shell(*(f"touch {shlex.quote(str(each))}" for each in (path, *more)))


def question() -> str:
    return _prompt("question")


def subagent(child: str) -> str:
    return _prompt("subagent", child=parse(child))


def todos(*items: str) -> str:
    return _prompt("todos", items=items or ("First", "Second"))


def write(path: str | Path, content: str = "written\n") -> str:
    return _prompt("write", path=str(path), content=content)


def pieces(script: Script) -> list[str]:
    """The chunks in which a script's final text is streamed."""
    if "then" in script:
        return pieces(script["then"])
    if "say" in script:
        return [script["say"]] if script["say"] else []
    if "count" in script:
        return [f"{' ' if n else ''}{script['id']}-{n}" for n in range(script["count"])]
    return ["Answer", " to", f" {script['id']}."]


def answer(prompt: str) -> str:
    return "".join(pieces(parse(prompt)))


def head(prompt: str) -> str:
    """What a `gated` prompt streams before its gate."""
    script = parse(prompt)
    return "".join(pieces(script)[: script["before"]])


def thought(prompt: str) -> str:
    return f"Thinking about {parse(prompt)['id']}."
