"""As much of HTTP/1.1 and SSE framing as the fault proxy needs."""

import re
from asyncio import IncompleteReadError, StreamReader
from collections.abc import AsyncIterator
from dataclasses import dataclass

_FRAME_END = re.compile(rb"\n\r?\n")
_READ_SIZE = 1 << 18


@dataclass(frozen=True)
class Head:
    """The first line of a request or response, split in three, and its headers."""

    start: list[str]
    headers: list[tuple[str, str]]

    def get(self, name: str) -> str:
        return next((value.lower() for key, value in self.headers if key.lower() == name), "")

    @property
    def closes(self) -> bool:
        return "close" in self.get("connection")

    def chunked(self) -> "Head":
        return self._framed("Transfer-Encoding", "chunked")

    def with_length(self, length: int) -> "Head":
        return self._framed("Content-Length", str(length)) if self.get("transfer-encoding") else self

    def _framed(self, name: str, value: str) -> "Head":
        kept = [
            each for each in self.headers if each[0].lower() not in ("content-length", "transfer-encoding")
        ]
        start = [word.replace("HTTP/1.0", "HTTP/1.1") for word in self.start]
        return Head(start, [*kept, (name, value)])

    def encode(self) -> bytes:
        lines = [" ".join(self.start), *(f"{name}: {value}" for name, value in self.headers), "", ""]
        return "\r\n".join(lines).encode("latin-1")


async def read_head(reader: StreamReader) -> Head:
    start, *lines = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
    fields = (line.partition(":") for line in lines)
    return Head(start.split(" ", 2), [(name, value.strip()) for name, _, value in fields])


async def read_body(reader: StreamReader, head: Head, until_close: bool = False) -> AsyncIterator[bytes]:
    """The body's bytes as they arrive. Raises `EOFError` if it is cut short."""
    if "chunked" in head.get("transfer-encoding"):
        while size := int((await reader.readuntil(b"\r\n")).split(b";")[0], 16):
            yield (await reader.readexactly(size + 2))[:-2]
        while await reader.readuntil(b"\r\n") != b"\r\n":  # trailers
            pass
    elif length := head.get("content-length"):
        left = int(length)
        while left:
            if not (data := await reader.read(min(left, _READ_SIZE))):
                raise IncompleteReadError(b"", left)
            left -= len(data)
            yield data
    elif until_close:
        while data := await reader.read(_READ_SIZE):
            yield data


async def split_frames(body: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    """The whole SSE frames that each read completes, each with its closing blank line."""
    pending = bytearray()
    async for data in body:
        searched = max(0, len(pending) - 2)
        pending += data
        ends = [match.end() for match in _FRAME_END.finditer(pending, searched)]
        if ends:
            yield [bytes(pending[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
            del pending[: ends[-1]]
    if pending:
        yield [bytes(pending)]


def chunk(data: bytes) -> bytes:
    """One chunk of a chunked body. An empty one ends it."""
    return b"%x\r\n%b\r\n" % (len(data), data)
