"""pyopencl, with its errors as a candidate's failures. Importing this without it is an `InputError`."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import glob
from typing import Any

from truetune.core.errors import InputError, MachineError
from truetune.core.trial import CandidateError, Failure, Status
from truetune.workers.alarm import is_killable

__all__ = ["as_candidate_failure", "cl", "name_of", "raw_info"]

_NVIDIA = "libnvidia-opencl.so.1"


def _offer_nvidias_driver() -> None:
    """Containers are given NVIDIA's library, but seldom the file that tells OpenCL's loader of it."""
    if not (glob("/etc/OpenCL/vendors/*.icd") or os.environ.keys() & {"OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"}):
        with suppress(OSError):
            ctypes.CDLL(_NVIDIA)
            os.environ["OCL_ICD_VENDORS"] = _NVIDIA


_offer_nvidias_driver()
if is_killable():  # truetune caches builds itself, and pyopencl's cache has locks that a killed worker would keep
    os.environ["PYOPENCL_NO_CACHE"] = "1"
try:
    import pyopencl as cl
except ImportError as error:
    raise InputError(f"OpenCL needs pyopencl ({error}): pip install 'truetune[opencl]'.") from None


def name_of(error: Any) -> str:
    """Return an error's status as the OpenCL specification spells it."""
    return f"CL_{cl.status_code.to_string(error.code, 'status %d')}"


def raw_info(device: Any, query: int, size: int) -> bytes | None:
    """Return the bytes of a device's property that pyopencl does not know, or None if the driver does not either."""
    ask = ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo  # that of the loader which pyopencl is linked to
    ask.argtypes = ctypes.c_void_p, ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p
    answer = ctypes.create_string_buffer(size)
    return None if ask(device.int_ptr, query, size, answer, None) else answer.raw


@contextmanager
def as_candidate_failure() -> Iterator[None]:
    """Turn a driver error into a crash or a lack of memory.

    The timer deals with refused launches itself. Any other error means that the device faulted, which ends its queue.
    """
    try:
        yield
    except cl.Error as error:
        if error.code in (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.INVALID_BUFFER_SIZE):
            raise MemoryError from None
        if error.code == cl.status_code.OUT_OF_HOST_MEMORY:
            raise MachineError(f"the OpenCL driver is out of memory ({name_of(error)}). Free some.") from None
        detail = f"the device stopped it, as it does after an illegal memory access ({name_of(error)})."
        raise CandidateError(Failure(Status.CRASHED, detail), fatal=True) from None
