"""What the benchmarks share: running each tuner as a user would, and judging picks with the profiler."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import mean, median

from truetune.cli.jobfile import jobs_in
from truetune.core.backend import Artifact, Runnable
from truetune.core.config import Config
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import prepare
from truetune.engine.session.remote import Builder
from truetune.workers.local import LocalCluster, usable_cores

HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"


def scratch():
    return tempfile.TemporaryDirectory(prefix="truetune-benchmark-")


def caches_in(folder):
    """Return an environment in which every compiler's cache is in this folder."""
    names = ("TRUETUNE_CACHE_DIR", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    names += ("POCL_CACHE_DIR", "XDG_CACHE_HOME")  # the latter is pyopencl's
    return os.environ | {name: f"{folder}/{name.lower()}" for name in names}


def timed(command, folder, environment=None):
    """Run a program that prints JSON last. Return that, with the program's whole wall time as `wall`."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        cwd=folder,
        env=environment or caches_in(folder),
        capture_output=True,
        text=True,
    )
    wall = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-1000:]}{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1]) | {"wall": wall}


def ours(job, folder, *flags):
    return timed(["-m", "truetune", "tune", job, "--json", *flags], folder)


def kernel_tuner(job, folder, **settings):
    return timed([HERE / "peer.py", job, json.dumps(settings)], folder)


def whole_wall(theirs, configs):
    """Return Kernel Tuner's wall time, estimated if it tuned only a sample of the configs, and words that say so."""
    costs, wall = theirs["costs"], theirs["wall"]
    if len(costs) >= configs:
        return wall, ""
    # The first config also pays for starting the compiler.
    return wall + (configs - len(costs)) * mean(costs[1:]), f", estimated from {len(costs)} configs in {wall:.1f} s"


def problem_of(path):
    with jobs_in(path) as (job,):
        return prepare(job, Options(), LocalCluster())[0]


def compiled(problem, configs, jobs=None):
    """Return each config's artifact or failure. Builds change the working folder, so they run in processes."""
    (workload,), device, backend = problem.job.workloads, problem.devices[0], problem.backend
    with closing(LocalCluster().builders(backend, Builder(backend, device), device, jobs)) as builders:
        keys = {config: problem.build_key(config, workload) for config in map(Config, configs)}
        builds = {config: builders.submit(Builder.build, config, {key: workload}) for config, key in keys.items()}
        return {config: build.result()[0][keys[config]] for config, build in builds.items()}


def opened(path, configs):
    """Return a runner in this process, and the variants of those configs that build and pass their check."""
    problem = problem_of(path)
    (workload,), device, backend = problem.job.workloads, problem.devices[0], problem.backend
    variants = [
        Runnable(config, built, backend.launch(config, workload))
        for config, built in compiled(problem, configs).items()
        if isinstance(built, Artifact) and not problem.screen(config, workload, built)
    ]
    runner = backend.open(device, problem.cases.made_here(workload.label)).__enter__()
    if problem.adopts:
        runner.check(variants[0], 10, adopt=True)
    return runner, [each for each in variants if hasattr(runner.check(each, 10), "seconds")]


def device_durations(launches, name, repeats):
    """Return each launch's median duration in seconds with a cold L2, by CUPTI's clock rather than by events."""
    import torch

    from truetune.integrations.audit.profiler import device_activity

    flush = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")

    def work():
        for _ in range(repeats):
            for launch in launches:
                flush.zero_()
                launch()

    spans = [seconds for each, seconds in device_activity(flush.device, work) if name in each]
    assert len(spans) == repeats * len(launches), f"the profiler saw {len(spans)} launches of {name}"
    return [median(spans[index :: len(launches)]) for index in range(len(launches))]


def profiled(path, configs, name):
    """Return the true time of each config of a CUDA job that works. Those near the best get more samples."""
    runner, variants = opened(path, configs)

    def measure(chosen, repeats):
        launches = [runner._step(each) for each in chosen]
        return dict(zip((each.config for each in chosen), device_durations(launches, name, repeats), strict=True))

    times = measure(variants, 3)
    return times | measure([each for each in variants if times[each.config] < 1.15 * min(times.values())], 25)


def run_works(works):
    """Run the functions that the command line names, or all of them."""
    by_name = {work.__name__: work for work in works}
    for name in sys.argv[1:] or by_name:
        if name not in by_name:
            sys.exit(f"Choose among: {', '.join(by_name)}")
        start = time.perf_counter()
        by_name[name]()
        print(f"[{name} took {time.perf_counter() - start:.0f} s on {usable_cores()} cores]", flush=True)
