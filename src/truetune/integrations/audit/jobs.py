"""Auditing the picks of `tt.tune`."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from statistics import mean
from typing import Any

from truetune.core.backend import Backend, Device, Runnable
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.result import Result
from truetune.core.trial import Failure, Status
from truetune.core.worker import Worker
from truetune.devices.cuda.support import KERNELS
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.engine import Engine, unstored_engine
from truetune.engine.session.problem import Problem
from truetune.engine.session.session import observers
from truetune.engine.session.tasks import wait
from truetune.integrations.audit.record import Retiming
from truetune.integrations.audit.rounds import retime
from truetune.stats.score import loses_too_much, score
from truetune.workers.inline import InlineWorker
from truetune.workers.local import LocalCluster

_LIMIT_S = 600.0


@contextmanager
def watch_jobs() -> Iterator[None]:
    observers.append(_enter)
    try:
        yield
    finally:
        observers.remove(_enter)


def _enter(problem: Problem, result: Result) -> None:
    """Audit a job's pick. Over several workloads, a config's time is the baseline's mean time divided by its score."""
    passed = [each for each in result.trials if each.status is Status.OK and not each.partial]
    passed.sort(key=lambda each: each.config == result.best)  # last, so that the pick stands for all with its binary
    configs = list({each.variant: each.config for each in passed}.values())
    if len(configs) < 2 or result.best not in configs:
        return
    times, tick = _retimed(problem, configs, list(result.times))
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
    Retiming(overall, tick, lambda config: config.label).enter("truetune", result.job, result.best, seconds)


def _retimed(
    problem: Problem, configs: Sequence[Config], workloads: Sequence[str]
) -> tuple[dict[str, dict[Config, float]], float]:
    """Return each config's seconds by workload, and the timer's tick."""
    with unstored_engine(problem, _InThisProcess()) as (engine, _):
        worker = engine.live_workers(1)[0]
        candidates = engine.run(_build(engine, configs))
        times = {}
        for workload in workloads:
            built = [each for each in candidates if isinstance(each.builds[workload], Runnable)]
            measure = functools.partial(_measure, problem, engine, workload)
            timed = retime(built, measure, problem.backend.traits.sampling.counts)
            times[workload] = {candidate.config: seconds for candidate, seconds in timed.items()}
    return times, worker.tick


class _InThisProcess(LocalCluster):
    """Launches where the profiler can see it."""

    def measurer(self, backend: Backend, state: Any, device: Device) -> Worker:
        return InlineWorker(state)


async def _build(engine: Engine, configs: Sequence[Config]) -> list[Candidate]:
    return [await wait(each) for each in [engine.scheduler.spawn(engine.build(config)) for config in configs]]


def _measure(problem: Problem, engine: Engine, workload: str, order: list[Candidate]) -> list[float]:
    """Take the profiler's durations where it sees the launches, and else the timer's fresh samples."""
    samples: list[float] = []

    def work() -> None:
        if isinstance(times := engine.run(engine.workers[0].time([order], workload, _LIMIT_S)), Failure):
            raise InputError(f"{problem.job.name} cannot be audited, as a config that passed now fails: {times.detail}")
        samples.extend(times)

    torch = import_module("torch") if problem.backend.traits.hosting.gpus and find_spec("torch") else None
    is_one_launch = problem.backend.traits.building.gives == "code" and not problem.backend.set_up_by()
    if not (is_one_launch and torch and torch.cuda.is_available()):
        work()
        return samples
    from truetune.integrations.audit.profiler import device_activity

    activity = device_activity(torch.device("cuda", problem.devices[0].index), work)
    kernels = [each for name, each in activity if name not in KERNELS and not name.startswith("Mem")]
    # Count from the end, since other launches may come first. With a hot cache, one also precedes each timed launch.
    step = 2 if problem.job.cache == "hot" else 1
    timed = kernels[::-step][: len(order)][::-1]
    return timed if len(timed) == len(order) else samples
