"""Our own prompts: when one may go out, which run answers it, and whether it has stalled."""

from turnsync.models import CompactionPart
from turnsync.store import budget, turns
from turnsync.store.fetches import FetchKind
from turnsync.store.mirror import Mirror, Record
from turnsync.store.runs import Ticket


class Prompts:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def may_send(self, session_id: str, now: float) -> bool:
        """A prompt that lands between an idle and the closing of the last message may never be answered."""
        record = self._mirror.records[session_id]
        if record.runs or record.tickets or not record.confirmed:
            return False
        last = record.log and record.log.last
        if now < record.hold_until and not (last and last.info.done):
            self._mirror.wake(record, record.hold_until)
            return False
        return True

    def may_steer(self, session_id: str) -> bool:
        run = self._mirror.records[session_id].live
        return run is not None and not (run.doubted or run.stopping)

    def open(self, session_id: str, prompt_id: str | None, text: str | None) -> Ticket:
        """Call before the prompt goes out, since its frames can beat the server's reply."""
        record = self._mirror.records[session_id]
        ticket = Ticket(
            session_id, self._mirror.next_tick(), prompt_id, text and text.strip(), run=record.live
        )
        if prompt_id and text is None and self._mirror.traits.retries_in_place:
            ticket.prompt_id, ticket.resumes = None, True
        record.tickets += (ticket,)
        record.used = True
        ticket.after = record.open_log().verified
        return ticket

    def has_arrived(self, ticket: Ticket) -> bool:
        """Whether the mirror shows that the server took the prompt."""
        if ticket.resumes and (record := self._mirror.records.get(ticket.session_id)):
            last = record.open_log().last
            if ticket.run or (last and last.born > ticket.born):
                return True
        return bool(ticket.prompt or ticket.result)

    def accepted(self, ticket: Ticket, now: float) -> None:
        self._mirror.now, ticket.accepted = now, True
        if ticket.result is None and ticket.run is None:
            turns.await_start(self._mirror, self._mirror.records[ticket.session_id], ticket)

    def close(self, ticket: Ticket) -> None:
        """The prompt was never delivered, or nobody waits for it any more."""
        if record := self._mirror.records.get(ticket.session_id):
            record.tickets = tuple(each for each in record.tickets if each is not ticket)
            self._mirror.touched.add(record.id)
            budget.review(self._mirror, record)

    def follow(self, session_id: str) -> Ticket | None:
        record = self._mirror.records[session_id]
        if record.live is None:
            return None
        ticket = self.open(session_id, None, None)
        ticket.accepted = True
        if not any(entry.is_prompt for entry in record.live.entries):
            self._mirror.fetches.ensure(FetchKind.TRANSCRIPT, session_id)
        return ticket

    def is_recoverable(self, ticket: Ticket, *, compacted_only: bool) -> bool:
        """Whether sending the prompt again elsewhere could repeat nothing that the turn has done."""
        record, run = self._mirror.records.get(ticket.session_id), ticket.run
        if record is None or run is None or record.info.parent_id or record.info.shared:
            return False
        if run.eventful or sum(entry.is_prompt for entry in run.entries) > 1:
            return False
        if any(entry.parts or entry.info.summary for entry in run.entries if entry.is_step):
            return False
        return not compacted_only or _was_compacted(record)


def _was_compacted(record: Record) -> bool:
    entries = record.log.entries if record.log else []
    return any(isinstance(part, CompactionPart) for entry in entries for part in entry.parts.values())
