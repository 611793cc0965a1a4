"""Choosing the memory and the timer for a torch device."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from truetune.core.backend import Device
from truetune.core.memory import Memory
from truetune.core.timer import Timer
from truetune.devices.host.timer import ClockTimer
from truetune.devices.torch.memory import TorchMemory
from truetune.devices.torch.timer import EventTimer

_measuring = threading.RLock()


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


def new_instruments(device: Any, hot: bool) -> tuple[Memory, Timer]:
    """Return memory and a timer on the current stream. All their memory comes from torch, and goes back to it."""
    if not has_gate(device):
        return TorchMemory(device), ClockTimer() if device.type == "cpu" else EventTimer(device, hot)
    from truetune.devices.cuda.context import gpu_for
    from truetune.devices.torch.cuda import gated_instruments

    return gated_instruments(gpu_for(describe(device)), device, hot)


@contextmanager
def instruments(device: Any, hot: bool = False) -> Iterator[tuple[Memory, Timer]]:
    """Give new instruments in the user's own process, where one thread measures at a time."""
    with _measuring, ExitStack() as stack:
        made = new_instruments(device, hot)
        if has_gate(device):
            from truetune.devices.cuda.context import same_stack

            stack.enter_context(same_stack())
        yield made
