"""Reading and withdrawing a program's picks, in a store or in a file that `truetune export` wrote."""

import json
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune.core.errors import InputError
from truetune.core.record import JobInfo, Pick
from truetune.formats.files import holds_json, read_json
from truetune.ship.picks import read_picks
from truetune.ship.shipment import current, shipments, why_outdated
from truetune.store import Store

Place = tuple[str, str, str]  # a job's name, a device and a call


def picks_in(path: Path) -> list[dict[str, Any]]:
    """Return the verified picks of captured jobs, the latest first, as `ProgramTask` holds them."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Tune a capture first, or name its store or its exported picks.")
    if holds_json(path):
        found = read_picks(path)
    else:
        with Store(path, read_only=True) as store:
            records = current([job.record() for job in store.jobs()])
        records = [each for each, reason in zip(records, why_outdated(records), strict=True) if not reason]
        captured = [each for each in records if all(map(_call_in, each.info.workloads.values()))]
        found = [pick for record in captured for each in shipments([record], within=0.0) for pick in each.picks]
    return [
        {"name": each.name, "source": each.source, "device": each.device, "call": call, "config": each.config}
        for each in found
        if (call := _call_in(each.workload)) and each.is_verified and each.source
    ]


def _call_in(workload: Any) -> str:
    """Return the name of a captured workload's call. It is empty for the workload of any other job."""
    call = workload.get("call")
    return call if isinstance(call, str) else ""


def withdraw(path: Path, places: Container[Place]) -> None:
    """Have some calls keep the program's own setting from now on."""
    if holds_json(path):
        _withdraw_from_file(path, places)
    else:
        _withdraw_from_store(path, places)


def _withdraw_from_file(path: Path, places: Container[Place]) -> None:
    from truetune.cli.writing import write_out

    document, _ = read_json(path)
    for job in document["jobs"]:
        name, device = job["name"], job["device"]
        job["picks"] = [each for each in job["picks"] if (name, device, _call_in(each["workload"])) not in places]
    write_out(json.dumps(document, indent=2) + "\n", "json", path, source=None, force=True)


def _withdraw_from_store(path: Path, places: Container[Place]) -> None:
    with Store(path) as store:
        for job in store.jobs():
            record = job.record()
            info, pick = record.info, record.pick
            calls = {label: _call_in(workload) for label, workload in info.workloads.items()}
            labels = [label for label, call in calls.items() if (info.name, info.device, call) in places]
            if not (pick and labels):
                continue
            if pick.each:
                withdrawn = {label: _keeping_default(pick.each[label], info) for label in labels}
                job.set_pick(replace(pick, each={**pick.each, **withdrawn}))
            else:
                job.set_pick(_keeping_default(pick, info))


def _keeping_default(pick: Pick, info: JobInfo) -> Pick:
    validated = [] if info.default is None else [info.default]
    kept = replace(pick, best=info.default, verdict="keep_default", validated=validated)
    return replace(kept, speedup=None, interval=None, ties=(), times=pick.default_times)
