import os
import re
from collections import defaultdict
from pathlib import Path

import turnsync

PAGES = Path(__file__).parents[2] / "docs" / "servers"


def test_the_example_on_the_servers_page_runs(harness, monkeypatch, capsys):
    """The page names the server's usual address and made-up credentials. The harness's take their place."""
    [page] = [each for each in PAGES.iterdir() if harness.name.startswith(each.stem)]
    example = re.search(r"^```py(?:thon)?\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL).group(1)
    connect = turnsync.connect
    monkeypatch.setattr(turnsync, "connect", lambda *_, **__: connect(harness.url, **harness.options))
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", defaultdict(str, os.environ))
        exec(example, {})
    assert capsys.readouterr().out.strip()
