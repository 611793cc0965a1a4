"""Checking a pick on one new case, beside a config or two, with nothing timed or stored."""

from collections.abc import Sequence

from truetune.core.config import Config
from truetune.core.trial import Failure
from truetune.engine.explore.agreement import witnesses
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.engine.session.tasks import wait


async def passes_spot_check(problem: Problem, engine: Engine, pick: Config, others: Sequence[Config]) -> bool:
    """Return whether the pick and its witnesses among `others` all pass and agree. A reference needs no witness."""
    (workload,), (worker,) = problem.workloads, engine.live_workers(1)
    compared = witnesses(pick, others, problem.backend.traits.checking.launch_options) if problem.adopts else []
    configs = sorted([pick, *compared], key=problem.job.space.position)  # the first sets the precision, as in a tuning
    builds = [engine.scheduler.spawn(engine.build(each)) for each in configs]
    candidates = [await wait(each) for each in builds]
    if unfit := {each.config for each in candidates if isinstance(each.builds[workload], Failure)}:
        left = [each for each in others if each not in unfit]
        return pick not in unfit and await passes_spot_check(problem, engine, pick, left)
    for candidate in candidates:
        is_first = worker.baseline is None
        candidate.setup_s = engine.deadlines.setup(0.0)
        if isinstance(await engine.check(worker, candidate, workload, engine.deadlines.longest_s, is_first), Failure):
            return False
        worker.baseline = worker.baseline or candidate
    await worker.blind_spots(workload)  # in this, a live call's runner notes whether its arrays were blank
    return True
