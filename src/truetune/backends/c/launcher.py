"""How a C kernel is called."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from typing import Any

from truetune.backends.c.caller import ENTRY
from truetune.backends.c.compiler import Compiler
from truetune.backends.c.library import Library, load
from truetune.backends.loaded import Loaded
from truetune.backends.scalars import scalar_bytes
from truetune.cache import BuildCache
from truetune.core.arguments import Case, Scalar
from truetune.core.backend import Artifact, Runnable, Runner
from truetune.core.digest import digest
from truetune.core.errors import InputError
from truetune.core.memory import Region
from truetune.devices.host.memory import HostMemory
from truetune.devices.host.timer import NativeTimer, harness_source
from truetune.measure.runner import DeviceRunner, Launcher, Op

libraries = Loaded(Library)  # shared by all cases


def load_harness(compiler: Compiler) -> ctypes.CDLL:
    return load_helper(compiler, harness_source())


@functools.cache
def load_helper(compiler: Compiler, source: str) -> ctypes.CDLL:
    """Build and load some C of our own."""
    source = f'extern "C" {{\n{source}}}\n' if compiler.cplusplus else source
    key, cache = digest(source, compiler.fingerprint), BuildCache()
    if (harness := cache.get(key)) is None:
        library = compiler.build(source, [])
        if not library.code:
            raise InputError(f"the compiler cannot build a shared library: {library.log.strip()[:500]}")
        cache.put(key, harness := Artifact(key, library.code))
    return load(harness)


_timer = functools.cache(NativeTimer)


def open_runner(
    compiler: Compiler, case: Case, launcher: Callable[[Case, NativeTimer], Launcher]
) -> AbstractContextManager[Runner]:
    timer = _timer(load_harness(compiler), case.hot)
    return closing(DeviceRunner.for_case(HostMemory(), timer, launcher(case, timer), case))


class CLauncher(Launcher):
    def __init__(self, case: Case, timer: NativeTimer) -> None:
        self._names, self._timer = [each.name for each in case.arguments], timer
        self._scalars = {
            each.name: ctypes.create_string_buffer(scalar_bytes(each, None))
            for each in case.arguments
            if isinstance(each, Scalar) and each.value is not None
        }

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Op:
        addresses = {name: ctypes.addressof(value) for name, value in self._scalars.items()}
        addresses |= {name: region.address for name, region in arrays.items()}
        arguments = (ctypes.c_void_p * len(self._names))(*map(addresses.get, self._names))
        library = libraries.get(runnable.artifact)
        return self._call(library, library.code[ENTRY], arguments)

    def _call(self, library: Library, entry: Any, arguments: Any) -> Op:
        def call() -> None:
            with library:
                self._timer.call(entry, arguments)

        return call

    def reload(self) -> None:
        libraries.retire()
