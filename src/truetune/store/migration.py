"""The step to format 4. It gives each older row all the fields of today's, so that no reader needs a default.

Hashes cannot be computed again, so an older job keeps its key and is never resumed. `parts["keys"]` marks it.
"""

import json
from sqlite3 import Connection
from typing import Any

from truetune.store.workloads import index_workloads

_TABLES = [
    """CREATE TABLE workloads (
        job INTEGER NOT NULL REFERENCES jobs, label TEXT NOT NULL, name TEXT NOT NULL, device TEXT NOT NULL,
        source TEXT NOT NULL, size REAL NOT NULL, point TEXT NOT NULL, PRIMARY KEY (job, label)) WITHOUT ROWID""",
    "CREATE INDEX workloads_by_label ON workloads (name, device, label)",
    "CREATE INDEX workloads_by_size ON workloads (name, device, source, size)",
    "ALTER TABLE picks ADD COLUMN best TEXT",  # an older tuner that is still running then cannot store a pick
    "ALTER TABLE trials ADD COLUMN cause TEXT",
    """UPDATE trials SET cause = 'rejected' WHERE status != 'ok' AND (detail GLOB 'CompileTimeAssertionFailure*'
        OR detail GLOB 'InterpreterError: AssertionError*' OR detail GLOB 'PTXASError*')""",
    "DELETE FROM calls",  # they passed an older release's checks, so each is checked again
]
_INFO: dict[str, Any] = {"short_names": {}, "source": "", "parts": {}, "each": False, "rules": [], "function_rules": []}
_BASELINE: dict[str, Any] = {"dropped_at_s": None, "stand_ins": {}}
_PICK: dict[str, Any] = {
    "accuracy": {},
    "checked": "",
    "is_blind": False,
    "validated": None,
    "each": {},
    "between": {},
    "reaches": [],
    "probed_under": None,
    "unserved": [],
    "objective": "time",
    "joules": {},
    "default_joules": {},
    "metrics": {},
    "timer": "",
    "kernels": {},
    "roofline": {},
}
# Older releases stored notices as sentences. Code acts on these ones, so they get their kinds. Others are only quoted.
_SENTENCES = {
    "The GPU was throttled by heat or power, so its times are slow and may rank wrongly.": ["THROTTLED", {}],
    "Another process is using the GPU, so its times are unreliable. Tune on an idle device.": ["SHARED", {}],
    "Other processes kept the CPU busy, so its times are unreliable. Tune on an idle machine.": ["BUSY", {}],
    "The call's inputs or outputs were empty, zero or NaN, so the pick is not verified.": [
        "VOID_CALL",
        {"filled": "zero"},
    ],
}
_CAVEAT = "The pick passes its checks, but "


def to_format_4(sql: Connection) -> None:
    for statement in _TABLES:
        sql.execute(statement)
    for job, old_info, old_baseline in sql.execute("SELECT id, info, baseline FROM jobs").fetchall():
        info = _info(json.loads(old_info))
        baseline = old_baseline and json.dumps(_baseline(json.loads(old_baseline)))
        sql.execute("UPDATE jobs SET info = ?, baseline = ? WHERE id = ?", (json.dumps(info), baseline, job))
        index_workloads(sql, job, info["name"], info["device"], info["source"], info["workloads"])
    for job, old_pick in sql.execute("SELECT job, pick FROM picks").fetchall():
        pick = _pick(json.loads(old_pick))
        best = None if pick["best"] is None else json.dumps(pick["best"], sort_keys=True)
        sql.execute("UPDATE picks SET pick = ?, best = ? WHERE job = ?", (json.dumps(pick), best, job))


def _info(old: dict[str, Any]) -> dict[str, Any]:
    info = _INFO | old
    info["parts"] = info["parts"] | {"keys": "3"}
    if info.pop("has_function_rules", False):
        info["function_rules"] = ["a rule"]
    return info


def _baseline(old: dict[str, Any]) -> dict[str, Any]:
    return _with_notices(_BASELINE | old)


def _pick(old: dict[str, Any]) -> dict[str, Any]:
    pick = _with_notices(_PICK | old)
    pick["each"] = {label: _pick(each) for label, each in pick["each"].items()}
    return pick


def _with_notices(fields: dict[str, Any]) -> dict[str, Any]:
    fields["notices"] = [_notice(sentence) for sentence in fields.pop("warnings")]
    return fields


def _notice(sentence: str) -> Any:
    if sentence.startswith(_CAVEAT):
        return ["QUOTED_CAVEAT", {"clause": sentence.removeprefix(_CAVEAT)}]
    return _SENTENCES.get(sentence, ["QUOTED", {"sentence": sentence}])
