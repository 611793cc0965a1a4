"""Which NVIDIA GPUs this process may use."""

import os
import re
import uuid
from contextlib import suppress
from pathlib import Path

from truetune.core.backend import Device


def find_gpus() -> list[Device]:
    """Return the visible GPUs, in CUDA's order. Starts the driver in this process only if NVML cannot tell."""
    found = _from_nvml()
    return _from_driver() if found is None else found


def free_memory(device: Device) -> int | None:
    """Return a GPU's free bytes without starting the driver, or None if NVML cannot tell."""
    with suppress(ImportError):
        import pynvml as nvml

        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            return int(nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(device.uuid)).free)
    return None


def _from_nvml() -> list[Device] | None:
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
        visible = [handles[int(each)] for each in chosen]
        return [
            Device(
                name,
                "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(each)),
                driver,
                index,
                nvml.nvmlDeviceGetUUID(each),
            )
            for name in names
            for index, each in enumerate(visible)
        ]
    except nvml.NVMLError:
        return None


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


def describe(index: int) -> Device:
    """Return a device by its CUDA ordinal. The driver must have been started."""
    from truetune.devices.cuda.driver import cu, ok

    device, attribute = ok(cu.cuDeviceGet(index)), cu.CUdevice_attribute
    major = ok(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = ok(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    name = ok(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
    identity = uuid.UUID(bytes=bytes(ok(cu.cuDeviceGetUuid(device)).bytes))
    return Device(name, f"{major}.{minor}", _release() or str(ok(cu.cuDriverGetVersion())), index, f"GPU-{identity}")


def _release() -> str:
    try:
        found = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", Path("/proc/driver/nvidia/version").read_text())
    except OSError:
        return ""
    return found[1] if found else ""
