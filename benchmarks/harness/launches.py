"""Building and launching a job's configs in the benchmark's own process, to judge a pick apart from its tuning."""

from contextlib import closing
from statistics import median

from truetune.cli.jobfile import jobs_in
from truetune.core.backend import Artifact, Runnable
from truetune.core.config import Config
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import prepare
from truetune.engine.session.remote import Builder
from truetune.workers.local import LocalCluster

LIMIT_S = 10  # of one launch


def prepared(job):
    return prepare(job, Options(), LocalCluster())[0]


def problem_of(path):
    with jobs_in(path) as (job,):
        return prepared(job)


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
        runner.check(variants[0], LIMIT_S, adopt=True)
    return runner, [each for each in variants if hasattr(runner.check(each, LIMIT_S), "seconds")]


def device_durations(launches, name, repeats):
    """Return each launch's median duration in seconds with a cold L2, by torch's profiler."""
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
    """Return the profiler's time for each config of a CUDA job that works. Those near the best get more samples."""
    runner, variants = opened(path, configs)

    def measure(chosen, repeats):
        launches = [runner._step(each) for each in chosen]
        return dict(zip((each.config for each in chosen), device_durations(launches, name, repeats), strict=True))

    times = measure(variants, 3)
    return times | measure([each for each in variants if times[each.config] < 1.15 * min(times.values())], 25)
