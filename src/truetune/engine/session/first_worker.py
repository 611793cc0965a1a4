"""The worker that makes a job's cases before anything is built. It goes on to measure, with those cases at hand."""

import weakref
from pickle import PicklingError

from truetune.cases.captured import holds_live_arrays
from truetune.cases.cases import host_budget
from truetune.cases.inputs import Inputs
from truetune.cases.job import Job, KernelReference
from truetune.cases.recipe import Recipe, WorkersMaker
from truetune.cases.shelf import Report
from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised
from truetune.core.imports import FRAMEWORKS
from truetune.core.trial import CandidateError, Failure
from truetune.core.worker import Choice, Cluster, Worker
from truetune.engine.session.remote import DeviceState
from truetune.workers.local import LocalCluster
from truetune.workers.process import ProcessWorker
from truetune.workers.server import WorkerOptions


def died_making(recipe: Recipe, failure: Failure) -> InputError:
    place = f" for {recipe.workload.label}" if recipe.workload.label else ""
    return InputError(f"the job's arguments or reference{place} ended the worker that ran them: {failure.detail}")


class FirstWorker:
    def __init__(self, maker: WorkersMaker) -> None:
        self.maker = maker
        self._worker: ProcessWorker | None = None

    @staticmethod
    def for_job(job: Job, cluster: Cluster, devices: Choice) -> "FirstWorker | None":
        """Return None if the cases must be made in this process, since what they need is only here."""
        if job.arguments is None or isinstance(job.reference, KernelReference) or not isinstance(cluster, LocalCluster):
            return None
        try:
            if holds_live_arrays([job.arguments, job.reference]):
                return None
            first = FirstWorker(WorkersMaker(Inputs.of(job)))
            if isinstance(devices, list | tuple) and devices and isinstance(devices[0], int):
                first.maker.gpu = devices[0]
            return first if first._started().submit(DeviceState.has_the_jobs_functions).result() else None
        except (InputError, PicklingError, CandidateError) as error:  # its functions cannot be sent, or loaded there
            stop_if_raised(error)
            return None

    def _started(self) -> ProcessWorker:
        if not self._worker:
            launch = WorkerOptions([DeviceState.__module__, "importlib.metadata", *self.maker.frameworks])
            self._worker = ProcessWorker(DeviceState(self.maker, host_budget()), launch=launch)
            self._ending = weakref.finalize(self, self._worker.close)
        return self._worker

    def report(self, name: str, recipe: Recipe, room: int, repeats: bool | None) -> Report:
        """Make a case, and return its shapes and keys."""
        try:
            return self._started().submit(DeviceState.report, name, recipe, room, repeats).result()
        except CandidateError as error:
            raise died_making(recipe, error.failure) from None

    def hand_to(self, measurer: Worker, imports: tuple[str, ...]) -> bool:
        """Give this worker's process to a measuring worker, or else end it. Return whether it was taken.

        It can be taken only if both workers would be forks of the same server.
        """
        is_alike = bool(self.maker.frameworks) == any(each in FRAMEWORKS for each in imports)
        is_taken = bool(
            self._worker and is_alike and isinstance(measurer, ProcessWorker) and measurer.take_over(self._worker)
        )
        self.close()
        return is_taken

    def close(self) -> None:
        if self._worker:
            self._ending()
        self._worker = None
