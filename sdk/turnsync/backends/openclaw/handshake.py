"""Introduces this device to the Gateway, and explains a refusal."""

import sys
from importlib.metadata import version

from turnsync.backends import wire
from turnsync.backends.http import Http, NoEffect
from turnsync.backends.openclaw import calls
from turnsync.backends.openclaw.device import Device
from turnsync.backends.websocket import Socket
from turnsync.backends.wire import Json
from turnsync.errors import AuthError, ProtocolError

PROTOCOL = 4
SCOPES = ("operator.read", "operator.write", "operator.approvals", "operator.questions")
# The Gateway takes only the client ids and modes on its own list.
_CLIENT = {"id": "cli", "mode": "cli", "displayName": "turnsync", "platform": sys.platform}
_ROLE = "operator"
_TOO_SLOW = "DEVICE_AUTH_SIGNATURE_EXPIRED"


async def greet(http: Http, socket: Socket, device: Device) -> tuple[Json, list[Json]]:
    """Returns the Gateway's hello, and the events that came before the subscription was confirmed."""
    challenge = (await socket.receive())["payload"]
    early: list[Json] = []

    async def call(method: str, params: Json) -> Json:
        await socket.send(calls.request(method, method, params))
        while (frame := await socket.receive()).get("id") != method:
            early.append(frame)
        if not frame["ok"]:
            raise _refusal(http, method, frame["error"])
        return wire.table(frame["payload"])

    hello = await call("connect", _introduction(http, device, challenge))
    await call("sessions.subscribe", {})
    return hello, early


def _introduction(http: Http, device: Device, challenge: Json) -> Json:
    token, password = http.credentials.token, http.credentials.password
    nonce, at = wire.name(challenge["nonce"]), wire.count(challenge["ts"])
    who = ("v3", device.id, _CLIENT["id"], _CLIENT["mode"], _ROLE, ",".join(SCOPES))
    signed = "|".join((*who, str(at), token or "", nonce, _CLIENT["platform"], ""))
    return {
        "minProtocol": PROTOCOL,
        "maxProtocol": PROTOCOL,
        "client": {**_CLIENT, "version": version("turnsync")},
        "role": _ROLE,
        "scopes": SCOPES,
        "caps": ("tool-events", "approvals"),
        "auth": {name: secret for name, secret in (("token", token), ("password", password)) if secret},
        "device": {
            "id": device.id,
            "publicKey": device.public_key,
            "signature": device.sign(signed),
            "signedAt": at,
            "nonce": nonce,
        },
    }


def _refusal(http: Http, method: str, error: Json) -> Exception:
    details = wire.table(error.get("details"))
    code, said = wire.text(details.get("code")), http.quote(wire.text(error.get("message")))
    if code == "PAIRING_REQUIRED":
        request_id = http.quote(wire.text(details.get("requestId"))) or "--latest"
        return AuthError(
            f"{http.root} has not approved this device yet ({said}). On the Gateway's host, "
            f"run: openclaw devices approve {request_id} and then connect again."
        )
    if code == "PROTOCOL_MISMATCH":
        return ProtocolError(
            f"{http.root} speaks Gateway protocol {wire.count(details.get('expectedProtocol'))}, "
            f"and turnsync speaks {PROTOCOL}. Upgrade the older of the two."
        )
    if code == _TOO_SLOW:
        return NoEffect(f"The handshake with {http.root} took too long ({said}).")
    if code.startswith(("AUTH_", "DEVICE_", "MISSING_SCOPE")):
        return AuthError(
            f"{http.root} refused access ({said}). Pass the Gateway's gateway.auth.token as token=, "
            "or its gateway.auth.password as password=."
        )
    if details.get("reason") == "startup-sidecars":
        return NoEffect(f"The Gateway at {http.root} is still starting.", retry_after=0.5)
    return calls.failure(http, method, error, changes_state=False)
