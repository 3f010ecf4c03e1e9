"""Plays a recording of the real Agenta over sockets, as fast as its clients read.

At each recorded snapshot the server holds exactly what was recorded. Between two, it holds what the
frames so far and the rows' own times imply. Its clock is the recording's.
"""

import copy
import json
from datetime import datetime, timedelta

from tests.rig.agenta import AgentaServer, Stored, flags

# The recording's clock is matched to the server's at the first prompt, to about this much.
_SLACK = timedelta(seconds=0.06)


class Replay(AgentaServer):
    """`stages()` plays it. Prompts and answers happen by themselves, unless a `player` makes them."""

    def __init__(self, path):
        super().__init__()
        lines = [json.loads(line) for line in path.read_text().splitlines()][1:]
        first = next(at for at, line in enumerate(lines) if line["kind"] == "invoke-request")
        self._lines = lines[first:]
        self.session_id = self._lines[0]["body"]["session_id"]
        snapshots = [line for line in self._lines if line["kind"] == "snapshot"]
        self._log = snapshots[-1]["records"]["records"]
        self._rows = sorted(snapshots[-1]["interactions"]["interactions"], key=lambda row: row["created_at"])
        self._unstarted = list(dict.fromkeys(record["turn_id"] for record in self._log))
        began = next(line["t"] for line in self._lines if "lifecycle" in line.get("bytes", ""))
        self._zero = datetime.fromisoformat(self._log[0]["timestamp"]) - timedelta(seconds=began)
        self._line = self._lines[0]
        self._reply = None
        self._stored = self.name(self.session_id)

    def now(self):
        return self._zero + timedelta(seconds=self._line["t"])

    def invoke(self, body):
        recorded = self._line["body"]
        assert (body["session_id"], body["data"]["inputs"]) == (self.session_id, recorded["data"]["inputs"])
        assert body["references"] == recorded.get("references", body["references"])
        self._reply = self.stream("application/x-ndjson")
        return self._reply

    def answered(self, interaction, answer):
        assert self._line["path"] == f"/sessions/interactions/{interaction['id']}/respond"
        assert {"answer": answer} == self._line["request"]

    def stages(self, player=None):
        """Yields each snapshot's label. A `player` has `prompt(body)` and `answer(id, approved)`."""
        for line in self._lines:
            self._line, kind = line, line["kind"]
            if kind == "invoke-request" and player:
                player.prompt(line["body"])
            elif kind == "http" and line["path"].endswith("/respond") and line["status"] == 200:
                self._answer(line["path"].split("/")[-2], line["request"]["answer"], player)
            else:
                with self.lock:
                    self._play(line)
            if kind == "snapshot":
                yield line["label"]

    def _answer(self, interaction_id, answer, player):
        if not (player and player.answer(interaction_id, answer["approved"])):
            with self.lock:
                self.route("POST", f"/sessions/interactions/{interaction_id}/respond", {}, {"answer": answer})

    def _play(self, line):
        match line["kind"]:
            case "invoke" if self._reply:
                self._reply.put(line["line"] + "\n")
            case "invoke-closed" if self._reply:
                self._reply.put(None)
            case "note":
                self.end_streams()
            case "http" if line["response"].get("mode") == "cancel":
                self._stored.row["flags"] = flags(alive=False)
            case "watch" if "session_id" in line["bytes"]:
                self._imply(json.loads(line["bytes"].partition("data: ")[2]))
                self._tell(line["bytes"])
            case "snapshot":
                held = copy.deepcopy(line)
                self._stored = self.sessions[self.session_id] = Stored(
                    held["status"]["stream"], held["records"]["records"], held["interactions"]["interactions"]
                )
                self._tell("event: records-changed\ndata: {}\n\n")

    def _tell(self, frame):
        """Send a frame, and let a watcher read the state that it is about."""
        reads = self.log_reads
        self.notify(self.session_id, frame)
        if self._stored.row:
            self.wait(lambda: self.log_reads > reads or not self.watchers.get(self.session_id))

    def _has_come(self, stamp):
        return datetime.fromisoformat(stamp) <= self.now() + _SLACK

    def _imply(self, frame):
        stored = self._stored
        if frame["type"] == "records-changed":
            stored.records = [record for record in self._log if self._has_come(record["created_at"])]
        elif frame["type"] == "lifecycle":
            running = frame["state"] == "running"
            stored.row |= {"flags": flags(alive=True, running=running), "updated_at": self.stamp()}
            if running and self._unstarted:
                stored.row["turn_id"] = self._unstarted.pop(0)
        elif frame["status"] == "pending":
            row = copy.deepcopy(self._rows[len(stored.interactions)])
            row["data"]["resolution"] = None
            stored.interactions.append(row | {"status": "pending", "updated_at": None})
        else:
            final = {row["id"]: row for row in self._rows if row["status"] in ("resolved", "cancelled")}
            stored.interactions = [
                copy.deepcopy(later)
                if (later := final.get(row["id"])) and self._has_come(later["updated_at"])
                else row
                for row in stored.interactions
            ]
