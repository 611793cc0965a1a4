"""Auditing the picks of `tt.tune`."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from importlib.util import find_spec
from statistics import mean

from truetune.core.backend import Artifact, Runnable, Runner
from truetune.core.config import Config
from truetune.core.result import Result
from truetune.core.trial import Status
from truetune.core.workload import Workload
from truetune.engine.api import observers
from truetune.engine.problem import Problem
from truetune.engine.remote import Builder
from truetune.integrations.audit.record import Evidence
from truetune.integrations.audit.rounds import retime
from truetune.stats.score import loses_too_much, score
from truetune.workers.local import LocalCluster

_LIMIT_S = 600.0
_NOT_CANDIDATES = "gate", "spin", "watch"  # the timer's own kernels


@contextmanager
def watch_jobs() -> Iterator[None]:
    observers.append(_enter)
    try:
        yield
    finally:
        observers.remove(_enter)


def _enter(problem: Problem, result: Result) -> None:
    """Time all that passed. Over several workloads, a time is the baseline's mean time divided by the score."""
    passed = [each for each in result.trials if each.status is Status.OK and not each.partial]
    passed.sort(key=lambda each: each.config == result.best)  # the pick stands for all with its binary
    configs = list({each.variant: each.config for each in passed}.values())
    if len(configs) < 2 or result.best not in configs:
        return
    times, tick = {}, 0.0
    for workload in [each for each in problem.job.workloads if each.label in result.times]:
        variants = _build(problem, configs, workload)
        with problem.backend.open(problem.devices[0], problem.cases[workload.label]) as bench:
            measure = functools.partial(_measure, problem, bench, variants)
            times[workload.label], tick = retime(variants, measure, problem.backend.traits.sampling.counts), bench.tick
    configs = [config for config in configs if all(config in each for each in times.values())]
    base = problem.default if problem.default in configs else result.best
    speedups = {config: {name: each[base] / each[config] for name, each in times.items()} for config in configs}
    scale, limit = mean(each[base] for each in times.values()), problem.options.max_slowdown
    overall = {
        config: scale / score(each, problem.info.weights)
        for config, each in speedups.items()
        if config == result.best or not loses_too_much(each, limit)
    }
    seconds = result.seconds.get("time", 0.0)
    Evidence(overall, tick, lambda config: config.label).enter("truetune", result.job, result.best, seconds)


def _build(problem: Problem, configs: Sequence[Config], workload: Workload) -> dict[Config, Runnable]:
    backend, device = problem.backend, problem.devices[0]
    with closing(LocalCluster().builders(backend, Builder(backend, device), device, problem.options.jobs)) as builders:
        builds = {
            each: builders.submit(Builder.build, each, workload, problem.build_key(each, workload), limit_s=_LIMIT_S)
            for each in configs
        }
        return {
            config: Runnable(config, built, backend.launch(config, workload))
            for config, build in builds.items()
            if isinstance(built := build.result()[0], Artifact)
        }


def _measure(problem: Problem, bench: Runner, variants: Mapping[Config, Runnable], order: list[Config]) -> list[float]:
    """Take the profiler's durations where it sees the launches, and else the bench's fresh samples."""
    samples: list[float] = []

    def work() -> None:
        samples.extend(bench.time([variants[config] for config in order], _LIMIT_S))

    torch = import_module("torch") if problem.backend.traits.hosting.gpus and find_spec("torch") else None
    if not (torch and torch.cuda.is_available()):
        work()
        return samples
    from truetune.integrations.audit.profiler import device_activity

    activity = device_activity(torch.device("cuda", problem.devices[0].index), work)
    kernels = [each for name, each in activity if name not in _NOT_CANDIDATES and not name.startswith("Mem")]
    timed = kernels[::-1][:: 2 if problem.job.cache == "hot" else 1][: len(order)][::-1]  # after any lead-in launches
    return timed if len(timed) == len(order) else samples
