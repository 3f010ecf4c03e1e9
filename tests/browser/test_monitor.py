"""The monitor and the displays in JupyterLab, with a real kernel."""

import secrets
import sys

import nbformat
import pytest
from playwright.sync_api import expect

from tests.notebooks import EXAMPLE
from turnsync.testing import ScriptedServer

pytestmark = [pytest.mark.browser, pytest.mark.timeout(300)]

HOSTILE = '<img src=x onerror="window.owned=1"> $x^2$ **bold** \x1b[31m'
SHOWN = HOSTILE.replace("\x1b", "\\x1b")
CONNECT = {"blocking": "turnsync.connect({!r})", "async": "await turnsync.aconnect({!r})"}


class Lab:
    def __init__(self, page, serve, directory):
        self.page, self._directory, self._token = page, directory, secrets.token_hex(16)
        directory.mkdir()
        command = [
            *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--expose-app-in-browser"),
            *("--ip=127.0.0.1", "--port={port}", "--LabApp.extension_manager=readonly"),
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]
        self._url = serve(command, env={"JUPYTER_TOKEN": self._token}, cwd=directory)
        self.monitor = page.locator(".turnsync-monitor")

    def open(self, *sources):
        """Open a notebook of these cells, and run them."""
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self._directory / "test.ipynb")
        self.page.set_viewport_size({"width": 1300, "height": 1600})
        self.page.goto(f"{self._url}/lab/tree/test.ipynb?token={self._token}")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        self.command("notebook:run-all-cells")

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, options]) => { await jupyterapp.commands.execute(name, options) }",
            [name, arguments],
        )

    def execute(self, code, *, wait):
        script = """async ([code, wait]) => {
            const run = jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({code})
            return wait ? (await run.done).content.status : "ok"
        }"""
        assert self.page.evaluate(script, [code, wait]) == "ok"

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def go_dark(self):
        self.command("apputils:change-theme", theme="JupyterLab Dark")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def row(self, title):
        return self.monitor.get_by_role("row").filter(has_text=title)

    def click(self, label):
        self.monitor.get_by_role("button", name=label).click()


@pytest.fixture
def server():
    with ScriptedServer(manual=True, timeout=30) as server:
        yield server


@pytest.fixture
def lab(page, serve, tmp_path):
    return Lab(page, serve, tmp_path / "notebooks")


@pytest.mark.parametrize("kind", CONNECT)
def test_a_turn_is_followed_through_a_reload_an_outage_and_an_approval(lab, server, screenshot, kind):
    server.start_turn(server.create_session("Explain the billing module")).finish()
    turn = server.start_turn(server.create_session("Fix the failing build"))
    lab.open(f"import turnsync\nclient = {CONNECT[kind].format(server.url)}", "turnsync.monitor(client)")
    expect(lab.row("Fix the failing build")).to_contain_text("working")

    other = server.start_turn(server.create_session("Update the changelog"))
    turn.tool("bash", command="make").finish("error: stale object file")
    child = turn.subagent(title="Find stale artefacts")
    expect(lab.row("↳ Find stale artefacts")).to_contain_text("working")
    child.tool("glob", pattern="build/*").finish("build/main.o")
    other.tool("read", filePath="CHANGELOG.md").finish()
    other.retrying("The provider is overloaded", attempt=2, delay=60)
    expect(lab.row("Update the changelog")).to_contain_text("attempt 2: The provider is overloaded")

    lab.save()
    lab.page.reload()
    elapsed = lab.row("Fix the failing build").get_by_role("cell").nth(2)
    expect(elapsed).not_to_have_text(elapsed.inner_text())

    with server.outage():
        expect(lab.monitor).to_contain_text("These are the last known states")
        expect(lab.row("Fix the failing build")).to_contain_text("working")
        screenshot(lab.monitor, f"monitor-{kind}-reconnecting")
        other.say("Done.")
        request = child.ask_permission("rm -rf build")
    expect(lab.monitor.locator(".ts-badge.ts-live")).to_be_visible()
    expect(lab.row("Fix the failing build")).to_contain_text("waiting")
    expect(lab.row("Fix the failing build").locator(".ts-span.ts-waiting")).to_be_visible()
    expect(lab.row("Update the changelog").locator(".ts-span.ts-retrying")).to_be_visible()
    expect(elapsed).not_to_have_text(elapsed.inner_text())
    screenshot(lab.monitor, f"monitor-{kind}-light")
    lab.go_dark()
    screenshot(lab.monitor, f"monitor-{kind}-dark")

    lab.click("Approve")
    request.wait()
    assert request.reply == "once"
    child.finish()
    request = turn.ask_question("Which database?", ["SQLite", "PostgreSQL"])
    lab.monitor.get_by_role("listbox").select_option(label="PostgreSQL")
    screenshot(lab.monitor, f"monitor-{kind}-question")
    lab.click("Answer")
    request.wait()
    assert request.answers == [["PostgreSQL"]]
    turn.finish()
    expect(lab.row("Fix the failing build")).to_contain_text("idle")
    expect(lab.monitor.get_by_role("button")).to_have_count(0)

    lab.command("notebook:run-all-cells")
    expect(lab.row("Update the changelog")).to_contain_text("working")
    server.wait_until(lambda: server.open_streams == 1)


