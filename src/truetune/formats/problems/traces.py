"""A comparison's verdicts as the traces that SOL-ExecBench and FlashInfer store: one for each workload."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from truetune.core.result import WorkloadPick
from truetune.core.trial import Cause, Status
from truetune.formats.problems.workloads import TOLERANCE_MEMBERS, ProblemWorkload, Project

ABSOLUTE, RELATIVE = "max_absolute_error", "max_relative_error"  # the figures that a trace needs of a check

_BY_CAUSE = {Cause.SHAPE: "INCORRECT_SHAPE", Cause.TYPE: "INCORRECT_DTYPE"}
_BY_STATUS = {Status.BUILD_FAILED: "COMPILE_ERROR", Status.TIMEOUT: "TIMEOUT"}
_WRONG_VALUES = Status.WRONG, Status.UNWRITTEN, Status.UNSTABLE


def trace(definition: str, solution: str, workload: ProblemWorkload, pick: WorkloadPick, device: str) -> dict[str, Any]:
    status = _status(pick)
    evaluation = {
        "status": status,
        "environment": {"hardware": device, "libs": _libraries()},
        "timestamp": datetime.now(UTC).isoformat(),
        "log": pick.detail,
        "correctness": _correctness(pick.figures, workload) if status in ("PASSED", "INCORRECT_NUMERICAL") else None,
        "performance": _performance(pick) if status == "PASSED" else None,
    }
    written = dict(workload.as_read)
    if workload.project is Project.SOL:
        written["tolerance"] = dict(zip(TOLERANCE_MEMBERS, astuple(workload.limits), strict=True))
    return {"definition": definition, "workload": written, "solution": solution, "evaluation": evaluation}


def _status(pick: WorkloadPick) -> str:
    if not (failure := pick.failure):
        return "PASSED"
    if failure.cause in _BY_CAUSE:
        return _BY_CAUSE[failure.cause]
    if failure.status in _WRONG_VALUES and pick.figures:
        return "INCORRECT_NUMERICAL"
    return _BY_STATUS.get(failure.status, "RUNTIME_ERROR")


def _correctness(figures: Mapping[str, float], workload: ProblemWorkload) -> dict[str, Any]:
    """Return the largest errors. JSON has no NaN or infinity, so SOL-ExecBench writes flags, and FlashInfer texts."""
    errors = {name: figures[name] for name in (RELATIVE, ABSOLUTE)}
    has_nan, has_inf = math.isnan(errors[ABSOLUTE]), math.isinf(errors[ABSOLUTE])
    if workload.project is Project.SOL:
        finite = {name: each if math.isfinite(each) else 0.0 for name, each in errors.items()}
        return {**finite, "has_nan": has_nan, "has_inf": has_inf, "extra": None}
    spelled = "NaN" if has_nan else "Infinity"
    return {**{name: each if math.isfinite(each) else spelled for name, each in errors.items()}, "extra": None}


def _performance(pick: WorkloadPick) -> dict[str, Any]:
    assert pick.time is not None and pick.default_time is not None
    return {
        "latency_ms": 1e3 * pick.time,
        "reference_latency_ms": 1e3 * pick.default_time,
        "speedup_factor": pick.speedup,
    }


def _libraries() -> dict[str, str]:
    found = {}
    for name in ("torch", "triton", "truetune"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
