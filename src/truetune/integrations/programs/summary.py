"""What is printed when a captured program, or one that ran with picks, has ended."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from truetune.core.config import Config
from truetune.core.units import counted, duration
from truetune.integrations.programs.folder import LEAST_SHARE, Capture, Kind
from truetune.integrations.programs.task import Task
from truetune.stats.verdict import Gain, median_interval

_ROWS, _WIDEST_NAME = 15, 70
_FEWEST_PAIRS, _MOST_PAIRS = 15, 1000
_ONLY_TRITON = (
    "Only Triton's kernels were timed, and with their launches: CUPTI is missing or in use, or there is no GPU."
)


def _table(rows: Sequence[Sequence[str]], numbers: range) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[i]) if i in numbers else cell.ljust(widths[i]) for i, cell in enumerate(row))
        yield "  ".join(cells).rstrip()


def _short(name: str) -> str:
    return name if len(name) <= _WIDEST_NAME else f"{name[: _WIDEST_NAME - 3]}..."


def of_capture(capture: Capture, folder: str) -> Iterator[str]:
    kernels: dict[tuple[str, str], list[Kind]] = defaultdict(list)
    for kind in capture.kinds:
        kernels[kind.name, kind.source].append(kind)
    ranked = [
        (sum(e.seconds for e in kinds), sum(e.launches for e in kinds), name, _fate(capture, kinds))
        for (name, _), kinds in kernels.items()
    ]
    for name, (launches, seconds) in capture.others.items():
        ranked.append((seconds, int(launches), name, "Inductor's own" if name.startswith("triton_") else ""))
    ranked.sort(reverse=True)
    if rest := ranked[_ROWS:]:
        ranked[_ROWS:] = [(sum(e[0] for e in rest), sum(e[1] for e in rest), counted(len(rest), "other kernel"), "")]
    rows = [
        (f"{seconds / (capture.seconds or 1):.1%}", duration(seconds), f"{launches:,}", _short(name), fate)
        for seconds, launches, name, fate in ranked
    ]
    yield from _table([("share", "time", "launches", "kernel", ""), *rows], range(3))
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


def _fate(capture: Capture, kinds: Sequence[Kind]) -> str:
    if not (tuned := [each for each in kinds if each.job]):
        if not any(each.saved for each in kinds):
            return "not captured"
        return "too little time to tune" if capture.share(kinds) < LEAST_SHARE else "nothing worth varying"
    whole = capture.share(kinds)
    part = f", for {capture.share(tuned) / whole:.0%} of its time" if len(tuned) < len(kinds) and whole else ""
    return f"can be tuned{part}"


def _caveats(capture: Capture, kernels: Mapping[tuple[str, str], Sequence[Kind]]) -> Iterator[str]:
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


class Measured(NamedTuple):
    """A pick inside the program. `own_s` is what all its calls would have taken with the program's own setting."""

    pairs: int
    gain: Gain | None  # None if there are too few pairs
    own_s: float
    spent_s: float


def measured(journals: Sequence[Mapping[str, Any]]) -> dict[int, Measured]:
    """Return what was measured of each pick, by its number in the task."""
    by_pick = defaultdict(list)
    for pick in (each for journal in journals for kernel in journal["kernels"] for each in kernel.get("picks", ())):
        by_pick[pick["number"]].append(pick)
    found = {}
    for number, reports in by_pick.items():
        pairs = [
            pair for each in reports for pair in zip(each["own"]["recent"], each["picked"]["recent"], strict=False)
        ]
        ratios = [own / picked for own, picked in pairs if picked > 0][-_MOST_PAIRS:]
        gain = Gain(median(ratios), *median_interval(ratios)) if len(ratios) >= _FEWEST_PAIRS else None
        (own_count, own_s), (picked_count, picked_s) = (
            (sum(each[side]["count"] for each in reports), sum(each[side]["seconds"] for each in reports))
            for side in ("own", "picked")
        )
        all_own_s = own_s * (own_count + picked_count) / own_count if own_count else picked_s
        if any(each["served"] for each in reports):
            found[number] = Measured(len(ratios), gain, all_own_s, own_s + picked_s)
    return found


def losers(found: Mapping[int, Measured]) -> list[int]:
    return [number for number, each in found.items() if each.gain and each.gain.high < 1]


def _worded(gain: Gain) -> str:
    return f"{gain.value:.3f}x (interval {gain.low:.3f} to {gain.high:.3f})"


def of_measuring(task: Task, journals: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    found, rows = measured(journals), [("kernel", "call", "pick", "pairs", "gain in the program")]
    for number, each in sorted(found.items()):
        pick = task.picks[number]
        gain = _worded(each.gain) if each.gain else f"unknown: it takes {_FEWEST_PAIRS} pairs that can be told apart"
        fate = ", so it is withdrawn" if number in losers(found) else ""
        rows.append((pick["name"], pick["call"], Config(pick["config"]).label, f"{each.pairs:,}", gain + fate))
    if not found:
        return
    yield from _table(rows, range(3, 4))
    sees_all = all(each["others"] is not None for each in journals)
    rest_s = sum(seconds for each in journals for _, seconds in (each["others"] or {}).values())
    rest_s += sum(kernel.get("seconds", 0.0) for each in journals for kernel in each["kernels"])
    kept = [(e.own_s, e.gain) for number, e in found.items() if e.gain and number not in losers(found)]
    own_s = rest_s + sum(each.own_s for each in found.values())
    if kept and own_s:
        saved_s = (sum(s * (1 - 1 / getattr(gain, end)) for s, gain in kept) for end in ("value", "low", "high"))
        whole = Gain(*(own_s / (own_s - each) if each < own_s else math.inf for each in saved_s))
        yield f"All {'kernels on the device' if sees_all else 'those kernels'} together: {_worded(whole)}."
    if not sees_all:
        yield _ONLY_TRITON


def of_run(task: Task, journals: Sequence[Mapping[str, Any]]) -> Iterator[str]:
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