def test_the_monitor_updates_while_a_cell_waits(lab, server):
    session_id = server.create_session("Review")
    source = f"import turnsync\nclient = turnsync.connect({server.url!r})\ndisplay(turnsync.monitor(client))"
    lab.open(source)
    expect(lab.row("Review")).to_contain_text("idle")
    lab.execute(f"client.send({session_id!r}, 'Go').wait()", wait=False)
    turn = server.next_turn()
    turn.retrying("Rate limited", delay=60)
    expect(lab.row("Review")).to_contain_text("retrying")


def test_the_example_ends_with_an_approval_to_click(lab, screenshot):
    cells = nbformat.read(EXAMPLE, as_version=4).cells
    lab.open(*(cell.source for cell in cells if cell.cell_type == "code"))
    lab.click("Approve")
    expect(lab.row("Clean up")).to_contain_text("idle")
    screenshot(lab.page, "notebook-example")
    lab.execute("assert turn.wait().text == 'I removed the build directory.'", wait=True)


def test_markup_from_the_server_shows_as_text(lab, server, screenshot):
    session_id = server.create_session(HOSTILE)
    turn = server.start_turn(session_id, HOSTILE)
    turn.think(HOSTILE)
    turn.tool("bash", command=HOSTILE).finish(HOSTILE)
    turn.tool("read", filePath="missing.py").fail("No such file")
    turn.say(HOSTILE)
    turn.fail(HOSTILE)
    turn = server.start_turn(session_id)
    turn.todos({HOSTILE: "completed", "Write the tests": "in_progress"})
    turn.ask_permission(HOSTILE)
    server.start_turn(server.create_session("Questions")).ask_question(HOSTILE, [HOSTILE], multiple=True)
    lab.open(
        f"import turnsync\nclient = turnsync.connect({server.url!r})\nclient",
        f"client.messages({session_id!r})",
        f"client.sessions[{session_id!r}]",
        f"client.turns({session_id!r})[0]",
        "turnsync.monitor(client)",
        "from IPython.display import HTML\nHTML('<p>$y^2$</p>')",
    )
    outputs = lab.page.locator(".jp-OutputArea-output")
    # The last cell shows that the typesetter has run, and would have taken the others too.
    expect(outputs.nth(5).locator("mjx-container")).to_be_visible()
    for number in range(5):
        expect(outputs.nth(number)).to_contain_text(SHOWN)
        expect(outputs.nth(number).locator("img, mjx-container")).to_have_count(0)
    expect(lab.monitor.get_by_role("option")).to_have_text(SHOWN)
    expect(outputs.first.get_by_role("cell").nth(1)).to_have_css("text-align", "left")
    assert lab.page.evaluate("window.owned") is None
    screenshot(lab.page, "displays-light")
    lab.go_dark()
    screenshot(lab.page, "displays-dark")
