"""A loopback stand-in for the Telegram Bot API, and the example bot running against it.

It is written from the API's documentation and enforces the limits that a bot meets: text of 1 to 4096
UTF-16 units, 64 bytes of callback data, no edit that changes nothing, no edit of a deleted message.
"""

import contextlib
import itertools
import json
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

from tests.clients import PATIENCE
from tests.rig.process import Process, scratch_environment

TOKEN = "1234:stand-in-secret"
EXAMPLE = Path(__file__).parents[2] / "examples" / "telegram_bot.py"
_ME = {"id": 1234, "is_bot": True, "first_name": "Agent", "username": "agent_bot"}


@dataclass
class Posted:
    """A message from the bot. `buttons` maps labels to callback data."""

    id: int
    chat_id: int
    text: str
    buttons: dict[str, str] = field(default_factory=dict)


class Refusal(Exception):
    def __init__(self, status, description, **parameters):
        self.status = status
        self.body = {"ok": False, "error_code": status, "description": description}
        if parameters:
            self.body["parameters"] = parameters


def flood(seconds):
    return Refusal(429, f"Too Many Requests: retry after {seconds}", retry_after=seconds)


class BotApi:
    def __init__(self):
        self.calls = []
        """Each call but the polls, as (method, parameters, status)."""
        self.too_early = []
        """Calls to a chat that came before the wait of a 429 was over."""
        self._posted, self._updates, self._faults, self._banned_until = {}, [], {}, {}
        self._ids = itertools.count(1)
        self._changed = threading.Condition()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.api = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    @contextlib.contextmanager
    def bot(self, root, *arguments, **variables):
        """Run the example as its users do. Its output goes to `root / "bot.log"`."""
        command = [sys.executable, EXAMPLE, "--bot-api", self.url, *arguments]
        environment = scratch_environment(root) | {"TELEGRAM_BOT_TOKEN": TOKEN} | variables
        starts = len(self.called("deleteWebhook"))
        process = Process(command, root, environment, root / "bot.log")
        try:
            process.wait_ready(lambda: len(self.called("deleteWebhook")) > starts)
            yield process
        finally:
            process.kill9()

    # What people do and see

    def write(self, chat_id, text, *, user_id=None, kind="message"):
        message = _message(next(self._ids), chat_id, text) | {"from": _user(user_id or chat_id)}
        self._queue(kind, message)

    def press(self, message, label, *, user_id=None, chat_id=None):
        """Press a button, and return the notice that the bot answers with."""
        chat_id, query_id = chat_id or message.chat_id, str(next(self._ids))
        query = {"id": query_id, "from": _user(user_id or chat_id), "chat_instance": "1"}
        query |= {"data": message.buttons[label], "message": _message(message.id, chat_id, message.text)}
        self._queue("callback_query", query)
        answers = self.until(
            lambda: [each for each in self.called("answerCallbackQuery") if query_id in each.values()]
        )
        return answers[0].get("text")

    def texts(self, chat_id):
        return [each.text for each in self.messages(chat_id)]

    def messages(self, chat_id):
        with self._changed:
            return [each for each in self._posted.values() if each.chat_id == chat_id]

    def called(self, method):
        return [parameters for name, parameters, _ in self.calls if name == method]

    def until(self, condition):
        with self._changed:
            found = self._changed.wait_for(condition, PATIENCE)
            assert found, f"The condition did not come true. The chats hold {list(self._posted.values())}"
            return found

    def shows(self, chat_id, text):
        """Wait for a message that holds this text."""
        return self.until(lambda: [each for each in self.messages(chat_id) if text in each.text])[-1]

    def refuse_next(self, method, *refusals):
        with self._changed:
            self._faults.setdefault(method, []).extend(refusals)

    def remove(self, message):
        with self._changed:
            del self._posted[message.id]

    def _queue(self, kind, content):
        with self._changed:
            self._updates.append({"update_id": next(self._ids), kind: content})
            self._changed.notify_all()

    # What the bot calls

    def respond(self, path, parameters):
        method = path.rpartition("/")[2]
        with self._changed:
            try:
                if path != f"/bot{TOKEN}/{method}":
                    raise Refusal(401, "Unauthorized")
                self._raise_fault(method, parameters.get("chat_id"))
                status, body = 200, {"ok": True, "result": self._act(method, parameters)}
            except Refusal as refusal:
                status, body = refusal.status, refusal.body
            if method != "getUpdates":
                self.calls.append((method, parameters, status))
            self._changed.notify_all()
        return status, body

    def _raise_fault(self, method, chat_id):
        if time.monotonic() < self._banned_until.get(chat_id, 0):
            self.too_early.append(method)
            raise flood(1)
        if self._faults.get(method):
            refusal = self._faults[method].pop(0)
            if refusal.status == 429:
                self._banned_until[chat_id] = time.monotonic() + refusal.body["parameters"]["retry_after"]
            raise refusal

    def _act(self, method, parameters):
        match method:
            case "getMe":
                return _ME
            case "getUpdates":
                offset = int(parameters.get("offset", 0))
                self._updates = [each for each in self._updates if each["update_id"] >= offset]
                self._changed.wait_for(lambda: self._updates, float(parameters.get("timeout", 0)))
                return list(self._updates)
            case "sendMessage":
                return self._store(_read(next(self._ids), parameters))
            case "editMessageText":
                old = self._find(parameters)
                if (new := _read(old.id, parameters)) == old:
                    raise Refusal(400, "Bad Request: message is not modified")
                return self._store(new)
            case "deleteMessage":
                return bool(self._posted.pop(self._find(parameters).id))
            case "deleteWebhook" | "sendChatAction" | "answerCallbackQuery":
                return True
        raise Refusal(404, "Not Found")

    def _find(self, parameters):
        found = self._posted.get(int(parameters["message_id"]))
        if found is None or found.chat_id != int(parameters["chat_id"]):
            raise Refusal(400, "Bad Request: message to edit not found")
        return found

    def _store(self, posted):
        self._posted[posted.id] = posted
        return _message(posted.id, posted.chat_id, posted.text)


def _read(message_id, parameters):
    text = parameters.get("text", "").strip()
    if not 0 < len(text.encode("utf-16-le")) // 2 <= 4096:
        raise Refusal(400, f"Bad Request: message {'is too long' if text else 'text is empty'}")
    rows = json.loads(parameters.get("reply_markup", "{}")).get("inline_keyboard", [])
    buttons = {key["text"]: key["callback_data"] for row in rows for key in row}
    if any(len(data.encode()) > 64 for data in buttons.values()):
        raise Refusal(400, "Bad Request: BUTTON_DATA_INVALID")
    return Posted(message_id, int(parameters["chat_id"]), text, buttons)


def _user(user_id):
    return {"id": user_id, "is_bot": False, "first_name": "User"}


def _message(message_id, chat_id, text):
    chat = {"id": chat_id, "type": "group" if chat_id < 0 else "private"}
    return {"message_id": message_id, "date": int(time.time()), "chat": chat, "text": text}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        status, body = self.server.api.respond(self.path, dict(parse_qsl(form)))
        content = json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
