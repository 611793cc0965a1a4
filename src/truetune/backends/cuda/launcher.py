"""How a CUDA kernel is loaded and launched."""

import functools
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING

import numpy as np

from truetune.backends.cuda.arguments import kernel_arguments
from truetune.backends.cuda.twin import DEADLINE_SYMBOL
from truetune.backends.loaded import LoadedCode
from truetune.core.arguments import Case, Role
from truetune.core.backend import Artifact, Device, Runnable, Runner
from truetune.core.memory import Region
from truetune.core.op import Step
from truetune.core.trial import OVERDUE, CandidateError, Failure, Status
from truetune.devices.cuda.context import gpu_for
from truetune.devices.cuda.driver import as_candidate_failure, cu, ok
from truetune.devices.cuda.launch import KernelLaunch
from truetune.devices.cuda.memory import CudaMemory
from truetune.devices.cuda.timer import GatedTimer, flush_bytes
from truetune.measure.runner import DeviceRunner, Launcher
from truetune.verify.checker import Checker
from truetune.verify.chunks import write

if TYPE_CHECKING:
    from truetune.backends.setup import Setup

_STREAM = cu.CUstream(0)


@functools.cache
def instruments(device: Device) -> tuple[CudaMemory, GatedTimer, GatedTimer]:
    """Return the memory, the cold timer and the hot timer that all cases on a GPU share."""
    gpu = gpu_for(device)
    with as_candidate_failure():
        memory = CudaMemory(gpu, _STREAM)
        return memory, GatedTimer(gpu, _STREAM, memory.allocate(flush_bytes(gpu))), GatedTimer(gpu, _STREAM, None)


def open_runner(
    device: Device, case: Case, declared: Mapping[str, str], setup: "Setup | None"
) -> AbstractContextManager[Runner]:
    memory, cold, hot = instruments(device)
    timer = hot if case.hot else cold
    launcher = functools.partial(_CudaLauncher, declared=declared, memory=memory, timer=timer)
    if setup:
        return closing(setup.runner(memory, timer, launcher, case))
    return closing(DeviceRunner.for_case(memory, timer, launcher(case), case))


class _Module:
    def __init__(self, artifact: Artifact) -> None:
        self._handle = ok(cu.cuModuleLoadData(artifact.code[: artifact.details["cubin_bytes"]]))
        weakref.finalize(self, cu.cuModuleUnload, self._handle)
        self.function = ok(cu.cuModuleGetFunction(self._handle, artifact.details["symbol"].encode()))

    def variable(self, symbol: str) -> Region:
        address, size = ok(cu.cuModuleGetGlobal(self._handle, symbol.encode()))
        return Region(int(address), size)


_modules = LoadedCode(_Module)  # shared by all cases that have no constants


class _CudaLauncher(Launcher):
    def __init__(self, case: Case, declared: Mapping[str, str], memory: CudaMemory, timer: GatedTimer) -> None:
        self._declared, self._memory, self._timer = declared, memory, timer
        self._passed = [each for each in case.arguments if each.parameter.role is not Role.CONSTANT]
        self._constants = {each.name: each.data for each in case.arrays if each.role is Role.CONSTANT}
        self._has_scratch = any(each.role is Role.SCRATCH for each in case.arrays)
        self._modules = LoadedCode(self._load) if self._constants else _modules

    def errors(self) -> AbstractContextManager[None]:
        return as_candidate_failure()

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Step:
        return self._launch(self._modules.get(runnable.artifact), runnable, arrays)

    def reload(self) -> None:
        self._modules.retire()

    def rehearse(self, runnable: Runnable, checker: Checker, limit_s: float) -> Failure | None:
        """Launch the twin, which stops itself at the limit. Its output and its time are never used."""
        if runnable.twin is None:
            return None
        if runnable.setup_s and (self._has_scratch or runnable.twin.details["has_variables"]):
            return None  # the kernel may be slow only at first, while it fills scratch memory or a global
        module = self._load(runnable.twin)
        launch = self._launch(module, runnable, checker.arrays())
        deadline = module.variable(DEADLINE_SYMBOL)
        # One slow launch may be the machine's fault. Half of the limit is still more than a winner needs.
        for stop_s in (limit_s / 2, limit_s):
            self._memory.upload(deadline, np.array([int(stop_s * 1e9), 0, 0], np.uint64))
            checker.restore()
            seconds = self._timer.once(launch, limit_s + runnable.setup_s)
            if seconds <= limit_s and not self._memory.download(deadline).view(np.uint64)[2]:
                return None
        checker.repair()
        return OVERDUE

    def _load(self, artifact: Artifact) -> _Module:
        module = _Module(artifact)
        for name, data in self._constants.items():
            assert data is not None
            variable = module.variable(artifact.details["symbols"][f"&{name}"])
            if variable.size < data.size:
                detail = f"its {name} holds {variable.size:,} bytes, but the job gives {data.size:,}."
                raise CandidateError(Failure(Status.LAUNCH_FAILED, detail))
            write(self._memory, variable.part(0, data.size), data)
        return module

    def _launch(self, module: _Module, runnable: Runnable, arrays: Mapping[str, Region]) -> KernelLaunch:
        grid, block, shared_bytes, cooperative = runnable.launch
        allowed = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shared_bytes > ok(cu.cuFuncGetAttribute(allowed, module.function)):
            ok(cu.cuFuncSetAttribute(module.function, allowed, shared_bytes))
        arguments = kernel_arguments(runnable.artifact, self._passed, self._declared, arrays)
        return KernelLaunch(module.function, arguments, _STREAM, grid, block, shared_bytes, module, cooperative)
