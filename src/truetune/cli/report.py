"""`truetune report`."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from truetune.cli.flags import DEFAULT_STORE
from truetune.cli.results import DeviceName, JobName, Source, chosen_records
from truetune.cli.writing import Force, write_out
from truetune.core.errors import InputError


def report(
    db: Source = DEFAULT_STORE,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write.")] = Path("report.html"),
    job: JobName = None,
    device: DeviceName = None,
    force: Force = False,
) -> None:
    """Write a report as one HTML file that works offline."""
    records = chosen_records(db, job, device)
    if find_spec("matplotlib") is None:
        raise InputError("the report is drawn with matplotlib. Install truetune with its extra: truetune[report].")
    from truetune.report.page import page

    write_out(page(records), "report", output, db, force)
    print(f"Wrote {output}.", file=sys.stderr)
