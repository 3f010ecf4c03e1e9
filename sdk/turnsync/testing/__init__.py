"""A scripted agent server on loopback, for testing programs that use turnsync.

It speaks the opencode 1.x wire, needs no model, key or network, and can lose, delay and
refuse whatever a real network can::

    with ScriptedServer() as server, turnsync.connect(server.url) as client:
        session_id = server.create_session(title="Review")
        turn = server.start_turn(session_id, "Review the last commit")
        turn.say("Looks good.")
        with server.swallowing():
            turn.finish()

The server runs on its own threads. Methods that wait block the caller, so an async test
whose client shares its event loop calls them through `asyncio.to_thread`.
"""

from ._agents import demo_agent, echo_agent
from ._faults import Gate
from ._http import HttpRequest
from ._server import ScriptedServer
from ._sessions import Prompt
from ._tools import ScriptedRequest, ScriptedTool
from ._turn import ScriptedTurn, TurnOver

__all__ = [
    "Gate",
    "HttpRequest",
    "Prompt",
    "ScriptedRequest",
    "ScriptedServer",
    "ScriptedTool",
    "ScriptedTurn",
    "TurnOver",
    "demo_agent",
    "echo_agent",
]
