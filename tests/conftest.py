import os
from contextlib import ExitStack

import pytest

import turnsync
from tests.clients import Blocking, Loop


@pytest.fixture(params=["blocking", "async"])
def connect(request):
    """`turnsync.connect`, and then `aconnect` behind the same face. Its clients close after the test."""
    with ExitStack() as stack:
        if request.param == "blocking":
            yield lambda url, **options: stack.enter_context(turnsync.connect(url, **options))
        else:
            loop = Loop()
            stack.callback(loop.close)
            yield lambda url, **options: stack.enter_context(
                Blocking(loop.run(turnsync.aconnect(url, **options)), loop)
            )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report
