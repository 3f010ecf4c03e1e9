"""What `turnsync ask` does with a turn's permissions and questions."""

import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import StrEnum
from typing import Any

from turnsync import Client, ConnectError, Request, RequestKind, ToolPart, TurnsyncError
from turnsync.cli import dialogs
from turnsync.cli.keyboard import Keyboard, Typed
from turnsync.cli.narration import Narration

_TIME_TO_NOTICE = 1.0


class Policy(StrEnum):
    ASK = "ask"
    APPROVE = "approve"
    REJECT = "reject"
    WAIT = "wait"


class Requests:
    """Takes requests one at a time. Nothing here waits for the person."""

    def __init__(self, client: Client, policy: Policy, narration: Narration, keyboard: Keyboard) -> None:
        self._client = client
        self._policy = policy
        self._narration = narration
        self._keyboard = keyboard
        self._pending: deque[Request] = deque()
        self._open: tuple[Request, dialogs.Dialog] | None = None
        self._withdrawn_at = -_TIME_TO_NOTICE

    @property
    def is_prompting(self) -> bool:
        return self._open is not None

    def add(self, request: Request) -> None:
        self._pending.append(request)

    def forget_dead(self) -> None:
        if self._open and not self._is_live(self._open[0]):
            self.withdraw()
            self._narration.warn("That request is gone: it was answered elsewhere, or its turn ended.")

    def take_next(self) -> None:
        while self._pending and not self._open:
            if self._is_live(request := self._pending.popleft()):
                self._take(request)

    def withdraw(self) -> None:
        if self._open:
            self._open, self._withdrawn_at = None, time.monotonic()
            self._keyboard.discard()
            self._narration.screen.print()

    def on_typed(self, typed: Typed) -> None:
        if self._open and typed.prompt != self._keyboard.prompt:
            self._keyboard.listen()
        elif self._open:
            if typed.text is None:
                self._narration.screen.print()
            self._continue(*self._open, typed.text or "")

    def _is_live(self, request: Request) -> bool:
        session = self._client.sessions.get(request.session_id)
        return session is not None and any(each.id == request.id for each in session.requests)

    def _take(self, request: Request) -> None:
        client, narration = self._client, self._narration
        is_permission = request.kind is RequestKind.PERMISSION
        if self._policy is Policy.WAIT:
            narration.warn(f"Waiting for another client to answer: {request.title}")
        elif self._policy is Policy.APPROVE and is_permission:
            if client.approve(request):
                narration.progress(f"Approved: {request.title}")
        elif self._policy is not Policy.REJECT and sys.stdin.isatty() and sys.stderr.isatty():
            self._open_dialog(request)
        elif client.reject(request):
            why = "" if self._policy is Policy.REJECT else ", with no terminal to ask on (see --on-request)"
            narration.warn(f"Rejected{why}: {request.title}")

    def _open_dialog(self, request: Request) -> None:
        # An answer meant for a prompt that just vanished must not land on the next one.
        time.sleep(max(0.0, self._withdrawn_at + _TIME_TO_NOTICE - time.monotonic()))
        client, screen = self._client, self._narration.screen
        self._narration.make_room()
        if request.kind is RequestKind.PERMISSION:
            dialog = dialogs.permission(client, request, self._tool_input(request), screen)
        else:
            dialog = dialogs.questions(client, request, screen)
        self._continue(request, dialog, None)

    def _tool_input(self, request: Request) -> Mapping[str, Any]:
        if request.call_id:
            with suppress(TurnsyncError):
                for message in reversed(self._client.messages(request.session_id)):
                    for part in message.parts:
                        if isinstance(part, ToolPart) and part.call_id == request.call_id:
                            return part.input
        return {}

    def _continue(self, request: Request, dialog: dialogs.Dialog, line: str | None) -> None:
        try:
            prompt = next(dialog) if line is None else dialog.send(line)
        except StopIteration as finished:
            self._open = None
            self._reply(request, finished.value)
        else:
            self._open = request, dialog
            self._keyboard.expect_line()
            self._narration.screen.print(prompt, style="bold", end="")

    def _reply(self, request: Request, reply: Callable[[], bool]) -> None:
        try:
            if not reply():
                self._narration.warn("That request was already gone, so your answer had no effect.")
        except ConnectError as error:
            self._narration.warn(f"Your answer was not delivered. {error}")
            self._pending.appendleft(request)
