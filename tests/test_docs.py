"""Runs the Python examples of the README and the docs, and checks what can be checked of the rest."""

import re
from functools import partial
from pathlib import Path

import pytest

import turnsync
from turnsync.testing import ScriptedServer, demo_agent

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@each([page for page in PAGES if BLOCK.search(page.read_text())])
def test_the_examples_run(page):
    names = {"__name__": "__main__"}
    with ScriptedServer(partial(demo_agent, pace=0.002)) as server:
        try:
            for block in BLOCK.findall(page.read_text()):
                exec(compile(block.replace("http://127.0.0.1:4096", server.url), page.name, "exec"), names)
            # An example that is a test has only been defined so far.
            for test in [value for name, value in names.items() if name.startswith("test_")]:
                test()
        finally:
            for client in [value for value in names.values() if isinstance(value, turnsync.Client)]:
                client.close()


@each(PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    mentioned = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    members = (name for kind in (turnsync.Client, turnsync.Turn, turnsync.Session) for name in dir(kind))
    public = {*turnsync.__all__, *(name for name in members if not name.startswith("_"))}
    assert public - mentioned == set()


def test_both_clients_have_the_same_names():
    for blocking, awaiting in ((turnsync.Client, turnsync.AsyncClient), (turnsync.Turn, turnsync.AsyncTurn)):
        assert [name for name in dir(blocking) if name[0] != "_"] == [
            name for name in dir(awaiting) if name[0] != "_"
        ]
