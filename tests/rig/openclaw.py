"""The real OpenClaw Gateway, offline, on the scripted model.

with Gateway() as gateway:
    client = turnsync.connect(gateway.url, **gateway.options)
    rows = gateway.call("sessions.list")["sessions"]
"""

import contextlib
import json
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any, Self

import httpx
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from tests.rig import install
from tests.rig.model import ScriptedModel
from tests.rig.process import Process, free_port, scratch_environment

MODEL, OTHER_MODEL = "lab/m1", "lab/m2"
FALLBACK_AGENT = "spare"
_SWITCHES = [
    "CI",
    "DO_NOT_TRACK",
    "OPENCLAW_NO_AUTO_UPDATE",
    "OPENCLAW_NO_RESPAWN",
    "OPENCLAW_DISABLE_BONJOUR",
    *(f"OPENCLAW_SKIP_{each}" for each in ("CHANNELS", "CRON", "GMAIL_WATCHER", "CANVAS_HOST")),
    "OPENCLAW_SKIP_BROWSER_CONTROL_SERVER",
]


class Refusal(Exception):
    """The Gateway answered one of the rig's own calls with an error."""


class Gateway:
    """Runs from `__enter__` to `__exit__`. It asks before every shell command.

    With `pairing`, it takes a password in place of a token, and treats a new device as a remote one that
    must be approved. Without `wait`, it is handed over as soon as it answers, while it is still starting.

    With `fallback_agent`, it has a second agent, which falls back to the other model. Run turns on that
    one only: a change of agent closes the other's database, and if that fails, so does every later turn.
    """

    def __init__(self, pairing: bool = False, wait: bool = True, fallback_agent: bool = False) -> None:
        self.password = secrets.token_hex(16)
        self._pairing, self._wait, self._fallback_agent = pairing, wait, fallback_agent
        self._auth = {"password" if pairing else "token": self.password}
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._process: Process | None = None

    def __enter__(self) -> Self:
        self.root = Path(tempfile.mkdtemp(prefix="turnsync-openclaw-")).resolve()
        self.directory = self.root / "workspace"
        self.directory.mkdir()
        self.options = {**self._auth, "key_file": self.root / "device.json"}
        self.model = ScriptedModel()
        self._environment = scratch_environment(self.root) | dict.fromkeys(_SWITCHES, "1")
        self._environment["OPENCLAW_EXEC_SHELL_SNAPSHOT"] = "0"
        config = Path(self._environment["HOME"], ".openclaw", "openclaw.json")
        config.parent.mkdir()
        config.write_text(json.dumps(self._config()))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill9()
        self.model.close()
        shutil.rmtree(self.root, ignore_errors=True)

    def _config(self) -> dict[str, Any]:
        off = {"enabled": False}
        models = [
            {
                "id": name,
                "name": name,
                "contextWindow": 200_000,
                "maxTokens": 4096,
                "input": ["text", "image"],
            }
            for name in ("m1", "m2")
        ]
        models[1]["reasoning"] = True
        provider = {
            "baseUrl": self.model.url,
            "apiKey": "none",
            "api": "openai-completions",
            "models": models,
        }
        agents: dict[str, Any] = {"main": {"default": True, "workspace": str(self.directory)}}
        if self._fallback_agent:
            agents[FALLBACK_AGENT] = {"model": {"primary": MODEL, "fallbacks": [OTHER_MODEL]}}
        return {
            "gateway": {
                "mode": "local",
                "port": self.port,
                "bind": "loopback",
                "auth": {"mode": next(iter(self._auth)), **self._auth},
                "nodes": {"pairing": {"autoApproveLocal": not self._pairing}},
                "controlUi": off,
            },
            "update": {"checkOnStart": False},
            **dict.fromkeys(("telemetry", "plugins", "cron", "browser"), off),
            "discovery": {"mdns": {"mode": "off"}},
            "logging": {"file": str(self.root / "gateway.log")},
            "agents": {
                "defaults": {
                    "workspace": str(self.directory),
                    "skipBootstrap": True,
                    "heartbeat": {"every": "0m"},
                    "utilityModel": "",
                    "model": {"primary": MODEL},
                    "maxConcurrent": 16,
                },
                "entries": agents,
            },
            "models": {"mode": "replace", "catalogRefresh": off, "providers": {"lab": provider}},
            "tools": {"allow": ["read", "exec", "ask_user"], "exec": {"mode": "ask"}, "toolSearch": False},
        }

    def start(self) -> None:
        command = [install.node(), install.openclaw(), "gateway"]
        self._process = Process(command, self.directory, self._environment, self.root / "output.log")
        self._process.wait_ready(self._is_ready if self._wait else self._is_listening, timeout=240)

    def kill9(self) -> None:
        if self._process:
            self._process.kill9()

    def release_gates(self) -> None:
        self.model.reset()

    def _is_listening(self) -> bool:
        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/healthz", trust_env=False).is_success
        return False

    def _is_ready(self) -> bool:
        with contextlib.suppress(OSError, WebSocketException, Refusal):
            return bool(self.call("sessions.list"))
        return False

    def call(self, method: str, **params: Any) -> Any:
        """One request as the Gateway's administrator, on a connection of its own."""
        with connect(f"ws://127.0.0.1:{self.port}", proxy=None, max_size=None) as socket:
            socket.recv(60)
            hello = {
                "minProtocol": 4,
                "maxProtocol": 4,
                "client": {"id": "cli", "mode": "cli", "version": "0", "platform": "test"},
                "role": "operator",
                "scopes": ["operator.admin"],
                "auth": self._auth,
            }
            _request(socket, "connect", hello)
            return _request(socket, method, params)

    def busy(self, session_id: str) -> bool:
        return self.call("chat.history", sessionKey=session_id, limit=1)["sessionInfo"]["hasActiveRun"]


def _request(socket: ClientConnection, method: str, params: dict[str, Any]) -> Any:
    socket.send(json.dumps({"type": "req", "id": method, "method": method, "params": params}))
    while (frame := json.loads(socket.recv(60))).get("id") != method:
        pass
    if not frame["ok"]:
        raise Refusal(frame["error"])
    return frame.get("payload")
