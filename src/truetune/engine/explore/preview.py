"""What tuning a job would involve, found without a device."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetune.cases.job import Job
from truetune.core.backend import Backend, Device
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.notices import sentences
from truetune.core.trial import Failure, Status
from truetune.core.worker import Choice, Cluster, select
from truetune.core.workload import Workload
from truetune.engine.session.engine import Engine, unstored_engine
from truetune.engine.session.goal import goal_of
from truetune.engine.session.options import Options
from truetune.engine.session.problem import Problem
from truetune.engine.session.session import open_session
from truetune.engine.session.tasks import wait
from truetune.resources.devices import known_limits
from truetune.search import strategy_named
from truetune.search.strategy import SearchContext
from truetune.workers.local import LocalCluster

_MOST_EXAMINED = 20_000
_SAMPLE_BUILDS = 4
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
    nothing_builds: bool = False  # every sample build failed

    def to_dict(self) -> dict[str, Any]:
        """Return it as `--json` prints it."""
        return {
            "job": self.job,
            "device": self.device,
            "size": self.size,
            "examined": self.examined,
            "screened": self.screened,
            "reasons": [{"count": each.count, "config": each.config, "detail": each.detail} for each in self.reasons],
            "failures": self.failures,
            "jobs": self.jobs,
            "builds": self.builds,
            "build_s": self.build_s,
            "estimated_s": self.estimated_s,
            "warnings": self.warnings,
            "nothing_builds": self.nothing_builds,
        }


class _Assumed(LocalCluster):
    """This machine, with an imagined GPU if `arch` names one or if a GPU is needed and there is none."""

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
    with open_session(cluster=_Assumed(arch)) as session, session.prepared(job, options) as problems:
        return _preview(job, problems[0], session.cluster)


def _preview(job: Job, problem: Problem, cluster: Cluster) -> Preview:
    """Count configs in the job's own space, since the problem's lacks those that the rules on axes bar."""
    options, groups = problem.options, goal_of(problem).groups
    configs = strategy_named("random")(SearchContext(job.space)).ask(_MOST_EXAMINED)
    passed: dict[Config, list[Workload]] = {}  # with the workloads that each would run on
    by_cause = defaultdict(list)
    for config in configs:
        if isinstance(usable := _usable_workloads(problem, groups, config), Failure):
            by_cause[re.sub(r"[\d,]+", "", usable.detail)].append((config, usable.detail))
        else:
            passed[config] = usable
    with unstored_engine(problem, cluster, cached=False) as (engine, _):
        sample = _sample(list(passed), problem.default)
        failures = engine.run(_sample_builds(engine, {config: passed[config][0] for config in sample}))
        jobs, build_s = engine.builds.size, engine.builds.seconds / engine.builds.count if engine.builds.count else None
    tried = min((each for each in (job.space.size, options.budget) if each), default=None)
    keys = {problem.build_key(config, each) for config, usable in passed.items() for each in usable}
    builds = None if tried is None else round(tried * len(keys) / len(configs))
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
        warnings=sentences(problem.backend.notices),
        nothing_builds=bool(sample) and len(failures) == len(sample),
    )


def _usable_workloads(problem: Problem, groups: Sequence[Sequence[str]], config: Config) -> list[Workload] | Failure:
    """Return the workloads of the groups that a config would run on, or its first refusal if there is no such group."""
    workloads = {each.label: each for each in problem.job.workloads}
    usable, refusals = list[Workload](), []
    for group in groups:
        if refusal := next(filter(None, (problem.screen(config, workloads[label]) for label in group)), None):
            refusals.append(refusal)
        else:
            usable += [workloads[label] for label in group]
    return usable or refusals[0]


def _sample(passed: list[Config], default: Config | None) -> list[Config]:
    """Return the configs to build. The default is among them, since it builds if any does."""
    first = [default] if default is not None and default in passed else []
    return list(dict.fromkeys([*first, *passed[:_SAMPLE_BUILDS]]))[:_SAMPLE_BUILDS]


async def _sample_builds(engine: Engine, on: dict[Config, Workload]) -> list[str]:
    """Build each config for its workload, and return what is said of those that fail."""
    started = {config: engine.scheduler.spawn(engine.builds.runnables(config, [on[config]])) for config in on}
    built = {config: (await wait(each))[0][on[config].label] for config, each in started.items()}
    return [
        f"{config.label}: {each.detail}"
        for config, each in built.items()
        if isinstance(each, Failure) and each.status is not Status.SCREENED
    ]
