"""A Streamlit chat for an agent server.

    python examples/streamlit_chat.py [URL] [--port 8501]

With no URL it talks to a scripted agent. TURNSYNC_PASSWORD or TURNSYNC_TOKEN signs in to a real one.
The page keeps only a session's id, in its address, and draws the rest from the mirror.
"""

import argparse
import os
import re
import sys
from functools import partial

import streamlit as st
from markdown_it import MarkdownIt
from streamlit.web import cli

import turnsync
from turnsync import chat
from turnsync.testing import ScriptedServer, demo_agent

# Whoever reaches the page drives the agent, so it is served to this machine only.
FLAGS = """--server.address=127.0.0.1 --server.allowedHosts=127.0.0.1 --server.allowedHosts=localhost
--browser.gatherUsageStats=false --server.headless=true --server.fileWatcherType=none
--client.toolbarMode=minimal"""
RECENT = 20  # each redraw sends every bubble that is shown
ICONS = {"working": "spinner", "retrying": ":material/sync_problem:", "waiting": ":material/front_hand:"}
STYLE = """
[data-stale=true] { opacity: 1 !important }
[data-testid=stSidebar] button { padding: 0 .75rem }
[data-testid=stSidebar] button > div { justify-content: start }
"""


@st.cache_resource(show_spinner=False)
def connect(url):
    """One client for all tabs and reruns."""
    password, token = os.getenv("TURNSYNC_PASSWORD"), os.getenv("TURNSYNC_TOKEN")
    return turnsync.connect(url or ScriptedServer(demo_agent).url, password=password, token=token)


@st.cache_data(show_spinner=False, max_entries=5000)
def markdown(text):
    """st.markdown would load any image that an answer names."""
    return MarkdownIt("js-default").disable(["image", "link", "autolink", "reference"]).render(text)


def literal(text):
    """Streamlit reads labels as Markdown. A word joiner after each colon also stops its :shortcodes:."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text).replace(":", ":\u2060")


def attempt(command, *arguments):
    try:
        command(*arguments)
        st.session_state.problem = ""
    except (turnsync.TurnsyncError, ValueError) as error:
        st.session_state.problem = str(error)


def button(label, command, *arguments, **options):
    if st.button(label, **options):
        attempt(command, *arguments)


def select(session_id):
    st.query_params["session"] = session_id


def send(client, text):
    if st.query_params.get("session") not in client.sessions:
        select(client.create_session(" ".join(text.split())[:60]).id)
    client.send(st.query_params["session"], text)


@st.fragment
def show_prompt(client):
    if "unsent" in st.session_state:
        st.session_state.prompt = st.session_state.pop("unsent")
    # Beside timed fragments, an on_submit callback can fire twice and a full rerun can blank the page.
    if text := st.chat_input("Message the agent", key="prompt"):
        attempt(send, client, text)
        if st.session_state.problem:
            st.session_state.unsent = text
            st.rerun(scope="fragment")


def show_request(client, request):
    with st.container(border=True):
        if not request.questions:
            st.html(chat.Block(chat.BlockKind.PLAIN, chat.describe(request)).html())
        answers = []
        for number, question in enumerate(request.questions):
            st.text(chat.describe(question))
            pick = st.multiselect if question.multiple else partial(st.selectbox, index=None)
            options = {"accept_new_options": True, "label_visibility": "collapsed"}
            answers.append(pick("Answer", question.options, key=f"{request.id}-{number}", **options))
        # Keyed by request, so that a late click cannot land on the next one.
        with st.container(horizontal=True):
            yes = {"key": f"yes-{request.id}", "type": "primary"}
            if request.questions:
                button("Answer", client.answer, request, answers, disabled=not all(answers), **yes)
            else:
                button("Approve", client.approve, request, **yes)
            if request.always:
                button("Always", client.approve, request, True, key=f"always-{request.id}")
            button("Reject", client.reject, request, key=f"no-{request.id}")


@st.fragment(run_every=0.5)
def show_sessions(client):
    button("New chat", select, "", icon=":material/add:", width="stretch")
    for session_id, title, state in chat.view(client, None).sessions:
        kind = "secondary" if session_id == st.query_params.get("session") else "tertiary"
        look = {"icon": ICONS.get(state, ":material/chat_bubble:"), "type": kind, "width": "stretch"}
        button(literal(title), select, session_id, key=session_id, wrap=False, **look)


@st.fragment(run_every=0.3)
def show_session(client):
    view = chat.view(client, st.query_params.get("session"))
    # Each part has a container, so that it keeps its place and its state when the one above grows.
    with st.container():
        is_cut = len(view.bubbles) > RECENT and not st.toggle("Show earlier messages")
        for bubble in view.bubbles[-RECENT:] if is_cut else view.bubbles:
            with st.chat_message(bubble.role.value):
                for block in bubble.blocks:
                    st.html(block.html(markdown))
        if not view.session:
            st.caption("Write below to start a session, or pick one from the list.")
    with st.container():
        for request in view.requests:
            show_request(client, request)
    with st.container(horizontal=True, vertical_alignment="center"):
        if view.can_stop:
            button("Stop", client.abort, view.session.id, icon=":material/stop:")
        if view.can_retry:
            button("Retry", client.retry, view.session.id, icon=":material/refresh:")
        st.text(view.status)
    for notice in filter(None, (view.notice, st.session_state.get("problem"))):
        st.warning(literal(notice))


def show_page(url):
    st.set_page_config(page_title="turnsync chat")
    if not st.get_option("server.address"):
        st.error(
            "This page would be open to your whole network. Start it with `python`, not `streamlit run`."
        )
        return
    try:
        client = connect(url)
    except (turnsync.TurnsyncError, ValueError) as error:
        st.error(literal(str(error)))
        return
    st.html(f"<style>{chat.STYLE}{STYLE}</style>")
    with st.bottom:
        show_prompt(client)
    with st.sidebar:
        show_sessions(client)
    show_session(client)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", nargs="?", help="the agent server")
    parser.add_argument("--port", type=int, default=8501)
    arguments = parser.parse_args()
    if st.runtime.exists():
        show_page(arguments.url)
    else:
        cli.main(["run", __file__, *FLAGS.split(), f"--server.port={arguments.port}", "--", *sys.argv[1:]])
