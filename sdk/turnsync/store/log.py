"""One session's messages, in the server's order."""

from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile

from turnsync.models import CompactionPart, FilePart, Message, Part, ReasoningPart, Role, TextPart, ToolPart
from turnsync.store.entry import Entry, OpenText
from turnsync.store.facts import MessageUpdated, TranscriptSnapshot
from turnsync.store.tombstones import Tombstones

_REMEMBERED_REMOVALS = 1000
_BYTES_PER_OBJECT = 400


class Log:
    __slots__ = (
        "_parts_size",
        "by_id",
        "entries",
        "fetched",
        "removed",
        "revision",
        "stale",
        "streaming",
        "verified",
    )

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.by_id: dict[str, Entry] = {}
        self.streaming: dict[str, OpenText] = {}
        self.removed = Tombstones(_REMEMBERED_REMOVALS)
        # The tick at which frames were last known to be missing, or 0.
        self.stale = 0
        self.fetched = False
        # The newest message that a snapshot has shown. Whatever was missed comes after it.
        self.verified: str | None = None
        # Rises whenever text may have changed anywhere but at its end.
        self.revision = 0
        self._parts_size = 0

    @property
    def size(self) -> int:
        """Roughly the bytes that it holds. A running total, since it is read at the end of every turn."""
        growing = sum(text.length for text in self.streaming.values())
        return _BYTES_PER_OBJECT * len(self.entries) + self._parts_size + growing

    @property
    def last(self) -> Entry | None:
        return self.entries[-1] if self.entries else None

    def position(self, entry: Entry) -> int:
        """Searches from the end, where nearly all the work happens."""
        return next(at for at in range(len(self.entries) - 1, -1, -1) if self.entries[at] is entry)

    def mark_stale(self, tick: int, *, holes: bool = False) -> None:
        self.stale = tick
        if holes:
            for text in self.streaming.values():
                text.incomplete, text.entry.view = True, None

    def add(self, message: Message, tick: int) -> Entry:
        entry = self.by_id[message.id] = Entry(message, tick)
        entry.after_hole = bool(self.stale)
        self.entries.append(entry)
        return entry

    def put(self, entry: Entry, part: Part, tick: int, *, streamed: bool) -> None:
        if f"{entry.id} {part.id}" in self.removed:
            return
        old = entry.parts.get(part.id)
        self.revision += entry.put(part, tick, streamed=streamed)
        if entry.info.role is Role.USER and not isinstance(part, CompactionPart):
            entry.typed |= not (isinstance(part, TextPart) and part.synthetic)
        kept = entry.parts[part.id]
        self._parts_size += _size_of(kept) - (_size_of(old) if old else 0)
        if isinstance(kept, OpenText):
            self.streaming[part.id] = kept
        else:
            self.streaming.pop(part.id, None)

    def drop_part(self, entry: Entry, part_id: str) -> None:
        if part := entry.parts.pop(part_id, None):
            self._parts_size -= _size_of(part)
            self.streaming.pop(part_id, None)
            entry.view = None
            self.revision += 1

    def remove(self, entry: Entry, *, and_later: bool) -> list[Entry]:
        at = self.position(entry)
        span = slice(at, None if and_later else at + 1)
        gone = self.entries[span]
        if any(each.id == self.verified for each in gone):
            self.verified = self.entries[at - 1].id if at else None
        del self.entries[span]
        self._forget(gone)
        for each in gone:
            self.removed.add(each.id)
        return gone

    def _forget(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            del self.by_id[entry.id]
            self._parts_size -= sum(map(_size_of, entry.parts.values()))
            for text in entry.open_texts():
                self.streaming.pop(text.id, None)
        self.revision += 1

    def merge(self, snapshot: TranscriptSnapshot, asked: int, running: Collection[Entry]) -> list[Entry]:
        """Adopt a fetched transcript, keeping whatever is newer here. Returns the entries that changed."""
        fetched = {news.message.id: news for news in snapshot.messages if news.message.id not in self.removed}
        start = 0 if snapshot.whole else self._covered_from(fetched, asked)
        local = self.entries[start:]
        before = {entry.id: entry.frozen() for entry in local}
        new_roles = {news.message.role for news in fetched.values() if news.message.id not in self.by_id}

        # A message that the snapshot lacks was removed, unless it may be newer than the snapshot.
        following: dict[str | None, list[Entry]] = {}
        newest_shared = next((entry for entry in reversed(local) if entry.id in fetched), None)
        gone: list[Entry] = []
        anchor, trailing = None, newest_shared is None
        for entry in local:
            if entry.id in fetched:
                anchor, trailing = entry.id, entry is newest_shared
            elif entry.provisional:
                stored = entry.info.role in new_roles and (entry.info.done or entry not in running)
                (gone if stored else following.setdefault(None if trailing else anchor, [])).append(entry)
            elif trailing and (
                entry.born > asked
                or snapshot.may_lag
                or (entry in running and not _was_replaced(entry, snapshot))
            ):
                following.setdefault(None, []).append(entry)
            else:
                gone.append(entry)
        self._forget(gone)

        merged: list[Entry] = []
        for news in fetched.values():
            entry = self._adopt(news, asked, snapshot.may_lag)
            if merged and merged[-1].id not in before:
                entry.opens = None  # What the stream showed was about another neighbour.
            merged.append(entry)
            merged += following.get(news.message.id, ())
        self.entries[start:] = merged + following.get(None, [])
        self.fetched, self.verified = True, next(reversed(fetched), None)
        if self.stale < asked:
            self.stale = 0
            for entry in local:
                entry.after_hole = False
        return gone + [entry for entry in merged if before.get(entry.id) != entry.frozen()]

    def _covered_from(self, fetched: Mapping[str, MessageUpdated], asked: int) -> int:
        """Where in our messages a tail begins."""
        known = [self.by_id[message_id] for message_id in fetched if message_id in self.by_id]
        if known:
            return self.position(known[0])
        oldest = next((news.message.created_at for news in fetched.values()), None)

        def is_covered(entry: Entry) -> bool:
            written = entry.info.created_at
            return entry.provisional or (written >= oldest if written and oldest else entry.born > asked)

        return len(self.entries) - sum(1 for _ in takewhile(is_covered, reversed(self.entries)))

    def _adopt(self, news: MessageUpdated, asked: int, may_lag: bool) -> Entry:
        message = news.message
        entry = self.by_id.get(message.id)
        if entry is None:
            entry = self.by_id[message.id] = Entry(message, asked)
        newer_here, entry.after_hole = entry.tick > asked, False
        if not (newer_here and entry.info.done == message.done) or news.ends:
            entry.update(news)
        for part in message.parts:
            if not newer_here or part.id not in entry.parts or getattr(part, "done", True):
                self.put(entry, part, asked, streamed=False)
        order = dict.fromkeys(part.id for part in message.parts if part.id in entry.parts)
        if message.done and not (newer_here or may_lag or entry.interrupted):
            for part_id in entry.parts.keys() - order:
                self.drop_part(entry, part_id)
        self.revision += list(order) != list(entry.parts)[: len(order)]
        entry.parts = {part_id: entry.parts[part_id] for part_id in order} | entry.parts
        if message.done and not entry.has_open_parts:
            entry.set_interrupted(False)
        return entry


def _size_of(part: Part | OpenText) -> int:
    """Without the text of an open part, which grows."""
    match part:
        case TextPart() | ReasoningPart():
            return _BYTES_PER_OBJECT + len(part.text)
        case ToolPart():
            return _BYTES_PER_OBJECT + len(part.output) + len(str(part.input))
        case FilePart():
            return _BYTES_PER_OBJECT + len(part.url)
    return _BYTES_PER_OBJECT


def _was_replaced(entry: Entry, snapshot: TranscriptSnapshot) -> bool:
    """Steps never overlap, so a step that is missing although a later one is stored was discarded."""
    steps = (news.message for news in reversed(snapshot.messages) if news.message.role is Role.ASSISTANT)
    began, later = entry.info.created_at, next((step.created_at for step in steps), None)
    return entry.is_step and began is not None and later is not None and began < later
