"""What is printed when a captured program, or one that ran with picks, has ended."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from truetune.core.config import Config
from truetune.core.units import counted, duration
from truetune.integrations.programs.folder import LEAST_SHARE, CallKind, Capture
from truetune.integrations.programs.task import ProgramTask
from truetune.stats.verdict import Gain, median_interval

_ROWS, _WIDEST_NAME = 15, 70
_FEWEST_PAIRS, _MOST_PAIRS = 15, 1000  # of times, with and without a pick, from which its gain is worked out
_ONLY_TRITON = (
    "Only Triton's kernels were timed, and with their launches: CUPTI is missing or in use, or there is no GPU."
)


class _Row(NamedTuple):
    seconds: float
    launches: int
    name: str
    remark: str


def _table(rows: Sequence[Sequence[str]], numbers: range) -> Iterator[str]:
    """`numbers` are the columns that are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[i]) if i in numbers else cell.ljust(widths[i]) for i, cell in enumerate(row))
        yield "  ".join(cells).rstrip()


def _short(name: str) -> str:
    return name if len(name) <= _WIDEST_NAME else f"{name[: _WIDEST_NAME - 3]}..."


def of_capture(capture: Capture, folder: str) -> Iterator[str]:
    kernels: dict[tuple[str, str], list[CallKind]] = defaultdict(list)
    for kind in capture.kinds:
        kernels[kind.name, kind.source].append(kind)
    yield from _ranking(capture, kernels)
    yield ""
    if not capture.sees_all:
        yield _ONLY_TRITON
    yield from _caveats(capture, kernels)
    tuned = [each for each in capture.kinds if each.job]
    whole = "the device's time" if capture.sees_all else "the time of Triton's kernels"
    share = capture.share(tuned)
    halved = f" Were they twice as fast, that time would fall by {share / 2:.0%}." if tuned else ""
    if capture.seconds:
        yield f"The kernels that can be tuned take {share:.0%} of {whole}.{halved}"
    else:
        yield "warning: no launch could be timed, so the kernels are not ranked, and no gain can be predicted."
    if tuned:
        yield f"Wrote {counted(len({each.job for each in tuned}), 'job')}. Next: truetune tune {folder}"


def _ranking(capture: Capture, kernels: Mapping[tuple[str, str], Sequence[CallKind]]) -> Iterator[str]:
    ranked = [
        _Row(sum(each.seconds for each in kinds), sum(each.launches for each in kinds), name, _remark(capture, kinds))
        for (name, _), kinds in kernels.items()
    ]
    for name, (launches, seconds) in capture.others.items():
        ranked.append(_Row(seconds, int(launches), name, "Inductor's own" if name.startswith("triton_") else ""))
    ranked.sort(reverse=True)
    if rest := ranked[_ROWS:]:
        name = counted(len(rest), "other kernel")
        ranked[_ROWS:] = [_Row(sum(each.seconds for each in rest), sum(each.launches for each in rest), name, "")]
    rows = [
        (f"{seconds / (capture.seconds or 1):.1%}", duration(seconds), f"{launches:,}", _short(name), remark)
        for seconds, launches, name, remark in ranked
    ]
    return _table([("share", "time", "launches", "kernel", ""), *rows], range(3))


def _remark(capture: Capture, kinds: Sequence[CallKind]) -> str:
    """Say whether a kernel can be tuned, or why not."""
    tuned, whole = [each for each in kinds if each.job], capture.share(kinds)
    if tuned:
        part = f", for {capture.share(tuned) / whole:.0%} of its time" if len(tuned) < len(kinds) and whole else ""
        return f"can be tuned{part}"
    if not any(each.saved for each in kinds):
        return "not captured"
    return "too little time to tune" if whole < LEAST_SHARE else "nothing worth varying"


def _caveats(capture: Capture, kernels: Mapping[tuple[str, str], Sequence[CallKind]]) -> Iterator[str]:
    for (name, _), kinds in kernels.items():
        if capture.share(each for each in kinds if each.is_blank) > LEAST_SHARE:
            yield (
                f"warning: {name} was seen only on a warm-up's constant values in some kinds of call, so only its "
                "launch options are tuned there. Capture it at real work."
            )
        for reason in dict.fromkeys(each.why_unsaved for each in kinds if not each.saved):
            missed = [each for each in kinds if not each.saved and each.why_unsaved == reason]
            if capture.share(missed) >= LEAST_SHARE or len(missed) == len(kinds):
                which = name if len(missed) == len(kinds) else f"{counted(len(missed), 'kind')} of call of {name}"
                yield f"warning: {which} could not be captured: {reason}."


