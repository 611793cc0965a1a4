"""How tuning scales with the number of devices, on recorded spaces whose builds and trials sleep.

    python benchmarks/scaling.py SPACES_FOLDER [--only speedup,quality,saturation] [--without-ray]

speedup     Trials a second over a whole run on 16 devices, start-up and final included, over the steady rate of one.
quality     The mean of (best time in the space / the pick's time) at an equal budget, on 1 device and on 16.
saturation  The driver's processor time for each trial when nothing sleeps, which bounds the rate it can feed.
"""

import argparse
import math
import os
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from harness.commands import scratch

import truetune as tt
from truetune.backends.replay import Replay, Simulation
from truetune.engine.session.options import Options
from truetune.engine.session.session import Session
from truetune.formats.recorded import read_recording
from truetune.store import Store
from truetune.workers.inline import ThreadWorker
from truetune.workers.local import LocalCluster, usable_cores
from truetune.workers.ray.connection import _init, kept_to_this_machine

MANY = 16
SPACE = "dedispersion_milo-A100.csv.gz"  # no config of it fails, so every trial sleeps
BUILD_S, TRIAL_S = 3.0, 3.0  # a CUB kernel's build, and one run of a benchmark's executable
TRIALS_A_DEVICE = 60
KERNEL_TRIAL_S = 0.05  # of a kernel that is launched in the worker


class Threads(LocalCluster):
    """Workers that start at no cost, so that hundreds of runs take minutes."""

    def builders(self, backend, state, device, count):
        return ThreadWorker(state, count)

    def measurer(self, backend, state, device):
        return ThreadWorker(state, 1)


def builders_for(devices, build_s=BUILD_S, trial_s=TRIAL_S):
    """Return a few more builders than would just keep the devices fed."""
    return math.ceil(devices * build_s / trial_s) + 1 + devices // 8


def recorded(path):
    recording = read_recording(path)
    outcomes = {config: each.seconds or each.status for config, each in recording.outcomes.items()}
    space = tt.Space.of(outcomes)

    def job(**simulation):
        return tt.Job(Replay(recording.kernel, recording.device, outcomes, Simulation(**simulation)), space)

    return job, {config: each.seconds for config, each in recording.outcomes.items() if each.seconds}


@contextmanager
def ray_with(cpus, wanted):
    """Give the address of a Ray on loopback that claims this many CPUs, since builds that sleep need none."""
    if not wanted:
        yield None
        return
    import ray

    with kept_to_this_machine():
        _init("Ray could not be started", address="local", num_cpus=cpus, include_dashboard=False)
    try:
        yield "auto"
    finally:
        ray.shutdown()


def tuned(job, jobs, ray, **settings):
    with scratch() as folder:
        return tt.tune(job, seed=0, devices="all", jobs=jobs, ray=ray, db=Path(folder, "store.db"), **settings)


def steady_rate(result):
    """Return trials a second, without the first and last tenth of the run."""
    ends = sorted(trial.elapsed_s for trial in result.trials)
    middle = ends[len(ends) // 10 : -len(ends) // 10]
    return (len(middle) - 1) / (middle[-1] - middle[0])


def speedup(arguments):
    job, _ = recorded(arguments.spaces / SPACE)
    alone, sleeps = None, {"build_s": arguments.build_s, "trial_s": arguments.trial_s}
    for devices, budget in ((1, 20), (MANY, MANY * arguments.trials_a_device)):
        with ray_with(jobs := builders_for(devices, **sleeps), not arguments.without_ray) as ray:
            result = tuned(job(devices=devices, **sleeps), jobs, ray, budget=budget)
        steady, whole = steady_rate(result), result.measured / result.seconds["total"]
        alone = alone or steady
        print(
            f"{devices:2} devices: {result.measured} trials in {result.seconds['total']:.0f} s. Share of linear: "
            f"{whole / alone / devices:.1%} over the whole run, {steady / alone / devices:.1%} in its middle "
            f"(load {os.getloadavg()[1]:.1f})",
            flush=True,
        )


def quality(arguments):
    def share(job, times, devices, seed):
        options = Options(budget=arguments.budget, seed=seed, devices="all", jobs=builders_for(devices))
        sleep_s = 0.004 * devices  # long beside the search's own time, so that as many are in flight as would be
        with Store() as store:
            (result,) = Session(store, Threads()).tune(job(build_s=sleep_s, trial_s=sleep_s, devices=devices), options)
        return min(times.values()) / times[result.best]

    rows = []
    for path in sorted(arguments.spaces.glob("*.csv.gz")):
        job, times = recorded(path)
        pairs = [[share(job, times, devices, seed) for devices in (1, MANY)] for seed in range(arguments.seeds)]
        print("{:32} 1 device {:.3f}, 16 devices {:.3f}".format(path.name, *np.mean(pairs, axis=0)), flush=True)
        rows += pairs
    one, many = np.transpose(rows)
    error = np.std(many - one, ddof=1) / len(rows) ** 0.5 / one.mean()
    print(
        f"budget {arguments.budget}, {len(rows)} runs each: {one.mean():.3f} against {many.mean():.3f}, "
        f"a change of {many.mean() / one.mean() - 1:+.1%} (standard error {error:.1%})"
    )


def saturation(arguments):
    job, _ = recorded(arguments.spaces / SPACE)
    with ray_with(jobs := 4, not arguments.without_ray) as ray:
        for strategy in ("random", "auto"):
            marks = []

            def mark(progress, marks=marks):
                if 100 <= progress.done <= 900:
                    marks.append((progress.done, time.process_time(), time.perf_counter()))

            tuned(job(build_s=1e-6, trial_s=1e-6, devices=4), jobs, ray, budget=1000, strategy=strategy, progress=mark)
            trials, processor_s, wall_s = np.subtract(marks[-1], marks[0])
            rate = trials / processor_s
            print(
                f"{strategy}: {1000 / rate:.1f} ms of the driver a trial, so at most {rate:.0f} trials a second on one "
                f"core ({trials / wall_s:.0f} reached here). That feeds {rate * KERNEL_TRIAL_S:.0f} GPUs at "
                f"{KERNEL_TRIAL_S} s a trial, or {rate * TRIAL_S:.0f} at {TRIAL_S} s",
                flush=True,
            )


def main():
    works = {work.__name__: work for work in (speedup, quality, saturation)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("spaces", type=Path)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(works))
    parser.add_argument("--without-ray", action="store_true", help="use this machine's worker processes")
    parser.add_argument("--build-s", type=float, default=BUILD_S, help="for speedup")
    parser.add_argument("--trial-s", type=float, default=TRIAL_S, help="for speedup")
    parser.add_argument("--trials-a-device", type=int, default=TRIALS_A_DEVICE, help="for speedup")
    parser.add_argument("--budget", type=int, default=200, help="for quality")
    parser.add_argument("--seeds", type=int, default=5, help="for quality")
    arguments = parser.parse_args()
    for name in arguments.only:
        if name not in works:
            parser.error(f"choose among {', '.join(works)}")
        workers = "threads" if name == "quality" else "local processes" if arguments.without_ray else "Ray"
        print(f"{name}, through {workers}, on {usable_cores()} cores", flush=True)
        works[name](arguments)


if __name__ == "__main__":
    main()
