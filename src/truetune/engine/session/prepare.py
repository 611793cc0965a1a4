"""Making a job ready for its devices."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from truetune.cases.cases import Cases
from truetune.cases.job import Job, Kernel, KernelReference
from truetune.core.backend import Backend, Device
from truetune.core.energy import ENERGY
from truetune.core.errors import InputError
from truetune.core.faults import faults_explained
from truetune.core.worker import Cluster
from truetune.engine.session.first_worker import FirstWorker
from truetune.engine.session.options import Options
from truetune.engine.session.problem import Problem
from truetune.engine.session.reference import ReferenceRun
from truetune.search import strategy_named
from truetune.space.reach import sample_of


def end_workers(job: Job, first: FirstWorker | None) -> None:
    """End the workers that make a job's cases, which hold memory on the device. They start again if needed."""
    if first:
        first.close()
    if isinstance(job.reference, KernelReference):
        job.reference.close()


@faults_explained("while the job was read")
def prepare(job: Job, options: Options, cluster: Cluster, devices: Sequence[Device] | None = None) -> list[Problem]:
    """Read the job's inputs and sources, and return it once for each model of device. Its `devices` may be known."""
    if not isinstance(job, Job):
        raise InputError(f"tune takes one tt.Job, not a {type(job).__name__}.")
    if isinstance(options.strategy, str):
        strategy_named(options.strategy)
    job = job._settled(options.each)
    if job.each and options.objective == ENERGY:
        raise InputError("a tuning for energy gives one pick for all workloads. Leave out each, or make a job of each.")
    if job.metrics:
        job.metrics.rehearse(sample_of(job.space))
    if isinstance(job.reference, Kernel):
        job.reference = ReferenceRun(job, job.reference, options)
    first = FirstWorker.for_job(job, cluster, options.devices)
    try:
        cases = Cases(job, first.report if first else None)
        backend = _backend(job, cases, first)
        by_model = defaultdict(list)
        for device in devices or cluster.devices(backend, options.devices):
            by_model[device.model].append(device)
    except BaseException:
        end_workers(job, first)
        raise
    end_workers(job, None)
    return [Problem(job, backend, cases, each, options, first) for each in by_model.values()]


def with_kernel_of(job: Job, problem: Problem) -> Problem:
    """Return a problem with another job's kernel and name, and with a copy of its cases."""
    cases, changed = problem.cases.copy(), copy.copy(problem.job)
    changed.kernel, changed.name = job.kernel, job.name
    backend = problem.backend if job.kernel is problem.job.kernel else _backend(changed, cases, problem.first_worker)
    return replace(problem, job=changed, backend=copy.copy(backend), cases=cases)


def _backend(job: Job, cases: Cases, first: FirstWorker | None) -> Backend:
    backend = job.kernel.backend(job, cases.shapes)
    if first and not cases.are_all_kept:  # each measuring worker makes them
        hosting = backend.traits.hosting
        hosting = replace(hosting, imports=(*first.maker.frameworks, *hosting.imports))
        backend.traits = replace(backend.traits, hosting=hosting)
    return backend
