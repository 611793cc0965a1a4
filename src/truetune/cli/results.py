"""What `export` and `report` share: choosing records."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from truetune.cli.errors import warn
from truetune.core.errors import InputError, suggest

if TYPE_CHECKING:
    from truetune.core.record import Record

Source = Annotated[Path, Argument(help="A store, or another tuner's results.")]
JobName = Annotated[str | None, Option("--job", metavar="NAME", help="Only this job.")]
DeviceName = Annotated[str | None, Option("--device", metavar="NAME", help="Only devices with this in their name.")]


def chosen_records(path: Path, job: str | None, device: str | None) -> "list[Record]":
    """Return the records that no later tuning has superseded, or shown to be of an older kernel."""
    from truetune.formats.cccl import is_cccl_database
    from truetune.formats.foreign import with_best_as_pick
    from truetune.formats.records import read_records
    from truetune.ship.shipment import current, why_outdated

    records = current(read_records(path))
    if is_cccl_database(path):
        records = [with_best_as_pick(record) for record in records]
    if not records:
        raise InputError(f"{path} holds no jobs. Tune one first.")
    named = [record for record in records if job in (None, record.info.name)]
    if not named:
        raise InputError(f"{path} has no job named {job}. {suggest(job or '', (each.info.name for each in records))}")
    found = [record for record in named if (device or "").lower() in record.info.device.lower()]
    if not found:
        hint = suggest(device or "", (each.info.device for each in named))
        raise InputError(f"{path} has no device like {device}. {hint}")
    kept = []
    for record, reason in zip(found, why_outdated(found), strict=True):
        if reason:
            warn(f"{place_of(record)} is left out: {reason}. Tune it again.")
        else:
            kept.append(record)
    return kept


def place_of(record: "Record") -> str:
    """Return a record as a warning names it."""
    info = record.info
    return f"{info.name} on {info.device} ({', '.join(info.workloads)})".removesuffix(" ()")