class MeasuredPick(NamedTuple):
    """A pick inside the program. `own_s` is what all its calls would have taken with the program's own setting."""

    pairs: int
    gain: Gain | None  # None if there are too few pairs
    own_s: float

    @property
    def loses(self) -> bool:
        return self.gain is not None and self.gain.high < 1


def measured(journals: Sequence[Mapping[str, Any]]) -> dict[int, MeasuredPick]:
    """Return what was measured of each pick that served a call, by its number in the task."""
    reports = defaultdict(list)
    for journal in journals:
        for kernel in journal["kernels"]:
            for pick in kernel.get("picks", ()):
                reports[pick["number"]].append(pick)
    return {number: _measured(own) for number, own in reports.items() if any(each["served"] for each in own)}


def _measured(reports: Sequence[Mapping[str, Any]]) -> MeasuredPick:
    """Combine what several processes report of one pick."""

    def total(side: str, figure: str) -> float:
        return float(sum(each[side][figure] for each in reports))

    pairs = [pair for each in reports for pair in zip(each["own"]["recent"], each["picked"]["recent"], strict=False)]
    ratios = [own / picked for own, picked in pairs if picked > 0][-_MOST_PAIRS:]
    gain = Gain(median(ratios), *median_interval(ratios)) if len(ratios) >= _FEWEST_PAIRS else None
    if own_count := total("own", "count"):
        own_s = total("own", "seconds") * (own_count + total("picked", "count")) / own_count
    else:
        own_s = total("picked", "seconds")
    return MeasuredPick(len(ratios), gain, own_s)


def _worded(gain: Gain) -> str:
    return f"{gain.value:.3f}x (interval {gain.low:.3f} to {gain.high:.3f})"


def of_measuring(task: ProgramTask, journals: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if not (found := measured(journals)):
        return
    rows = [("kernel", "call", "pick", "pairs", "gain in the program")]
    for number, each in sorted(found.items()):
        pick = task.picks[number]
        gain = _worded(each.gain) if each.gain else f"unknown: it takes {_FEWEST_PAIRS} pairs that can be told apart"
        if each.loses:
            gain += ", so it is withdrawn"
        rows.append((pick["name"], pick["call"], Config(pick["config"]).label, f"{each.pairs:,}", gain))
    yield from _table(rows, range(3, 4))
    sees_all = all(each["others"] is not None for each in journals)
    rest_s = sum(seconds for each in journals for _, seconds in (each["others"] or {}).values())
    rest_s += sum(kernel.get("seconds", 0.0) for each in journals for kernel in each["kernels"])
    kept = [(each.own_s, each.gain) for each in found.values() if each.gain and not each.loses]
    own_s = rest_s + sum(each.own_s for each in found.values())
    if kept and own_s:
        ends = "value", "low", "high"
        saved_s = (sum(seconds * (1 - 1 / getattr(gain, end)) for seconds, gain in kept) for end in ends)
        whole = Gain(*(own_s / (own_s - each) if each < own_s else math.inf for each in saved_s))
        yield f"All {'kernels on the device' if sees_all else 'those kernels'} together: {_worded(whole)}."
    if not sees_all:
        yield _ONLY_TRITON


def of_run(task: ProgramTask, journals: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    kernels = [kernel for journal in journals for kernel in journal["kernels"] if "name" in kernel]
    served, as_written, known = Counter[str](), Counter[str](), set[int]()
    for kernel in kernels:
        served[kernel["name"]] += sum(each["served"] for each in kernel["picks"])
        as_written[kernel["name"]] += kernel["as_written"]
        known.update(each["number"] for each in kernel["picks"])
    names = dict.fromkeys(each["name"] for each in kernels if each["has_picks"])
    if names:
        rows = [(name, f"{served[name]:,}", f"{as_written[name]:,}") for name in names]
        yield from _table([("kernel", "with a pick", "as written"), *rows], range(1, 3))
    how = "took turns with a pick" if task.measures else "ran with a pick"
    yield f"truetune: {served.total():,} of Triton's launches {how}, and {as_written.total():,} ran as written."
    for name, trouble in {each["name"]: each["trouble"] for each in kernels if each["trouble"]}.items():
        yield f"warning: some calls of {name} ran as written: {trouble}."
    if unmet := dict.fromkeys(each["name"] for number, each in enumerate(task.picks) if number not in known):
        yield f"warning: no kernel that ran has the source and the Triton of the picks for {', '.join(unmet)}."
