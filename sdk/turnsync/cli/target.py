"""The server that a command is pointed at, and its credentials from the environment."""

import os
from pathlib import Path

from attrs import frozen

import turnsync
from turnsync import AuthError, Client

_OPENCODE_PASSWORDS = ("OPENCODE_SERVER_PASSWORD", "OPENCODE_PASSWORD")
_OPENCODE_CHALLENGE = 'Basic realm="Secure Area"'


@frozen(repr=False)
class Target:
    url: str
    backend: str | None
    directory: str | None

    def connect(self) -> Client:
        """opencode's variables are tried last, and only on a server that asks the way opencode does."""
        username, password, token = (
            os.environ.get(f"TURNSYNC_{name}") or None for name in ("USERNAME", "PASSWORD", "TOKEN")
        )
        tried = [name for name in ("TURNSYNC_PASSWORD", "TURNSYNC_TOKEN") if os.environ.get(name)]
        spare = [] if password else [name for name in _OPENCODE_PASSWORDS if os.environ.get(name)]
        while True:
            try:
                return turnsync.connect(
                    self.url,
                    backend=self.backend,
                    directory=self._server_directory(),
                    username=username,
                    password=password,
                    token=token,
                )
            except AuthError as error:
                named = (self.backend or "").strip().lower().startswith("opencode")
                if not (spare and (named or error.challenge == _OPENCODE_CHALLENGE)):
                    hint = (
                        f"Tried {', '.join(tried)}." if tried else "Set TURNSYNC_PASSWORD or TURNSYNC_TOKEN."
                    )
                    raise AuthError(f"{error} {hint}") from error
            tried.append(spare.pop(0))
            username = username or os.environ.get("OPENCODE_SERVER_USERNAME")
            password, token = os.environ[tried[-1]], None

    def _server_directory(self) -> str | None:
        """An absolute path is the server's own. A relative one can only be meant from here."""
        path = Path(self.directory or "/")
        return str(path.resolve()) if not path.root and path.is_dir() else self.directory
