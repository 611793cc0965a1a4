"""What the workers of a job with a Triton kernel do."""

import functools
import pickle
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from typing import Any
from weakref import WeakValueDictionary

import torch
from triton.backends.compiler import GPUTarget

from truetune.backends.setup import Setup
from truetune.backends.triton.compiling import (
    AbsentDriver,
    artifact_of,
    as_candidate_failure,
    failure_of,
    provide_allocator,
)
from truetune.capture.call import view
from truetune.core.arguments import Array, Case, Scalar
from truetune.core.backend import Artifact, Device, Runnable, Runner
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.memory import Region
from truetune.core.timer import Timer
from truetune.core.trial import Failure, Status
from truetune.devices.torch.instruments import new_instruments
from truetune.measure.runner import DeviceRunner, Launcher, Op
from truetune.toolchain.triton import internals
from truetune.toolchain.triton.internals import current_device, interpreting


def _arguments(kernel: Any, case: Case, tensor: Callable[[Array], Any]) -> dict[str, Any]:
    return {
        each.name: getattr(each.value, "item", lambda each=each: each.value)()
        if isinstance(each, Scalar)
        else tensor(each)
        for each in case.arguments
        if each.name in kernel.arg_names  # others are for `setup` alone
    }


def compile_for(device: Device, kernel: Any, case: Case, settings: Mapping[str, Any]) -> Artifact | Failure:
    """Return the files that Triton's cache holds for a config."""

    def empty(array: Array) -> Any:
        layout = array.layout
        return torch.empty_strided(layout.shape, layout.strides, dtype=getattr(torch, layout.dtype), device="meta")

    internals.use_driver(AbsentDriver(GPUTarget("cuda", int(device.arch.replace(".", "")), 32)))
    try:
        compiled = kernel.run(grid=(1,), warmup=True, **_arguments(kernel, case, empty), **settings)
    except Exception as error:
        return failure_of(error, Status.BUILD_FAILED)
    return artifact_of(compiled, pickle.dumps(internals.cache_entry_of(compiled)))


def use_device(device: Device) -> Any:
    if not interpreting():
        if not torch.cuda.is_available():
            raise InputError("torch cannot use the GPU. Install a CUDA build of torch.")
        torch.cuda.set_device(device.index)
        torch.cuda.synchronize()
        provide_allocator(current_device())
    return current_device()


_timers: WeakValueDictionary[tuple[Device, bool], Timer] = WeakValueDictionary()  # open cases share a timer's memory


def free_bytes() -> int | None:
    if interpreting():
        return None
    return int(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated())


def open_runner(
    device: Device, kernel: Any, case: Case, settings: Callable[[Config], Mapping[str, Any]], setup: Setup | None
) -> AbstractContextManager[Runner]:
    with as_candidate_failure(torch_device := use_device(device)):
        memory, timer = new_instruments(torch_device, case.hot)
    timer = _timers.setdefault((device, case.hot), timer)
    launcher = functools.partial(_TritonLauncher, kernel, settings=settings)
    if setup:
        return closing(setup.runner(memory, timer, launcher, case))
    return closing(DeviceRunner.for_case(memory, timer, launcher(case), case))


class _TritonLauncher(Launcher):
    def __init__(self, kernel: Any, case: Case, settings: Callable[[Config], Mapping[str, Any]]) -> None:
        self._kernel, self._case, self._settings = kernel, case.without_data(), settings

    def errors(self) -> AbstractContextManager[None]:
        return as_candidate_failure(current_device())

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Op:
        arguments = _arguments(self._kernel, self._case, lambda array: view(arrays[array.name], array.layout))
        run = functools.partial(self._kernel.run, grid=runnable.launch, **arguments, **self._settings(runnable.config))
        if not interpreting():
            internals.add_to_cache(*pickle.loads(runnable.artifact.code))
            internals.load(run(warmup=True))
        return functools.partial(run, warmup=False)
