"""What a process keeps for each OpenCL device that it builds for or measures on."""

import ctypes
import functools
import warnings
from collections.abc import Sequence
from typing import Any

from truetune.core.backend import Device
from truetune.core.errors import InputError
from truetune.core.memory import Region
from truetune.devices.opencl.devices import handle_of, require_pocl_cache
from truetune.devices.opencl.driver import cl, name_of


class Context:
    """A device with one queue, whose commands run in order and are timed by the device."""

    def __init__(self, device: Device) -> None:
        self.handle, self.is_cpu = handle_of(device), bool(dict(device.limits)["is_cpu"])
        self._is_pocl = bool(dict(device.limits)["is_pocl"])
        try:
            self.context = cl.Context([self.handle])
        except cl.Error as error:
            raise InputError(f"{device.name} cannot be used: the driver answers {name_of(error)}.") from None

    @functools.cached_property
    def queue(self) -> Any:
        """The command queue, which is made on first use since most builders never need one."""
        return cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def compile(self, source: bytes, options: Sequence[str] = ()) -> Any:
        """Return a program. If the source does not compile, pyopencl's error holds the compiler's output."""
        if not self._is_pocl:
            return _built(cl.Program(self.context, source), options)
        require_pocl_cache()  # for the machine code too, which PoCL makes at the first launch
        try:
            return _built(cl.Program(self.context, source), options)
        except cl.Error:
            require_pocl_cache()
            raise

    def load(self, binary: bytes, options: Sequence[str] = ()) -> Any:
        return _built(cl.Program(self.context, [self.handle], [binary]), options)

    def log(self, program: Any) -> str:
        return str(program.get_build_info(self.handle, cl.program_build_info.LOG))

    def over_host(self, region: Region) -> Any:
        """Return a buffer that stands for some of the host's memory."""
        memory = (ctypes.c_char * max(region.size, 1)).from_address(region.address)
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)


def _built(program: Any, options: Sequence[str]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        return program.build(list(options))


context_for = functools.cache(Context)
