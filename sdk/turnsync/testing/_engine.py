"""Decides what a prompt starts, and runs agents."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ._base import Json, Monitor
from ._sessions import Prompt, Session, SessionStore
from ._streams import event
from ._tools import ScriptedRequest
from ._turn import ScriptedTurn, TurnOver

Agent = Callable[[ScriptedTurn], object]


class Engine:
    """All that a restart loses. Callers hold the monitor."""

    def __init__(self, monitor: Monitor, store: SessionStore, agent: Agent | None) -> None:
        self.monitor = monitor
        self.store = store
        self.turns: dict[str, ScriptedTurn] = {}
        self.unclaimed: deque[ScriptedTurn] = deque()
        self.open_requests: dict[str, ScriptedRequest] = {}
        self.prompts: list[Prompt] = []
        self.agent_errors: list[BaseException] = []
        self.agent = agent

    def receive(self, session: Session, body: Json) -> None:
        prompt = session.add_prompt(body)
        self.prompts.append(prompt)
        if body.get("noReply"):
            return
        running, latest, reply = self.turns.get(session.id), session.last("user"), session.last("assistant")
        if running:
            if running._user.id != prompt.message_id:
                running._queued = prompt
        elif latest and reply and reply.info["parentID"] == latest.id and reply.info.get("finish") == "stop":
            # A resent prompt that already has its answer costs no model call.
            session.set_status("busy")
            session.set_status("idle")
        else:
            self.answer(session, prompt)

    def begin(
        self, session: Session, prompt: Prompt, *, reports_status: bool = True, continuing: bool = False
    ) -> ScriptedTurn:
        if reports_status and not continuing:
            session.publish_execution("started")
        turn = self.turns[session.id] = ScriptedTurn(self, session, prompt, reports_status)
        return turn

    def answer(self, session: Session, prompt: Prompt, *, continuing: bool = False) -> None:
        turn = self.begin(session, prompt, continuing=continuing)
        if agent := self.agent:
            self.monitor.spawn("agent", lambda: self._run(agent, turn))
        else:
            self.unclaimed.append(turn)

    def abort(self, session: Session) -> None:
        turn = self.turns.get(session.id)
        if turn and turn.outcome is None:
            turn.abort()
            if turn._reports_status:
                return
        session.set_status("idle")

    def dispose(self, directory: str) -> None:
        for turn in list(self.turns.values()):
            if turn._session.directory == directory and turn.outcome is None:
                turn.abort()
        for request in list(self.open_requests.values()):
            if request._session.directory == directory:
                del self.open_requests[request.id]
        hub = self.store.hub
        hub.publish(event("server.instance.disposed", {"directory": directory}), directory)
        for stream in [each for each in hub.streams if each.directory == directory]:
            hub.end(stream, cleanly=True)

    def kill(self) -> None:
        for turn in list(self.turns.values()):
            turn._end("killed")
        self.unclaimed.clear()
        self.open_requests.clear()
        self.store.statuses.clear()
        self.store.hub.start_epoch()
        for session in self.store.sessions.values():
            session.status_seq = 0

    def _run(self, agent: Agent, turn: ScriptedTurn) -> None:
        turn._script = threading.current_thread()
        try:
            with suppress(TurnOver):
                agent(turn)
                for request in [tool._request for tool in list(turn._tools) if tool._request]:
                    request.wait()
            with suppress(TurnOver):
                turn.finish()
        except BaseException as error:  # pytest.fail raises no Exception
            self.agent_errors.append(error)
            with suppress(TurnOver):
                turn.fail(f"The scripted agent raised {error!r}")
