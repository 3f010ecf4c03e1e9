import httpx
import pytest

from tests.browser.chat_app import ChatApp, ChatAppTests

pytestmark = pytest.mark.browser


class GradioApp(ChatApp):
    script = "gradio_chat.py"

    def listed(self, title, state):
        return self.page.locator("#sessions").get_by_text(f"{state} · {title}")


class TestGradio(ChatAppTests):
    @pytest.fixture
    def app(self, page, serve):
        return GradioApp(page, serve)

    def test_telemetry_is_off_and_only_local_host_names_are_served(self, app):
        app.open()
        with httpx.Client(base_url=app.url, trust_env=False) as http:
            assert http.get("/config").json()["analytics_enabled"] is False
            assert http.get("/config", headers={"Host": "other.invalid"}).status_code == 400
