"""truetune beside Kernel Tuner 1.5. Usage: tuning.py [gemm] [picks] [large] [energy] [opencl] [c] [fortran] [pocl]

The last three are meant for 2 cores, and the others need a GPU. With EVERY=N in the environment, Kernel Tuner tunes
one in N of the configs, and its whole time is estimated from those. By default N is 1, and 24 for `energy`.
"""

import json
import os
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from statistics import mean, median
from unittest.mock import patch

from harness.commands import BENCHMARKS, EXAMPLES, caches_in, run_parts, scratch, stages_of, timed, tuned
from harness.launches import LIMIT_S, opened, problem_of, profiled

from truetune.core.config import Config
from truetune.stats.samples import center

GEMM, BLOCK = EXAMPLES / "gemm/job.py", {"block_size_names": ["BX", "BY"]}
WINDOW_S = 2.0  # of the energy counter, which steps every 0.1 s


def kernel_tuner(job, **settings):
    with scratch() as folder:
        return timed([BENCHMARKS / "harness/peer.py", job, json.dumps(settings)], folder)


def cold(job, folder, *flags):
    """Return a tuning with empty caches, and print its wall time and that of running it again."""
    first, again = (tuned(job, folder, "--strategy", "exhaustive", *flags) for _ in range(2))
    rerun = f"a rerun takes {again['wall']:.2f} s, and measures {again['measured']} configs"
    print(f"truetune: {first['wall']:.2f} s ({stages_of(first)}); {rerun}", flush=True)
    return first


@contextmanager
def beside_kernel_tuner(job, target, *flags, runs=1, every=1, **settings):
    """Tune with both, print the ratio of their wall times, and give both results. Our builds stay cached meanwhile."""
    every = int(os.environ.get("EVERY", every))
    with ExitStack() as stack:
        folders = [stack.enter_context(scratch()) for _ in range(runs)]
        results = [cold(job, folder, *flags) for folder in folders]
        ours, our_wall = results[-1], median(each["wall"] for each in results)
        print(ours["device"], dict(Counter(trial["status"] for trial in ours["trials"])), ours["warnings"])
        print(f"our pick {ours['best']}: {ours['verdict']}, {ours['speedup']:.3f}x {ours['interval']}", flush=True)

        theirs = kernel_tuner(job, every=every, **settings)
        costs, wall, how = theirs["costs"], theirs["wall"], ""
        if every > 1:
            how = f", estimated from {len(costs)} configs in {wall:.1f} s"
            wall += (len(ours["trials"]) - len(costs)) * mean(costs[1:])  # the first also starts the compiler
        status = next(trial["status"] for trial in ours["trials"] if trial["config"] == theirs["best"])
        print(f"Kernel Tuner: {wall:.1f} s{how}")
        print(f"its pick {theirs['best']} reads {theirs['seconds'] * 1e3:.3f} ms, and is {status} here")
        print(f"wall time ratio {wall / our_wall:.2f} (target {target})", flush=True)
        with patch.dict(os.environ, caches_in(folders[-1])):
            yield ours, theirs


def by_time(job, target, **settings):
    """Also time the two picks side by side."""
    with beside_kernel_tuner(job, target, **settings) as (ours, theirs):
        runner, variants = opened(job, [ours["best"], theirs["best"]])
        assert len(variants) == 1 + (ours["best"] != theirs["best"]), "a pick does not work"
        samples = runner.time(variants * 200, LIMIT_S)
    times = [center(samples[index :: len(variants)]) for index in range(len(variants))]
    print(f"our pick takes {times[0] * 1e3:.3f} ms, {times[0] / times[-1]:.3f} of the time of its pick")


def gemm():
    """The picks are not timed side by side, since Kernel Tuner's may be over the device's limits."""
    with beside_kernel_tuner(GEMM, 9.5, runs=3, **BLOCK):
        pass


def opencl():
    by_time(EXAMPLES / "gemm_opencl/job.py", 6, **BLOCK)


def c():
    by_time(EXAMPLES / "matmul_c/job.py", 1.8)


def fortran():
    by_time(EXAMPLES / "stencil_fortran/job.py", 1.5)


