"""`truetune check`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from truetune.cli.errors import NO_PICK, warn
from truetune.cli.flags import DEFAULT_STORE, Flags, Json, TrialTimeout
from truetune.core.checked import Checked
from truetune.core.text import printable
from truetune.core.units import duration


def check(
    job: Annotated[Path, Argument(help="The job file that was tuned.")],
    db: Annotated[Path, Option(metavar="FILE", help="The store with its pick, which is only read.")] = DEFAULT_STORE,
    trial_timeout: TrialTimeout = None,
    jobs: Annotated[int | None, Option(metavar="N", help="Builds at a time.")] = None,
    devices: Annotated[str | None, Option(metavar="0,1|all", help="One GPU of each model is used.")] = None,
    as_json: Json = False,
) -> None:
    """Check that the stored pick is still right and fast. Exits with 1 if not."""
    from truetune.cli.preloading import start_server_for_job

    start_server_for_job(job)

    from truetune.cli.jobfile import jobs_in
    from truetune.cli.output import stdout_to_stderr
    from truetune.cli.runner import options_from
    from truetune.engine.session.session import Session
    from truetune.store import Store
    from truetune.workers.local import LocalCluster

    options = options_from(Flags(trial_timeout=trial_timeout, jobs=jobs, devices=devices))
    all_ok = True
    with Store(db, read_only=True) as store, jobs_in(job) as defined:
        session = Session(store, LocalCluster(spares=False))
        for each in defined:
            with stdout_to_stderr():
                found = session.check(each, options)
            for checked in found:
                print(json.dumps(checked.to_dict()) if as_json else _describe(checked), flush=True)
                for warning in checked.warnings:
                    warn(warning)
                all_ok &= checked.status == "ok"
    if not all_ok:
        raise Exit(NO_PICK)


def _describe(checked: Checked) -> str:
    verdict = "ok" if checked.status == "ok" else f"FAILED ({checked.status})"
    lines = [f"{checked.job} on {checked.device}: {verdict}"]
    for label, each in (checked.picks or {"": checked}).items():
        said = "ok" if checked.picks and each.status == "ok" else each.detail
        place = f"{label}: " if label else ""
        lines.append(f"  {place}{each.pick.label}: {said}")
    for label, seconds in checked.times.items():
        then = f", {duration(checked.stored_times[label])} when tuned" if label in checked.stored_times else ""
        lines.append(f"  {label or 'time'}: {duration(seconds)}{then}")
    if checked.changed:
        lines.append("  The source, compiler, driver or inputs have changed since the tuning.")
    if checked.status != "ok":
        lines.append("  Fix the kernel, or run truetune tune for a new pick.")
    return printable("\n".join(lines))
