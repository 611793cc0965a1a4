"""Errors against float64, measured without truetune, so that its verdicts can be judged."""

import math
from typing import NamedTuple

import torch


class Error(NamedTuple):
    """The rms error over the exact values' rms, and the worst error over the greatest exact value."""

    rms: float
    worst: float

    def __str__(self):
        return f"rms {self.rms:.1e} worst {self.worst:.1e}"


class InFloat64(torch.overrides.TorchFunctionMode):
    """Keeps `x.float()` from narrowing a float64 run."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0].double() if function is torch.Tensor.float else function(*args, **(kwargs or {}))


def widened(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def error(found, exact):
    """Places where the exact value is no number are left out. Any other that is no number is an infinite error."""
    known = exact.detach().flatten().isfinite()
    found, exact = (each.detach().double().flatten()[known] for each in (found, exact))
    if not found.isfinite().all():
        return Error(math.inf, math.inf)
    if not len(exact):
        return Error(0.0, 0.0)
    gaps, tiny = (found - exact).abs(), 1e-300
    return Error(float(gaps.norm() / (exact.norm() + tiny)), float(gaps.max() / (exact.abs().max() + tiny)))
