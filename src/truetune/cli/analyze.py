"""`truetune analyze`."""

import gc
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from truetune.cli.flags import DEFAULT_STORE, Json
from truetune.core.errors import InputError

_USUAL = DEFAULT_STORE, Path("cccl_meta_bench.db")


def analyze(
    files: Annotated[
        list[Path] | None,
        Argument(
            help="Stores, or other tuners' results. [default: truetune.db, cccl_meta_bench.db]", show_default=False
        ),
    ] = None,
    top: Annotated[int | None, Option(metavar="N", help="Trials for each job. [default: 7, or all as JSON]")] = None,
    pattern: Annotated[str, Option("-R", metavar="REGEX", help="The jobs whose names start with a match.")] = "",
    as_json: Json = False,
) -> None:
    """Rank the stored trials of each job."""
    if top is not None and top < 1:
        raise InputError(f"--top must be at least 1, not {top}.")
    gc.disable()  # records hold no cycles, and looking for some among a million objects would double the time
    try:
        _show(files or [each for each in _USUAL if each.exists()] or [DEFAULT_STORE], top, pattern, as_json)
    finally:
        gc.enable()


def _show(files: list[Path], top: int | None, pattern: str, as_json: bool) -> None:
    from truetune.cli.errors import warn
    from truetune.cli.output import show_plainly
    from truetune.core.names import matching
    from truetune.formats.records import read_records
    from truetune.report.ranking import DEFAULT_TOP, analysis, json_pieces, ranking
    from truetune.ship.shipment import own_workloads

    jobs = []  # each record, and whether a later tuning in its file has taken its place
    for records in map(read_records, files):
        for record, own in zip(records, own_workloads(records), strict=True):
            jobs.append((record, bool(record.info.workloads) and not own))
    if not jobs:
        raise InputError(f"there are no results in {', '.join(map(str, files))}. Tune a job first.")
    chosen = set(matching(pattern, [record.info.name for record, _ in jobs], "job"))
    for index, (record, superseded) in enumerate(job for job in jobs if job[0].info.name in chosen):
        result = analysis(record)
        if as_json:
            sys.stdout.writelines(json_pieces(result, record.info, top, superseded))
            sys.stdout.flush()
        else:
            if index:
                print()
            show_plainly(ranking(result, record.info, top or DEFAULT_TOP, superseded))
        for warning in result.warnings:
            warn(warning)
