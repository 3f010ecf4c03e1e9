"""What tests look for in transcripts and in lists of events."""

from turnsync import ToolPart, TurnEnded, TurnStarted


def parts_of(messages, kind):
    return [part for message in messages for part in message.parts if isinstance(part, kind)]


def tools_of(messages):
    return parts_of(messages, ToolPart)


def prompts_of(messages):
    return [message.text for message in messages if message.role == "user" and not message.synthetic]


def edges_of(events):
    """`"started"` for each start of a turn, and the outcome for each end."""
    edges = (event for event in events if isinstance(event, TurnStarted | TurnEnded))
    return [getattr(event, "outcome", "started") for event in edges]


def ending(turn, timeout=30):
    """The turn's outcome and text, once it has them."""
    result = turn.wait(timeout)
    return result.outcome, result.text
