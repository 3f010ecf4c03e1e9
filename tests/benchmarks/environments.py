"""Interpreters to measure in: a base install, and one for each peer, made once in the test cache."""

import hashlib
import os
import subprocess
import sys
import venv
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tests.rig.install import cache_directory

CHECKOUT = Path(__file__).parents[2]
DEPENDENCIES = ("httpx", "httpx_sse", "attrs", "tenacity")
# Two of them install a package named `opencode`, so they cannot share an environment.
PEERS = {
    "opencode-py": "0.8.0",
    "opencode-ai": "0.1.0a36",
    "opencode-python-sdk": "0.2.3",
    "opencode-client-python": "0.2.0",
}
WITH_EXTRAS = Path(sys.executable)


def _as_installed(*names):
    return [f"{name}=={version(name)}" for name in names]


@cache
def _environment(name, *requirements):
    key = hashlib.sha256(repr((sys.version, requirements)).encode()).hexdigest()[:12]
    home = cache_directory() / "benchmarks" / f"{name}-{key}"
    python, finished = home / "bin/python", home / "finished"
    if not finished.exists():
        print(f"Installing {' '.join(requirements)}", file=sys.stderr)
        venv.create(home, clear=True, with_pip=True, symlinks=True)
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *requirements]
        subprocess.run(install, check=True, stdout=sys.stderr)
        finished.touch()
    return python


def base():
    """Only the four dependencies, so that nothing optional helps turnsync or slows httpx's import."""
    return _environment("base", *_as_installed(*DEPENDENCIES, "httpcore", "h11"))


def peer(name):
    return _environment(name, f"{name}=={PEERS[name]}", *_as_installed("httpx", "httpcore", "h11"))


def variables():
    """The checkout's turnsync, with cached bytecode as an installed package has."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {
        "PYTHONPATH": os.pathsep.join((str(CHECKOUT / "sdk"), str(CHECKOUT))),
        "PYTHONPYCACHEPREFIX": str(cache_directory() / "benchmarks" / "bytecode"),
        "NO_PROXY": "127.0.0.1",
    }
