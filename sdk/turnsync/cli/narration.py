"""What `turnsync ask` prints while a turn runs: the answer on stdout, and the rest on stderr."""

import sys
from contextlib import suppress

from turnsync import Message, ToolPart, ToolState
from turnsync.cli.output import Screen, note, write
from turnsync.cli.table import clip
from turnsync.display.text import inert, one_line

_OUTPUT_LINES = 3


class Narration:
    def __init__(self, *, quiet: bool) -> None:
        self.screen = Screen(sys.stderr)
        self._quiet = quiet
        self._shares_terminal = sys.stdout.isatty() and sys.stderr.isatty()
        self._mid_line = False
        self._broke_line = False
        self._carriage_return = ""
        self._started: set[str] = set()
        self._ended: set[str] = set()

    def answer(self, piece: str) -> None:
        # A line end may be split between two pieces.
        piece = self._carriage_return + piece
        self._carriage_return = "\r" if piece.endswith("\r") else ""
        text = inert(piece.removesuffix("\r"))
        if text:
            write(text.removeprefix("\n") if self._broke_line else text)
            self._mid_line, self._broke_line = not text.endswith("\n"), False

    def end_answer(self) -> None:
        if self._mid_line:
            self._mid_line = False
            write("\n")

    def make_room(self) -> None:
        """Leave the answer's line if stderr would land on it."""
        if self._shares_terminal and self._mid_line:
            self.end_answer()
            self._broke_line = True

    def warn(self, text: str) -> None:
        self.make_room()
        note(text, "yellow")

    def progress(self, text: str) -> None:
        if not self._quiet:
            self.make_room()
            note(text)

    def tools(self, message: Message) -> None:
        """Each call when it starts, and the end of its output when it is done."""
        for tool in message.parts:
            if not isinstance(tool, ToolPart) or tool.state is ToolState.PENDING:
                continue
            key = f"{message.id} {tool.id}"
            if key not in self._started:
                self._started.add(key)
                subject = next((each for each in tool.input.values() if isinstance(each, str)), tool.title)
                self._tool_line(f"> {one_line(tool.name)} {one_line(subject[:1000])}")
            if tool.done and key not in self._ended:
                self._ended.add(key)
                for line in tool.output.rstrip().rsplit("\n", _OUTPUT_LINES)[-_OUTPUT_LINES:]:
                    self._tool_line(f"  {one_line(line[:1000])}")
                if tool.state is not ToolState.COMPLETED:
                    self._tool_line(f"  {tool.state}: {one_line(tool.error or '')}".removesuffix(": "))

    def _tool_line(self, text: str) -> None:
        if not self._quiet and text.strip():
            self.make_room()
            with suppress(OSError):
                self.screen.print(clip(text.rstrip(), self.screen.width, self.screen.encoding), style="dim")
