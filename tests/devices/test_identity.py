"""Which device this is, with stand-ins for the hardware."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from truetune.core.backend import Device
from truetune.devices.cuda import devices, nvml
from truetune.devices.host.cpu import this_cpu


def cpu_of(monkeypatch, *cores):
    listing = "\n".join("".join(f"{key}\t: {value}\n" for key, value in core.items()) for core in cores)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", lambda path: listing)
        return this_cpu()


def arm(part, maker="0x41"):
    return {"processor": 0, "Features": "fp asimd", "CPU implementer": maker, "CPU part": part}


def test_cpus_with_the_same_features_are_told_apart_on_every_architecture(monkeypatch):
    chips = [
        [arm("0xd4f"), arm("0xd4f")],
        [arm("0xd4f", maker="0xc0")],
        [arm("0xd05") | {"model name": "ARMv8 Processor"}],
        [arm("0xd05"), arm("0xd0b")],
        [{"cpu": "POWER9"}, {"model": "8335"}],
        [{"isa": "rv64", "mvendorid": "0x5b7", "marchid": "0x0"}],
        [{"model name": "AMD EPYC", "flags": "avx2"}],
    ]

    assert [cpu_of(monkeypatch, *cores).name for cores in chips] == [
        "Neoverse V2",
        "Arm CPU 0xc0:0xd4f",
        "Arm CPU 0x41:0xd05",
        "Arm CPU 0x41:0xd05 + Arm CPU 0x41:0xd0b",
        "POWER9",
        "RISC-V CPU 0x5b7:0x0",
        "AMD EPYC",
    ]


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


@pytest.fixture
def gpus(monkeypatch):
    """NVML with an ordinary GPU, one that shares the host's memory, and one with a MIG instance."""
    not_supported, no_permission, not_found = NVMLError(3), NVMLError(4), NVMLError(6)
    free = {"GPU-plain": 80, "GPU-unified": not_supported, "GPU-split": no_permission, "MIG-part": 10}

    def handle(uuid):
        if uuid not in free:
            raise not_found
        return uuid

    def memory(handle):
        if isinstance(free[handle], Exception):
            raise free[handle]
        return SimpleNamespace(free=free[handle])

    stand_in = SimpleNamespace(
        NVMLError=NVMLError,
        NVML_ERROR_NOT_SUPPORTED=3,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=handle,
        nvmlDeviceGetMemoryInfo=memory,
        nvmlDeviceIsMigDeviceHandle=lambda handle: handle == "MIG-part",
        nvmlDeviceGetDeviceHandleFromMigDeviceHandle={"MIG-part": "GPU-split"}.get,
    )
    monkeypatch.setitem(sys.modules, "pynvml", stand_in)
    monkeypatch.setattr(devices, "available_bytes", lambda: 120)
    yield
    nvml.monitor.cache_clear()


@pytest.mark.parametrize(
    ("uuid", "free", "clocks_from"),
    [
        ("GPU-plain", 80, "GPU-plain"),
        ("GPU-unified", 120, "GPU-unified"),
        ("GPU-part", 10, "GPU-split"),
        ("GPU-split", None, "GPU-split"),
        ("GPU-absent", None, None),
    ],
)
def test_nvml_is_asked_about_the_right_device(gpus, uuid, free, clocks_from):
    assert devices.free_memory(Device("GPU", uuid=uuid)) == free
    assert nvml.whole_gpu_monitor(uuid)[1] == clocks_from
