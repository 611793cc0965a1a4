"""What kind of device torch runs on. A call with a stored pick needs only this file, so it imports little.

A device "has a gate" if our own CUDA kernels can time and check on it; see `devices/cuda/timer.py`.
"""

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from truetune.core.backend import Device


def wants_gate(device: Any) -> bool:
    """Whether our own CUDA kernels are to time and check on this device, if they can run."""
    wanted = device.type == "cuda" and torch.version.hip is None and os.environ.get("TRUETUNE_TIMER") != "events"
    return wanted and ("cuda.bindings" in sys.modules or bool(find_spec("cuda") and find_spec("cuda.bindings")))


def why_no_gate(device: Any) -> str:
    """Return why our kernels are wanted but cannot run, or "". This loads NVRTC."""
    if not wants_gate(device):
        return ""
    from truetune.devices.cuda.versions import why_unusable

    return why_unusable("{}.{}".format(*torch.cuda.get_device_capability(device)))


def has_gate(device: Any) -> bool:
    return wants_gate(device) and not why_no_gate(device)


def name_of(device: Any) -> str:
    on_host = device.type == "cpu"
    return "Triton's interpreter" if on_host else str(torch.get_device_module(device).get_device_name(device))


def describe(device: Any) -> "Device":
    from truetune.core.backend import Device

    if has_gate(device):
        from truetune.devices.cuda.devices import describe as describe_gpu

        return describe_gpu(device.index)
    if device.type == "cpu":
        return Device(name_of(device))
    return Device(name_of(device), driver=f"torch {torch.__version__}", index=device.index)


def is_capturing(device: Any) -> bool:
    """Return whether this thread's stream is being captured into a graph."""
    module = torch.get_device_module(device)
    can_capture = device.type != "cpu" and hasattr(module, "is_current_stream_capturing")
    return can_capture and bool(module.is_current_stream_capturing())
