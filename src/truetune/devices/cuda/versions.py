"""Whether the driver, the installed CUDA libraries and a GPU can work together."""

import ctypes
import functools

from truetune.core.errors import InputError
from truetune.devices.cuda import nvrtc

_OLDEST_MAJOR = 12
_TAKE_CUDA_12 = "install truetune[cuda12] in place of truetune[cuda]"


@functools.cache
def driver_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports, or None if there is no driver. This does not start it."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def too_old_for(major: int, what: str, instead: str) -> str:
    """Return why the driver cannot run code from a CUDA release, or "". Any driver of the same major version can."""
    driver = driver_version()
    if driver is None or driver[0] >= major:
        return ""
    way_out = f"Upgrade the driver, or {instead}." if driver[0] >= _OLDEST_MAJOR else "Upgrade the driver."
    return (
        f"the NVIDIA driver is too old: it supports CUDA {driver[0]}.{driver[1]}, and {what} is CUDA {major}. {way_out}"
    )


def bindings_major() -> int:
    """Return the CUDA release of `cuda-bindings`. If two CUDA releases are installed, NVRTC may be the other's."""
    from cuda.bindings import __version__

    return int(__version__.partition(".")[0])


def why_driver_is_too_old() -> str:
    """Return why the driver cannot serve the installed bindings, or "". This does not load NVRTC."""
    return too_old_for(bindings_major(), "the installed cuda-bindings", _TAKE_CUDA_12)


def why_unusable(cc: str) -> str:
    """Return why our own kernels cannot run on a GPU of this compute capability, or "" if they can."""
    try:
        (major, minor), known = nvrtc.version(), nvrtc.architectures()
    except InputError as error:
        return str(error)
    if reason := why_driver_is_too_old() or too_old_for(major, "the NVRTC that was found", _TAKE_CUDA_12):
        return reason
    if (number := int(cc.replace(".", ""))) in known:
        return ""
    dropped = number < min(known) and major > _OLDEST_MAJOR
    way_out = _TAKE_CUDA_12.capitalize() if dropped else "Install another release of it"
    return f"NVRTC {major}.{minor} cannot build for compute capability {cc}. {way_out}."
