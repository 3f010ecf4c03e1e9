"""`turnsync demo`: the real client and a naive reader, side by side on a server that misbehaves."""

import sys
import textwrap
import threading
import time
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

from rich.text import Text

import turnsync
from turnsync import Client, Event, SessionChanged, Turn, TurnsyncError, Unrecognised
from turnsync.cli.naive import NaiveReader
from turnsync.cli.output import Screen
from turnsync.testing import ScriptedServer, ScriptedTurn

_TIME_LIMIT = 12.0
_MARKER_INTERVAL = 0.02
_UNHURRIED_FOR = 7.0
"""After this many seconds the demo stops pausing for effect."""
_INTRODUCTION = (
    "Two clients follow one scripted agent server on loopback: turnsync, and a naive reader that "
    "believes every event and reconnects when it is cut off."
)
_ANSWER = ("I have removed", "build/ and kept ", "your sources.")


class Demo:
    def __init__(self, server: ScriptedServer, client: Client, naive: NaiveReader, began: float) -> None:
        self._server, self._client, self._naive, self._began = server, client, naive, began
        self._screen = Screen(sys.stdout)
        self._events: SimpleQueue[Event] = SimpleQueue()
        client.subscribe(self._events.put)
        self._scenes = 0
        self._markers = 0
        self._right = {"naive reader": 0, "turnsync": 0}

    def run(self) -> bool:
        """Whether turnsync was right every time."""
        self._say(_INTRODUCTION, indent="")
        self._swallowed_end()
        self._stray_idle()
        self._conversation()
        self._screen.print()
        scores = (f"{name} {right} of {self._scenes}" for name, right in reversed(self._right.items()))
        self._say(f"Right: {', '.join(scores)}.", "bold", indent="")
        self._say("Now try your own server: turnsync watch http://127.0.0.1:4096", indent="")
        return self._right["turnsync"] == self._scenes

    def _swallowed_end(self) -> None:
        self._scene("A swallowed end", "A turn finishes, but its last events never arrive.")
        turn = self._start("Review the last commit")
        turn.say("Looks good.")
        self._deliver()
        with self._server.swallowing():
            turn.finish()
        self._compare_states(turn.session_id)

    def _stray_idle(self) -> None:
        self._scene("A stray idle", "The stream says idle while the agent is still running the tests.")
        turn = self._start("Run the tests")
        turn.tool("bash", command="pytest")
        self._deliver()
        checks = len(self._server.requests_to("/session/status"))
        self._server.stray_idle(turn.session_id)
        self._server.wait_for_request("/session/status", checks + 1, self._left())
        # Even a moment of idle would count against turnsync.
        changes = [each for each in self._deliver() if isinstance(each, SessionChanged)]
        states = [each.session.state for each in changes if each.session_id == turn.session_id]
        shown = "idle" if "idle" in states else self._client.sessions[turn.session_id].state
        self._compare(self._truth(turn.session_id), self._naive.states[turn.session_id], shown, "throughout")
        turn.finish()

    def _conversation(self) -> None:
        server, client, prompt = self._server, self._client, "Clean the build directory"
        self._scene(
            "A dropped connection", "We send a prompt. While we are cut off, the agent asks for approval."
        )
        session_id = client.create_session(title=prompt).id
        ours = client.send(session_id, prompt, on_request=lambda _: None)
        agent = server.next_turn(self._left())
        self._deliver()
        with server.outage():
            request = agent.ask_permission("rm -rf build")
        self._compare_states(session_id, asking=request.reply is None)

        self._scene(
            "A streamed answer", "We approve. The connection drops again, in the middle of the answer."
        )
        for asked in client.sessions[session_id].requests:
            client.approve(asked)
            self._say(f"{'approved':14}{asked.title}")
        request.wait(self._left())
        text = self._stream_answer(agent, ours)
        self._deliver()
        stored = server.messages(session_id)[-1]["parts"]
        truth = "".join(part["text"] for part in stored if part["type"] == "text")
        self._compare(f'"{truth}"', f'"{self._naive.texts[session_id]}"', f'"{text}"')

    def _stream_answer(self, agent: ScriptedTurn, ours: Turn) -> str:
        """Prints the pieces of `text_stream` as they come, and returns them joined."""
        before, during, after = _ANSWER
        pieces: list[str] = []

        def show() -> None:
            for piece in ours.text_stream:
                pieces.append(piece)
                with suppress(OSError):
                    self._screen.print(piece, end="")

        self._screen.print(f"   {'streaming':14}", end="")
        reader = threading.Thread(target=show, daemon=True)
        reader.start()
        for word in before.split():
            agent.say(f"{word} ")
            self._pause(0.15)
        self._deliver()
        with self._server.outage():
            agent.say(during)
        self._deliver()
        self._pause(0.4)
        agent.say(after)
        agent.finish()
        ours.wait(self._left())
        reader.join(self._left())
        self._screen.print()
        return "".join(pieces)

    def _start(self, prompt: str) -> ScriptedTurn:
        self._deliver()
        return self._server.start_turn(self._server.create_session(prompt), prompt)

    def _deliver(self) -> list[Event]:
        """Wait until both clients have read all that was sent. Returns turnsync's events meanwhile."""
        self._markers += 1
        marker, naive = f"demo.marker.{self._markers}", self._naive
        read: list[Event] = []
        while not (read and isinstance(read[-1], Unrecognised) and read[-1].type == marker):
            try:
                read.append(self._events.get(timeout=_MARKER_INTERVAL))
            except Empty:
                # Again and again, since a client that is reconnecting misses it.
                self._server.wait_for_stream(2, self._left())
                self._server.emit({"type": marker, "properties": {}})
        with naive.changed:
            while not naive.changed.wait_for(
                lambda: marker in naive.seen, min(_MARKER_INTERVAL, self._left())
            ):
                self._server.emit({"type": marker, "properties": {}})
        return read

    def _truth(self, session_id: str, *, asking: bool = False) -> str:
        return "waiting" if asking else "working" if self._server.running_turn(session_id) else "idle"

    def _compare_states(self, session_id: str, *, asking: bool = False) -> None:
        truth, since = self._truth(session_id, asking=asking), time.monotonic()
        self._client.wait_until(lambda: self._client.sessions[session_id].state == truth, self._left())
        when = f"after {time.monotonic() - since:.2f} s"
        self._deliver()
        self._compare(truth, self._naive.states[session_id], self._client.sessions[session_id].state, when)

    def _compare(self, truth: str, naive: str, ours: str, when: str = "") -> None:
        width = max(map(len, (truth, naive, ours))) + 2
        self._screen.print(f"   {'server':14}{truth}")
        for name, said, remark in (("naive reader", naive, ""), ("turnsync", ours, when)):
            self._right[name] += said == truth
            verdict = (f"right {remark}".rstrip(), "green") if said == truth else ("WRONG", "bold red")
            self._screen.print(Text.assemble(f"   {name:14}{said:{width}}", verdict))
        self._pause(0.8)

    def _scene(self, title: str, story: str) -> None:
        self._scenes += 1
        self._screen.print(f"\n{self._scenes}. {title}", style="bold")
        self._say(story)
        self._pause(0.4)

    def _say(self, text: str, style: str = "", indent: str = "   ") -> None:
        width = min(self._screen.width, 78)
        self._screen.print(
            textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent), style=style
        )

    def _pause(self, seconds: float) -> None:
        if sys.stdout.isatty() and time.monotonic() - self._began < _UNHURRIED_FOR:
            time.sleep(seconds)

    def _left(self) -> float:
        if (left := self._began + _TIME_LIMIT - time.monotonic()) <= 0:
            raise TimeoutError
        return left


def run_demo() -> bool:
    began = time.monotonic()
    with (
        ScriptedServer(manual=True) as server,
        closing(NaiveReader(server.url)) as naive,
        turnsync.connect(server.url) as client,
    ):
        try:
            return Demo(server, client, naive, began).run()
        except TimeoutError:
            raise TurnsyncError(
                f"The demo did not finish in {_TIME_LIMIT:g} s. Is the machine overloaded?"
            ) from None
