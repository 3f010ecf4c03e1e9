"""The turns that this client has open, by session and in the order they were sent."""

from contextlib import ExitStack

from turnsync.client.driver import Driver
from turnsync.client.turn_state import TurnState


class Roster:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._turns: dict[str, dict[TurnState, ExitStack]] = {}

    def of(self, session_id: str) -> list[TurnState]:
        # Whoever waited for a turn can act on its end before its task has wound up.
        return [turn for turn in self._turns.get(session_id, ()) if not turn.done]

    def is_next(self, turn: TurnState) -> bool:
        """Whether every prompt that was sent before it has had its answer."""
        prompts = (each for each in self._turns[turn.session_id] if each.prompt and not each.done)
        return next(prompts, None) is turn

    def add(self, turn: TurnState) -> None:
        driver, attached = self._driver, ExitStack()
        attached.enter_context(driver.listening(turn.session_id, turn.progressed.fire))
        attached.enter_context(driver.watching(turn.session_id))
        with driver.editing() as store:
            self._turns.setdefault(turn.session_id, {})[turn] = attached
            store.mirror.tree_changed = True  # Its handler may want requests that are already waiting.

    def remove(self, turn: TurnState) -> None:
        peers = self._turns[turn.session_id]
        with peers.pop(turn), self._driver.editing() as store:
            if not peers:
                del self._turns[turn.session_id]
            store.mirror.touched.add(turn.session_id)

    def move(self, turn: TurnState, session_id: str) -> None:
        self.remove(turn)
        turn.session_id, turn.ticket = session_id, None
        self.add(turn)
