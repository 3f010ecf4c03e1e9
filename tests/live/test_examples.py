"""Each example does its user's job on the real servers: a prompt, an approval, and the answer."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import browser, page, serve  # noqa: F401
from tests.browser.test_gradio import GradioApp
from tests.browser.test_streamlit import StreamlitApp
from tests.rig import scripts
from tests.rig.telegram import BotApi

pytestmark = pytest.mark.live


def test_the_bot_relays_an_approval_a_question_and_a_long_answer(server, tmp_path):
    marker = Path(server.directory, tmp_path.name)
    approval, question, long = scripts.approval(marker), scripts.question(), scripts.words(500)
    with BotApi() as api, api.bot(tmp_path, server.url, "--allow=1", TURNSYNC_PASSWORD=server.password):
        api.write(1, approval)
        card = api.shows(1, f"touch {marker}")
        assert not marker.exists()
        api.press(card, "Approve")
        api.shows(1, scripts.answer(approval))
        assert marker.exists()

        api.write(1, question)
        api.press(api.shows(1, scripts.QUESTION), "Blue")
        api.shows(1, scripts.answer(question))

        api.write(1, long)
        api.until(lambda: " ".join(api.texts(1)[4:]) == scripts.answer(long))


@pytest.mark.parametrize("kind", [StreamlitApp, GradioApp])
def test_a_web_app_approves_after_a_reload_then_stops_and_retries(kind, server, page, serve, tmp_path):  # noqa: F811
    marker = Path(server.directory, tmp_path.name)
    approval, gated = scripts.approval(marker), scripts.gated(tmp_path.name)
    app = kind(page, serve)
    app.open(server.url, TURNSYNC_PASSWORD=server.password)
    app.send(approval)
    app.sees("· waiting for you")
    page.reload()
    assert not marker.exists()
    app.button("Approve").click()
    app.sees(scripts.answer(approval))
    assert marker.exists()

    app.send(gated)
    app.sees(scripts.head(gated))
    app.button("Stop").click()
    app.sees("Stopped.")
    app.button("Retry").click()
    expect(app.text("Answer to")).to_have_count(2)
