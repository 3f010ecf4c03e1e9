"""A Telegram bot for a coding agent, with one session per chat.

    TELEGRAM_BOT_TOKEN=... python examples/telegram_bot.py [URL] --allow CHAT_ID

With no URL it talks to a scripted agent. TURNSYNC_PASSWORD or TURNSYNC_TOKEN signs in to a real one.
It refuses everyone who is not allowed, and tells them their id. In a group, allow the group and each member.
"""

import argparse
import asyncio
import os
import sys
from contextlib import AsyncExitStack, suppress

from telegram import InlineKeyboardButton, InlineKeyboardMarkup, LinkPreviewOptions, Update
from telegram.error import BadRequest, InvalidToken, NetworkError, RetryAfter
from telegram.ext import Application, Defaults, TypeHandler

import turnsync
from turnsync.chat import Conversation, Outbox
from turnsync.testing import ScriptedServer, demo_agent

HELP = "Write to prompt the agent.\n/stop ends its turn\n/retry continues a failed one\n/new starts afresh"
COMMANDS = {"/stop": Conversation.stop, "/retry": Conversation.retry, "/new": Conversation.start_over}
os.environ["PTB_TIMEDELTA"] = "true"  # RetryAfter then holds a timedelta


class TelegramOutbox(Outbox):
    """No call sets a parse mode, so Telegram shows the agent's text as it is."""

    def __init__(self, bot, chat_id):
        super().__init__(interval=3 if chat_id < 0 else 1)  # groups take 20 messages a minute
        self.bot, self.chat_id = bot, chat_id

    async def send(self, text, buttons):
        keys = [InlineKeyboardButton(label, callback_data=key) for key, label in buttons.items()]
        keyboard = InlineKeyboardMarkup.from_column(keys) if keys else None
        return (await self.bot.send_message(self.chat_id, text, reply_markup=keyboard)).message_id

    async def edit(self, message_id, text):
        try:
            await self.bot.edit_message_text(text, self.chat_id, message_id)
        except BadRequest as error:
            if "not modified" not in error.message:
                raise

    async def delete(self, message_id):
        await self.bot.delete_message(self.chat_id, message_id)

    async def typing(self):
        await self.bot.send_chat_action(self.chat_id, "typing")

    def retry_after(self, error):
        if isinstance(error, RetryAfter):
            return error.retry_after.total_seconds()
        return 0 if isinstance(error, NetworkError) and not isinstance(error, BadRequest) else None


async def handle(update, context):
    chat, user, press = update.effective_chat, update.effective_user, update.callback_query
    conversations = context.bot_data
    if not (chat and user and chat.id in conversations and user.id in conversations):
        await refuse(update)
    elif press:
        await press.answer(None if conversations[chat.id].press(press.data) else "No longer waiting.")
    elif update.message:
        text = update.message.text or "/help"
        command, _, addressee = text.partition("@")
        if command in COMMANDS and addressee in ("", context.bot.username):
            await COMMANDS[command](conversations[chat.id])
        elif command in (*COMMANDS, "/start", "/help"):
            await update.message.reply_text(HELP)
        else:
            await conversations[chat.id].hear(text)


async def refuse(update):
    chat, user, message = update.effective_chat, update.effective_user, update.message
    if update.callback_query:
        await update.callback_query.answer("You are not allowed to use this bot.")
    elif message and user and (chat.type == "private" or (message.text or "").startswith("/")):
        flags = " ".join(f"--allow={each}" for each in sorted({chat.id, user.id}))
        await message.reply_text(f"You are not allowed to use this bot. Its owner can add: {flags}")


async def run(arguments, bot_token):
    builder = Application.builder().token(bot_token).base_url(f"{arguments.bot_api}/bot")
    # A preview would make Telegram fetch whatever address the agent writes.
    builder.defaults(Defaults(link_preview_options=LinkPreviewOptions(is_disabled=True)))
    app = builder.concurrent_updates(True).build()
    app.add_handler(TypeHandler(Update, handle))
    async with AsyncExitStack() as stack:
        url = arguments.url or stack.enter_context(ScriptedServer(demo_agent)).url
        password, token = os.getenv("TURNSYNC_PASSWORD"), os.getenv("TURNSYNC_TOKEN")
        client = await stack.enter_async_context(turnsync.aconnect(url, password=password, token=token))
        await stack.enter_async_context(app)
        for chat_id in set(arguments.allow):
            conversation = Conversation(client, TelegramOutbox(app.bot, chat_id), f"Telegram chat {chat_id}")
            app.bot_data[chat_id] = await stack.enter_async_context(conversation)
        await app.start()
        stack.push_async_callback(app.stop)
        await app.updater.start_polling(allowed_updates=["message", "callback_query"])
        stack.push_async_callback(app.updater.stop)
        print(f"@{app.bot.username} relays {client.url} for {arguments.allow or 'nobody yet'}", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", nargs="?", help="the agent server")
    parser.add_argument("--allow", type=int, action="append", default=[], metavar="ID", help="a chat or user")
    parser.add_argument("--bot-api", default="https://api.telegram.org", help="your own Bot API server")
    arguments = parser.parse_args()
    bot_token = os.getenv("TELEGRAM_BOT_TOKEN") or sys.exit(
        "Set TELEGRAM_BOT_TOKEN. @BotFather gives you one."
    )
    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(run(arguments, bot_token))
    except InvalidToken:  # its own message quotes the token
        sys.exit("Telegram refused TELEGRAM_BOT_TOKEN.")
    except NetworkError as error:
        sys.exit(f"Telegram could not be reached: {error}")
    except (turnsync.TurnsyncError, ValueError) as error:
        sys.exit(str(error))
