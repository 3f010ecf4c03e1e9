"""Real opencode servers on loopback, offline, answered by the scripted model.

    with Opencode1() as server:  # or Opencode2(), or SERVERS["opencode2"]()
        client = turnsync.connect(server.url, password=server.password)

The models are `rig/m`, the default, and `rig/other`.
Besides the lifecycle, a server has the few commands that a test needs behind the SDK's back.
"""

import json
import secrets
import shlex
import shutil
import subprocess
import tempfile
import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

import httpx

from tests.rig import install
from tests.rig.model import ScriptedModel
from tests.rig.process import Process, free_port, scratch_environment, wait_for
from tests.rig.scripts import ASK_PATTERN


class Starting(RuntimeError):
    """opencode 2.x listens a moment before it can answer."""


class GatedCommand:
    """A shell command that prints `started`, blocks until `release()`, then prints `released`."""

    def __init__(self, parent: Path) -> None:
        self._gate = Path(tempfile.mkdtemp(prefix="gate-", dir=parent)) / "closed"
        self._gate.touch()
        self._reached = self._gate.with_name("reached")
        # It waits for a file to go, so one that outlives a killed server ends with the scratch directory.
        script = 'echo started; : > "$2"; while [ -e "$1" ]; do sleep 0.05; done; echo released'
        self.command = shlex.join(["sh", "-c", script, "gate", str(self._gate), str(self._reached)])

    def wait_reached(self, timeout: float = 30) -> None:
        wait_for(self._reached.exists, timeout, "the gated command to start")

    def release(self) -> None:
        self._gate.unlink(missing_ok=True)


