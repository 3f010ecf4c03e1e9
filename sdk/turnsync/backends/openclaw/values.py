"""The Gateway's session rows and requests."""

from turnsync.backends import wire
from turnsync.backends.wire import Json
from turnsync.models import Question, Request, RequestKind, Tokens
from turnsync.store.facts import Running, SessionInfo

ALLOW_ALWAYS = "allow-always"


def session_info(row: Json, *, fresh: bool = False) -> SessionInfo:
    used = Tokens(wire.count(row.get("inputTokens")), wire.count(row.get("outputTokens")))
    return SessionInfo(
        wire.name(row["key"]),
        title=wire.text(row.get("label") or row.get("displayName") or row.get("derivedTitle")) or None,
        directory=wire.text(row.get("spawnedCwd") or row.get("workspaceDir")) or None,
        # `parentSessionKey` would make every new chat a subagent of the main one.
        parent_id=wire.text(row.get("spawnedBy")) or None,
        created_at=wire.moment(row.get("createdAt")),
        updated_at=wire.moment(row.get("updatedAt")),
        tokens=used if used.total else None,
        cost=wire.number(row.get("estimatedCostUsd")),
        shared=any(row.get(name) not in (None, "direct") for name in ("kind", "chatType")),
        fresh=fresh,
    )


def running(row: Json) -> tuple[str, Running] | None:
    if not row["hasActiveRun"]:
        return None
    # Until a run has started, the row keeps the times of the one before.
    started = None if row.get("endedAt") else wire.moment(row.get("startedAt"))
    return wire.name(row["key"]), Running(status=None, started_at=started)


def exec_approval(record: Json) -> Request | None:
    return _permission(record, "exec", "exec", (wire.name(record["request"]["command"]),))


def plugin_approval(record: Json) -> Request | None:
    asked = record["request"]
    action = wire.text(asked.get("toolName") or asked.get("pluginId"))
    return _permission(record, "plugin", action, wire.texts([asked.get("title"), asked.get("description")]))


def _permission(record: Json, family: str, action: str, targets: tuple[str, ...]) -> Request | None:
    asked = record["request"]
    if not asked.get("sessionKey"):
        return None
    return Request(
        wire.name(record["id"]),
        wire.name(asked["sessionKey"]),
        RequestKind.PERMISSION,
        action,
        targets,
        always=targets if ALLOW_ALWAYS in wire.texts(asked.get("allowedDecisions")) else (),
        details=wire.details({**asked, "approvalKind": family}),
        call_id=wire.text(asked.get("toolCallId")) or None,
    )


def question(record: Json) -> Request | None:
    if not record.get("sessionKey") or record["status"] != "pending":
        return None
    asked = wire.items(record["questions"])
    return Request(
        wire.name(record["id"]),
        wire.name(record["sessionKey"]),
        RequestKind.QUESTION,
        questions=tuple(map(_one_question, asked)),
        details={"questionIds": [wire.name(each["questionId"]) for each in asked]},
    )


def _one_question(asked: Json) -> Question:
    options = wire.items(asked["options"])
    return Question(
        wire.text(asked["question"]),
        wire.text(asked.get("header")),
        tuple(wire.name(each["label"]) for each in options),
        tuple(wire.text(each.get("description")) for each in options),
        multiple=bool(asked.get("multiSelect")),
    )
