"""How a C kernel is called."""

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.backends.c.slot import NOTHING, Slot
from truetune.backends.entry import ENTRY
from truetune.backends.harness import load_harness
from truetune.backends.library import Library
from truetune.backends.loaded import LoadedCode
from truetune.backends.scalars import scalar_bytes
from truetune.core.arguments import RETURN, Case, Scalar
from truetune.core.backend import Runnable
from truetune.core.memory import Region
from truetune.core.op import Step
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.host.memory import bytes_of
from truetune.devices.host.timer import NativeTimer
from truetune.measure.runner import Launcher
from truetune.toolchain.host_compiler import Compiler

libraries = LoadedCode(Library)  # shared by all cases
_timer = functools.cache(NativeTimer)


def timer_for(compiler: Compiler, hot: bool) -> NativeTimer:
    return _timer(load_harness(compiler), hot)


class CLauncher(Launcher):
    """If an op's arrays include one named `RETURN`, the function's value goes there, in the type of `model`."""

    def __init__(self, case: Case, timer: NativeTimer) -> None:
        self._case, self._timer = case, timer
        self.slot = Slot()
        self.model: NDArray[Any] | None = None

    @functools.cached_property
    def _scalars(self) -> dict[str, Any]:
        return {
            each.name: ctypes.create_string_buffer(scalar_bytes(each, None))
            for each in self._case.arguments
            if isinstance(each, Scalar) and each.value is not None
        }

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Step:
        addresses = {name: ctypes.addressof(value) for name, value in self._scalars.items()}
        addresses |= {name: region.address for name, region in arrays.items()}
        table = [*(addresses.get(each.name) for each in self._case.arguments), ctypes.addressof(self.slot)]
        library = libraries.get(runnable.artifact)
        return self._call(library, library.code[ENTRY], (ctypes.c_void_p * len(table))(*table), arrays)

    def _call(self, library: Library, entry: Any, arguments: Any, arrays: Mapping[str, Region]) -> Step:
        def call() -> None:
            self.slot.kind = NOTHING
            with library:
                self._timer.call(entry, arguments)
            if self.model is not None and RETURN in arrays:
                bytes_of(arrays[RETURN])[:] = _converted(self.slot.value(arrays), self.model).reshape(-1).view(np.uint8)

        return call

    def reload(self) -> None:
        libraries.retire()


def _converted(value: NDArray[Any] | None, model: NDArray[Any]) -> NDArray[Any]:
    """Return a value in the baseline's type, since a parameter may choose the type."""
    if value is not None and value.shape == model.shape:
        with np.errstate(all="ignore"):
            converted = (value if model.dtype.kind == "c" else value.real).astype(model.dtype)
        if np.can_cast(value.dtype, model.dtype, "same_kind") or converted == value:
            return converted
    shown = "no number, and no pointer into its arrays" if value is None else str(value)
    raise CandidateError(Failure(Status.WRONG, f"it returns {shown}, unlike the baseline."))
