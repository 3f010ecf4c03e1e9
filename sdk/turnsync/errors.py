"""Every error that turnsync raises on purpose."""


class TurnsyncError(Exception):
    """Base class. Raised as is when the server refuses a command."""


class AuthError(TurnsyncError):
    """The server refused the credentials."""

    def __init__(self, message: str, *, challenge: str = "") -> None:
        super().__init__(message)
        self.challenge = challenge
        """The refusal's `WWW-Authenticate` header, if it had one."""


class ConnectError(TurnsyncError):
    """The server could not be reached, or could not serve the request just now."""

    def __init__(self, message: str, *, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """Seconds that the server asked us to wait."""


class ProtocolError(TurnsyncError):
    """The server's answer is not what its protocol promises."""


class SessionBusy(TurnsyncError):
    """The command needs an idle session."""


class SessionNotFound(TurnsyncError):
    """The server has no such session."""


class Unsupported(TurnsyncError):
    """This server, or this installation, cannot do that."""
