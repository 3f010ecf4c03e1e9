"""The monitor's controls for one request."""

import threading
from collections.abc import Callable
from typing import Any

import ipywidgets  # type: ignore[import-untyped]

from turnsync import AsyncClient, Client, TurnsyncError
from turnsync.display import html_sessions, markup
from turnsync.display.text import one_line
from turnsync.models import Question, Request, RequestKind, Session

FORM_STYLE = """<style>
.turnsync-monitor{max-width:960px;color:var(--jp-widgets-color,inherit)}
.turnsync-monitor .widget-html-content{min-width:0}
.turnsync-request{margin:4px 2px;padding:2px 8px 8px;border-left:3px solid #e59b0b;border-radius:0 4px 4px 0;
background:#e59b0b17}
.turnsync-request .jupyter-button{border-radius:4px}
</style>"""
_VISIBLE_OPTIONS = 6


class RequestForm:
    """Its buttons are bound to this one request, so a click that arrives late cannot settle another."""

    def __init__(
        self,
        client: Client | AsyncClient,
        request: Request,
        session: Session,
        complete: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._client, self._request, self._complete = client, request, complete
        self._buttons: list[Any] = []
        self._inputs: list[tuple[Any, Any]] = []
        self._note = ipywidgets.HTML(layout={"margin": "0 8px"})
        self._say("A click takes effect once no cell is running.")
        name = f"<b>{markup.line(session.title or session.id)}</b>"
        if request.kind is RequestKind.PERMISSION:
            rows = [_html(markup.head(name, markup.muted("asks to use")) + html_sessions.request(request))]
            self._add_button("Approve", lambda: self._send(lambda: client.approve(request)), "primary")
            if request.always:
                self._add_button("Always", lambda: self._send(lambda: client.approve(request, always=True)))
                scope = f"“Always” also allows, from now on: {', '.join(request.always)}"
                rows.append(_html(markup.text(scope, html_sessions.REQUEST_TEXT, "muted")))
        else:
            rows = [_html(markup.head(name, markup.muted("asks")))]
            rows += [row for question in request.questions for row in self._ask(question)]
            self._add_button("Answer", self._answer, "primary")
        self._add_button("Reject", lambda: self._send(lambda: client.reject(request)))
        controls = ipywidgets.HBox(
            [*self._buttons, self._note], layout={"flex_flow": "row wrap", "align_items": "center"}
        )
        self.widget = ipywidgets.VBox([*rows, controls])
        self.widget.add_class("turnsync-request")

    def close(self) -> None:
        _close(self.widget)

    def _add_button(self, label: str, action: Callable[[], None], style: str = "") -> None:
        button = ipywidgets.Button(description=label, button_style=style, layout={"width": "90px"})
        button.on_click(lambda _: None if button.disabled else action())
        self._buttons.append(button)

    def _ask(self, question: Question) -> list[Any]:
        descriptions = dict(zip(question.options, question.descriptions, strict=False))
        options = [
            (one_line(" - ".join(filter(None, (label, descriptions.get(label))))), label)
            for label in question.options
        ]
        shape = {"options": options, "rows": min(max(2, len(options)), _VISIBLE_OPTIONS)}
        picker = (
            ipywidgets.SelectMultiple(**shape)
            if question.multiple
            else ipywidgets.Select(value=None, **shape)
        )
        typed = ipywidgets.Text(placeholder="Or type an answer" if options else "Type an answer")
        picker.layout.width = typed.layout.width = "auto"
        picker.layout.display = None if options else "none"
        self._inputs.append((picker, typed))
        return [_html(markup.text(question.text, html_sessions.REQUEST_TEXT)), picker, typed]

    def _answer(self) -> None:
        answers = [_choices(picker.value, typed.value.strip()) for picker, typed in self._inputs]
        if all(answers):
            self._send(lambda: self._client.answer(self._request, answers))
        else:
            self._say("Choose or type an answer to each question.")

    def _send(self, command: Callable[[], Any]) -> None:
        """A reply can take seconds during an outage, and the kernel must not wait for it."""

        def run() -> None:
            try:
                self._say("Sent." if self._complete(command) else "This request was already settled.")
            except TurnsyncError as error:
                self._say(f"The reply failed. {error}")
                self._enable(True)

        self._enable(False)
        self._say("Sending…")
        threading.Thread(target=run, name="turnsync-reply", daemon=True).start()

    def _enable(self, enabled: bool) -> None:
        for button in self._buttons:
            button.disabled = not enabled

    def _say(self, note: str) -> None:
        self._note.value = markup.root(markup.text(note, html_sessions.REQUEST_TEXT, "muted"))


def _choices(picked: tuple[str, ...] | str | None, typed: str) -> list[str]:
    """Typed text adds to a multiple choice, and replaces a single one."""
    chosen = [*picked, typed] if isinstance(picked, tuple) else [typed or picked]
    return [each for each in chosen if each]


def _html(body: str) -> Any:
    return ipywidgets.HTML(markup.root(body))


def _close(widget: Any) -> None:
    """ipywidgets keeps every widget until it is closed, and closing one leaves its parts open."""
    widget.close()
    for part in (
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ):
        if part is not None:
            _close(part)
