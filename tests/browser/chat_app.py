"""Drives either example chat app, and holds the tests that both must pass."""

import re
import socket
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import TimeoutError as BrowserTimeout
from playwright.sync_api import expect

from tests.rig.process import wait_for
from turnsync.testing import ScriptedServer

EXAMPLES = Path(__file__).parents[2] / "examples"


class ChatApp:
    """One app in one page. A subclass names its script and the parts that frameworks draw differently."""

    script: str

    def __init__(self, page, serve):
        self.page, self._serve = page, serve
        self.fetched = []
        page.on("request", lambda request: self.fetched.append(request.url))

    def open(self, *arguments, session_id="", **variables):
        command = [sys.executable, EXAMPLES / self.script, *arguments, "--port", "{port}"]
        self.url = self._serve(command, env=variables)
        self.page.goto(f"{self.url}/?session={session_id}")
        expect(self.button("New chat")).to_be_visible()

    @property
    def prompt(self):
        return self.page.get_by_placeholder("Message the agent")

    def send(self, text):
        self.prompt.fill(text)
        self.prompt.press("Enter")

    def button(self, name):
        return self.page.get_by_role("button", name=re.compile(rf"\b{name}$"), disabled=False)

    def text(self, text):
        return self.page.get_by_text(text).filter(visible=True)

    def sees(self, text):
        expect(self.text(text).first).to_be_visible()

    def listed(self, title, state):
        """The session's row, if it shows this state."""
        raise NotImplementedError

    def choose(self, option):
        """The list closes when the page scrolls, as it may still be doing, and must then be opened again."""
        row = self.page.get_by_role("option", name=option)

        def open_and_click():
            if not row.is_visible():
                self.page.get_by_role("combobox").click()
            with suppress(BrowserTimeout):
                row.click(timeout=3000)
                return True

        wait_for(open_and_click, what=f"the option {option!r}")

    @property
    def timer(self):
        return self.text(re.compile(r"Working · \d"))

    def seconds(self):
        minutes, seconds = re.search(r"(?:(\d+)m )?(\d+)s", self.timer.inner_text()).groups("0")
        return 60 * int(minutes) + int(seconds)


