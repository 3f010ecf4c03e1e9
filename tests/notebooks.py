"""Real Jupyter kernels in a scratch home, the example notebook run in one, and a monitor with no browser."""

import re
from pathlib import Path

import ipywidgets
import nbformat
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

import turnsync
from tests.clients import PATIENCE, Blocking
from tests.rig.process import scratch_environment, wait_for

EXAMPLE = Path(__file__).parents[1] / "examples" / "notebook.ipynb"


class Kernel:
    def __init__(self, home):
        self._manager, self._client = start_new_kernel(env=scratch_environment(home))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def run(self, code, cell_id=None):
        """Run a cell as a front end would. Some send the cell's id, and some do not."""
        content = {"code": code, "silent": False, "stop_on_error": False}
        metadata = {"cellId": cell_id} if cell_id else {}
        self._client.shell_channel.send(
            self._client.session.msg("execute_request", content, metadata=metadata)
        )
        while (reply := self._client.get_shell_msg(timeout=2 * PATIENCE))["msg_type"] != "execute_reply":
            pass
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])


def run_example(home, **variables):
    """Run every cell, and return them by id."""
    notebook = nbformat.read(EXAMPLE, as_version=4)
    NotebookClient(notebook, timeout=2 * PATIENCE).execute(env=scratch_environment(home) | variables)
    return {cell.id: cell for cell in notebook.cells}


def shown(cell, mime="text/html"):
    """A cell's value. It must have printed nothing else, such as a warning."""
    (output,) = cell.outputs
    return output.data[mime]


class MonitorView:
    """A monitor, read and clicked through its widgets."""

    def __init__(self, client, **options):
        async def on_its_loop():
            return turnsync.monitor(client.target, **options)

        is_async = isinstance(client, Blocking)
        self.monitor = client._loop.run(on_its_loop()) if is_async else turnsync.monitor(client, **options)

    def find(self, kind):
        def walk(widget):
            return [widget, *(each for child in getattr(widget, "children", ()) for each in walk(child))]

        return [each for each in walk(self.monitor.widget) if isinstance(each, kind)]

    @property
    def text(self):
        return re.sub(
            "(?s)<style>.*?</style>|<.*?>", " ", "".join(each.value for each in self.find(ipywidgets.HTML))
        )

    @property
    def picker(self):
        return self.find(ipywidgets.Select | ipywidgets.SelectMultiple)[0]

    def shows(self, pattern):
        wait_for(lambda: re.search(pattern, self.text), what=f"the monitor to show {pattern!r}")

    def button(self, label):
        return wait_for(lambda: [each for each in self.find(ipywidgets.Button) if each.description == label])[
            0
        ]
