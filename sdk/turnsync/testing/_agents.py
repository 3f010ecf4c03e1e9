"""Ready-made agents."""

import re
from functools import partial

from ._turn import ScriptedTurn

_OVERVIEW = (
    "I looked through the project. It is a small web service with a clean split between its routes and "
    "its storage, and the main paths have tests.\n\n"
    "I am a scripted agent. To see more, use one of these words in a prompt: "
    "**tool**, **permission**, **question**, **subagent**, **fail** or **slow**."
)
_MODULES = ("routes", "storage", "accounts", "billing", "search", "email", "settings", "migrations")


def echo_agent(turn: ScriptedTurn) -> None:
    """Answer `You said: <prompt>` at once, a word to a delta."""
    turn.say(f"You said: {turn.prompt}", pace=0)


def demo_agent(turn: ScriptedTurn, *, pace: float = 0.04) -> None:
    """Act like a coding agent, at `pace` seconds a word. Words in the prompt choose what happens.

    - `tool`, `test`: runs a command that prints as it goes.
    - `permission`, `approve`, `approval`, `delete`, `clean`: asks to run `rm -rf build`.
    - `question`, `choose`: asks which database to use.
    - `subagent`, `delegate`, `research`: starts a subagent.
    - `slow`, `long`: gives an answer of about half a minute.
    - `fail`, `error`: retries, then fails. A continuation, or the same prompt again, succeeds.

    They combine, in that order. Any other prompt gets a short answer that lists them.
    """
    if turn.synthetic:
        turn.say("Picking up where I left off: the change is in place and the tests pass.", pace=pace)
        return
    words = {word.removesuffix("s") for word in re.findall(r"[a-z]+", turn.prompt.lower())}
    turn.think("Let me see what this needs.", pace=pace)
    for scene in [scene for keywords, scene in _SCENES if words & set(keywords.split())] or [_overview]:
        scene(turn, pace)


def _overview(turn: ScriptedTurn, pace: float) -> None:
    turn.say(_OVERVIEW, pace=pace)


def _run_tests(turn: ScriptedTurn, pace: float) -> None:
    turn.todos({"Run the tests": "in_progress"})
    tool = turn.tool("bash", command="pytest -q", description="Run the tests")
    for module in _MODULES[:3]:
        turn.pause(10 * pace)
        tool.output(f"tests/test_{module}.py ....\n")
    tool.output("12 passed\n")
    tool.finish()
    turn.todos({"Run the tests": "completed"})
    turn.say("All 12 tests pass.", pace=pace)


def _ask_permission(turn: ScriptedTurn, pace: float) -> None:
    request = turn.ask_permission("rm -rf build")
    if request.wait():
        turn.pause(10 * pace)
        request.tool.finish("removed 'build'\n")
        turn.say("I removed the build directory.", pace=pace)
    else:
        turn.say("Understood. I left the build directory alone.", pace=pace)


def _ask_question(turn: ScriptedTurn, pace: float) -> None:
    request = turn.ask_question("Which database should I use?", ["SQLite", "PostgreSQL"], header="Database")
    request.wait()
    choice = " and ".join(label for labels in request.answers for label in labels)
    turn.say(f"I will use {choice or 'SQLite'}.", pace=pace)


def _delegate(turn: ScriptedTurn, pace: float) -> None:
    child = turn.subagent("Find where settings are read", title="Search the code")
    search = child.tool("grep", pattern="load_settings")
    child.pause(30 * pace)
    search.finish("app/settings.py:14\napp/main.py:8\n")
    child.say("Settings are read once, in app/settings.py.", pace=pace)
    child.finish()
    turn.say("My subagent found that settings are read once, in `app/settings.py`.", pace=pace)


def _answer_slowly(turn: ScriptedTurn, pace: float) -> None:
    say = partial(turn.say, pace=4 * pace)
    say("Here is a review of each module.\n")
    for number, module in enumerate(_MODULES, 1):
        say(f"\n{number}. **{module}** does one job and has tests for its main paths. ")
        say("Its error messages could say more about what to do next.")


def _fail_once(turn: ScriptedTurn, pace: float) -> None:
    with turn._acting():
        parts = [part for message in turn._session.messages.values() for part in message.parts.values()]
    if sum(part.get("text") == turn.prompt for part in parts) > 1:
        turn.say("This time it worked.", pace=pace)
        return
    turn.retrying("The provider is overloaded", delay=25 * pace)
    turn.pause(25 * pace)
    turn.fail("The provider is overloaded")


_SCENES = (
    ("tool test", _run_tests),
    ("permission approve approval delete clean", _ask_permission),
    ("question choose", _ask_question),
    ("subagent delegate research", _delegate),
    ("slow slowly long", _answer_slowly),
    ("fail error", _fail_once),
)
