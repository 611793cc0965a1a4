"""How a launcher is loaded and called."""

import ctypes
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from typing import Any

from truetune.backends.library import Library
from truetune.backends.loaded import LoadedCode
from truetune.backends.scalars import scalar_bytes
from truetune.core.arguments import Case, Scalar
from truetune.core.backend import Artifact, Device, Runnable, Runner
from truetune.core.config import Config
from truetune.core.memory import Region
from truetune.core.notices import Kind, Notice
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.call_timer import HostCall, instruments
from truetune.devices.cuda.context import gpu_for
from truetune.devices.cuda.driver import as_candidate_failure, cu, ok
from truetune.keys.digest import digest
from truetune.measure.runner import DeviceRunner, Launcher
from truetune.workers.alarm import alarm

_INIT_LIMIT_S = 30
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def warm(device: Device) -> None:
    instruments(device, False)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # variants call the driver without being linked to it


def open_runner(device: Device, case: Case, keeps_addresses: bool) -> AbstractContextManager[Runner]:
    warm(device)
    gpu_for(device)
    return closing(DeviceRunner.for_case(*instruments(device, case.hot), _HostLauncher(case, keeps_addresses), case))


class _Variant:
    """A loaded library, whose `init` has run."""

    def __init__(self, artifact: Artifact) -> None:
        self._library, self._message = Library(artifact), ctypes.create_string_buffer(400)
        self._run = self._library.code["truetune_run"]
        self._run.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t
        self._context = ok(cu.cuCtxGetCurrent())
        with alarm(_INIT_LIMIT_S):
            self.call(None)
            self.refuse_another_device()
            ok(cu.cuCtxSynchronize())

    def call(self, arguments: Any) -> None:
        if not (error := self._run(arguments, self._message, len(self._message))):
            return
        who = "it" if arguments else "its init"
        message = self._message.value.decode(errors="replace").rstrip(".")
        self.refuse_another_device()
        ok(cu.cuCtxSynchronize())  # raises if the device has faulted
        detail = f"{who} threw an exception: {message}." if error < 0 else f"{who} met a CUDA error: {message}."
        # Earlier variants may hold the memory in their statics, so let the process end.
        lacks_memory = error == _OUT_OF_MEMORY
        raise CandidateError(Failure(Status.LAUNCH_FAILED, detail, may_be_outside=lacks_memory), fatal=lacks_memory)

    def refuse_another_device(self) -> None:
        if int(ok(cu.cuCtxGetCurrent())) != int(self._context):
            ok(cu.cuCtxSetCurrent(self._context))
            detail = "it changes the current device or context, so its work would not be timed."
            raise CandidateError(Failure(Status.LAUNCH_FAILED, detail))


_variants = LoadedCode(_Variant)  # shared by all cases


class _HostLauncher(Launcher):
    def __init__(self, case: Case, keeps_addresses: bool) -> None:
        self._workload, self._keeps_addresses = case.workload.label, keeps_addresses
        self._scalars = [each for each in case.arguments if isinstance(each, Scalar) and each.value is not None]
        self._waiting: set[Config] = set()  # the configs that wait for the device

    def errors(self) -> AbstractContextManager[None]:
        return as_candidate_failure()

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> "_LauncherCall":
        numbers = [(name, value) for name, value in runnable.launch if value is not None]
        scalars = [*self._scalars, *(Scalar(*each) for each in numbers)]
        values = {each.name: ctypes.create_string_buffer(scalar_bytes(each, None)) for each in scalars}
        addresses = {name: ctypes.addressof(value) for name, value in values.items()}
        addresses |= {name: region.address for name, region in arrays.items()}
        arguments = (ctypes.c_void_p * (len(runnable.launch) + 1))(
            *(addresses.get(name) for name, _ in runnable.launch)
        )
        # Configs that share a build still get statics of their own, such as a workspace sized on the first call.
        key = digest(runnable.artifact.digest, numbers)
        if self._keeps_addresses:
            key = digest(key, self._workload, [region.address for region in arrays.values()])
        variant = _variants.get(replace(runnable.artifact, digest=key))
        return _LauncherCall(variant, arguments, values, runnable, self._waiting)

    def reload(self) -> None:
        _variants.retire()


class _LauncherCall(HostCall):
    """One config on one set of arrays. `values` keeps the scalars alive."""

    def __init__(
        self, variant: _Variant, arguments: Any, values: object, runnable: Runnable, waiting: set[Config]
    ) -> None:
        self._variant, self._arguments, self._values, self._waiting = variant, arguments, values, waiting
        self._config, self._baseline = runnable.config, runnable.baseline or runnable.config

    @property
    def waits(self) -> bool:
        return self._config in self._waiting or self._baseline in self._waiting

    def note_waiting(self) -> Notice:
        self._waiting.add(self._config)
        return Notice(Kind.LAUNCHER_WAITS, which="all" if self._baseline in self._waiting else "some")

    def __call__(self) -> None:
        self._variant.call(self._arguments)

    def collect(self) -> Mapping[str, Region]:
        self._variant.refuse_another_device()
        return {}
