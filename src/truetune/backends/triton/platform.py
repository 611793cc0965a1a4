"""The memory and the timer for whatever device torch runs on."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Protocol

import torch
import triton

from truetune.core.backend import Device
from truetune.core.memory import Memory, Operand, Probe, Region, Tally
from truetune.devices.host.memory import HostMemory
from truetune.stats.samples import timer_step
from truetune.workers.alarm import alarm

Step = Callable[[], object]

FLUSH_BYTES = 256 << 20  # more than any device's last cache; clearing it also gives the host time to queue a launch
_measuring = threading.RLock()


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def current_device() -> Any:
    """Return the device that Triton launches on."""
    return torch.device("cpu") if interpreting() else triton.runtime.driver.active.get_active_torch_device()


def has_gate(device: Any) -> bool:
    """Whether our own CUDA kernels can time and check on this device."""
    wanted = device.type == "cuda" and torch.version.hip is None and os.environ.get("TRUETUNE_TIMER") != "events"
    return wanted and ("cuda.bindings" in sys.modules or bool(find_spec("cuda") and find_spec("cuda.bindings")))


def describe(device: Any) -> Device:
    if device.type == "cpu":
        return Device("Triton's interpreter")
    if has_gate(device):
        from truetune.devices.cuda.devices import describe as describe_gpu

        return describe_gpu(device.index)
    name = torch.get_device_module(device).get_device_name(device)
    return Device(name, driver=f"torch {torch.__version__}", index=device.index)


def synchronize(device: Any) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def as_tensor(region: Region) -> Any:
    """Return the bytes of memory that torch owns."""
    start = region.address - region.owner.data_ptr()
    return region.owner[start : start + region.size]


class TorchMemory:
    """Works on any device, but scans on the host."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def allocate(self, size: int) -> Region:
        owner = torch.empty(size + 256, dtype=torch.uint8, device=self._device)
        return Region(-(-owner.data_ptr() // 256) * 256, size, owner)

    def fill(self, region: Region, byte: int) -> None:
        as_tensor(region).fill_(byte)

    def copy(self, target: Region, source: Region) -> None:
        as_tensor(target).copy_(as_tensor(source))

    def upload(self, target: Region, data: Any) -> None:
        as_tensor(target).copy_(torch.tensor(data))

    def download(self, region: Region) -> Any:
        return as_tensor(region).to("cpu", copy=True).numpy()

    def scan(self, probes: Sequence[Probe]) -> list[Tally]:
        return [tally for probe in probes for tally in HostMemory().scan([self._on_host(probe)])]

    def _on_host(self, probe: Probe) -> Probe:
        def fetch(operand: Operand) -> Any:
            if not isinstance(operand, Region):
                return operand
            tensor = as_tensor(operand).cpu()
            return Region(tensor.data_ptr(), operand.size, tensor)

        same = probe.same and (fetch(probe.same[0]), fetch(probe.same[1]))
        return probe._replace(region=fetch(probe.region), other=fetch(probe.other), same=same)


class Timing(Protocol):
    tick: float
    warnings: list[str]

    def once(self, launch: Step, limit_s: float) -> float: ...

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float) -> list[float]: ...


class HostTimer:
    """Times by the wall clock."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self.tick = time.get_clock_info("perf_counter").resolution
        self.warnings: list[str] = []

    def once(self, launch: Step, limit_s: float) -> float:
        with alarm(limit_s):
            start = time.perf_counter()
            launch()
            synchronize(self._device)
            return time.perf_counter() - start

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float) -> list[float]:
        samples = []
        for launch in launches:
            restore()
            samples.append(self.once(launch, limit_s))
        return samples


class EventTimer(HostTimer):
    """Times with torch's events. With no gate, a kernel shorter than the host's delay may read too long."""

    def __init__(self, device: Any, hot: bool) -> None:
        super().__init__(device)
        self._flush = None if hot else torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device)
        scrap = torch.empty(1 << 22, dtype=torch.uint8, device=device)
        scrap.zero_()
        self.tick = timer_step(self.time([scrap[: index << 16].zero_ for index in range(1, 65)], lambda: None, 10))

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float) -> list[float]:
        module = torch.get_device_module(self._device)
        pairs = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in launches]
        with alarm(2 * limit_s * len(launches)):
            for launch, (start, end) in zip(launches, pairs, strict=True):
                if self._flush is None:
                    restore()
                    launch()
                restore()
                if self._flush is not None:
                    self._flush.zero_()
                start.record()
                launch()
                end.record()
            synchronize(self._device)
        return [start.elapsed_time(end) / 1e3 for start, end in pairs]


@contextmanager
def instruments(device: Any, hot: bool = False) -> Iterator[tuple[Memory, Timing]]:
    """Give memory and a timer on the current stream. All their memory comes from torch, and goes back to it."""
    plain = TorchMemory(device)
    with _measuring:
        if not has_gate(device):
            yield plain, HostTimer(device) if device.type == "cpu" else EventTimer(device, hot)
            return
        from truetune.devices.cuda.context import gpu_for, same_stack
        from truetune.devices.cuda.driver import cu
        from truetune.devices.cuda.memory import DeviceMemory
        from truetune.devices.cuda.timer import Timer, flush_bytes

        gpu, stream = gpu_for(describe(device)), cu.CUstream(torch.cuda.current_stream(device).cuda_stream)
        flush = None if hot else plain.allocate(flush_bytes(gpu))
        with same_stack():
            yield DeviceMemory(gpu, stream, plain.allocate), Timer(gpu, stream, flush)
