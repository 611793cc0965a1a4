"""Choosing the memory and the timer for a torch device."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import torch

from truetune.core.memory import Memory
from truetune.core.timer import Timer
from truetune.devices.host.timer import ClockTimer
from truetune.devices.torch.devices import describe, has_gate
from truetune.devices.torch.memory import TorchMemory
from truetune.devices.torch.timer import TorchTimer

measuring = threading.RLock()  # in the user's own process, one thread measures at a time


def plain_timer(device: Any, hot: bool = False) -> Timer:
    """Return a timer that needs no kernel of ours."""
    return ClockTimer() if device.type == "cpu" else TorchTimer(device, hot)


def new_instruments(device: Any, hot: bool) -> tuple[Memory, Timer]:
    """Return memory and a timer on the current stream. All their memory comes from torch, and goes back to it."""
    if not has_gate(device):
        return TorchMemory(device), plain_timer(device, hot)
    from truetune.devices.cuda.context import gpu_for
    from truetune.devices.torch.cuda import gated_instruments

    return gated_instruments(gpu_for(describe(device)), device, hot)


def load_instruments(device: Any) -> None:
    """Load the libraries that the first instruments will need."""
    if has_gate(device):
        from truetune.devices.cuda.activity import recorder
        from truetune.devices.cuda.nvml import monitor

        import_module("truetune.devices.torch.cuda")
        monitor(describe(device).uuid)
        recorder()


def build_instruments(device: Any) -> None:
    """Compile the kernels that they will need, unless those are cached. This does no work on the device."""
    if has_gate(device):
        from truetune.devices.cuda.support import support_code

        support_code(describe(device).arch)


@contextmanager
def instruments(
    device: Any, hot: bool = False, exclusive: bool = True, frugal: bool = False
) -> Iterator[tuple[Memory, Timer]]:
    """Give new instruments in the user's own process. If `exclusive`, hold the lock `measuring` meanwhile.

    If `frugal`, and there is no memory left for flushing the cache, time with a warm cache rather than fail.
    """
    with measuring if exclusive else nullcontext(), ExitStack() as stack:
        try:
            made = new_instruments(device, hot)
        except torch.OutOfMemoryError:
            if not frugal:
                raise
            made = new_instruments(device, hot=True)
        if has_gate(device):
            from truetune.devices.cuda.context import same_stack

            stack.enter_context(same_stack())
        yield made
