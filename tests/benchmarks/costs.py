"""What the mirror costs: per event, at scale, in delay, at rest, to import and in memory."""

from functools import partial

from tests.benchmarks import environments
from tests.benchmarks.bench import Row, at_most, duration, less_by
from tests.benchmarks.environments import WITH_EXTRAS

_WATCHED = 50


def cpu(bench):
    """CPU per event"""
    events, wire2 = bench.size(100_000, _WATCHED), {"backend": "opencode2"}

    def per_event(name, stage=None, events=events, **options):
        run = bench.probe(name, stage, events=events, sessions=_WATCHED, **options)
        return lambda: {"cpu": run()["cpu"] / events}

    def peer(name, stage=None, events=events):
        return per_event(
            "flood", stage, events, python=environments.peer(name), module="peer_probes", peer=name
        )

    fast, fast_async, blocking, asynchronous, fastest, official, ours2, theirs2 = bench.cpu(
        per_event("flood", python=WITH_EXTRAS, fast=True),
        per_event("async_flood", python=WITH_EXTRAS, fast=True),
        per_event("flood"),
        per_event("async_flood"),
        peer("opencode-py"),
        peer("opencode-ai", events=events // 5),
        per_event("flood", wire2),
        peer("opencode-python-sdk", wire2),
    )
    for client, ours in (("blocking", fast), ("async", fast_async)):
        yield less_by(f"1.x, extra `fast`, {client}", ours, fastest, 2, "opencode-py")
    for client, ours in (("blocking", blocking), ("async", asynchronous)):
        yield at_most(f"1.x, base install, {client}", ours, fastest, 1.25, "opencode-py")
        yield less_by(f"1.x, base install, {client}", ours, official, 5, "opencode-ai")
    yield at_most("2.x, base install, blocking", ours2, theirs2, 1, "opencode-python-sdk")


def scale(bench):
    """Many sessions and long answers"""
    events, many = bench.size(100_000, 100), bench.size(5000, 60)
    crowded, few, long, short = bench.cpu(
        bench.probe("flood", {"known": many}, events=events, sessions=_WATCHED),
        bench.probe("flood", {"known": 60}, events=events, sessions=_WATCHED),
        bench.probe("flood", {"known": 101}, events=events, sessions=100, size=40, run=events),
        bench.probe("flood", {"known": 101}, events=events, sessions=100, size=40, run=events // 100),
    )
    yield at_most(f"Per event, {many:,} known sessions", crowded / events, few / events, 1.25, "that with 60")
    answers = f"Per event, a {events * 40 / 1e6:g} MB answer", f"that of {events * 0.4 / 1000:g} kB ones"
    yield at_most(answers[0], long / events, short / events, 1.25, answers[1])
    turns, history = bench.size(500, 10), bench.size(50_000, 10)
    late, early = bench.cpu(
        *(bench.probe("turns", module="store_probes", history=each, count=turns) for each in (history, 10))
    )
    yield at_most(f"Per turn, after {history:,} messages", late / turns, early / turns, 1.25, "that after 10")


def latency(bench):
    """From a frame sent to user code, at 1,000 events a second"""
    pace = {"events": bench.size(3000, 20), "rate": 1000}
    ways = {
        f"`{through}`, {client}": bench.probe(f"{client}_latency", through=through, **pace)
        for client in ("blocking", "async")
        for through in ("text_stream", "events()")
    }
    ways["`text_stream`, blocking, extra `fast`"] = bench.probe(
        "blocking_latency", python=WITH_EXTRAS, through="text_stream", fast=True, **pace
    )
    bare, *ours = bench.side_by_side(bench.probe("bare_latency", **pace), *ways.values())

    def words(figures):
        delays = f"p50 {duration(figures['p50'])}, p99 {duration(figures['p99'])}"
        return f"{delays}; CPU {duration(figures['cpu'] / pace['events'])} per event"

    yield Row("A bare httpx-sse loop", words(bare))
    for way, figures in zip(ways, ours, strict=True):
        met = figures["p99"] <= bare["p99"] + 0.002
        yield Row(way, words(figures), "p99 at most 2 ms above the bare loop", met)


def rest(bench):
    """Silent and idle sessions"""
    seconds, stage = bench.size(10, 3), {"known": 100, "directories": 4}
    checks = bench.probe("silent", stage, sessions=100, seconds=seconds)()["checks"]
    # A check is due after each 2 s of silence at most, and the turns take 2 s to begin.
    most = 4 * ((seconds + 2) // 2)
    yield Row(
        f"Status requests in {seconds + 2} s, 100 sessions working silently in 4 directories",
        str(checks),
        f"one per directory and check: at most {most}",
        0 < checks <= most,
    )
    seconds, known = bench.size(12), bench.size(1000)
    share = bench.probe("idle", {"known": known}, seconds=seconds)()["cpu"] / seconds
    yield Row(f"Nothing working, {known:,} sessions", f"{share:.3%} of a core", "under 0.5%", share < 0.005)


def importing(bench):
    """Import"""

    def run(statement):
        timed = f"import time; began = time.process_time(); {statement}; print(time.process_time() - began)"
        return {"cpu": min(bench.python(environments.base(), "-c", timed) for _ in range(3))}

    statements = ["import turnsync", "from turnsync import connect"]
    theirs, package, client = bench.cpu(
        *(partial(run, each) for each in [f"import {', '.join(environments.DEPENDENCIES)}", *statements])
    )
    yield at_most(f"`{statements[0]}`", package, theirs, 1.3, "its four dependencies")
    yield Row(f"`{statements[1]}`, which loads the rest", f"{duration(client)}: {client / theirs:.2f}x")


def memory(bench):
    """Memory"""
    known, history, events = bench.size(5000, 100), bench.size(5000, 100), bench.size(100_000, 100)
    each = bench.probe("session_memory", {"known": known}, known=known)()["bytes"] / known
    yield Row(f"Per idle session, of {known:,}", f"{each:,.0f} bytes", "under 2 kB", each < 2000)
    shape = {"history": history, "size": 1000}
    transcripts = {
        f"A transcript of {history:,} messages of 1 kB": (
            bench.probe("history_memory", shape, **shape)()["bytes"] / (history * 1000)
        ),
        f"An answer of {events:,} deltas, still open": (
            bench.probe("answer_memory", events=events, size=8)()["bytes"] / (events * 8)
        ),
    }
    for measure, ratio in transcripts.items():
        yield Row(measure, f"{ratio:.2f}x its text", "under 3x", ratio < 3)
