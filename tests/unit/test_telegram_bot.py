"""The example bot, run as a program against the stand-in for the Bot API."""

import json
import os
import signal

import pytest

from tests.rig.process import wait_for
from tests.rig.telegram import TOKEN, BotApi, Refusal, flood
from turnsync.testing import ScriptedServer

OWNER, FRIEND, STRANGER, GROUP = 11, 22, 99, -500


@pytest.fixture
def api():
    with BotApi() as api:
        yield api


@pytest.fixture
def server():
    with ScriptedServer(manual=True, password="open sesame") as server:
        yield server


@pytest.fixture
def start(api, server, tmp_path):
    def start(*allowed):
        flags = [f"--allow={each}" for each in allowed]
        return api.bot(tmp_path, server.url, *flags, TURNSYNC_PASSWORD=server.password)

    return start


def test_with_no_url_it_talks_to_the_scripted_agent_and_ends_quietly_on_ctrl_c(api, tmp_path):
    with api.bot(tmp_path, f"--allow={OWNER}") as bot:
        api.write(OWNER, "clean up")
        api.press(api.shows(OWNER, "rm -rf build"), "Approve")
        api.shows(OWNER, "I removed the build directory.")
        os.kill(bot.pid, signal.SIGINT)
        assert wait_for(lambda: bot._child.poll() is not None)
    assert bot._child.returncode == 0
    assert len((tmp_path / "bot.log").read_text().splitlines()) == 1


def test_everyone_is_refused_by_default_and_told_their_id(api, server, start):
    with start():
        api.write(OWNER, "delete everything")
        assert f"--allow={OWNER}" in api.shows(OWNER, "not allowed").text
    assert not server.requests_to("POST *")


def test_only_allowed_people_in_allowed_chats_can_prompt_or_press(api, server, start):
    with start(OWNER, FRIEND, GROUP):
        api.write(GROUP, "clean up", user_id=OWNER)
        request = server.next_turn().ask_permission("rm -rf build")
        card = api.shows(GROUP, "rm -rf build")
        api.write(GROUP, "/stop", user_id=STRANGER)
        api.write(GROUP, "and the rest", user_id=STRANGER)
        api.write(GROUP - 1, "/new", user_id=OWNER)
        api.write(OWNER, "an edited message is no new prompt", kind="edited_message")
        api.shows(GROUP, f"--allow={STRANGER}")
        api.shows(GROUP - 1, "not allowed")
        assert "not allowed" in api.press(card, "Approve", user_id=STRANGER)
        assert "not allowed" in api.press(card, "Approve", chat_id=STRANGER)
        assert api.press(card, "Approve", chat_id=FRIEND) == "No longer waiting."
        assert len(server.requests_to("POST *")) == 2  # the session and its prompt

        assert api.press(card, "Reject", user_id=FRIEND) is None
        assert request.wait() is False


def test_a_long_answer_arrives_whole_through_a_429_and_a_bad_gateway(api, server, start):
    with start(OWNER):
        api.write(OWNER, "tell me")
        turn = server.next_turn()
        api.until(lambda: api.called("sendChatAction"))
        turn.say("Start.")
        api.shows(OWNER, "Start.")
        api.refuse_next("editMessageText", flood(2))
        api.refuse_next("sendMessage", Refusal(502, "Bad Gateway"))
        turn.say(" More.")
        api.until(lambda: api.called("editMessageText"))
        turn.say(" 🙂 word" * 700 + " The end.")
        turn.finish()
        api.shows(OWNER, "The end.")
    assert " ".join(api.texts(OWNER)) == "Start. More." + " 🙂 word" * 700 + " The end."
    assert api.too_early == []
    assert [status for _, _, status in api.calls if status != 200] == [429, 502]


def test_the_final_text_is_sent_anew_as_plain_text_when_its_preview_was_deleted(api, server, start):
    markup = "<b>bold</b> *star* [link](http://127.0.0.1:9/)"
    with start(OWNER):
        api.write(OWNER, "tell me")
        turn = server.next_turn()
        turn.say("Half")
        api.remove(api.shows(OWNER, "Half"))
        turn.say(f" {markup} \x1b[31m")
        turn.finish()
        api.shows(OWNER, "bold")
    assert api.texts(OWNER) == [f"Half {markup} \\x1b[31m"]
    for call in api.called("sendMessage") + api.called("editMessageText"):
        assert "parse_mode" not in call
        assert json.loads(call["link_preview_options"]) == {"is_disabled": True}


def test_a_restarted_bot_finds_each_chats_session_and_its_waiting_turn(api, server, start):
    with start(OWNER, FRIEND):
        api.write(OWNER, "clean up")
        turn = server.next_turn()
        api.write(FRIEND, "hello")
        other = server.next_turn()
        request = turn.ask_permission("rm -rf build")
        old_card = api.shows(OWNER, "rm -rf build")
    assert turn.session_id != other.session_id
    with start(OWNER, FRIEND):
        api.until(lambda: len(api.messages(OWNER)) == 2)
        assert api.press(old_card, "Approve") == "No longer waiting."
        api.press(api.messages(OWNER)[1], "Approve")
        assert request.wait() is True
        turn.say("Removed.")
        turn.finish()
        api.shows(OWNER, "Removed.")
        api.write(FRIEND, "/stop@agent_bot")
        assert other.wait() == "aborted"
        api.shows(FRIEND, "Stopped.")
        api.write(FRIEND, "/retry")
        assert server.next_turn().session_id == other.session_id


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"TELEGRAM_BOT_TOKEN": ""}, "Set TELEGRAM_BOT_TOKEN"),
        ({"TELEGRAM_BOT_TOKEN": f"{TOKEN}-old", "TURNSYNC_PASSWORD": "open sesame"}, "Telegram refused"),
        ({"TURNSYNC_PASSWORD": "wrong"}, "401"),
    ],
)
def test_bad_credentials_end_it_with_the_cause_and_without_the_token(api, server, tmp_path, variables, cause):
    with pytest.raises(RuntimeError, match=cause), api.bot(tmp_path, server.url, **variables):
        pass
    output = (tmp_path / "bot.log").read_text()
    assert TOKEN not in output
    assert "Traceback" not in output
