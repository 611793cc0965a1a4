"""`truetune replay`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from truetune.cli.errors import warn
from truetune.cli.flags import Flags, with_flags
from truetune.core.config import Config
from truetune.core.errors import placed

_IN_FLIGHT = 4  # trials at a time, unless --jobs is given


@with_flags
def replay(
    file: Annotated[Path, Argument(help="A recorded space (KERNEL-DEVICE.csv), T4 results or a Kernel Tuner cache.")],
    flags: Flags,
    noise: Annotated[float, Option(metavar="SHARE", help="Vary each sample by about this much, such as 0.03.")] = 0.0,
    build_time: Annotated[float, Option(metavar="SECONDS", help="Sleep this long in each build.")] = 0.0,
    trial_time: Annotated[float, Option(metavar="SECONDS", help="Sleep this long in each trial.")] = 0.0,
    simulated_devices: Annotated[int, Option(metavar="N", help="Share the trials among this many devices.")] = 1,
    axes: Annotated[str, Option(metavar="M,N", help="The columns that name a workload rather than a config.")] = "",
) -> None:
    """Run a search over a recorded space, with --jobs trials in flight (4 by default)."""
    from truetune.backends.replay import Replay, Simulation
    from truetune.cases.job import Job
    from truetune.cli.runner import run_jobs
    from truetune.core.workload import listed
    from truetune.formats.records import read_replayable

    simulation = Simulation(noise, flags.seed, build_time, trial_time, simulated_devices)
    recording, warnings = read_replayable(file)
    for warning in warnings:
        warn(warning)
    with placed(file):
        tables = recording.by_workload([name.strip() for name in axes.split(",") if name.strip()])
        workloads = listed(list(tables))
    outcomes: dict[Config, Any] = {}  # by config, and then by the workload's label
    for workload, table in zip(workloads, tables.values(), strict=True):
        for config, outcome in table.items():
            outcomes.setdefault(config, {})[workload.label] = outcome.seconds or outcome.status
    outcomes = {config: each.get("", each) for config, each in outcomes.items()}  # with no axes, that label is empty
    job = Job(Replay(recording.kernel, recording.device, outcomes, simulation), workloads=workloads)
    jobs = _IN_FLIGHT if flags.jobs is None else flags.jobs
    run_jobs([job], replace(flags, jobs=jobs, devices=flags.devices or "all"), flags.db)
