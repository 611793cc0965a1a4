"""`isolate=True`: each config is first launched in a worker, where a fault or a hang costs only that config."""

import pickle
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import torch

from truetune.backends.triton.backend import TritonBackend
from truetune.backends.triton.pace import Pace
from truetune.backends.triton.request import Request
from truetune.core.arguments import Array, Case, Layout, Role
from truetune.core.backend import NO_CODE, Device, Passed, Runnable, Runner
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.memory import Memory, Region
from truetune.core.trial import CandidateError, Failure
from truetune.devices.host.cpu import usable_bytes
from truetune.devices.torch.devices import describe
from truetune.workers.code_pickling import dumps
from truetune.workers.local import LocalCluster

_HOST_COPIES = 3  # of the tensors on their way to the worker: downloaded, pickled and received


class Isolation:
    def __init__(self, request: Request, case: Case, memory: Memory, pace: Pace) -> None:
        self._pace, self._failures = pace, dict[Config, Failure | None]()
        _require_room(request, case)
        case = replace(case, storages=tuple(_on_host(each, memory) for each in case.storages), hot=True)
        device = describe(request.device)
        try:
            backend = TritonBackend(request.op, request.source, [])
            opener = _Opener(backend, device, case)
        except pickle.PicklingError as error:
            raise InputError(
                f"isolate=True cannot send this call's grid, hooks or arguments to a worker: {error}."
            ) from None
        self._worker = LocalCluster(spares=False).measurer(backend, opener, device)

    def failure_of(self, config: Config, limit_s: float) -> Failure | None:
        """Return what keeps a config from running to its end. Its outputs are judged in the caller's process."""
        if config not in self._failures:
            try:
                with self._pace.aside():
                    outcome = self._worker.submit(_Opener.check, Runnable(config, NO_CODE), limit_s).result()
            except CandidateError as error:
                outcome = error.failure
            self._failures[config] = outcome if isinstance(outcome, Failure) and outcome.status.never_finished else None
        return self._failures[config]

    def close(self) -> None:
        self._worker.close()


def _require_room(request: Request, case: Case) -> None:
    """Raise `MemoryError`, before anything is copied, if a worker cannot have its own tensors."""
    sizes = [(each.role, each.data.size) for each in case.storages if each.data is not None]
    if _HOST_COPIES * sum(size for _, size in sizes) > usable_bytes():
        raise MemoryError
    if request.device.type != "cpu":
        module = torch.get_device_module(request.device)
        needed = sum(size if role is Role.IN else 2 * size for role, size in sizes)
        if needed > module.mem_get_info(request.device)[0]:
            module.empty_cache()  # another process cannot use what torch keeps for this one
        if needed > module.mem_get_info(request.device)[0]:
            raise MemoryError


def _on_host(storage: Array, memory: Memory) -> Array:
    """Return a storage as bytes on the host. The worker compares nothing, so an output is scratch memory there."""
    assert isinstance(storage.data, Region)
    role = Role.IN if storage.role is Role.IN else Role.SCRATCH
    layout = Layout("uint8", 1, (storage.data.size,), (1,))
    return replace(storage, role=role, layout=layout, data=memory.download(storage.data), borrowed=False)


class _Opener:
    """Lives in the worker. A new process gets a fresh one, which opens the case again."""

    def __init__(self, backend: TritonBackend, device: Device, case: Case) -> None:
        self._backend, self._device, self._data = backend, device, case.data
        self._case = dumps(case.with_data(dict.fromkeys(case.data)))  # its scalars may be kernels

    @cached_property
    def _runner(self) -> Runner:
        case, self._open = pickle.loads(self._case).with_data(self._data), ExitStack()
        return self._open.enter_context(self._backend.open(self._device, case))

    def check(self, runnable: Runnable, limit_s: float) -> Passed | Failure:
        return self._runner.check(runnable, limit_s)
