"""Which NVIDIA GPUs this process may use."""

import os
import re
import uuid
from pathlib import Path

from truetune.core.backend import Device
from truetune.devices.cuda.nvml import monitor
from truetune.devices.host.cpu import available_bytes

_LIMITS = {
    "threads_per_sm": "MAX_THREADS_PER_MULTIPROCESSOR",
    "blocks_per_sm": "MAX_BLOCKS_PER_MULTIPROCESSOR",
    "shared_bytes_per_sm": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "shared_bytes_per_block": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "reserved_shared_bytes": "RESERVED_SHARED_MEMORY_PER_BLOCK",
    "static_shared_bytes_per_block": "MAX_SHARED_MEMORY_PER_BLOCK",
    "threads_per_block": "MAX_THREADS_PER_BLOCK",
    "registers_per_block": "MAX_REGISTERS_PER_BLOCK",
    "registers_per_sm": "MAX_REGISTERS_PER_MULTIPROCESSOR",
}


def find_gpus() -> list[Device]:
    """Return the visible GPUs, in CUDA's order. Starts the driver in this process only if NVML cannot tell."""
    found = _from_nvml()
    return _from_driver() if found is None else found


def free_memory(device: Device) -> int | None:
    """Return a GPU's free bytes without starting the driver, or None if NVML cannot tell."""
    nvml, handle = monitor(device.uuid)
    if nvml is None:
        return None
    try:
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).free)
    except nvml.NVMLError as error:
        # A GPU with no memory of its own, such as GB10, takes the host's.
        return available_bytes() if error.value == nvml.NVML_ERROR_NOT_SUPPORTED else None


def _from_nvml() -> list[Device] | None:
    """Return the visible GPUs, or None if NVML is missing or might list them otherwise than CUDA does."""
    try:
        import pynvml as nvml
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
        names = {nvml.nvmlDeviceGetName(handle) for handle in handles}
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(handles))))).split(",")
        # CUDA orders mixed models by speed, and knows partitions and UUID prefixes: leave those to it.
        if len(names) != 1 or not all(each.isdecimal() and int(each) < len(handles) for each in chosen):
            return None
        if any(_is_partitioned(handle) for handle in handles):
            return None
        driver = nvml.nvmlSystemGetDriverVersion()
        visible, (name,) = [handles[int(each)] for each in chosen], names
        return [
            Device(
                name,
                "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(each)),
                driver,
                index,
                nvml.nvmlDeviceGetUUID(each),
                exclusive=_is_exclusive(each),
            )
            for index, each in enumerate(visible)
        ]
    except nvml.NVMLError:
        return None


def _is_exclusive(handle: object) -> bool:
    import pynvml as nvml

    try:
        return bool(nvml.nvmlDeviceGetComputeMode(handle) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
    except nvml.NVMLError:
        return False


def _is_partitioned(handle: object) -> bool:
    import pynvml as nvml

    try:
        return bool(nvml.nvmlDeviceGetMigMode(handle)[0])
    except nvml.NVMLError:
        return False


def _from_driver() -> list[Device]:
    try:
        from truetune.devices.cuda.driver import cu, ok

        ok(cu.cuInit(0))
        return [describe(index) for index in range(ok(cu.cuDeviceGetCount()))]
    except (ImportError, RuntimeError, OSError):
        return []


def _attribute(index: int, name: str) -> int:
    from truetune.devices.cuda.driver import cu, ok

    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(ok(cu.cuDeviceGetAttribute(attribute, ok(cu.cuDeviceGet(index)))))


def describe(index: int) -> Device:
    """Return a device by its CUDA ordinal. The driver must have been started."""
    from truetune.devices.cuda.driver import cu, ok

    device = ok(cu.cuDeviceGet(index))
    return Device(
        ok(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode(),
        f"{_attribute(index, 'COMPUTE_CAPABILITY_MAJOR')}.{_attribute(index, 'COMPUTE_CAPABILITY_MINOR')}",
        _driver_release() or str(ok(cu.cuDriverGetVersion())),
        index,
        f"GPU-{uuid.UUID(bytes=bytes(ok(cu.cuDeviceGetUuid(device)).bytes))}",
        exclusive=_attribute(index, "COMPUTE_MODE") == cu.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )


def limits_from_driver(device: Device) -> tuple[tuple[str, int], ...]:
    """Return a device's hard limits, named as in `resources.Limits`. There are none if the driver does not start."""
    index = next((each.index for each in _from_driver() if each.uuid == device.uuid), None)
    return () if index is None else tuple((name, _attribute(index, each)) for name, each in _LIMITS.items())


def _driver_release() -> str:
    try:
        found = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", Path("/proc/driver/nvidia/version").read_text())
    except OSError:
        return ""
    return found[1] if found else ""
