"""What `truetune check` costs beside a full tuning, and how often it fails a job that has not changed.

Usage: check.py [JOB] [--runs N] [--seconds S] [--tunings N]. Without JOB, the GEMM example on a GPU, else the C one.
"""

import argparse
import os
import time
from pathlib import Path
from statistics import median

from harness import EXAMPLES, caches_in, ours, scratch, timed

from truetune.cli.jobfile import jobs_in
from truetune.devices.cuda.devices import find_gpus
from truetune.engine.session.options import Options
from truetune.engine.session.session import Session
from truetune.store import Store
from truetune.workers.local import LocalCluster, usable_cores


def cost(job, folder):
    """Time both as whole commands, each with empty compiler caches."""
    tuning = ours(job, folder)
    checks = []
    for _ in range(3):
        with scratch() as caches:
            checks.append(timed(["-m", "truetune", "check", job, "--json"], folder, caches_in(caches))["wall"])
    print(
        f"{tuning['job']} on {tuning['device']}, {usable_cores()} cores: tuning {tuning['measured']} configs "
        f"{tuning['wall']:.2f} s, check {median(checks):.2f} s, ratio {median(checks) / tuning['wall']:.3f}",
        flush=True,
    )


def verdicts(job, folder, runs, deadline):
    """Check again and again, each time with fresh workers."""
    os.environ.update(caches_in(folder))
    found = []
    with Store(Path(folder, "truetune.db"), read_only=True) as store, jobs_in(job) as jobs:
        while len(found) < runs and time.monotonic() < deadline:
            found += Session(store, LocalCluster(spares=False)).check(jobs[0], Options())
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", type=Path)
    parser.add_argument("--runs", type=int, default=100, help="checks of each tuning")
    parser.add_argument("--seconds", type=float, help="check a tuning for no longer (default: 35 on a GPU)")
    parser.add_argument("--tunings", type=int, default=1, help="how many to check, since each has its own luck")
    options, gpu = parser.parse_args(), bool(find_gpus())
    job = (options.job or EXAMPLES / ("gemm" if gpu else "matmul_c") / "job.py").resolve()
    seconds, found = options.seconds or (35 if gpu else float("inf")), []
    for _ in range(options.tunings):
        with scratch() as folder:
            cost(job, folder)
            found += verdicts(job, folder, options.runs, time.monotonic() + seconds)
    alarms = [each for each in found if each.status != "ok"]
    print(f"false alarms: {len(alarms)} in {len(found)} checks", *(each.detail for each in alarms), sep="\n  ")


if __name__ == "__main__":
    main()
