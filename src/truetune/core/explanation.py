"""Where an op's time goes and how much is left to gain, in the form that results, JSON and the store all use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple, TypedDict

from truetune.core.timer import Launch
from truetune.core.units import counted, duration, many, sized

MEMORY = "memory"

_NAME_WIDTH = 40
_MANY_SPILLS = 64  # bytes for each thread; a few spilled words cost little
_MAJOR = 0.25  # the share of the op's time from which a kernel, or the gaps between kernels, are worth a remark
_LOW_OCCUPANCY = 0.25
_NEAR = 0.7  # from this share of the limit, a small grid or a low occupancy does no harm


class Traffic(NamedTuple):
    least_bytes: int | None = None  # None if that cannot be told
    partly_read: Sequence[str] = ()  # the arrays that keep it from being told, since only some of each is read


@dataclass(frozen=True)
class Profile:
    """What a worker saw of one candidate on one case."""

    launches: Sequence[Launch] | None  # of one typical call; None if nothing could record them
    traffic: Traffic
    arithmetic: str  # the type of its operations
    multiprocessors: int = 0
    operations: float | None = None
    is_warm: bool = False  # the timer leaves its arrays in the caches


class KernelLaunches(TypedDict):
    """The launches of one kernel with one grid, in one call. Times are in seconds, and sizes in bytes."""

    name: str
    workload: str
    count: int
    time: float  # of all of them
    gaps: float  # for which the device stood idle before them
    grid: list[int]  # empty for a copy or a fill
    block: list[int]
    registers: int
    spills: int | None  # all of a thread's local memory
    shared_memory: int
    occupancy: float | None  # the share of a multiprocessor's threads that its resources allow
    spans: list[list[float]]  # when each starts and ends, from the start of the call


class Roofline(TypedDict):
    bound: Literal["memory", "compute"] | None
    share: float | None  # of that limit, which the pick reaches. None if the op's work cannot be counted
    baseline_share: float | None
    time: float
    baseline_time: float | None
    bytes: int | None
    partly_read: list[str]
    bandwidth: float
    operations: float | None
    arithmetic: str
    rate: float | None
    multiprocessors: int


def findings(kernels: Sequence[KernelLaunches], roofline: Roofline) -> list[str]:
    """Return what stands out of a pick on one workload, if anything does, and then how much is left."""
    return [*_standing_out(kernels, roofline)[:1], _what_is_left(roofline)]


def explained(
    kernels: Mapping[str, Sequence[KernelLaunches]], roofline: Mapping[str, Roofline]
) -> dict[str, list[str]]:
    """Return the findings by workload."""
    return {
        label: findings([each for each in kernels.get("pick", ()) if each["workload"] == label], limits)
        for label, limits in roofline.items()
    }


def _standing_out(kernels: Sequence[KernelLaunches], roofline: Roofline) -> list[str]:
    """Return a sentence for each likely cause of lost time, the most serious first."""
    gaps = sum(each["gaps"] for each in kernels)
    total = gaps + sum(each["time"] for each in kernels)
    launched = [each for each in kernels if each["grid"]]  # not the copies and fills
    major = sorted((each for each in launched if each["time"] >= _MAJOR * total), key=lambda each: -each["time"])
    launches, sms = sum(each["count"] for each in launched), roofline["multiprocessors"]
    said = [
        f"{_short(each)} spills {sized(each['spills'])} a thread."
        for each in major
        if each["spills"] and each["spills"] >= _MANY_SPILLS
    ]
    if launches > 1 and gaps >= _MAJOR * total:
        said.append(f"The device stands idle for {duration(gaps)} of {duration(total)}, between {launches:,} launches.")
    if (roofline["share"] or 0) >= _NEAR:
        return said
    said += [
        f"{_short(each)} has {counted(prod(each['grid']), 'block')} for {sms} multiprocessors."
        for each in major
        if 2 * prod(each["grid"]) <= sms
    ]
    said += [
        f"{_short(each)} can fill {each['occupancy']:.0%} of a multiprocessor, with {prod(each['block'])} threads "
        f"a block, {each['registers']} registers and {sized(each['shared_memory'])} of shared memory."
        for each in major
        if each["occupancy"] and each["occupancy"] < _LOW_OCCUPANCY and roofline["bound"] != "compute"
    ]
    if launches > 1 and major:
        share = major[0]["time"] / total
        said.append(f"{_short(major[0])} takes {share:.0%} of the time, among {launches:,} launches.")
    return said


def _short(kernel: KernelLaunches) -> str:
    name = kernel["name"]
    return name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 1]}…"


def _what_is_left(roofline: Roofline) -> str:
    share = roofline["share"]
    if roofline["partly_read"]:
        return f"It seems to read only part of {' and '.join(roofline['partly_read'])}, so its limit cannot be told."
    if not share:
        return "The work that it must do could not be counted, so its limit cannot be told."
    times = f"{1 / share:.1f}" if share > 0.1 else f"{1 / share:,.0f}"
    left = "next to nothing is left" if times == "1.0" else f"at most {times} times is left"
    reached = f"{share:.0%}" if share >= 0.01 else f"{share:.2%}"
    if roofline["bound"] == "compute":
        work = f"{many(roofline['operations'] or 0)} operations"
        return f"At {reached} of the {roofline['arithmetic']} rate, {left} for these {work}."
    may_be_compute_bound = roofline["multiprocessors"] and not roofline["rate"] and share < _NEAR
    doubt = " Its arithmetic was not counted." if may_be_compute_bound else ""
    return f"At {reached} of the memory's bandwidth, {left}.{doubt}"
