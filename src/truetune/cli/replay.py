"""`truetune replay`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from truetune.cli.errors import warn
from truetune.cli.flags import Flags, with_flags

_IN_FLIGHT = 4


@with_flags
def replay(
    file: Annotated[Path, Argument(help="A recorded space (KERNEL-DEVICE.csv), T4 results or a Kernel Tuner cache.")],
    flags: Flags,
    noise: Annotated[float, Option(metavar="SHARE", help="Vary each sample by about this much, such as 0.03.")] = 0.0,
    build_time: Annotated[float, Option(metavar="SECONDS", help="Sleep this long in each build.")] = 0.0,
    trial_time: Annotated[float, Option(metavar="SECONDS", help="Sleep this long in each trial.")] = 0.0,
    simulated_devices: Annotated[int, Option(metavar="N", help="Share the trials among this many devices.")] = 1,
) -> None:
    """Run a search over a recorded space, with --jobs trials in flight (4 by default)."""
    from truetune.backends.replay import Replay, Simulation
    from truetune.cli.runner import run_jobs
    from truetune.formats.records import read_replayable
    from truetune.inputs.job import Job

    simulation = Simulation(noise, flags.seed, build_time, trial_time, simulated_devices)
    recording, warnings = read_replayable(file)
    for warning in warnings:
        warn(warning)
    outcomes = {config: outcome.seconds or outcome.status for config, outcome in recording.outcomes.items()}
    job = Job(Replay(recording.kernel, recording.device, outcomes, simulation))
    jobs = _IN_FLIGHT if flags.jobs is None else flags.jobs
    run_jobs([job], replace(flags, jobs=jobs, devices=flags.devices or "all"), flags.db)
