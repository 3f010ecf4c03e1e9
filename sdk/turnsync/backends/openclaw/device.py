"""The key by which a Gateway knows this installation, and the file that keeps it between runs."""

import base64
import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from platformdirs import user_state_path

from turnsync.backends import wire
from turnsync.errors import TurnsyncError

FORMAT_VERSION = 1
_LONGEST_FILE = 2**16


class Device:
    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        public = key.public_key().public_bytes_raw()
        self.id = hashlib.sha256(public).hexdigest()
        self.public_key = _encode(public)

    def sign(self, text: str) -> str:
        return _encode(self._key.sign(text.encode()))


def default_path() -> Path:
    return user_state_path("turnsync", appauthor=False) / "openclaw-device.json"


def load_device(path: Path | None) -> Device:
    """Read the key, after making one if there is no file yet. A file that exists is never written to."""
    path = path or default_path()
    try:
        if not path.exists():
            _create(path)
        with path.open("rb") as file:
            content = file.read(_LONGEST_FILE)
    except OSError as error:
        raise TurnsyncError(
            f"The device key cannot be kept in {path} ({error.strerror}). Give key_file= another path."
        ) from error
    return Device(_parse(content, path))


def _create(path: Path) -> None:
    key = Ed25519PrivateKey.generate().private_bytes_raw()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")  # For its owner only.
    try:
        with open(handle, "w", encoding="ascii") as file:
            print(json.dumps({"version": FORMAT_VERSION, "ed25519_private_key": _encode(key)}), file=file)
            file.flush()
            os.fsync(handle)
        # Unlike a rename, a link cannot replace the key of a process that was quicker.
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)


def _parse(content: bytes, path: Path) -> Ed25519PrivateKey:
    # The parser's complaint is left out, since it may quote the key.
    with suppress(*wire.MALFORMED):
        stored = json.loads(content)
        if stored["version"] > FORMAT_VERSION:
            raise TurnsyncError(
                f"The device key in {path} has format version {stored['version']}, and this turnsync reads "
                f"only up to {FORMAT_VERSION}. Upgrade turnsync, or give key_file= another path."
            )
        key = base64.b64decode(stored["ed25519_private_key"] + "=", altchars="-_", validate=True)
        return Ed25519PrivateKey.from_private_bytes(key)
    raise TurnsyncError(
        f"{path} is damaged or is not a turnsync device key, and was left as it is. Restore it, or move it "
        "away to get a new key, which a remote Gateway must approve again."
    )


def _encode(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")
