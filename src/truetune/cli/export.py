"""`truetune export`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from truetune.cli.errors import NO_PICK, show_error, warn
from truetune.cli.flags import DEFAULT_STORE
from truetune.cli.results import DeviceName, JobName, Source, chosen_records, place_of
from truetune.cli.writing import Force, write_out
from truetune.core.errors import InputError, suggest
from truetune.core.notices import sentences
from truetune.core.text import printable
from truetune.core.units import counted

if TYPE_CHECKING:
    from truetune.core.record import Pick, Record
    from truetune.ship.shipment import Shipment

_FAILURES_NAMED = 3
_FORMATS = {
    "header": (".h", ".hh", ".hpp", ".cuh"),
    "python": (".py",),
    "t4": (".t4", ".t4.json"),
    "json": (".json",),
    "csv": (".csv",),
    "table": (),
}


def export(
    db: Source = DEFAULT_STORE,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="[default: standard output]")] = None,
    format: Annotated[
        str | None, Option(metavar="NAME", help="header, python, json, table, csv or t4. [default: by suffix]")
    ] = None,
    within: Annotated[float, Option(metavar="SHARE", help="How far behind a workload's best a config may be.")] = 0.02,
    axis: Annotated[str | None, Option(metavar="NAME", help="The axis whose sizes are a table's keys.")] = None,
    job: JobName = None,
    device: DeviceName = None,
    force: Force = False,
) -> None:
    """Write picks as a header, a Python module, JSON or a table; or trials as CSV or T4."""
    from truetune.formats.t4 import write_t4
    from truetune.formats.trials_csv import write_csv
    from truetune.ship.shipment import shipments

    format = _format(format, output)
    if axis is not None and format != "table":
        raise InputError("--axis goes with --format table.")
    if not 0 <= within < 1:
        raise InputError(f"--within is a share from 0 to below 1, such as 0.02 for 2%, not {within:g}.")
    records = chosen_records(db, job, device)
    if format in ("csv", "t4"):
        write_out((write_csv if format == "csv" else write_t4)(records), format, output, db, force)
        return
    found = shipments(_shippable(records, dispatched=format != "json"), within)
    if not found:
        show_error("there is no pick to export. Finish a tuning, or export its trials as csv.")
        raise Exit(NO_PICK)
    text, counts = _picks(found, format, axis)
    write_out(text, format, output, db, force)
    for each, count in zip(found, counts, strict=True):
        print(printable(_summary(each, count)), file=sys.stderr)
        if format == "json":  # it serves only the tuned workloads
            continue
        for reach in each.failures[:_FAILURES_NAMED]:
            sizes = "only some untuned sizes" if reach.step else "no untuned size"
            warn(f"{each.name}: {reach.config.label} serves {sizes} of {reach.axis}: {reach.failure}")


def _format(given: str | None, output: Path | None) -> str:
    if given is not None:
        if given.lower() not in _FORMATS:
            raise InputError(f"--format cannot be {given}. {suggest(given, _FORMATS)}")
        return given.lower()
    if output is None or str(output) == "-":
        return "json"
    for name, suffixes in _FORMATS.items():
        if output.name.lower().endswith(suffixes):
            return name
    raise InputError(f"the suffix of {output} names no format. Give --format: {', '.join(_FORMATS)}.")


def _picks(found: "list[Shipment]", format: str, axis: str | None) -> tuple[str, list[int]]:
    """Return the file's text, and how many configs it holds for each job."""
    from truetune.ship.dispatch import dispatch
    from truetune.ship.header import write_header
    from truetune.ship.module import write_module
    from truetune.ship.picks import write_picks
    from truetune.ship.table import table_of, write_table

    if format == "json":
        return write_picks(found), [len(each.configs) for each in found]
    if format == "table":
        table = table_of(found, axis)
        return write_table(table), [len(set(table.values()))]
    dispatches = [dispatch(each) for each in found]
    write = write_header if format == "header" else write_module
    return write(dispatches), [len(each.configs) for each in dispatches]


def _summary(shipment: "Shipment", written: int) -> str:
    """`written` counts the file's configs, of which some may serve only what was not tuned."""
    said = f"{shipment.name}: {counted(written, 'config')}"
    workloads, picked = counted(len(shipment.picks), "workload"), len(shipment.configs)
    if written > picked:
        said += f": {written - picked:,} for what was not tuned, and {picked:,}"
    said += f" for {workloads}, at most {shipment.worst_loss:.1%} behind the best of each."
    if shipment.untimed:
        said += f" {shipment.untimed:,} more were pruned early, and may be faster where they were not timed."
    return said


def _shippable(records: "list[Record]", dispatched: bool) -> "list[Record]":
    """Leave out, with a warning, what has no pick or cannot share a dispatch function with a later tuning."""
    kept = []
    shapes: dict[str, object] = {}  # the parameters and axes of each name's latest tuning
    devices: dict[tuple[str, str], str] = {}  # the device that was tuned last, by name and architecture
    for record in records:
        info, place = record.info, place_of(record)
        shape = set(info.parameters), {axis for values in info.workloads.values() for axis in values}
        if record.pick is None or not record.pick.configs:
            warn(f"{place} is left out: {'no config passed' if record.pick else 'its tuning was cut short'}.")
        elif dispatched and shapes.setdefault(info.name, shape) != shape:
            warn(f"{place} is left out: a later tuning has other parameters or workload axes.")
        elif dispatched and (other := devices.setdefault((info.name, info.arch), info.device)) != info.device:
            warn(f"{place} is left out: {other} has the same architecture, and was tuned later. Choose with --device.")
        else:
            kept.append(record)
            _warn_of_gaps(record, record.pick, dispatched)
    return kept


def _warn_of_gaps(record: "Record", pick: "Pick", dispatched: bool) -> None:
    """Warn of what a shipped tuning has not checked, or does not serve."""
    from truetune.stats.summary import unserved

    place = place_of(record)
    if pick.is_blind or (record.baseline and record.baseline.verified == "none"):
        is_compared = record.has_outputs and not pick.is_blind
        how = "compared only across launch options" if is_compared else "never checked by truetune"
        warn(f"The outputs of {place} were {how}.")
    consequence = "is refused" if record.has_outputs else "gets the configs of those near it"
    for label, each in pick.each.items():
        if each.best is None:
            warn(f"{record.info.name} has no pick for {label}, so that workload {consequence}.")
    for warning in sentences(unserved(pick)):
        warn(warning)
    if dispatched and record.has_outputs and _lacks_untuned_sizes(record):
        warn(f"{place} was checked on no untuned size, so such sizes get the default. A job's rerun checks some.")


def _lacks_untuned_sizes(record: "Record") -> bool:
    from truetune.ship.axes import points_of

    inputs, _ = points_of(list(record.info.workloads.values()))
    is_probed = record.pick is not None and record.pick.probed_under is not None
    return any(each.ordered for each in inputs) and not is_probed and not record.info.function_rules
