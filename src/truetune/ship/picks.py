"""Picks as JSON, which `@tt.autotune` loads with tuning off."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truetune.core.config import Config
from truetune.core.errors import InputError, placed
from truetune.formats.files import brief, member, read_json, values_of
from truetune.formats.marks import PICKS_FORMAT
from truetune.ship.shipment import Shipment
from truetune.ship.shipment import ShippedPick as ShippedPick

_VERSION = 1


def write_picks(shipments: Sequence[Shipment]) -> str:
    """Return the JSON, with an entry in `jobs` for each name and device."""
    jobs: dict[tuple[str, str], dict[str, Any]] = {}
    for shipment in shipments:
        for pick in shipment.picks:
            job = {
                "name": pick.name,
                "device": pick.device,
                "arch": pick.arch,
                "default": shipment.defaults[pick.device],
            }
            picks = jobs.setdefault((pick.name, pick.device), job | {"picks": []})["picks"]
            picks.append(_entry(pick))
    return json.dumps({"format": PICKS_FORMAT, "version": _VERSION, "jobs": list(jobs.values())}, indent=2) + "\n"


def _entry(pick: ShippedPick) -> dict[str, Any]:
    entry: dict[str, Any] = {"workload": pick.workload, "config": pick.config}
    if pick.source:
        entry["source"] = pick.source
    if not pick.is_verified:
        entry["verified"] = False
    if pick.wrong:
        entry["wrong"] = pick.wrong
    return entry


def read_picks(path: str | os.PathLike[str]) -> list[ShippedPick]:
    """Return the picks in a file that `truetune export` wrote."""
    with placed(Path(path)):
        document, _ = read_json(Path(path))
        if document.get("format") != PICKS_FORMAT:
            raise InputError("it is not a file of picks. Write one with: truetune export truetune.db -o picks.json")
        if (version := document.get("version")) != _VERSION:
            raise InputError(f"its version is {brief(version)}, not {_VERSION}. Upgrade truetune, or export again.")
        jobs = member(document, "jobs", list, "the file")
        return [pick for number, job in enumerate(jobs, 1) for pick in _picks(job, f"job {number}")]


def _picks(job: Any, place: str) -> list[ShippedPick]:
    names = member(job, "name", str, place), member(job, "device", str, place), member(job, "arch", str, place, "")
    picks = enumerate(member(job, "picks", list, place), 1)
    return [_pick(names, pick, f"pick {number} of {place}") for number, pick in picks]


def _pick(names: tuple[str, str, str], pick: Any, place: str) -> ShippedPick:
    workload, wrong = member(pick, "workload", dict, place), member(pick, "wrong", list, place, [])
    if not all(isinstance(each, dict) for each in wrong):
        raise InputError(f'"wrong" in {place} must be a list of configs.')
    config, *others = (
        Config(values_of(Config.from_json(each))) for each in (member(pick, "config", dict, place), *wrong)
    )
    is_verified, source = pick.get("verified", True) is True, member(pick, "source", str, place, "")
    return ShippedPick(*names, workload, config, is_verified, source, tuple(others))
