import sys

import pytest
from playwright.sync_api import expect

from tests.browser.chat_app import EXAMPLES, ChatApp, ChatAppTests

pytestmark = pytest.mark.browser


class StreamlitApp(ChatApp):
    script = "streamlit_chat.py"

    def listed(self, title, state):
        row = self.page.get_by_test_id("stSidebar").get_by_role("button", name=title)
        if state == "working":
            return row.filter(has=self.page.get_by_test_id("stSpinnerIcon"))
        return row.filter(has_text="front_hand")


class TestStreamlit(ChatAppTests):
    @pytest.fixture
    def app(self, page, serve):
        return StreamlitApp(page, serve)

    def test_earlier_messages_of_a_long_session_are_a_click_away(self, app, server):
        session_id = server.create_session("Long")
        for number in range(11):
            server.start_turn(session_id, f"Prompt {number}.").finish()
        app.open(server.url, session_id=session_id, TURNSYNC_PASSWORD=server.password)
        app.sees("Prompt 10.")
        expect(app.text("Prompt 0.")).to_have_count(0)
        app.text("Show earlier messages").click()
        app.sees("Prompt 0.")


def test_the_page_offers_nothing_when_no_address_to_listen_on_was_chosen(monkeypatch):
    from streamlit.testing.v1 import AppTest

    monkeypatch.setattr(sys, "argv", [StreamlitApp.script])
    page = AppTest.from_file(EXAMPLES / StreamlitApp.script, default_timeout=30).run()
    assert "open to your whole network" in page.error[0].value
    assert not page.chat_input
