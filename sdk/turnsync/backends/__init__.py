"""The registry of backends, and finding out which one a server needs."""

from importlib import import_module

import httpx

from turnsync.backends.address import Address
from turnsync.backends.base import Backend, Settings
from turnsync.backends.http import Http
from turnsync.errors import AuthError, ConnectError, ProtocolError, TurnsyncError

# In the order of detection. Each is imported only when it is tried.
BACKENDS = {
    "opencode1": "opencode1:Opencode1",
    "opencode2": "opencode2:Opencode2",
    "openclaw": "openclaw:OpenClaw",
    "hermes": "hermes:Hermes",
    "agenta": "agenta:Agenta",
    "pi-web": "pi_web:PiWeb",
}


def _load(name: str) -> type[Backend]:
    module, _, attribute = BACKENDS[name].partition(":")
    backend: type[Backend] = getattr(import_module(f"{__name__}.{module}"), attribute)
    return backend


def candidates(name: str | None) -> list[str]:
    if name is None:
        return list(BACKENDS)
    if (tidy := name.strip().lower()) not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Choose one of: {', '.join(BACKENDS)}.")
    return [tidy]


async def detect(
    client: httpx.AsyncClient, address: Address, names: list[str], settings: Settings
) -> Backend:
    refusal: TurnsyncError | None = None
    for root in address.roots:
        for name in names:
            backend = _load(name)(Http(client, root, address.credentials), settings)
            try:
                if await backend.recognise():
                    return backend
            except (AuthError, ConnectError) as error:
                if error.__cause__:
                    raise
                # One kind of server may refuse the very probe that identifies another.
                refusal = refusal if isinstance(refusal, AuthError) else error
    raise refusal or ProtocolError(
        f"{address.roots[0]} answers, but not as {' or '.join(names)} would: it may be an HTML page or "
        "another service. Check the host, port and path, and the backend if you named one."
    )
