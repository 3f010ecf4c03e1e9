"""What frontends and bots say about requests and about a turn's end."""

from itertools import zip_longest

from turnsync.display.text import inert
from turnsync.models import Outcome, Question, Request, TurnResult

_ENDINGS = {
    Outcome.FAILED: "Failed",
    Outcome.ABORTED: "Stopped",
    Outcome.INTERRUPTED: "Cut off before the end",
    Outcome.LOST: "Lost track of this turn",
}


def describe(asked: Request | Question) -> str:
    """All that a person needs to decide on a request, or on one of its questions, as uncut plain text."""
    if isinstance(asked, Question):
        options = zip_longest(asked.options, asked.descriptions, fillvalue="")
        lines = [asked.text, *(f"• {label}: {meaning}" for label, meaning in options if meaning)]
    elif asked.questions:
        lines = [describe(question) for question in asked.questions]
    else:
        lines = [f"Allow {asked.action or 'this'}?", *asked.targets]
        # The targets of a compound command are only its pieces, and those of an edit only its paths.
        details = (asked.details.get(name) for name in ("command", "diff"))
        lines += [f"\n{each}" for each in details if isinstance(each, str) and each not in lines]
        if asked.always:
            lines.append(f"\n“Always” also allows: {', '.join(asked.always)}")
    return inert("\n".join(lines))


def ending(result: TurnResult) -> str:
    """Empty for a completed turn that speaks for itself."""
    if result.outcome is Outcome.COMPLETED:
        return "" if result.text.strip() else "Finished without a reply."
    words = _ENDINGS[result.outcome]
    explained = result.error and result.outcome is not Outcome.ABORTED
    return inert(f"{words}: {result.error}" if explained else f"{words}.")
