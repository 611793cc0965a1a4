"""Which OpenCL devices there are, and which of them a kernel asks for."""

import functools
import os
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from truetune.core.backend import Device
from truetune.core.errors import InputError, MachineError
from truetune.devices.opencl.driver import cl, raw_info

Selector = int | str | None  # a place in a list, or part of a name

_UUID_KHR = 0x106A  # of the extension cl_khr_device_uuid
_POCL_ROOM = 2**22  # bytes; a build writes the source with all of OpenCL's headers in it
_INSTALL = (
    "Install your GPU's OpenCL driver or, for the CPU, PoCL (on Debian, pocl-opencl-icd). "
    "A driver must have a file in /etc/OpenCL/vendors."
)


@functools.cache
def _platforms() -> list[tuple[Any, list[Any]]]:
    """Return each platform with its devices, in the loader's order."""
    found: list[tuple[Any, list[Any]]] = []
    with suppress(cl.Error):  # the loader reports an empty list as an error
        found = [(platform, []) for platform in cl.get_platforms()]
    for platform, devices in found:
        with suppress(cl.Error):
            devices += platform.get_devices()
    return found


def _handles() -> list[Any]:
    return [handle for _, handles in _platforms() for handle in handles]


def find_devices(platform: Selector, device: Selector) -> list[Device]:
    """Return the devices that fit, GPUs first."""
    platforms = _platforms()
    if any(_is_pocl(each) and not handles for each, handles in platforms) and not _handles():
        require_pocl_cache()  # without it, PoCL offers no device
    if not _handles():
        raise InputError(f"no OpenCL device was found. {_INSTALL}")
    names = [f"{each.name.strip()} (PoCL)" if _is_pocl(each) else each.name.strip() for each, _ in platforms]
    handles = [handle for place in _chosen(names, platform, "platform") for handle in platforms[place][1]]
    handles.sort(key=lambda handle: _kind(handle) != "gpu")
    names = [f"{handle.name.strip()} ({_kind(handle)})" for handle in handles]
    return [_describe(handles[place]) for place in _chosen(names, device, "device")]


def require_pocl_cache() -> None:
    """Raise `MachineError` unless PoCL can write its cache. Otherwise its builds fail without saying why."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("POCL_CACHE_DIR") or os.path.join(home, "pocl", "kcache")
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_POCL_ROOM))
    except OSError as error:
        raise MachineError(
            f"PoCL cannot write {_POCL_ROOM >> 20} MiB to its cache, {folder}: {error.strerror}. "
            "Mend that, or set POCL_CACHE_DIR to another folder, and run again."
        ) from None


def _chosen(names: Sequence[str], choice: Selector, what: str) -> list[int]:
    places = [
        place
        for place, name in enumerate(names)
        if choice in (None, place) or (isinstance(choice, str) and choice.lower() in name.lower())
    ]
    if not places:
        known = "; ".join(f"{place}: {name}" for place, name in enumerate(names)) or "none"
        raise InputError(f"no OpenCL {what} matches {what}={choice!r}. Give a number or part of a name from: {known}.")
    return places


def _kind(handle: Any) -> str:
    if handle.type & cl.device_type.GPU:
        return "gpu"
    return "cpu" if handle.type & cl.device_type.CPU else "accelerator"


def _is_pocl(platform: Any) -> bool:
    return bool(platform.name == "Portable Computing Language")


def _describe(handle: Any) -> Device:
    is_nvidia = "cl_nv_device_attribute_query" in handle.extensions
    limits = {
        "work_group_items": handle.max_work_group_size,
        **{f"items_{axis}": size for axis, size in zip("xyz", handle.max_work_item_sizes, strict=False)},
        "local_bytes": handle.local_mem_size,
        "is_cpu": _kind(handle) == "cpu",
        "is_pocl": _is_pocl(handle.platform),
        "is_nvidia": is_nvidia,
    }
    return Device(
        f"{handle.name.strip()} (OpenCL)",
        driver=f"{handle.platform.name.strip()} {handle.driver_version.strip()}",
        index=_handles().index(handle),
        uuid=_uuid(handle) if is_nvidia else "",
        limits=tuple(limits.items()),
    )


def _uuid(handle: Any) -> str:
    """Return an NVIDIA GPU's UUID as NVML writes it."""
    found = raw_info(handle, _UUID_KHR, 16)
    return f"GPU-{uuid.UUID(bytes=found)}" if found else ""


def handle_of(device: Device) -> Any:
    """Return pyopencl's object for a device. On another machine of a cluster, it may stand elsewhere in the list."""
    alike = [handle for handle in _handles() if _describe(handle).model == device.model]
    if not alike:
        raise InputError(f"this machine has no OpenCL device like {device.name}. {_INSTALL}")
    return next((handle for handle in alike if _handles().index(handle) == device.index), alike[0])
