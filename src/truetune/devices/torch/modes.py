"""Keeping a tuning apart from the caller's torch modes and random generators. This uses private names of torch."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes


@contextmanager
def plain_torch(device: Any) -> Iterator[None]:
    """Run a block outside this thread's autocast, checkpoint, inference mode, and dispatch and function modes.

    The default device stays, and so does whether gradients are on, since the user's own functions may count on them.
    """
    with ExitStack() as stack:
        has_grad = torch.is_grad_enabled()
        default = torch.get_default_device() if torch._C._len_torch_function_stack() else None
        while torch._C._len_torch_function_stack():
            stack.callback(torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack())
        if default and default.type == device.type != "cpu":
            torch._C._push_on_torch_function_stack(DeviceContext(default))
            stack.callback(torch._C._pop_torch_function_stack)
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        for kind in {"cpu", device.type}:
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(has_grad))
        if has_grad and torch._C._autograd._saved_tensors_hooks_is_enabled():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        yield


@contextmanager
def same_random_numbers(device: Any) -> Iterator[None]:
    """Put Python's, NumPy's and torch's generators back after a block."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            stack.callback(numpy.set_state, numpy.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield
