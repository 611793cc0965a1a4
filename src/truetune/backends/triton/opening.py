"""Opening the device and a case in a measuring worker."""

import functools
from typing import Any
from weakref import WeakValueDictionary

import torch
import triton

from truetune.backends.setup import Setup
from truetune.backends.triton.launcher import TritonLauncher, as_candidate_failure
from truetune.backends.triton.op import TritonOp
from truetune.core.arguments import Case
from truetune.core.backend import Device
from truetune.core.errors import InputError
from truetune.core.timer import Timer
from truetune.devices.torch.instruments import new_instruments
from truetune.devices.torch.timer import synchronize
from truetune.measure.runner import DeviceRunner
from truetune.toolchain.triton.internals import current_device, interpreting

_timers: WeakValueDictionary[tuple[Device, bool], Timer] = WeakValueDictionary()  # open cases share a timer's memory


def use_device(device: Device) -> Any:
    """Return torch's device. Also set the allocator that descriptors need if a kernel makes them itself."""
    if not interpreting():
        if not torch.accelerator.is_available():
            raise InputError("torch cannot use the GPU. Install a CUDA build of torch.")
        torch.get_device_module().set_device(device.index)
    found = current_device()
    synchronize(found)
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=found))
    return found


def free_bytes() -> int | None:
    if interpreting():
        return None
    return int(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated())


def open_runner(
    device: Device, op: TritonOp, case: Case, setup: Setup | None, kind: type[DeviceRunner] = DeviceRunner
) -> DeviceRunner:
    torch_device = use_device(device)
    with as_candidate_failure(torch_device):
        memory, timer = new_instruments(torch_device, case.hot)
    timer = _timers.setdefault((device, case.hot), timer)
    launcher = functools.partial(TritonLauncher, op, device=torch_device)
    if setup:
        return setup.runner(memory, timer, launcher, case)
    return kind.for_case(memory, timer, launcher(case), case)
