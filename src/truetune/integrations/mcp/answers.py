"""Results as an agent gets them. They are short, since it pays for every word."""

from typing import Any

from truetune.core.explanation import KernelLaunches
from truetune.core.result import Result, WorkloadPick
from truetune.core.units import duration
from truetune.integrations.compare.judged import Judged
from truetune.integrations.compare.wording import verdict_of, why
from truetune.report.wording import failures_by_cause, verdict_sentence

_MOST_WORKLOADS, _MOST_CAUSES = 8, 3
_MOST_EXPLAINED, _MOST_KERNELS = 2, 3
_OF_A_KERNEL = "name", "count", "grid", "block", "registers", "spills", "shared_memory"
_DIGITS = 3


def of_comparison(judged: Judged) -> dict[str, Any]:
    """Where there are many workloads, the answer lists the wrong ones, and then those with the least speedup."""
    result = judged.result
    assert result
    answer: dict[str, Any] = {"verdict": verdict_of(judged), "why": why(judged)}
    if judged.speedup:
        answer |= _gain(result) | {"time": _total(result), "old_time": duration(sum(result.default_times.values()))}
    if len(result.picks) > 1:
        worst = sorted(result.picks, key=lambda each: each.speedup or 0)[:_MOST_WORKLOADS]
        answer["workloads"] = {each.label: {"verdict": each.verdict} | _gain(each) for each in worst}
        answer["other_workloads"] = len(result.picks) - len(worst)
    return _without_blanks(answer | _notes(result))


def of_tuning(result: Result) -> dict[str, Any]:
    answer = {
        "job": result.job,
        "verdict": result.verdict,
        "why": verdict_sentence(result),
        "best": result.best and dict(result.best),
        **_gain(result),
        "time": result.times and _total(result),
        "verified": result.verified,
        "picks": {each.label: each.best and dict(each.best) for each in result.picks[:_MOST_WORKLOADS]},
        "other_workloads": len(result.picks[_MOST_WORKLOADS:]),
        "trials": len(result.trials),
        "failures": [
            f"{len(cases)} {status}, such as {cases[0][0].label}: {cases[0][1]}"
            for status, causes in failures_by_cause(result.trials).items()
            for cases in causes[:_MOST_CAUSES]
        ],
    }
    return _without_blanks(answer | _notes(result))


def _gain(of: Result | WorkloadPick) -> dict[str, Any]:
    if not (of.speedup and of.interval):
        return {}
    return {"speedup": round(of.speedup, _DIGITS), "interval": [round(each, _DIGITS) for each in of.interval]}


def _total(result: Result) -> str:
    return duration(sum(result.times.values()))


def _notes(result: Result) -> dict[str, Any]:
    """Return the warnings, and explanations of the workloads that take longest."""
    labels = sorted(result.roofline, key=lambda label: -result.roofline[label]["time"])[:_MOST_EXPLAINED]
    return {"explanation": [_explained(result, label) for label in labels], "warnings": list(result.warnings)}


def _explained(result: Result, label: str) -> dict[str, Any]:
    roofline = result.roofline[label]
    kernels = [each for each in result.kernels.get("pick", ()) if each["workload"] == label]
    kernels.sort(key=lambda each: -each["time"])
    explained = {
        "workload": label,
        "says": " ".join(result.explanation[label]),
        "bound": roofline["bound"],
        "share_of_limit": roofline["share"] and round(roofline["share"], 2),
        "longest_kernels": [_kernel(each) for each in kernels[:_MOST_KERNELS]],
    }
    return _without_blanks(explained)


def _kernel(kernel: KernelLaunches) -> dict[str, Any]:
    figures = {name: value for name, value in kernel.items() if name in _OF_A_KERNEL}
    occupancy = kernel["occupancy"] and round(kernel["occupancy"], 2)
    return _without_blanks(figures | {"time": duration(kernel["time"]), "occupancy": occupancy})


def _without_blanks(answer: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in answer.items() if value}
