"""What every chat frontend and bot needs on top of a client, for any framework or platform."""

from turnsync.chat.blocks import STYLE, Block, BlockKind, Bubble, bubbles
from turnsync.chat.conversation import Conversation
from turnsync.chat.outbox import Outbox
from turnsync.chat.paging import pages
from turnsync.chat.screen import View, aview, view
from turnsync.chat.wording import describe

__all__ = [
    "STYLE",
    "Block",
    "BlockKind",
    "Bubble",
    "Conversation",
    "Outbox",
    "View",
    "aview",
    "bubbles",
    "describe",
    "pages",
    "view",
]
