"""Sessions, prompts and history on Hermes Studio."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

import turnsync
from tests.clients import PATIENCE, await_state, read_text, until
from tests.rig import scripts
from tests.rig.hermes import TOKEN
from tests.rig.hermes_agent import Gate, ScriptedStudio
from tests.rig.process import wait_for
from turnsync.store import FetchKind


@pytest.fixture
def studio():
    with ScriptedStudio() as studio:
        studio.add_session("s")
        yield studio


@pytest.fixture
def client(studio):
    with turnsync.connect(studio.url, token=TOKEN) as client:
        yield client


def prompts_in(studio, session_id="s"):
    return [row["content"] for row in studio.conversation(session_id).stored if row["role"] == "user"]


def test_a_new_session_lasts_until_its_first_prompt_gives_it_to_the_server(studio, client):
    session = client.create_session(title="Review", directory="/elsewhere")
    client.resync()
    assert (client.sessions[session.id].state, client.messages(session.id)) == ("idle", ())
    client.send(session.id, scripts.text()).wait(PATIENCE)
    client.resync()
    stored = studio.conversation(session.id).info
    assert (stored["title"], stored["workspace"]) == ("Review", "/elsewhere")
    assert client.sessions[session.id].title == "Review"


def test_the_very_first_prompt_of_a_new_installation_is_sent():
    with ScriptedStudio() as studio, turnsync.connect(studio.url, token=TOKEN) as client:
        assert client.ask(scripts.text("Hello"), timeout=PATIENCE).text == "Hello"


def test_only_one_directory_is_mirrored(studio):
    studio.add_session("other", workspace="/elsewhere")
    with turnsync.connect(studio.url, token=TOKEN, directory="/elsewhere") as client:
        assert list(client.sessions) == ["other"]


def test_a_prompt_does_not_bring_back_a_deleted_session(studio, client):
    studio.rest("DELETE", ("hermes", "sessions", "s"), {})
    with pytest.raises(turnsync.SessionNotFound):
        client.send("s", "Go")
    assert studio.commands("run") == []


def test_the_same_prompt_in_the_same_second_gets_its_own_turn_each_time(studio, client):
    studio.now, prompt = studio.clock(), scripts.text("Again")
    results = [client.send("s", prompt).wait(PATIENCE) for _ in range(3)]
    assert [each.text for each in results] == 3 * ["Again"]
    assert [each.id for result in results for each in result.messages] == [m.id for m in client.messages("s")]
    assert len(client.messages("s")) == 6


def test_a_prompt_is_recognised_after_the_servers_clock_went_back(studio, client):
    client.messages("s")
    client.send("s", scripts.text()).wait(PATIENCE)
    studio.now = studio.clock() - 60
    assert client.send("s", scripts.text("Later")).wait(PATIENCE).text == "Later"


@pytest.mark.parametrize("arrives", [True, False])
def test_a_prompt_whose_receipt_is_lost_runs_once_although_an_older_one_reads_the_same(studio, arrives):
    prompt = scripts.text("New")
    studio.add_session("s", turns=[(prompt, "Old")])

    def lose_once(socket, **run):
        del studio.on_run
        studio.cut()
        if arrives:
            studio.on_run(socket, **run)

    studio.on_run = lose_once
    with turnsync.connect(studio.url, token=TOKEN) as client:
        assert client.send("s", prompt).wait(PATIENCE).text == "New"
    assert prompts_in(studio) == [prompt, prompt]


def test_a_prompt_that_the_server_queues_behind_anothers_gets_its_own_answer(studio, client):
    def overtake(socket, **run):
        del studio.on_run
        studio.on_run(None, "s", input=scripts.gated("theirs"))
        studio.on_run(socket, **run)

    studio.on_run = overtake
    turn = client.send("s", scripts.text("Ours"))
    studio.gates["theirs"].release()
    assert (turn.wait(PATIENCE).outcome, "".join(turn.text_stream)) == ("completed", "Ours")


def test_a_prompt_that_the_server_refuses_fails_with_its_reason(studio, client):
    client.send("s", scripts.text("Earlier")).wait(PATIENCE)
    refusal = {"error": "Agent Bridge is not reachable"}
    studio.on_run = lambda socket, session_id, **_: studio.send([socket], session_id, "run.failed", refusal)
    result = client.send("s", "Go").wait(PATIENCE)
    assert (result.outcome, result.text, result.error) == ("failed", "", refusal["error"])


def test_a_turn_that_ends_before_its_snapshot_waits_for_its_text(studio, client):
    history, refusals = "/api/hermes/sessions/conversations/s/messages/paginated", []

    def answer_at_once(socket, session_id, input, **_):
        studio.routes[history] = lambda: refusals.append(1) or web.Response(status=503)
        studio.prompt("s", input, socket)
        studio.publish("s", "run.started")
        studio.publish("s", "message.delta", delta="Quick")
        studio.publish("s", "run.completed")

    studio.on_run = answer_at_once
    turn = client.send("s", "Go")
    wait_for(lambda: len(refusals) > 1 or turn.result)
    studio.routes.clear()
    assert turn.wait(PATIENCE).text == "Quick"


def test_a_failed_turn_stays_its_own_turn_in_the_history(studio, client):
    for prompt in (scripts.error(), scripts.text("Fine")):
        client.send("s", prompt).wait(PATIENCE)
    assert [(each.outcome, each.text) for each in client.turns("s")] == [
        ("failed", ""),
        ("completed", "Fine"),
    ]
    with turnsync.connect(studio.url, token=TOKEN) as cold:
        assert [each.outcome for each in cold.turns("s")] == ["interrupted", "completed"]


@pytest.mark.parametrize("text", ["/clear", '[{"type":"text","text":"Hi"}]', "[1, 2]"])
def test_a_prompt_is_text_whatever_it_looks_like(client, text):
    result = client.send("s", text).wait(PATIENCE)
    assert (result.messages[0].text, result.text) == (text, scripts.answer(text))


def test_a_model_is_chosen_for_one_turn(studio, client):
    client.send("s", "Go", model="local/org/small").wait(PATIENCE)
    [run] = studio.commands("run")
    assert (run["provider"], run["model"], run["one_shot_model"]) == ("local", "org/small", True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"text": "é" * 200_000}, "under 1 MB"), ({"text": "Go", "model": "small"}, "provider/model")],
)
def test_a_prompt_that_cannot_be_sent_is_refused_at_once(studio, client, options, cause):
    with pytest.raises(ValueError, match=cause):
        client.send("s", **options)
    assert studio.commands("run") == []


def test_an_abort_waits_for_a_cold_agent_to_start(studio, client, monkeypatch):
    monkeypatch.setattr("turnsync.backends.hermes.channel._COLD_START", 0)
    studio.cold_start = Gate()
    turn = client.send("s", scripts.gated("never"))
    assert client.sessions["s"].state == "working"
    with ThreadPoolExecutor(1) as pool:
        aborting = pool.submit(turn.abort)
        studio.await_command("cancel_queued_run")
        client.resync()
        assert studio.commands("abort") == []
        studio.cold_start.release()
        aborting.result(PATIENCE)
    assert turn.wait(PATIENCE).outcome == "aborted"


def test_no_resume_goes_out_while_a_run_starts(studio):
    studio.cold_start = Gate()
    with turnsync.connect(studio.url, token=TOKEN, recheck_after=0.01) as client:
        turn = client.send("s", scripts.text("Whole"))
        studio.cold_start.wait_reached()
        resumes = len(studio.commands("resume"))
        wait_for(lambda: client._commands.driver.store.mirror.fetches.has(FetchKind.STATUS, "s"))
        # It travels behind any resume that has gone out.
        client.messages(client.create_session().id)
        assert [each["session_id"] for each in studio.commands("resume")[resumes:]].count("s") == 0
        studio.cold_start.release()
        assert turn.wait(PATIENCE).text == "Whole"


def test_our_abort_counts_although_its_end_is_lost_and_history_cannot_show_it(studio, client):
    def lose_the_end(socket, session_id):
        studio.cut()
        studio._rooms.clear()
        ScriptedStudio.on_abort(studio, socket, session_id)

    studio.on_abort, prompt = lose_the_end, scripts.gated("middle")
    turn = client.send("s", prompt)
    read_text(turn.text_stream, scripts.head(prompt))
    turn.abort()
    assert (turn.wait(PATIENCE).outcome, turn.result.text) == ("aborted", scripts.head(prompt))


def test_a_question_is_answered(client):
    result = client.send("s", scripts.question(), on_request=lambda _: "blue").wait(PATIENCE)
    assert result.messages[-1].parts[0].output == '{"user_response": "Blue"}'


def test_approving_always_is_passed_on(studio, client):
    client.send("s", scripts.approval("a"))
    [request] = await_state(client, "s", "waiting").requests
    assert request.always == ("creates a file",)
    assert client.approve(request, always=True) is True
    assert [each["choice"] for each in studio.commands("approval.respond")] == ["always"]


def test_an_answer_that_comes_too_late_has_no_effect(studio, client):
    client.send("s", scripts.approval("a"))
    [request] = await_state(client, "s", "waiting").requests
    studio.do(studio._answers.clear)
    assert client.approve(request) is False
    assert studio.commands_run == []


def test_a_long_history_is_paged_whole_and_a_turn_fetches_only_its_tail(studio):
    pairs = [("Again", f"Answer {place}") for place in range(600)]
    conversation, rest = studio.add_session("s", turns=pairs), studio.rest

    def grow_between_pages(method, path, query, body):
        if query.get("offset") == "500":
            conversation.store("command", "/usage")
        return rest(method, path, query, body)

    studio.rest = grow_between_pages
    with turnsync.connect(studio.url, token=TOKEN) as client:
        history = client.messages("s")
        assert [each.text for each in history] == [text for pair in pairs for text in pair]
        studio.requests.clear()
        result = client.send("s", scripts.text()).wait(PATIENCE)
        assert client.messages("s") == (*history, *result.messages)
    assert all("offset=0" in path for _, path in studio.requests if "paginated" in path)


def test_a_cleared_history_is_cleared_in_the_mirror(studio, client):
    client.send("s", scripts.text()).wait(PATIENCE)
    assert len(client.messages("s")) == 2
    studio.conversation("s").stored.clear()
    studio.do(studio.conversation("s").restart)
    studio.publish("s", "session.command", command="clear")
    until(client, lambda: client.messages("s") == ())
