"""Rerunning cells, and the example notebook, in a real kernel."""

import subprocess
import sys

import pytest

from tests.notebooks import Kernel, run_example, shown
from turnsync.testing import ScriptedServer

CONNECT = {"blocking": "turnsync.connect(url)", "async": "await turnsync.aconnect(url)"}
SETTLE = "for _ in range(3000):\n    if {0}: break\n    await asyncio.sleep(0.01)\nassert {0}"


@pytest.fixture(scope="module")
def _shared_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        yield kernel


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def kernel(_shared_kernel, server):
    _shared_kernel.run(f"import asyncio, turnsync\nurl, kept = {server.url!r}, []")
    yield _shared_kernel
    _shared_kernel.run("for each in kept:\n    if closing := each.close(): await closing")


@pytest.fixture(params=CONNECT)
def keep_a_client(request):
    return f"kept.append({CONNECT[request.param]})"


def assert_states(kernel, *states):
    kernel.run(SETTLE.format(f"[each.connection.state for each in kept] == {list(states)}"))


def test_rerunning_an_edited_cell_closes_its_old_client(kernel, server, keep_a_client):
    for edit in range(3):
        kernel.run(f"{keep_a_client}  # {edit}", cell_id="connect")
    assert_states(kernel, "closed", "closed", "live")
    server.wait_until(lambda: server.open_streams == 1)


def test_without_cell_ids_a_cell_is_known_by_its_source(kernel, keep_a_client):
    for source in (keep_a_client, f"{keep_a_client}  # another cell", keep_a_client):
        kernel.run(source)
    assert_states(kernel, "closed", "live", "live")


def test_clients_of_one_run_and_of_other_cells_stay_open(kernel, keep_a_client):
    source = f"for _ in range(2): {keep_a_client}"
    kernel.run(source, cell_id="first")
    kernel.run(source, cell_id="second")
    assert_states(kernel, "live", "live", "live", "live")


def test_a_rerun_that_fails_to_connect_leaves_the_old_client(kernel, server, keep_a_client):
    kernel.run(keep_a_client, cell_id="connect")
    with server.fail_next("GET /*", 401, times=None), pytest.raises(AssertionError, match="AuthError"):
        kernel.run(keep_a_client, cell_id="connect")
    assert_states(kernel, "live")


def test_a_background_task_does_not_close_its_own_clients(kernel):
    task = (
        "go = asyncio.Event()\n"
        "async def work():\n"
        "    kept.append(await turnsync.aconnect(url))\n"
        "    await go.wait()\n"
        "    kept.append(await turnsync.aconnect(url))\n"
        "task = asyncio.create_task(work())"
    )
    kernel.run(task, cell_id="task")
    assert_states(kernel, "live")
    kernel.run("go.set()\nawait task")
    assert_states(kernel, "live", "live")


def test_a_thread_does_not_belong_to_the_running_cell(kernel):
    kernel.run("from concurrent.futures import ThreadPoolExecutor\nworker = ThreadPoolExecutor(1)")
    for _ in range(2):
        kernel.run("kept.append(worker.submit(turnsync.connect, url).result())", cell_id="thread")
    assert_states(kernel, "live", "live")


def test_rerunning_a_monitor_stops_the_old_one_but_not_the_client(kernel):
    kernel.run("monitors = []")
    for _ in range(2):
        source = "kept = kept or [turnsync.connect(url)]\nmonitors.append(turnsync.monitor(kept[0]))"
        kernel.run(source, cell_id="monitor")
    kernel.run(SETTLE.format("[each.closed for each in monitors] == [True, False]"))
    assert_states(kernel, "live")


def test_terminal_ipython_closes_old_clients_even_after_their_loop_has_gone(server, tmp_path):
    program = f"""
from IPython.core.interactiveshell import InteractiveShell
cells = '''import asyncio, turnsync; url, kept = {server.url!r}, []
async def visit():
    async with turnsync.aconnect(url) as client: kept.append(client)
''', *["kept.append(turnsync.connect(url))", "asyncio.run(visit())"] * 2
shell = InteractiveShell.instance(ipython_dir={str(tmp_path)!r})
for cell in cells:
    shell.run_cell(cell, store_history=True).raise_error()
shell.user_ns["kept"][0]._thread.join()
print(*(each.connection.state for each in shell.user_ns["kept"]))
"""
    output = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True, timeout=60)
    assert output.stdout.split() == ["closed", "closed", "live", "closed"], output.stderr


def test_the_example_runs_against_the_scripted_server(tmp_path):
    cells = run_example(tmp_path)
    assert "ts-badge ts-live" in shown(cells["connect"])
    assert "settings are read once" in shown(cells["ask"])
    assert "Search the code" in shown(cells["transcript"])
    assert "Tour of the project" in shown(cells["sessions-frame"])
    assert "completed" in shown(cells["turns-frame"])
    assert shown(cells["monitor"], "application/vnd.jupyter.widget-view+json")["model_id"]