class Opencode(ABC):
    """One server with its own model, port and data. `config` is laid over the top-level configuration."""

    backend: str
    model_id = "rig/m"
    username = "opencode"
    _health_path: str

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        self._executable = self._install()
        self._extra_config = config or {}
        self._process: Process | None = None
        self.is_up = threading.Event()
        self._gated_commands: list[GatedCommand] = []
        self.root = Path(tempfile.mkdtemp(prefix=f"turnsync-{self.backend}-")).resolve()
        self._environment = scratch_environment(self.root)
        self.log = self.root / "server.log"
        self.model = ScriptedModel()
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.password = secrets.token_hex(12)
        self.directory = self.make_directory()
        self.http = httpx.Client(
            base_url=self.url,
            auth=(self.username, self.password),
            timeout=60,
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),  # none goes stale across a restart
        )

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> None:
        """Start on the same port and data as before, and return once the server answers."""
        if self._process:
            raise RuntimeError("the server is already running")
        command = [self._executable, "serve", "--hostname", "127.0.0.1", "--port", str(self.port)]
        config = {"OPENCODE_CONFIG_CONTENT": json.dumps(self._config() | self._extra_config)}
        environment = self._environment | self._variables() | config
        self._process = Process(command, Path(self.directory), environment, self.log)
        self._process.wait_ready(self._healthy)
        self.is_up.set()

    def stop(self) -> None:
        """SIGTERM. The data stays."""
        self.is_up.clear()
        if self._process:
            self._process.terminate()
            self._process = None

    def kill9(self) -> None:
        self.is_up.clear()
        if self._process:
            self._process.kill9()
            self._process = None

    def restart(self) -> None:
        """Stop the server if it still runs, and start it again."""
        self.stop()
        self.start()

    def close(self) -> None:
        """End the server and its model for good, and remove the data."""
        self.kill9()
        self.http.close()
        self.model.close()
        shutil.rmtree(self.root, ignore_errors=True)

    def make_directory(self) -> str:
        """A new git project with one commit. Its first use makes the server load it."""
        directory = tempfile.mkdtemp(prefix="project-", dir=self.root)
        # opencode names a project after its first commit, so each one must differ.
        Path(directory, "README.md").write_text(f"{Path(directory).name}\n")
        git = ["git", "-c", "user.name=rig", "-c", "user.email=rig@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
            subprocess.run(
                git + arguments, cwd=directory, env=self._environment, check=True, capture_output=True
            )
        return directory

    def gated_command(self) -> GatedCommand:
        self._gated_commands.append(gated := GatedCommand(self.root))
        return gated

    def release_gates(self) -> None:
        """Let go of every gated command and model gate that a test left closed."""
        self.model.reset()
        while self._gated_commands:
            self._gated_commands.pop().release()

    def call(self, method: str, path: str, body: Any = None, **params: Any) -> Any:
        """A request that must succeed. Returns its JSON, if it has any."""
        response = self.http.request(method, path, json=body, params=params or None)
        if not response.is_success:
            error = Starting if response.status_code == 503 else RuntimeError
            raise error(f"{method} {path} gave {response.status_code}: {response.text}")
        return response.json() if response.content else None

    def _healthy(self) -> bool:
        try:
            return self.http.get(self._health_path, timeout=1).is_success
        except httpx.TransportError:
            return False

    @abstractmethod
    def _install(self) -> Path: ...

    @abstractmethod
    def _config(self) -> dict[str, Any]: ...

    @abstractmethod
    def _variables(self) -> dict[str, str]: ...

    @abstractmethod
    def create_session(self, title: str | None = "rig", directory: str | None = None) -> str:
        """Returns the id. With no title, the first prompt costs one more model call."""

    @abstractmethod
    def prompt(self, session_id: str, text: str) -> None:
        """Returns once the prompt is accepted, which can be before the session is busy."""

    @abstractmethod
    def abort(self, session_id: str) -> None: ...

    @abstractmethod
    def busy(self, session_id: str) -> bool:
        """The server's own word."""

    @abstractmethod
    def messages(self, session_id: str) -> list[dict[str, Any]]:
        """The whole transcript as the server sends it, oldest first."""

    @abstractmethod
    def compact(self, session_id: str) -> None:
        """Compact an idle session, and return when that is done."""


def _switches(*names: str) -> dict[str, str]:
    return {f"OPENCODE_DISABLE_{name}": "1" for name in ("AUTOUPDATE", "MODELS_FETCH", "CLAUDE_CODE", *names)}


def _allow(action: str) -> dict[str, str]:
    return {"action": action, "resource": "*", "effect": "allow"}


_SUBAGENT_DEPTH = 4  # left alone, a subagent can neither start another nor ask a question
_MODELS = {name: {"limit": {"context": 200_000, "output": 8000}} for name in ("m", "other")}


class Opencode1(Opencode):
    backend = "opencode1"
    _health_path = "/global/health"

    def _install(self) -> Path:
        return install.opencode1()

    def _config(self) -> dict[str, Any]:
        options = {"baseURL": self.model.url, "apiKey": "unused"}
        return {
            "autoupdate": False,
            "share": "disabled",
            "lsp": False,
            "formatter": False,
            "model": self.model_id,
            "small_model": self.model_id,
            "subagent_depth": _SUBAGENT_DEPTH,
            "agent": {"general": {"permission": {"task": "allow", "question": "allow"}}},
            "enabled_providers": ["rig"],
            "permission": {"bash": {"*": "allow", ASK_PATTERN: "ask"}, "external_directory": "allow"},
            "provider": {"rig": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": _MODELS}},
        }

    def _variables(self) -> dict[str, str]:
        switches = _switches("LSP_DOWNLOAD", "DEFAULT_PLUGINS", "EXTERNAL_SKILLS")
        return switches | {"OPENCODE_PURE": "1", "OPENCODE_SERVER_PASSWORD": self.password}

    def create_session(self, title: str | None = "rig", directory: str | None = None) -> str:
        body = {"title": title} if title else {}
        return self.call("POST", "/session", body, directory=directory or self.directory)["id"]

    def prompt(self, session_id: str, text: str) -> None:
        self.call("POST", f"/session/{session_id}/prompt_async", {"parts": [{"type": "text", "text": text}]})

    def abort(self, session_id: str) -> None:
        self.call("POST", f"/session/{session_id}/abort")

    def busy(self, session_id: str) -> bool:
        directory = self.call("GET", f"/session/{session_id}")["directory"]
        return session_id in self.call("GET", "/session/status", directory=directory)

    def messages(self, session_id: str) -> list[dict[str, Any]]:
        return self.call("GET", f"/session/{session_id}/message")

    def compact(self, session_id: str) -> None:
        provider, model = self.model_id.split("/")
        self.call("POST", f"/session/{session_id}/summarize", {"providerID": provider, "modelID": model})


class Opencode2(Opencode):
    backend = "opencode2"
    _health_path = "/api/info"

    def _install(self) -> Path:
        return install.opencode2()

    def _config(self) -> dict[str, Any]:
        provider = {
            "package": "@opencode/ai/providers/openai-compatible",
            "settings": {"baseURL": self.model.url, "apiKey": "unused"},
            "models": _MODELS,
        }
        return {
            "model": self.model_id,
            "update": "disable",
            "share": "disabled",
            "snapshots": True,
            "experimental": {"subagent_depth": _SUBAGENT_DEPTH},
            "agents": {"general": {"permissions": [_allow("subagent"), _allow("question")]}},
            "providers": {"rig": provider},
            "permissions": [
                _allow("external_directory"),
                {"action": "shell", "resource": ASK_PATTERN, "effect": "ask"},
            ],
        }

    def _variables(self) -> dict[str, str]:
        return _switches("FREE_MODELS", "PROJECT_CONFIG") | {"OPENCODE_PASSWORD": self.password}

    def create_session(self, title: str | None = "rig", directory: str | None = None) -> str:
        body = {"location": {"directory": directory or self.directory}} | ({"title": title} if title else {})
        return self.call("POST", "/api/session", body)["data"]["id"]

    def prompt(self, session_id: str, text: str) -> None:
        self.call("POST", f"/api/session/{session_id}/prompt", {"text": text})

    def abort(self, session_id: str) -> None:
        self.call("POST", f"/api/session/{session_id}/interrupt")

    def busy(self, session_id: str) -> bool:
        return session_id in self.call("GET", "/api/session/active")["data"]

    def messages(self, session_id: str) -> list[dict[str, Any]]:
        path, messages = f"/api/session/{session_id}/message", []
        page = self.call("GET", path, order="asc", limit=200)
        while page["data"]:
            messages += page["data"]
            page = self.call("GET", path, cursor=page["cursor"]["next"], limit=200)
        return messages

    def compact(self, session_id: str) -> None:
        self.call("POST", f"/api/session/{session_id}/compact", {})
        self.call("POST", f"/api/experimental/session/{session_id}/wait")


SERVERS: dict[str, type[Opencode]] = {server.backend: server for server in (Opencode1, Opencode2)}
