"""The peers reading a flood, each in its own environment. They keep no state."""

from tests.benchmarks.load import cpu_time, order, serve_probe


def _opencode_py(url):
    from opencode import OpencodeClient, parse_stream_event

    client = OpencodeClient(base_url=url)
    for line in client.event_subscribe().iter_lines():
        if line.startswith("data: "):
            yield parse_stream_event(line[6:]).type


def _opencode_ai(url):
    from opencode_ai import Opencode

    with Opencode(base_url=url).event.list() as stream:
        for event in stream:
            yield event.type


def _opencode_python_sdk(url):
    from opencode import Opencode

    with Opencode(url, password="").event.subscribe() as stream:
        for event in stream:
            yield event.type


_READERS = {
    "opencode-py": _opencode_py,
    "opencode-ai": _opencode_ai,
    "opencode-python-sdk": _opencode_python_sdk,
}


def flood(url, peer, events, sessions):
    kinds = _READERS[peer](url)
    assert next(kinds) == "server.connected"
    order(url, "flood", events=events, sessions=sessions)
    with cpu_time() as figures:
        order(url, "go")
        for kind in kinds:
            events -= kind.endswith(".delta")
            if not events:
                break
    assert not events, f"{peer} missed {events} deltas"
    return figures


if __name__ == "__main__":
    serve_probe(globals())
