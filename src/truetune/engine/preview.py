"""What tuning a job would involve, found without a device."""

import math
import re
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from statistics import mean

from truetune.core.backend import Backend, Device
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Failure
from truetune.core.worker import Choice, select
from truetune.engine.api import prepare
from truetune.engine.options import Options
from truetune.engine.problem import Problem
from truetune.engine.remote import Builder
from truetune.inputs.job import Job
from truetune.resources.devices import known_limits
from truetune.search import strategy_named
from truetune.search.strategy import SearchContext
from truetune.workers.local import LocalCluster

_MOST_EXAMINED = 20_000
_SAMPLE_BUILDS, _SAMPLE_LIMIT_S = 4, 300
_USUAL_ARCH = "sm_90"


@dataclass(frozen=True)
class Reason:
    count: int
    config: Config
    detail: str


@dataclass(frozen=True)
class Preview:
    job: str
    device: str
    size: int | None
    examined: int
    screened: int
    reasons: list[Reason]
    failures: list[str]
    jobs: int
    builds: int | None
    build_s: float | None
    estimated_s: float | None
    warnings: list[str]


class _Assumed(LocalCluster):
    def __init__(self, arch: str | None) -> None:
        self._arch = arch

    def devices(self, backend: Backend, wanted: Choice) -> list[Device]:
        return select(self._found(backend), wanted)

    def _found(self, backend: Backend) -> list[Device]:
        try:
            if not (self._arch and backend.traits.hosting.gpus):
                return backend.devices()
        except InputError:
            if not backend.traits.hosting.gpus:
                raise
        name = self._arch or _USUAL_ARCH
        if not (digits := re.fullmatch(r"(?:sm_)?(\d+?)\.?(\d)[af]?", name)):
            raise InputError(f"--arch must name an architecture such as sm_90, not {name!r}.")
        known_limits(cc := f"{digits[1]}.{digits[2]}")
        return [Device(name, cc)]


def preview(job: Job, options: Options, arch: str | None) -> Preview:
    """Screen the space, or a sample of a large one, and time a few builds."""
    problem, *_ = prepare(job, options, cluster := _Assumed(arch))
    configs = strategy_named("random")(SearchContext(job.space)).ask(_MOST_EXAMINED)
    passed, by_cause = [], defaultdict(list)
    for config in configs:
        if failure := next(filter(None, (problem.screen(config, each) for each in job.workloads)), None):
            by_cause[re.sub(r"[\d,]+", "", failure.detail)].append((config, failure.detail))
        else:
            passed.append(config)
    jobs, seconds, failures = _sample_builds(problem, cluster, passed[:_SAMPLE_BUILDS])
    tried = min((each for each in (job.space.size, options.budget) if each), default=None)
    keys = {problem.build_key(config, each) for config in passed for each in job.workloads}
    builds = None if tried is None else round(tried * len(keys) / len(configs))
    build_s = mean(seconds) if seconds else None
    estimated_s = None if builds is None or build_s is None else math.ceil(builds / jobs) * build_s
    return Preview(
        job=job.name,
        device=problem.devices[0].name,
        size=job.space.size,
        examined=len(configs),
        screened=len(configs) - len(passed),
        reasons=[Reason(len(each), *each[0]) for each in by_cause.values()],
        failures=failures,
        jobs=jobs,
        builds=builds,
        build_s=build_s,
        estimated_s=estimated_s and min(estimated_s, options.time_limit or math.inf),
        warnings=list(problem.backend.warnings),
    )


def _sample_builds(
    problem: Problem, cluster: LocalCluster, configs: list[Config]
) -> tuple[int, list[float], list[str]]:
    builder, workload = Builder(problem.backend, problem.devices[0]), problem.job.workloads[0]
    seconds, failures, start = [], [], time.monotonic()
    with closing(cluster.builders(problem.backend, builder, problem.devices[0], problem.options.jobs)) as worker:
        futures = [worker.submit(Builder.compile, config, workload, limit_s=_SAMPLE_LIMIT_S) for config in configs]
        for config, future in zip(configs, futures, strict=True):
            try:
                outcome, took = future.result()
            except CandidateError as error:
                outcome, took = error.failure, time.monotonic() - start
            seconds.append(took)
            failures += [f"{config.label}: {outcome.detail}"] if isinstance(outcome, Failure) else []
        return worker.size, seconds, failures
