"""A chat tied to a session of the scripted server."""

import asyncio
from contextlib import AsyncExitStack

import pytest

import turnsync
from tests.clients import Blocking, Loop, await_state
from tests.rig.process import wait_for
from turnsync.chat import Conversation, Outbox
from turnsync.testing import ScriptedServer


class Chat(Outbox):
    def __init__(self):
        super().__init__(interval=0)
        self.texts, self.buttons, self.typed = [], {}, 0

    async def send(self, text, buttons):
        self.buttons |= {label: key for key, label in buttons.items()}
        self.texts.append(text)
        return len(self.texts) - 1

    async def edit(self, message_id, text):
        self.texts[message_id] = text

    async def delete(self, message_id):
        self.texts[message_id] = ""

    async def typing(self):
        self.typed += 1

    def retry_after(self, error):
        return None

    def shows(self, text):
        wait_for(lambda: any(text in each for each in self.texts), what=repr(text))


class Bot:
    def __init__(self, server, loop, stack):
        self.chat, self._loop = Chat(), loop
        client = loop.run(stack.enter_async_context(turnsync.aconnect(server.url)))
        self.client = Blocking(client, loop)
        self.talk = Blocking(loop.run(stack.enter_async_context(Conversation(client, self.chat, "A"))), loop)

    def press(self, label):
        async def pressed():
            return self.talk.target.press(key)

        key = wait_for(lambda: self.chat.buttons.get(label), what=label)
        return self._loop.run(pressed())

    def settle(self):
        self.client.resync()
        self._loop.run(asyncio.sleep(0))


@pytest.fixture
def server():
    with ScriptedServer(manual=True) as server:
        yield server


@pytest.fixture
def start(server):
    loop, stack = Loop(), AsyncExitStack()
    yield lambda: Bot(server, loop, stack)
    loop.run(stack.aclose())
    loop.close()


@pytest.fixture
def bot(start):
    return start()


@pytest.fixture
def turn(bot, server):
    bot.talk.hear("Go")
    return server.next_turn()


def test_queued_prompts_get_one_answer_each_in_order(bot, server, turn):
    bot.talk.hear("And then")
    wait_for(lambda: bot.chat.typed)
    turn.say("First.")
    turn.finish()
    server.next_turn().finish()
    bot.chat.shows("without a reply")
    bot.settle()
    assert bot.chat.texts == ["First.", "Finished without a reply."]


def test_an_answer_that_ended_during_an_outage_arrives(bot, server, turn):
    turn.say("Half")
    bot.chat.shows("Half")
    with server.outage():
        turn.say(" and the rest.")
        turn.finish()
    bot.chat.shows("the rest")
    assert bot.chat.texts == ["Half and the rest."]


def test_leaving_a_conversation_delivers_the_answer_that_has_just_ended(bot, turn):
    bot.chat.interval = 0.5
    turn.say("Half")
    bot.chat.shows("Half")
    turn.say(" and the rest.")
    turn.finish()
    await_state(bot.client, turn.session_id, "idle")
    bot.talk.__aexit__()
    assert bot.chat.texts == ["Half and the rest."]


def test_a_failure_follows_the_text_and_can_be_retried(bot, server, turn):
    turn.say("Half")
    turn.fail("No credit")
    bot.chat.shows("Half\n\nFailed: No credit")
    bot.talk.retry()
    assert server.next_turn().synthetic


def test_a_grandchilds_request_is_offered_and_an_unrelated_one_is_not(bot, server, turn, caplog):
    server.start_turn(server.create_session("Other")).ask_permission("cat secrets")
    request = turn.subagent().subagent().ask_permission("rm -rf build")
    assert bot.press("Always")
    request.wait()
    assert request.reply == "always"
    bot.chat.shows("Always approved.")
    assert bot.chat.texts == ["Allow bash?\nrm -rf build\n\n“Always” also allows: rm *\n\nAlways approved."]
    assert not caplog.records


def test_buttons_die_with_their_request(bot, server, turn):
    turn.ask_permission("rm -rf build")
    bot.chat.shows("rm -rf build")
    bot.talk.stop()
    bot.chat.shows("No longer waiting.")
    bot.chat.shows("Stopped.")
    assert not bot.press("Approve")
    assert not server.requests_to("POST /permission/*")


def test_a_press_that_the_server_refuses_can_be_made_again(bot, server, turn):
    request = turn.ask_permission("rm -rf build")
    server.fail_next("POST /permission/*", 400)
    bot.press("Approve")
    bot.chat.shows("That did not reach the agent")
    assert bot.press("Approve")
    assert request.wait()


def test_questions_take_a_button_or_typed_text(bot, server, turn):
    request = turn.ask_question("Which one?", ["SQLite", "PostgreSQL"])
    bot.press("SQLite")
    request.wait()
    assert request.answers == [["SQLite"]]

    request = turn.ask_question("Which ones?", ["Red", "Blue"], multiple=True)
    bot.chat.shows("Which ones?")
    bot.talk.hear("red, teal")
    request.wait()
    assert request.answers == [["Red", "teal"]]
    assert len(server.prompts) == 1


def test_several_questions_are_asked_in_turn_and_answered_together(bot, server, turn):
    questions = [{"question": text, "options": [{"label": f"{text} yes"}]} for text in ("One", "Two")]
    asked = {"id": "que_1", "sessionID": turn.session_id, "questions": questions}
    server.emit({"type": "question.asked", "properties": asked})
    bot.press("One yes")
    bot.press("Two yes")
    assert server.wait_for_request("POST /question/*").json == {"answers": [["One yes"], ["Two yes"]]}


def test_the_newest_session_with_the_title_is_taken_up_with_turns_that_others_start(start, server):
    server.create_session("A", age=100)
    turn = server.start_turn(server.create_session("A"))
    bot = start()
    turn.say("Begun before.")
    bot.chat.shows("Begun before.")
    with server.hold_next("GET /session/*/message"):
        turn.finish()
        await_state(bot.client, turn.session_id, "idle")
        server.start_turn(turn.session_id).say("Begun elsewhere.")
        await_state(bot.client, turn.session_id, "working")
    bot.chat.shows("elsewhere")
    assert bot.chat.texts == ["Begun before.", "Begun elsewhere."]


def test_starting_over_stops_the_old_session_and_a_deleted_one_is_replaced(bot, server, turn):
    bot.talk.start_over()
    assert turn.wait() == "aborted"
    fresh = bot.talk.session.id
    bot.client.delete_session(fresh)
    bot.talk.hear("Again")
    assert server.next_turn().session_id not in (turn.session_id, fresh)


def test_commands_that_cannot_be_done_say_why(bot, server):
    bot.talk.stop()
    bot.chat.shows("Not stopped: Nothing is running.")
    bot.talk.retry()
    bot.chat.shows("Not retried: This chat has no session yet.")
    server.fail_next("POST /session", 400)
    bot.talk.hear("Go")
    bot.chat.shows("Not sent: ")
