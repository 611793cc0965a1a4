"""Another kernel as a job's reference. It runs on this machine, in a worker of its own."""

import copy
from dataclasses import replace
from typing import Any

from truetune.cases.job import Job, Kernel, KernelReference
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Backend, Device, Runnable
from truetune.core.config import Config
from truetune.core.errors import InputError, placed
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.worker import select
from truetune.core.workload import Workload
from truetune.engine.session.options import Options
from truetune.engine.session.problem import build_key
from truetune.engine.session.remote import Builder
from truetune.keys.digest import digest
from truetune.space.reach import sample_of
from truetune.space.space import Space
from truetune.workers.process import ProcessWorker
from truetune.workers.server import WorkerOptions

_LIMIT_S = 30.0  # the least that one launch is allowed
_START_S = 300.0  # allowed for the build and for copying the arrays


class ReferenceRun(KernelReference):
    """Runs a kernel on the job's arguments, to get the right outputs. It is built with the default config's values."""

    def __init__(self, job: Job, kernel: Kernel, options: Options) -> None:
        self._worker: ProcessWorker | None = None
        self._config, self._options, self._job = sample_of(job.space), options, copy.copy(job)
        self._is_alike = type(kernel) is type(job.kernel)
        self._job.kernel, self._job.reference, self._job.needs = kernel, None, None
        self._job.space = Space({name: [value] for name, value in self._config.items()}, default=self._config)
        self._backends: dict[Workload, tuple[Backend, Device]] = {}

    def key(self, case: Case) -> str:
        backend, device = self._backend(case)
        return digest(_key(backend, device, self._config, case.workload), backend.launch(self._config, case.workload))

    def outputs(self, case: Case) -> dict[str, Any]:
        (backend, device), limit_s = self._backend(case), max(self._options.trial_timeout or 0.0, _LIMIT_S)
        plain = replace(case, compare=None)
        self._worker = self._worker or ProcessWorker(None, launch=WorkerOptions(backend.traits.hosting.imports))
        try:
            arguments = backend, device, self._config, plain, limit_s
            found = self._worker.submit(_run, *arguments, limit_s=_START_S + 16 * limit_s).result()
        except CandidateError as error:
            found = error.failure
        if isinstance(found, Failure):
            where = f" on {case.workload.label}" if case.workload.label else ""
            advice = " If it needs longer, raise the trial timeout." if found.status is Status.TIMEOUT else ""
            raise InputError(
                f"the reference {self._job.kernel.name} fails{where} ({found.status}): {found.detail}{advice}"
            )
        return found

    def close(self) -> None:
        """Free the worker's memory. A later call starts another."""
        if self._worker:
            self._worker.close()
        self._worker = None

    def __del__(self) -> None:
        self.close()

    def _backend(self, case: Case) -> tuple[Backend, Device]:
        if case.workload not in self._backends:
            with placed("the reference"):
                backend = self._job.kernel.backend(self._job, [case.without_data()])
                device = select(backend.devices(), self._options.devices if self._is_alike else None)[0]
            self._backends[case.workload] = backend, device
        return self._backends[case.workload]


def _key(backend: Backend, device: Device, config: Config, workload: Workload) -> str:
    return build_key(backend, digest(backend.kind, backend.fingerprint(), device.model), device, config, workload)


def _run(
    _: None, backend: Backend, device: Device, config: Config, case: Case, limit_s: float
) -> dict[str, Any] | Failure:
    """Build the kernel, give it the quick check, and return what it wrote."""
    workload = case.workload
    key = _key(backend, device, config, workload)
    with placed("the reference"):
        built = (
            backend.screen(config, workload, device, None)
            or Builder(backend, device).build(config, {key: workload})[0][key]
        )
        if not isinstance(built, Artifact):
            return built
        runnable = Runnable(config, built, backend.launch(config, workload), setup_s=limit_s)
        with backend.open(device, case) as runner:
            outcome = backend.screen(config, workload, device, built) or runner.check(runnable, limit_s, adopt=True)
            return outcome if isinstance(outcome, Failure) else runner.outputs()
