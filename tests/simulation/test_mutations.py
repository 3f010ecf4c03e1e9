"""Shows that the suite can fail: each rule is disabled in a copy of the source, and a test must notice."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import turnsync

ROOT = Path(__file__).parents[2]
SUITES = {
    "unit": ["tests/unit/test_store_status.py", "tests/unit/test_store_transcript.py"],
    "simulation": ["tests/simulation/test_convergence.py"],
}
GUARD = "if record.tick > fetch.tick:"
# The rule's file, its code, and what disables it.
MUTATIONS = {
    "seq check": ("status", "fact.seq <= record.seq", "False"),
    "seq forgotten on a fresh stream": (
        "reconcile",
        "record.seq = None",
        "pass",
    ),
    "recency guard against a late idle": ("status", GUARD, "if running and record.tick > fetch.tick:"),
    "recency guard against a late busy": ("status", GUARD, "if not running and record.tick > fetch.tick:"),
    "doubt about an idle": ("status", "numbered or not open_work", "True"),
    "terminal event clears": ("core", "RunEnded: status.on_ended", "RunEnded: lambda *_: None"),
    "error clears": ("core", "ErrorReported: status.on_error", "ErrorReported: lambda *_: None"),
    "idle frame clears": ("status", "trusted=trusted", "trusted=False"),
    "deletion clears": ("sessions", "remove(mirror, record, EndReason.DELETED)", "pass"),
    "eviction clears": ("core", "sessions.remove(self.mirror, record, EndReason.EVICTED)", "pass"),
    "disposal clears": ("core", "if fact.scope in (None, each.scope)", "if False"),
    "timeout clears": ("status", "turns.abandon(mirror, record, EndReason.TIMEOUT,", "(mirror, record,"),
    "idle snapshot clears": ("status", "        _overrule(mirror, record, run, fetch)", "        pass"),
    "output outranks an idle": ("messages", "text.opened > record.idle_tick", "False"),
    "text stops at a hole": ("reconcile", "holes=True", "holes=False"),
}
ALSO_BY_SIMULATION = [
    "seq check",
    "recency guard against a late idle",
    "doubt about an idle",
    "idle snapshot clears",
    "text stops at a hole",
]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("rule", "suite"),
    [*((rule, "unit") for rule in MUTATIONS), *((rule, "simulation") for rule in ALSO_BY_SIMULATION)],
)
def test_a_disabled_rule_is_caught(rule, suite, tmp_path):
    module, code, disabled = MUTATIONS[rule]
    shutil.copytree(Path(turnsync.__file__).parent, tmp_path / "turnsync")
    path = tmp_path / "turnsync" / "store" / f"{module}.py"
    source = path.read_text()
    assert source.count(code) == 1
    path.write_text(source.replace(code, disabled))
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", *SUITES[suite]],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(tmp_path), "TURNSYNC_SCHEDULES": "6000"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == pytest.ExitCode.TESTS_FAILED, ran.stdout
    assert "assert" in ran.stdout.lower()
