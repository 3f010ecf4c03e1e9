"""Installs with plain pip into new environments, and runs the result outside the checkout."""

import json
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest

from tests.rig import scripts
from tests.terminal import Running, run

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]
CHECKOUT = Path(__file__).parents[2]
# Older releases of pip refuse a git URL without a host.
GIT_URL = CHECKOUT.as_uri().replace("file://", "git+file://localhost")


def pip(home, *arguments):
    done = subprocess.run(
        [home / "bin/python", "-m", "pip", *arguments], cwd=home, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, with_pip=True, symlinks=True)
    return home


def inside(home, program):
    return {"program": [home / "bin" / program], "cwd": home, "PYTHONPATH": ""}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """An environment with the wheel and no extra. The wheel itself is in its `dist`."""
    home = new_environment(tmp_path_factory)
    pip(home, "wheel", "--no-deps", "--wheel-dir", "dist", CHECKOUT)
    pip(home, "install", *home.glob("dist/*.whl"))
    return home


@pytest.fixture(scope="module")
def wheel(base):
    return next(base.glob("dist/*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """An environment with the `cli` extra. From git, it has what is committed."""
    source = request.getfixturevalue("wheel").as_uri() if request.param == "wheel" else GIT_URL
    home = new_environment(tmp_path_factory)
    pip(home, "install", f"turnsync[cli] @ {source}")
    return home


def test_the_wheel_holds_only_the_typed_package(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "turnsync/py.typed" in names
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"turnsync"}


def test_the_base_install_holds_a_conversation_with_no_extra(base):
    present = {each["name"].lower() for each in json.loads(pip(base, "list", "--format=json"))}
    assert not present & {"click", "rich", "pandas", "ipywidgets", "websockets", "aiohttp", "cryptography"}
    code = """
import turnsync, turnsync.testing
with turnsync.testing.ScriptedServer() as server, turnsync.connect(server.url) as client:
    print(turnsync.__file__, client.ask("Hello").text, client.sessions._repr_html_())
"""
    result = run("-c", code, **inside(base, "python"))
    assert result.stdout.startswith(str(base)), result.stderr
    assert "You said: Hello" in result.stdout


def test_without_its_extra_the_command_names_it(base):
    result = run("demo", **inside(base, "turnsync"))
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "turnsync[cli]" in result.stderr


def test_the_demo_runs(installed):
    result = run("demo", **inside(installed, "turnsync"))
    assert (result.returncode, result.stderr) == (0, "")
    assert "turnsync 4 of 4" in result.stdout


def test_watch_follows_a_real_turn(installed, server):
    session_id = server.create_session()
    how = inside(installed, "turnsync")
    with Running("watch", server.url, TURNSYNC_PASSWORD=server.password, **how) as watch:
        watch.expect(f"idle +{session_id}")
        server.prompt(session_id, scripts.words(20, pause=0.02))
        watch.expect(f"working +{session_id}")
        ends = {watch.expect(f"(completed|idle) +{session_id}")[1] for _ in range(2)}
        assert ends == {"completed", "idle"}