def pocl():
    by_time(EXAMPLES / "gemm_opencl/cpu.py", 1.5, **BLOCK)


def picks():
    """Judge the picks of ten seeds by the profiler."""
    with scratch() as folder:
        runs = [tuned(GEMM, folder, "--db", f"{run}.db", "--seed", run, "--strategy", "random") for run in range(10)]
        with patch.dict(os.environ, caches_in(folder)):
            times = profiled(GEMM, list(problem_of(GEMM).job.space), "gemm")
    regrets = [times[Config(run["best"])] / min(times.values()) for run in runs]
    print(f"true best {min(times.values()) * 1e6:.1f} us; picks / best: {[round(each, 4) for each in regrets]}")
    print(f"within 2%: {sum(each <= 1.02 for each in regrets)} of 10 (target 9)")


def large():
    """The best found against the wall clock, among 51,660 configs. Kernel Tuner runs its best strategy of search.py."""
    job, strategy, rows = EXAMPLES / "gemm/large.py", "adaptive_tabu_greywolf", []
    for seed in range(3):
        with scratch() as folder:  # of 12 s, the limit leaves one for starting and ending the process
            ours = tuned(job, folder, "--time-limit", 11, "--seed", seed)
        rows.append((f"truetune, seed {seed}", ours["wall"], ours["measured"], Config(ours["best"])))
    theirs = kernel_tuner(job, strategy=strategy, strategy_options={"time_limit": 120, "max_fevals": 10_000}, **BLOCK)
    for limit_s in (12, 30, 60, theirs["wall"]):
        if done := [trial for trial in theirs["trials"] if trial["at"] <= limit_s]:
            rows.append((strategy, limit_s, len(done), Config(min(done, key=lambda each: each["seconds"])["config"])))
    times = profiled(job, [config for *_, config in rows], "gemm")
    for name, wall, trials, config in rows:
        best = f"{times[config] * 1e6:.1f} us" if config in times else "does not work"
        print(f"{name:24} {wall:6.1f} s {trials:5} trials  {best}  {config.label}")


def energy():
    """Long windows judge the pick, the fastest config and the five most frugal, apart from truetune's own meter."""
    with beside_kernel_tuner(GEMM, 10, "--objective", "energy", every=24, energy=True, **BLOCK) as (ours, _):
        measured = [each for each in ours["trials"] if "joules" in each]
        frugal = sorted(measured, key=lambda each: sum(each["joules"].values()))[:5]
        fastest = max(ours["trials"], key=lambda each: each["score"] or 0)
        runner, variants = opened(GEMM, [ours["best"], *(each["config"] for each in (fastest, *frugal))])
        joules = {each.config: joules_of_a_launch(runner, each) for each in variants}
    for config, each in joules.items():
        print(f"{config.label}: {each * 1e3:.1f} mJ")
    print(f"{len(measured)} configs got a window; we gave our pick {ours['joules']}")
    print(f"pick / least: {joules[Config(ours['best'])] / min(joules.values()):.3f} (target 1.03)")


def joules_of_a_launch(runner, variant):
    """Return the counter's rise between two of its steps that are a window apart, over the launches in that time."""
    import pynvml

    from truetune.devices.cuda.driver import cu, ok

    pynvml.nvmlInit()
    handle, launch, steps, launches = pynvml.nvmlDeviceGetHandleByIndex(0), runner._step(variant), [], 0
    start, batch = time.perf_counter(), max(1, int(0.008 / center(runner.time([variant] * 3, LIMIT_S))))
    last = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    while len(steps) < 2 or steps[-1][0] - steps[0][0] < WINDOW_S:
        for _ in range(batch):
            launch()
        now = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)  # while they run
        ok(cu.cuCtxSynchronize())
        launches += batch
        if now != last and time.perf_counter() > start + 0.15:
            steps.append((time.perf_counter(), now, launches))
        last = now
    return (steps[-1][1] - steps[0][1]) / 1e3 / (steps[-1][2] - steps[0][2])


if __name__ == "__main__":
    run_parts([gemm, picks, large, energy, opencl, c, fortran, pocl])
