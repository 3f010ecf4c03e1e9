"""However a client is used and however it ends, it leaves no thread, task or socket behind."""

import asyncio
import gc
import itertools
import operator
import os
import signal
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import turnsync
from tests.clients import PATIENCE, await_state
from tests.rig.process import wait_for
from turnsync.testing import ScriptedServer


@contextmanager
def leaving_nothing(caplog):
    """The stand-in's end of each connection counts too, and it takes a moment to close."""

    def in_use():
        return sum(each.is_socket() for each in Path("/dev/fd").iterdir()), threading.active_count()

    # Older objects are set aside, so other tests' garbage is not blamed on this one.
    gc.freeze()
    before = in_use()
    # With the collector off, what is closed only by being collected counts as left behind.
    gc.disable()
    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            yield
            wait_for(lambda: all(map(operator.le, in_use(), before)), what=f"(sockets, threads): {before}")
            gc.collect()
    finally:
        gc.enable()
        gc.unfreeze()
    assert [str(each.message) for each in warned if each.category in (ResourceWarning, RuntimeWarning)] == []
    assert [each.getMessage() for each in caplog.records if each.name in ("asyncio", "turnsync")] == []


@pytest.mark.timeout(0)
@pytest.mark.parametrize("many", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_connects_and_closes_leak_nothing(served, many, caplog):
    usual = 1000 if served.options["backend"] == "opencode1" else 100
    rounds = int(os.environ.get("TURNSYNC_CONNECTS", usual)) // 2 if many else 1

    drivers = weakref.WeakSet()

    def use(client):
        client.subscribe(lambda event: None)
        drivers.add(client._commands.driver)

    async def with_asyncio():
        for _ in range(rounds):
            async with turnsync.aconnect(served.url, **served.options) as client:
                use(client)
            assert asyncio.all_tasks() == {asyncio.current_task()}

    with leaving_nothing(caplog):
        for _ in range(rounds):
            with turnsync.connect(served.url, **served.options) as client:
                use(client)
        asyncio.run(with_asyncio())
        del client
    assert not drivers


@pytest.mark.parametrize("stride", [pytest.param(1, marks=pytest.mark.slow), 41])
def test_a_connect_that_is_cancelled_at_any_point_leaves_nothing(served, stride, caplog):
    async def connect():
        return await turnsync.aconnect(served.url, **served.options)

    async def main():
        for steps in itertools.count(1, stride):
            connecting = asyncio.create_task(connect())
            for _ in range(steps):
                await asyncio.sleep(0)
            if not connecting.cancel():
                break
            await asyncio.wait([connecting])
            assert connecting.cancelled()
            assert asyncio.all_tasks() == {asyncio.current_task()}
        await connecting.result().close()
        return steps // stride

    with leaving_nothing(caplog):
        print(asyncio.run(main()), "connects were cancelled")


def test_cancelling_a_wait_a_stream_or_a_load_harms_neither_the_turn_nor_the_client(caplog):
    async def main(server):
        async with turnsync.aconnect(server.url) as client:
            unloaded = (await client.create_session()).id
            turn = await client.send((await client.create_session()).id, "Go")
            answering, gate = (
                await asyncio.to_thread(server.next_turn),
                server.hold_next("/session/*/message"),
            )
            waits = (turn.wait(), anext(turn.text_stream), client.wait_until(bool), client.messages(unloaded))
            tasks = [asyncio.ensure_future(each) for each in waits]
            await asyncio.to_thread(server.wait_for_request, f"/session/{unloaded}/message")
            assert all(task.cancel() for task in tasks)
            await asyncio.wait(tasks)
            gate.release()
            answering.say("Done")
            answering.finish()
            assert (await turn.wait(PATIENCE)).text == "Done"
            assert len(await client.messages(unloaded)) == 0
        assert asyncio.all_tasks() == {asyncio.current_task()}

    with ScriptedServer(manual=True) as server, leaving_nothing(caplog):
        asyncio.run(main(server))


def test_a_client_that_is_dropped_without_close_closes_itself(caplog):
    with ScriptedServer() as server, leaving_nothing(caplog):
        assert turnsync.connect(server.url).ask("Hi").outcome == "completed"
        gc.collect()


BLOCKING = "client = turnsync.connect(url); turn = client.send(client.create_session().id, 'Go')\n"
ASYNC = """
async def main():
    client = await turnsync.aconnect(url)
    turn = await client.send((await client.create_session()).id, 'Go')
    {}
asyncio.run(main())
"""


@contextmanager
def running(server, code):
    # A shell's background job would hand down an ignored SIGINT.
    start = "import asyncio, signal, sys, turnsync; signal.signal(2, signal.default_int_handler)\n"
    command = [sys.executable, "-c", f"{start}url = sys.argv[1]\n{code}", server.url]
    with subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as program:
        try:
            yield program
        finally:
            program.kill()


@pytest.mark.parametrize(
    "code",
    [BLOCKING + "client.subscribe(lambda event: None); events = client.events()", ASYNC.format("pass")],
    ids=["blocking", "async"],
)
def test_a_program_that_ends_mid_turn_without_close_exits_silently(code):
    with ScriptedServer(manual=True) as server, running(server, code) as program:
        assert (*program.communicate(timeout=PATIENCE), program.returncode) == ("", "", 0)
        assert len(server.prompts) == 1


@pytest.mark.parametrize(
    ("code", "held"),
    [
        pytest.param(BLOCKING, "/experimental/session", id="connecting"),
        pytest.param(BLOCKING, "/session/*/prompt_async", id="sending", marks=pytest.mark.slow),
        pytest.param(BLOCKING + "print(flush=True); turn.wait()", None, id="waiting"),
        pytest.param(ASYNC.format("print(flush=True); await turn.wait()"), None, id="awaiting"),
    ],
)
def test_ctrl_c_ends_a_program_with_its_own_traceback_and_no_other(code, held):
    with ScriptedServer(manual=True, timeout=PATIENCE) as server:
        if held:
            server.hold_next(held)
        with running(server, code) as program:
            server.wait_for_request(held) if held else program.stdout.readline()
            program.send_signal(signal.SIGINT)
            errors = program.communicate(timeout=PATIENCE)[1]
    assert program.returncode == -signal.SIGINT
    assert errors.startswith("Traceback") and errors.endswith("KeyboardInterrupt\n")
    assert "Exception ignored" not in errors and "Warning" not in errors


@pytest.fixture
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.parametrize(("threads", "rounds"), [(6, 1), pytest.param(32, 5, marks=pytest.mark.slow)])
def test_many_threads_share_one_client_and_each_gets_its_own_answers(threads, rounds, frequent_switches):
    def echo(turn):
        turn.say(turn.prompt)

    def work(name):
        for number in range(rounds):
            own = client.create_session(f"{name}").id
            for session_id in (own, shared):
                text = f"thread {name}, round {number}"
                with client.events(session_id):
                    turn = client.send(session_id, text)
                    assert "".join(turn.text_stream) == turn.wait(PATIENCE).text == text
                assert [each.text for each in client.messages(session_id)].count(text) == 2
                assert all(each.id == key for key, each in client.sessions.items())
            client.delete_session(own)

    with ScriptedServer(echo) as server, turnsync.connect(server.url) as client:
        shared = client.create_session().id
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))
        assert len(server.prompts) == 2 * threads * rounds
        await_state(client, shared, "idle")
        assert list(client.sessions) == [shared]


def test_closing_from_many_threads_ends_every_call_that_is_under_way(caplog, frequent_switches):
    def work(closes):
        together.wait()
        if closes:
            server.wait_for_request("POST /session", 8)
            return client.close()
        with pytest.raises(turnsync.TurnsyncError, match="closed"):
            while True:
                client.create_session()
        return None

    with ScriptedServer() as server, leaving_nothing(caplog):
        client, together = turnsync.connect(server.url), threading.Barrier(8)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, [True, False] * 4, timeout=PATIENCE))
        assert client.connection.state == "closed"
