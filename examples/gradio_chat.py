"""A Gradio chat for an agent server.

    python examples/gradio_chat.py [URL] [--port 7860]

With no URL it talks to a scripted agent. TURNSYNC_PASSWORD or TURNSYNC_TOKEN signs in to a real one.
The page keeps only a session's id, in its address, and draws the rest from the mirror.
"""

import argparse
import os
import sys
from functools import lru_cache, partial
from html import escape

import gradio as gr
from markdown_it import MarkdownIt
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

import turnsync
from turnsync import chat
from turnsync.testing import ScriptedServer, demo_agent

# Gradio's own Markdown would load any image that an answer names.
markdown = lru_cache(5000)(
    MarkdownIt("js-default").disable(["image", "link", "autolink", "reference"]).render
)
READ_ADDRESS = "() => new URLSearchParams(location.search).get('session') ?? ''"
WRITE_ADDRESS = "id => history.replaceState(null, '', '?session=' + encodeURIComponent(id))"
MARKS = {"working": "Working · ", "retrying": "Retrying · ", "waiting": "Waiting · "}
QUIET = {"show_progress": "hidden", "api_visibility": "private"}
STYLE = """
#sessions label { width: 100% }
#sessions label span { overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
#transcript [aria-label=Clear] { display: none }
#transcript .message-row .ts-block { margin: .3em 0 }
.notice { padding: .5em .8em; border-radius: 6px; background: #f5a62333 }
"""


def attempt(command, *arguments):
    try:
        return command(*arguments)
    except (turnsync.TurnsyncError, ValueError) as error:
        raise gr.Error(escape(str(error)), print_exception=False) from None


def on_click(button, command, *arguments, inputs=()):
    def clicked(*values):
        attempt(command, *arguments, *values)

    button.click(clicked, list(inputs), **QUIET)


def show_request(client, request):
    if not request.questions:
        gr.HTML(chat.Block(chat.BlockKind.PLAIN, chat.describe(request)).html(), container=True, padding=True)
    answers = []
    for question in request.questions:
        options = {"multiselect": question.multiple, "allow_custom_value": True, "interactive": True}
        answers.append(gr.Dropdown(question.options, value=None, label=chat.describe(question), **options))

    def answer(*given):
        if not all(given):
            raise ValueError("Answer each question first.")
        client.answer(request, given)

    with gr.Row():
        if request.questions:
            on_click(gr.Button("Answer", variant="primary"), answer, inputs=answers)
        else:
            on_click(gr.Button("Approve", variant="primary"), client.approve, request)
        if request.always:
            on_click(gr.Button("Always"), client.approve, request, True)
        on_click(gr.Button("Reject"), client.reject, request)


def build(client):
    with gr.Blocks(title="turnsync chat", analytics_enabled=False, fill_height=True) as app:
        current = gr.Textbox(visible="hidden")
        requests, drawn = gr.State(()), gr.State({})
        with gr.Sidebar():
            new = gr.Button("New chat")
            sessions = gr.Radio(label="Sessions", container=False, elem_id="sessions")
        notice = gr.HTML()
        hint = "Write below to start a session, or pick one from the list."
        options = {"render_markdown": False, "latex_delimiters": [], "buttons": [], "show_label": False}
        transcript = gr.Chatbot(placeholder=hint, scale=1, height=None, elem_id="transcript", **options)

        with gr.Column(scale=0):

            @gr.render(requests, triggers=[requests.change], show_progress="hidden")
            def show_requests(waiting):
                for request in waiting:
                    show_request(client, request)

        with gr.Row(equal_height=True):
            status = gr.HTML(scale=1)
            stop, retry = (
                gr.Button(name, size="md", scale=0, interactive=False) for name in ("Stop", "Retry")
            )
        prompt = gr.Textbox(label="Prompt", placeholder="Message the agent", container=False, submit_btn=True)

        def draw(session_id, before):
            view = chat.view(client, session_id)
            blocks = [(bubble.role.value, block) for bubble in view.bubbles for block in bubble.blocks]
            rows = [(MARKS.get(state, "") + title, key) for key, title, state in view.sessions]
            now = {
                sessions: gr.update(choices=rows, value=view.session and session_id),
                notice: view.notice and f'<div class="notice">{escape(view.notice)}</div>',
                transcript: [{"role": role, "content": block.html(markdown)} for role, block in blocks],
                requests: view.requests,
                status: escape(view.status),
                stop: gr.update(interactive=view.can_stop),
                retry: gr.update(interactive=view.can_retry),
            }
            # Sending only what changed keeps the reader's place, selection and half-typed answers.
            marks = {part._id: hash(repr(value)) for part, value in now.items()}
            changed = {part: value for part, value in now.items() if marks[part._id] != before.get(part._id)}
            return changed | {drawn: marks}

        def send(session_id, text):
            if text.strip():
                if session_id not in client.sessions:
                    session_id = client.create_session(" ".join(text.split())[:60]).id
                client.send(session_id, text)
            return session_id, ""

        parts = [sessions, notice, transcript, requests, status, stop, retry, drawn]
        gr.Timer(0.3).tick(draw, [current, drawn], parts, concurrency_limit=None, **QUIET)
        prompt.submit(partial(attempt, send), [current, prompt], [current, prompt], **QUIET)
        on_click(stop, client.abort, inputs=[current])
        on_click(retry, client.retry, inputs=[current])
        app.load(None, None, current, js=READ_ADDRESS)
        current.change(None, current, js=WRITE_ADDRESS)
        sessions.input(None, sessions, current, js="id => id")
        new.click(None, None, current, js="() => ''")
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", nargs="?", help="the agent server")
    parser.add_argument("--port", type=int, default=7860)
    arguments = parser.parse_args()
    password, token = os.getenv("TURNSYNC_PASSWORD"), os.getenv("TURNSYNC_TOKEN")
    try:
        client = turnsync.connect(
            arguments.url or ScriptedServer(demo_agent).url, password=password, token=token
        )
    except (turnsync.TurnsyncError, ValueError) as error:
        sys.exit(str(error))
    # Whoever reaches the page drives the agent, so it is served to this machine only.
    local_names = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    build(client).launch(
        server_name="127.0.0.1",
        server_port=arguments.port,
        share=False,
        app_kwargs={"middleware": [local_names]},
        run_history=False,
        ssr_mode=False,
        footer_links=[],
        css=chat.STYLE + STYLE,
    )
