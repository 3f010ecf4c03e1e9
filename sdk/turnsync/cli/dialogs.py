"""Putting a request to a person. A dialog yields prompts, is sent the lines typed, and returns the reply."""

import unicodedata
from collections.abc import Callable, Generator, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

from rich.cells import chop_cells

from turnsync import Client, Question, Request
from turnsync.cli.output import Screen
from turnsync.cli.records import to_json
from turnsync.display.text import inert, one_line

Dialog = Generator[str, str, Callable[[], bool]]
_GUTTER = "  | "


def _quote(screen: Screen, text: str, style: str = "") -> int:
    """Show all of a text, set off so that it cannot pass for ours. Returns the number of lines."""
    visible = "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in ("Cf", "Zl", "Zp") else each
        for each in inert(text)
    )
    visible = visible.encode(screen.encoding, "backslashreplace").decode(screen.encoding).expandtabs(4)
    width = max(2, screen.width - len(_GUTTER))
    lines = [piece for line in visible.split("\n") for piece in chop_cells(line, width) or [""]]
    screen.print("\n".join(_GUTTER + line for line in lines), style=style)
    return len(lines)


def permission(client: Client, request: Request, call: Mapping[str, Any], screen: Screen) -> Dialog:
    """`call` is the tool's input. Targets may be only the part of a command that needs approval."""
    screen.print(f"The agent asks to use {one_line(request.action) or 'a tool'}:", style="bold yellow")
    # What matters most comes last, where it cannot scroll away from the question.
    lines, shown = 0, {"", *request.targets}
    aside = [(name, value) for name, value in request.details.items() if call.get(name) != value]
    for name, value in [*aside, *call.items()]:
        text = value if isinstance(value, str) else to_json(value)
        if text not in shown and value not in (None, [], {}):
            lines += _quote(screen, f"{name}:" + ("\n" if "\n" in text else " ") + text)
    lines += sum(_quote(screen, target, "bold") for target in request.targets)
    always = f", [a]lways {one_line(', '.join(dict.fromkeys(request.always)))}" if request.always else ""
    if lines + 3 > screen.height:
        screen.print(f"The request is {lines} lines long. Scroll up to read it all.", style="bold yellow")
    while True:
        word = (yield f"Allow? [y]es, [N]o{always}: ").lower()
        if word in ("y", "yes") or (always and word in ("a", "always")):
            return partial(client.approve, request, always=word.startswith("a"))
        if word in ("", "n", "no"):
            return partial(client.reject, request)


def questions(client: Client, request: Request, screen: Screen) -> Dialog:
    answers = []
    for question in request.questions:
        screen.print("The agent asks:", style="bold yellow")
        _quote(screen, question.text, "bold")
        for number, (label, about) in enumerate(zip_longest(question.options, question.descriptions), 1):
            screen.print(f"  {number}. {one_line(label)}" + (f": {one_line(about)}" if about else ""))
        numbers = "Numbers" if question.multiple else "A number"
        how = f"{numbers} or your own answer" if question.options else "Your answer"
        chosen = None
        while chosen is None:
            if not (line := (yield f"{how} (Enter dismisses): ")):
                return partial(client.reject, request)
            chosen = _choices(question, line)
        answers.append(chosen)
    return partial(client.answer, request, answers)


def _choices(question: Question, line: str) -> list[str] | None:
    """None if the line is a choice by number that cannot be made."""
    words = line.replace(",", " ").split()
    if not (question.options and words and all(word.isdecimal() for word in words)):
        return [line]
    labels = {str(number): label for number, label in enumerate(question.options, 1)}
    if all(word in labels for word in words) and (question.multiple or len(words) == 1):
        return [labels[word] for word in dict.fromkeys(words)]
    return [line] if line in question.options else None
