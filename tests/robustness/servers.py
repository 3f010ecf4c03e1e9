"""A stand-in for each kind of server, and a proxy that answers chosen requests in its place."""

import asyncio
import json
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from attrs import evolve

from tests.rig import agenta, hermes
from tests.rig.agenta_stand_in import StandIn as AgentaStandIn
from tests.rig.hermes_agent import ScriptedStudio
from tests.rig.pi_web import PiWebServer
from tests.rig.wire import Head, read_body, read_head
from tests.unit import test_openclaw_socket as gateway
from turnsync.testing import ScriptedServer

PASSWORD = "open/sesame"


@dataclass
class Served:
    server: object
    url: str
    options: dict
    """For `connect`: the backend, and its `password` or `token`."""

    @property
    def secret(self):
        return self.options.get("password") or self.options["token"]


class EmptyOpencode2(ScriptedServer):
    """As much of 2.x as a connect asks for. The two versions' streams greet alike."""

    def _respond(self, request):
        empty = {"info": {"pid": 1, "version": "2"}, "session": {"data": []}, "session/active": {"data": {}}}
        if answer := empty.get(request.path.removeprefix("/api/")):
            self.fail_next(request.path, 200, body=json.dumps(answer).encode())
        return super()._respond(evolve(request, path=request.path.replace("/api/event", "/event")))


@contextmanager
def serving(backend, scratch):
    with ExitStack() as stack:
        match backend:
            case "opencode1":
                server, options = ScriptedServer(password=PASSWORD), {"password": PASSWORD}
            case "opencode2":
                server, options = EmptyOpencode2(password=PASSWORD), {"password": PASSWORD}
            case "openclaw":
                server = gateway.StandIn(scratch / "key")
                options = server.options
            case "hermes":
                server, options = ScriptedStudio(), {"password": hermes.PASSWORD}
            case "agenta":
                server, options = AgentaStandIn(), {"token": agenta.KEY}
            case "pi-web":
                server = PiWebServer()
                options = {"token": server.token}
        stack.enter_context(closing(server) if backend == "openclaw" else server)
        yield Served(server, server.url, {"backend": backend, **options})


def response(status, body="", **headers):
    fields = [(name.replace("_", "-"), value) for name, value in {"connection": "close", **headers}.items()]
    return Head(["HTTP/1.1", str(status), "Said"], fields).encode() + body.encode()


@asynccontextmanager
async def meddling(served, meddle=lambda path, request: None):
    """Yields a URL. `meddle` gets each request's path and text, and returns its own answer, or None."""
    upstream, handlers = urlsplit(served.url), set()

    async def pipe(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(
                    data.replace(b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 200 OK\r\nConnection: close\r\n")
                )

    async def serve(reader, writer):
        with closing(writer), suppress(OSError, EOFError):
            head = await read_head(reader)
            body = b"".join([each async for each in read_body(reader, head)])
            asked = head.start[1].partition("?")[0], (head.encode() + body).decode()
            answer = meddle(*asked)
            if answer is not None:
                writer.write(answer)
                return
            answers, requests = await asyncio.open_connection(upstream.hostname, upstream.port)
            requests.write(head.encode() + body)
            await asyncio.gather(pipe(reader, requests), pipe(answers, writer))

    def accept(reader, writer):
        handlers.add(asyncio.create_task(serve(reader, writer)))

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as listener:
        try:
            yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        finally:
            for handler in handlers:
                handler.cancel()
            await asyncio.gather(*handlers, return_exceptions=True)
