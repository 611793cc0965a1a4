"""The one way into the engine. Every front end is a client of a `Session`."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace

from truetune.cases.job import Job
from truetune.core.checked import Checked
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.record import Record
from truetune.core.result import Result, with_notices
from truetune.core.worker import Cluster
from truetune.engine.comparing import Comparisons
from truetune.engine.decide.check import check_tuning
from truetune.engine.decide.spot_check import passes_spot_check
from truetune.engine.decide.stored_picks import last_tuning
from truetune.engine.explore.reuse import stored_key
from truetune.engine.run import run_job
from truetune.engine.session.engine import unstored_engine
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import end_workers, prepare
from truetune.engine.session.problem import Problem
from truetune.store import Store
from truetune.workers.local import LocalCluster

observers: list[Callable[[Problem, Result], None]] = []  # told of each job that `tune` runs on this machine's devices


class Session:
    """A store, and a cluster to run on: by default, this machine."""

    def __init__(self, store: Store, cluster: Cluster | None = None) -> None:
        self.store, self.cluster = store, cluster or LocalCluster()

    @contextmanager
    def prepared(self, job: Job, options: Options) -> Iterator[list[Problem]]:
        """Yield the job as a problem for each model of device. The workers that hold its cases end with the block."""
        problems = prepare(job, options, self.cluster)
        try:
            yield problems
        finally:
            end_workers(problems[0].job, problems[0].first_worker)

    def tune(self, job: Job, options: Options, one_model: bool = False) -> list[Result]:
        """Tune a job on each model of device in turn. With `one_model`, several models are an error."""
        started, results = time.monotonic(), []
        with self.prepared(job, options) as problems:
            if one_model and len(problems) > 1:
                models = " and ".join(each.devices[0].name for each in problems)
                raise InputError(
                    f"the devices are of different models ({models}). Tune each model with its own devices=."
                )
            for problem in problems:
                results.append(self.tune_prepared(problem, started))
                if isinstance(self.cluster, LocalCluster):
                    for observer in observers:
                        observer(problem, results[-1])
                started = time.monotonic()
        return results

    def tune_prepared(self, problem: Problem, started: float) -> Result:
        """Tune, going on from whatever the store holds. The time limit counts from `started`, a `time.monotonic()`."""
        try:
            result = run_job(problem, self.store, self.cluster, started)
        finally:
            end_workers(problem.job, problem.first_worker)
        return with_notices(result, [*self.cluster.notices, *result.notices])

    def tune_unlocked(self, problem: Problem, started: float, afresh: bool = False) -> Result:
        """Tune a copy of the stored job in memory, and write it back at the end, even after an error.

        This is for a tuning that must not hold the job's lock, as other processes take part in it or it may stall.
        With `afresh`, it starts from nothing, whatever the store holds.
        """
        before = None if afresh else self.stored(problem)
        with open_session(cluster=self.cluster) as private:
            if before:
                private._write(problem, before)
            try:
                return private.tune_prepared(problem, started)
            finally:
                if (record := private.stored(problem)) and record != before:
                    self._write(problem, record)

    def key(self, problem: Problem) -> str:
        """Return the key under which the store keeps a problem."""
        return stored_key(problem, self.store)

    def stored(self, problem: Problem) -> Record | None:
        job = self.store.find(self.key(problem))
        return job.record() if job else None

    def discard(self, problem: Problem) -> None:
        if job := self.store.find(self.key(problem)):
            self.store.discard(job)

    def _write(self, problem: Problem, record: Record) -> None:
        with self.store.tuning(self.key(problem), record.info) as job, job.together():
            job.start_over(enumerate(record.trials))
            job.add_rounds([*record.rounds, *record.energy])
            if record.baseline:
                job.set_baseline(record.baseline)
            if record.pick:
                job.set_pick(record.pick)

    def compare(self, job: Job, options: Options) -> Result:
        """Judge the second of a job's two configs against the first, whose outputs are the right ones."""
        results: list[Result] = []

        async def judge() -> None:
            results.append(await comparisons.compare(job))

        with self.comparisons(options, repeats=False) as comparisons:
            comparisons.run([judge])
        return results[0]

    def comparisons(self, options: Options, repeats: bool) -> AbstractContextManager[Comparisons]:
        """Return a runner for any number of comparisons. `repeats` says that there may be more than one."""
        return closing(Comparisons(self.cluster, options, repeats))

    def check(self, job: Job, options: Options) -> list[Checked]:
        """Check a job's last pick on each model of device. The store is only read."""
        started, found = time.monotonic(), []
        with self.prepared(job, options) as problems:
            for problem in problems:
                found.append(replace(self._check(job, problem), seconds=time.monotonic() - started))
                started = time.monotonic()
        return found

    def _check(self, job: Job, problem: Problem) -> Checked:
        record, changed = last_tuning(problem, self.store)
        if problem.job.each or not record.info.each:
            return check_tuning(problem, record, changed, self.cluster)
        with self.prepared(job, replace(problem.options, each=True)) as problems:  # it was tuned with --each
            return self._check(job, next(each for each in problems if each.devices == problem.devices))

    def spot_check(self, problem: Problem, pick: Config, others: Sequence[Config]) -> bool:
        """Return whether a pick is right on the problem's one case. Nothing is timed or stored."""
        with unstored_engine(problem, self.cluster) as (engine, _):
            return engine.run(passes_spot_check(problem, engine, pick, others))


@contextmanager
def open_session(
    db: str | os.PathLike[str] | None = None, ray: str | None = None, cluster: Cluster | None = None
) -> Iterator[Session]:
    """Open the store at `db`, or one in memory. Run on the Ray cluster at `ray`, or else on `cluster`."""
    with Store(db) as store, nullcontext(cluster) if ray is None else _ray_cluster(ray) as chosen:
        yield Session(store, chosen)


def _ray_cluster(address: str) -> AbstractContextManager[Cluster]:
    if not isinstance(address, str):
        raise InputError(f'ray must be an address such as "head:6379" or "local", not {address!r}.')
    from truetune.workers.ray.connection import ray_cluster

    return ray_cluster(address)
