"""The checks of SOL-ExecBench and FlashInfer: a share of each output's elements must be within a tolerance."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from truetune.backends.function.criterion import Criterion, FinishedCall, Judgement
from truetune.formats.problems.traces import ABSOLUTE, RELATIVE
from truetune.formats.problems.workloads import ErrorLimits, ProblemWorkload, Project

_FLASHINFERS_FLOOR = 1e-8  # added to the divisor of a relative error
_FP4_VALUES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0


@dataclass(frozen=True)
class Matching(Criterion):
    workloads: Mapping[str, ProblemWorkload]  # by label

    def __call__(self, call: FinishedCall) -> Judgement:
        workload, worst = self.workloads[call.workload.label], {ABSOLUTE: 0.0, RELATIVE: 0.0}
        for name, got in call.returned.items():
            judged = matched(name, got, call.expected[name], workload.limits, workload.project)
            if judged.objection:
                return judged
            worst = {figure: max(value, judged.figures[figure]) for figure, value in worst.items()}
        return Judgement("", worst)


def matched(name: str, got: Any, want: Any, limits: ErrorLimits, project: Project) -> Judgement:
    """Judge one output. Both projects do so in float32."""
    got, want = _as_float32(got), _as_float32(want)
    if limits.allows_negative_infinity:
        kept = ~(got.isneginf() & want.isneginf())
        got, want = got[kept], want[kept]
    if not got.numel():
        return Judgement("", {ABSOLUTE: 0.0, RELATIVE: 0.0})
    for whose, values in ((name, got), (f"the reference's {name}", want)):
        if not values.isfinite().all():
            error, kind = (math.nan, "NaN") if values.isnan().any() else (math.inf, "an infinity")
            return Judgement(
                f"{whose} holds {kind}, which {project.value} refuses.", {ABSOLUTE: error, RELATIVE: error}
            )
    errors, sizes = (got - want).abs(), want.abs()
    if project is Project.SOL:
        relative, beyond = errors / sizes.clamp(min=limits.atol), errors > limits.atol + limits.rtol * sizes
    else:
        relative = errors / (sizes + _FLASHINFERS_FLOOR)
        beyond = (errors > limits.atol) & (relative > limits.rtol)
    worst, count = errors.max().item(), beyond.count_nonzero().item()
    figures = {ABSOLUTE: worst, RELATIVE: relative.nan_to_num().max().item()}
    if 1 - count / got.numel() < limits.matched_share:
        allowed = f"{100 * (1 - limits.matched_share):.3g}%" if limits.matched_share < 1 else "none"
        tolerance = f"the problem's tolerance (atol {limits.atol:g}, rtol {limits.rtol:g})"
        extent = f"{count:,} of {got.numel():,} elements of {name}"
        return Judgement(f"{extent} miss {tolerance}, and {allowed} may. The largest error is {worst:.3g}.", figures)
    if limits.cap is not None and worst > limits.cap:
        return Judgement(f"{name} has an error of {worst:.3g}, and the problem's cap is {limits.cap:g}.", figures)
    if project is Project.SOL and want.any() and not got.any():
        return Judgement(f"{name} is all zeros, and the reference's is not.", figures)
    return Judgement("", figures)


def _as_float32(tensor: Any) -> Any:
    if tensor.dtype is not getattr(torch, "float4_e2m1fn_x2", None):
        return tensor.float()
    pairs = tensor.view(torch.uint8).int()
    return torch.tensor(_FP4_VALUES, device=tensor.device)[torch.stack([pairs & 15, pairs >> 4], -1)]