class ChatAppTests:
    """A subclass provides the fixture `app`."""

    @pytest.fixture
    def server(self):
        with ScriptedServer(manual=True, password="open sesame", timeout=30) as server:
            yield server

    def test_with_no_url_the_scripted_agent_shows_tools_approvals_questions_and_retry(self, app):
        app.open()
        app.send("Test, clean up and choose")
        app.sees("All 12 tests pass.")
        app.text("bash · pytest -q · done").click()
        app.sees("12 passed")
        app.button("Approve").click()
        app.sees("I removed the build directory.")
        app.choose("PostgreSQL")
        app.button("Answer").click()
        app.sees("I will use PostgreSQL.")
        app.send("Now fail")
        app.sees("Failed: The provider is overloaded")
        app.button("Retry").click()
        app.sees("Picking up where I left off")
        expect(app.button("Retry")).to_have_count(0)
        expect(app.text("The previous attempt")).to_have_count(0)

        # All of 127.0.0.0/8 is this machine, but only a listener on every interface answers there.
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.2", urlsplit(app.url).port)) != 0

    def test_a_turn_outlasts_a_reload_and_a_dropped_connection(self, app, server, screenshot):
        server.create_session("Upgrade the database driver", age=600)
        server.start_turn(server.create_session("Write the release notes"))
        app.open(server.url, TURNSYNC_PASSWORD=server.password)
        app.send("Why does the build fail?")
        turn = server.next_turn()
        turn.tool("bash", command="make test").finish("ImportError: cannot import name 'parse'\n")
        turn.say("The tests import a **stale copy** of `parser.py`")
        app.sees("stale copy")
        expect(app.listed("Why does the build fail?", "working")).to_be_visible()

        before = wait_for(lambda: (seconds := app.seconds()) >= 5 and seconds)
        app.page.reload()
        assert app.seconds() >= before
        turn.say(" from the build directory. I will remove it and run them again.")
        request = turn.ask_permission("rm -rf build")
        app.sees("parser.py from the build directory.")
        expect(app.listed("Why does the build fail?", "waiting")).to_be_visible()
        app.sees("rm -rf build · waiting for you")
        app.sees("also allows: rm *")
        expect(app.button("Approve")).to_be_visible()
        screenshot(app.page, app.script.removesuffix("_chat.py"))
        app.page.reload()
        app.button("Approve").click()
        assert request.wait() is True

        with server.outage():
            app.sees("Reconnecting to the server")
            screenshot(app.page, app.script.replace("_chat.py", "-reconnecting"))
            request.tool.finish()
            turn.say("The build passes now.")
            turn.finish()
        app.sees("The build passes now.")
        expect(app.text("Reconnecting")).to_have_count(0)
        expect(app.timer).to_have_count(0)
        expect(app.listed("Why does the build fail?", "working")).to_have_count(0)
        expect(app.text("stale copy")).to_have_count(1)
        assert len(server.prompts) == 1

    def test_stopping_and_rejecting_are_not_errors_and_sessions_can_be_switched(self, app, server):
        other = server.start_turn(server.create_session("Elsewhere"), "Begun in a terminal")
        request = other.subagent().ask_permission("git push --force")
        app.open(server.url, TURNSYNC_PASSWORD=server.password)
        app.send("Run it")
        turn = server.next_turn()
        turn.tool("grep", pattern="TODO")
        app.sees("TODO · running")
        app.button("Stop").click()
        assert turn.wait() == "aborted"
        app.sees("Stopped.")
        app.sees("TODO · interrupted")
        expect(app.page.locator(".ts-error")).to_have_count(0)

        app.listed("Elsewhere", "waiting").click()
        app.sees("Begun in a terminal")
        app.sees("git push --force")
        app.button("Reject").click()
        assert request.wait() is False
        app.button("New chat").click()
        app.sees("Write below to start a session")

        server.fail_next("POST /session", 400)
        app.send("Keep these words")
        app.sees("Scripted failure")
        expect(app.prompt).to_have_value("Keep these words")

    def test_each_prompt_is_sent_once_however_it_falls_among_the_redraws(self, app):
        prompts = [f"Prompt {number}." for number in range(11)]
        with ScriptedServer() as server:
            app.open(server.url)
            for prompt in prompts:
                app.send(prompt)
                app.sees(f"You said: {prompt}")
                expect(app.prompt).to_be_empty()
            assert [each.text for each in server.prompts] == prompts

    def test_markup_from_the_server_stays_text_and_nothing_is_fetched(self, app, server, screenshot):
        def markup(place):
            bait = f"{server.url}/bait"
            return f"{place} <img src={bait}> ![a]({bait}) [b]({bait}) :red[c] $d$ :smile: \x1b[31m"

        def shown(place):
            return re.compile(
                "\u2060?".join(map(re.escape, markup(place).replace("\x1b", "\\x1b"))).replace("/", r"\/")
            )

        session_id = server.create_session(markup("title"))
        turn = server.start_turn(session_id, markup("prompt"))
        turn.think(markup("thought"))
        turn.tool(markup("tool"), path="x").finish(markup("output"))
        turn.say(
            markup("answer") + f"\n\n![e][f]\n\n[f]: {server.url}/bait\n\n```mermaid\ngraph TD; g-->h\n```"
        )
        request = turn.ask_permission(markup("command"))
        app.open(server.url, session_id=session_id, TURNSYNC_PASSWORD=server.password)
        app.text("Reasoning").click()
        app.text(shown("tool")).click()
        for place in ("title", "prompt", "thought", "output", "answer", "command", "graph TD"):
            app.sees(place if " " in place else shown(place))
        request.approve()
        request = turn.ask_question(markup("question"), [markup("option")])
        app.sees(shown("question"))
        app.choose("option")
        screenshot(app.page, app.script.replace("_chat.py", "-markup"))
        app.button("Answer").click()
        request.wait()
        assert request.answers == [[markup("option")]]
        turn.retrying(markup("reason"))
        app.sees(shown("reason"))
        turn.fail(markup("error"))
        app.sees(shown("error"))

        expect(app.page.locator("[src*=bait], [href*=bait]")).to_have_count(0)
        assert [url for url in app.fetched if not url.startswith((app.url, "data:", "blob:"))] == []
