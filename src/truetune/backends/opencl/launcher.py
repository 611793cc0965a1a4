"""How an OpenCL kernel is launched."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING, Any

from truetune.backends.harness import load_harness
from truetune.backends.loaded import LoadedCode
from truetune.backends.opencl.compiler import OpenCLCompiler, ready
from truetune.core.arguments import Case
from truetune.core.backend import Device, Runnable, Runner
from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised
from truetune.core.memory import Region
from truetune.core.op import Step
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.host.timer import NativeTimer
from truetune.devices.opencl.context import Context, context_for
from truetune.devices.opencl.driver import as_candidate_failure, cl, name_of
from truetune.devices.opencl.memory import OpenCLMemory, SharedMemory, memory_for
from truetune.devices.opencl.timer import Flush, OpenCLTimer, flush_by_filling
from truetune.measure.runner import DeviceRunner, Launcher, Misfit
from truetune.toolchain.host_compiler import Compiler

if TYPE_CHECKING:
    from truetune.backends.setup import Setup

_Memory = SharedMemory | OpenCLMemory


@functools.cache
def instruments(device: Device) -> tuple[_Memory, OpenCLTimer, OpenCLTimer]:
    """Return the memory, the cold timer and the hot timer that all cases on a device share."""
    context = context_for(device)
    with as_candidate_failure():
        memory = memory_for(context)
        return memory, OpenCLTimer(context, _flush(context, memory)), OpenCLTimer(context, None)


def _flush(context: Context, memory: _Memory) -> Flush:
    """Return what empties the caches. On a CPU, evicting just the arrays is far quicker, but needs a C compiler."""
    if memory.on_host:
        try:
            return NativeTimer(load_harness(Compiler(None, "c")), hot=False).flush
        except InputError as error:
            stop_if_raised(error)
    return flush_by_filling(context, memory)


@functools.cache
def _programs(compiler: OpenCLCompiler) -> LoadedCode[Any]:
    return LoadedCode(compiler.load)


def open_runner(
    device: Device, compiler: OpenCLCompiler, case: Case, setup: "Setup | None"
) -> AbstractContextManager[Runner]:
    memory, cold, hot = instruments(device)
    timer = hot if case.hot else cold
    launcher = functools.partial(_OpenCLLauncher, programs=_programs(compiler), memory=memory, timer=timer)
    if setup:
        return closing(setup.runner(memory, timer, launcher, case))
    return closing(DeviceRunner.for_case(memory, timer, launcher(case), case))


class _OpenCLLauncher(Launcher):
    def __init__(self, case: Case, programs: LoadedCode[Any], memory: _Memory, timer: OpenCLTimer) -> None:
        self._case, self._programs, self._memory, self._timer = case, programs, memory, timer
        self.alignment = memory.alignment

    def errors(self) -> AbstractContextManager[None]:
        return as_candidate_failure()

    def reload(self) -> None:
        if not self._memory.on_host:  # a CPU's driver keeps its code where it is
            self._programs.retire()

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Step:
        grid, block, local_bytes = runnable.launch
        try:
            program = self._programs.get(runnable.artifact, runnable.config, self._case.workload)
        except cl.Error as error:
            raise CandidateError(Failure(Status.LAUNCH_FAILED, f"it cannot be loaded ({name_of(error)}).")) from None
        buffers = {name: self._memory.argument(region) for name, region in arrays.items()}
        try:
            kernel = ready(program, runnable.artifact, self._case, local_bytes, buffers)
        except InputError as error:
            raise Misfit(str(error)) from None
        return _Launch(self._timer, kernel, grid, block, (buffers, arrays))


class _Launch:
    """A kernel with its arguments set. `memory` is held because a kernel does not keep its arguments alive."""

    def __init__(
        self, timer: OpenCLTimer, kernel: Any, grid: Sequence[int], block: Sequence[int], memory: object
    ) -> None:
        self._timer, self._launch, self._memory = timer, (kernel, grid, block), memory

    def __call__(self) -> None:
        self._timer.enqueue(*self._launch)
