"""nginx on loopback, serving a server under a path prefix. All else is as nginx has it by default."""

import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.rig.process import Process, free_port, scratch_environment

PREFIX = "/agents/one"
_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary}
    server {{
        listen 127.0.0.1:{port};
        location / {{ return 404; }}
        location {prefix}/ {{
            proxy_pass {upstream}/;
            {directives}
        }}
    }}
}}
"""


@contextmanager
def nginx(upstream: str, directives: str = "") -> Iterator[str]:
    """Gives the URL at which `upstream` is served. `directives` go into its `location` block."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not program:
        raise RuntimeError("nginx is not installed. On Debian: apt-get install nginx-light")
    port = free_port()
    temporary = " ".join(f"{kind}_temp_path {kind};" for kind in _TEMPORARY)
    config = _CONFIG.format(
        temporary=temporary, port=port, prefix=PREFIX, upstream=upstream, directives=directives
    )
    with tempfile.TemporaryDirectory(prefix="turnsync-nginx-") as directory:
        root = Path(directory)
        (root / "nginx.conf").write_text(config)
        command = [program, "-p", root, "-c", "nginx.conf", "-e", "stderr"]
        process = Process(command, root, scratch_environment(root), root / "nginx.log")
        try:
            process.wait_ready(lambda: _listens(port))
            yield f"http://127.0.0.1:{port}{PREFIX}"
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
