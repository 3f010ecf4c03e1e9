"""Text that grows by small pieces at a constant cost per piece."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")
_PIECES_PER_BLOCK = 64


def well_formed(text: str) -> str:
    """Join surrogate pairs and replace lone halves, which Python cannot print or encode."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class TextBuffer:
    __slots__ = ("_blocks", "_half", "_pieces", "length")

    def __init__(self, text: str = "") -> None:
        self._blocks = [text]
        self._pieces: list[str] = []
        self._half = ""
        self.length = len(text)

    def append(self, text: str) -> str:
        """Add a piece, and return what became readable."""
        if self._half or not text.isascii():
            # JavaScript servers can split an emoji across two deltas.
            text, self._half = self._half + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half = text[:-1], text[-1]
            text = well_formed(text)
        pieces = self._pieces
        pieces.append(text)
        self.length += len(text)
        if len(pieces) == _PIECES_PER_BLOCK:
            self._blocks.append("".join(pieces))
            pieces.clear()
        return text

    def since(self, offset: int) -> str:
        """The text from `offset` on, at a cost that depends only on its length."""
        missing = self.length - offset
        found: list[str] = []
        for chunks in (self._pieces, self._blocks):
            for chunk in reversed(chunks):
                if missing <= 0:
                    break
                found.append(chunk[-missing:])
                missing -= len(chunk)
        found.reverse()
        return "".join(found)

    def whole(self) -> str:
        self._blocks = ["".join(self._blocks + self._pieces)]
        self._pieces.clear()
        return self._blocks[0]
