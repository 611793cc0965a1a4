"""`tt.tune`."""

import os
from collections.abc import Callable, Sequence
from typing import Literal

from truetune.cases.job import Job
from truetune.core.result import Progress, Result
from truetune.engine.session.options import Options
from truetune.engine.session.session import open_session
from truetune.search.strategy import Strategy, StrategyFactory


def tune(
    job: Job,
    *,
    budget: int | None = None,
    time_limit: float | None = None,
    strategy: str | StrategyFactory | Strategy = "auto",
    seed: int | None = None,
    db: str | os.PathLike[str] | None = None,
    trial_timeout: float | None = None,
    jobs: int | None = None,
    devices: Sequence[int] | Literal["all"] | None = None,
    max_slowdown: float | None = None,
    progress: Callable[[Progress], None] | None = None,
    ray: str | None = None,
    retry_failed: bool = False,
    objective: Literal["time", "energy"] = "time",
    explain: bool = False,
) -> Result:
    """Find the job's fastest correct config, and prove its gain over the default.

    Args:
        job: what to tune.
        budget: the most distinct configs to try, counting failed and stored ones.
        time_limit: seconds for the whole run. One config is always finished.
        strategy: "auto", "exhaustive", "random", "evolution", "model", or a `Strategy` class of your own.
        seed: makes the search's choices repeat.
        db: the store. With it, a run resumes and reuses earlier trials; without, nothing is kept.
        trial_timeout: the most seconds that one launch may take. By default, 30.
        jobs: how many builds run at once. By default, one for each core.
        devices: which GPUs to use, all of one model. By default, the first; on Ray, all.
        max_slowdown: bars a pick that takes this share longer than the default on any workload, such as 0.05.
            For energy, the share is over the fastest config.
        progress: called with a `Progress` several times a second.
        ray: the Ray cluster to run on: "HOST:PORT", "local" to start one, or "auto" for the one this program is in.
        retry_failed: try again every config that the store holds as failed.
        objective: "energy" picks by the joules of a launch, on an NVIDIA GPU.
        explain: give the result its `kernels`, `roofline` and `explanation`.

    Raises:
        InputError: the job or an option cannot be used. A bad variant is a trial's status, never an error.
    """
    options = Options(
        budget=budget,
        time_limit=time_limit,
        trial_timeout=trial_timeout,
        strategy=strategy,
        seed=seed,
        jobs=jobs,
        devices=devices,
        max_slowdown=max_slowdown,
        progress=progress,
        retry_failed=retry_failed,
        objective=objective,
        explain=explain,
    )
    with open_session(db, ray) as session:
        return session.tune(job, options, one_model=True)[0]
