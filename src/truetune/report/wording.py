"""What the summary, `analyze` and the HTML report all say of a result, as plain text."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from truetune.core.config import Config
from truetune.core.energy import ENERGY
from truetune.core.explanation import KernelLaunches, Roofline
from truetune.core.result import Result, WorkloadPick
from truetune.core.trial import Status, Trial
from truetune.core.units import counted, duration, energy, figure, many, sized
from truetune.space.ranges import variant_name

_KERNELS_SHOWN, _NAME_WIDTH = 10, 40
_NUMBER = re.compile(r"[-+]?\d[\d,.e+-]*|\b(nan|inf)\b")

VERIFIED = {
    "reference": "against the reference",
    "default": "against the default's output",
    "agreement": "against the output on which two configs agree",
    "none": "no: nothing shows that the output's values are right",
}
_BY_ENERGY = {
    "keep_default": "keep_default: nothing takes less energy than the default by more than noise",
    "default_failed": "default_failed: the default does not work or is too slow, and the pick takes the least energy",
}


def verdict_sentence(result: Result) -> str:
    if result.verdict == "faster" and result.speedup and result.interval:
        ratio, interval = f"{result.speedup:.3f}x", "(interval {:.3f} to {:.3f})".format(*result.interval)
        if result.objective == ENERGY:
            return f"less energy: the default takes {ratio} as much {interval}"
        return f"faster: {ratio} the default {interval}"
    if result.objective == ENERGY and result.verdict in _BY_ENERGY:
        return _BY_ENERGY[result.verdict]
    if result.verdict == "unconfirmed" and result.speedup:
        return f"unconfirmed: {result.speedup:.3f}x the baseline, by the recorded times"
    if result.best is None and any(each.best is not None for each in result.picks):
        return "none: no one config passed on every workload"
    if result.best is None and any(trial.status is Status.OK for trial in result.trials):
        return "none: the tuning was cut short before it confirmed a pick"
    return {
        "keep_default": "keep_default: nothing beats the default by more than noise and one tick",
        "default_failed": "default_failed: the default does not work, and the pick is the fastest that does",
    }.get(result.verdict, "none: no config passed")


def labelled(workload: str, text: str) -> str:
    """Return a text after its workload's label. A job without workloads has none."""
    return f"{workload}: {text}" if workload else text


def name_of(config: Mapping[str, Any], short_names: Mapping[str, str]) -> str:
    """Return a config as CCCL names it, if `%RANGE%` lines declared its parameters."""
    return variant_name(config, short_names) if config.keys() <= short_names.keys() else Config(config).label


def named_ties(result: Result, short_names: Mapping[str, str], most: int) -> list[str]:
    names = [name_of(tie, short_names) for tie in result.ties[:most]]
    if len(result.ties) > most:
        names.append(f"and {len(result.ties) - most:,} more")
    return names


def pick_rows(result: Result) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of a table of each workload's pick. Values that all picks share get no column."""
    configs = [each.best for each in result.picks if each.best]
    first = configs[0] if configs else Config()
    names = [name for name in first if len({each.get(name) for each in configs}) > 1]
    metrics = list(dict.fromkeys(name for each in result.picks for name in each.metrics))
    rows = [
        [
            pick.label or "all",
            *(str(pick.best.get(name)) if pick.best else "" for name in names),
            duration(pick.time) if pick.time else "",
            duration(pick.default_time) if pick.default_time else "",
            _speedup_cell(pick),
            *(figure(pick.metrics[name]) if name in pick.metrics else "" for name in metrics),
        ]
        for pick in result.picks
    ]
    parameters = (result.short_names.get(name, name) for name in names)
    return ["workload", *parameters, "time", "default", "speedup", *metrics], rows


def _speedup_cell(pick: WorkloadPick) -> str:
    if pick.verdict == "faster" and pick.interval:
        return f"{pick.speedup:.2f}x ({pick.interval[0]:.2f} to {pick.interval[1]:.2f})"
    return pick.verdict


def shared_by_picks(result: Result) -> str:
    """Return a line that counts the picks, and gives the values that they share."""
    configs = list(dict.fromkeys(each.best for each in result.picks if each.best is not None))
    first = configs[0] if configs else Config()
    shared = Config(item for item in first.items() if all(item in each.items() for each in configs))
    counts = f"{counted(len(configs), 'config')} for {counted(len(result.picks), 'workload')}"
    return f"{counts}, with {shared.label}" if shared else counts


def further_figures(result: Result) -> list[tuple[str, str]]:
    """Return the pick's energy and metrics by name, each with a line for each workload."""
    defaults = result.default_joules if result.verdict == "faster" else {}
    joules = {
        label: energy(each) + (f", default {energy(defaults[label])}" if label in defaults else "")
        for label, each in result.joules.items()
    }
    metrics = [(name, {label: figure(each[label]) for label in each}) for name, each in result.metrics.items()]
    return [
        (name, "\n".join(labelled(label, text) for label, text in texts.items()))
        for name, texts in [("energy", joules), *metrics]
        if texts
    ]


def figure_columns(trials: Sequence[Trial]) -> list[tuple[str, list[str]]]:
    """Return the trials' energy and metrics as named columns. A cell spans the least to the most of its workloads."""

    def cell(values: Mapping[str, float], form: Callable[[float], str]) -> str:
        return " to ".join(dict.fromkeys(form(end(values.values())) for end in (min, max))) if values else "-"

    joules = []
    if any(each.joules for each in trials):
        joules.append(("energy", [cell(each.joules, energy) for each in trials]))
    names = dict.fromkeys(name for each in trials for name in each.metrics)
    return [*joules, *((name, [cell(each.metrics.get(name, {}), figure) for each in trials]) for name in names)]


def failures_by_cause(trials: Iterable[Trial]) -> dict[str, list[list[tuple[Config, str]]]]:
    """Return configs and details by status, grouped by their message without its numbers. The commonest come first."""
    found: dict[str, dict[str, list[tuple[Config, str]]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        if trial.status is Status.OK:  # the first detail of each status counts
            failures = reversed(list(trial.failures.values()))
            details = {f"{each.status} on some workloads": each.detail for each in failures}
        else:
            details = {trial.status.value: trial.detail}
        for status, detail in details.items():
            found[status][_NUMBER.sub("", detail)].append((trial.config, detail))
    grouped = {status: sorted(causes.values(), key=len, reverse=True) for status, causes in found.items()}
    return dict(sorted(grouped.items(), key=lambda each: -sum(map(len, each[1]))))


def launch_rows(result: Result, workload: str, sides: Mapping[str, str]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of a table of launches. `sides` gives the names of "pick" and "baseline"."""
    rows = []
    for side, name in sides.items():
        kernels = [each for each in result.kernels.get(side, ()) if each["workload"] == workload]
        longest = sorted(kernels, key=lambda each: -each["time"])[:_KERNELS_SHOWN]
        own = [_launch_cells(each) for each in kernels if each in longest]
        if rest := [each for each in kernels if each not in longest]:
            count, seconds = sum(each["count"] for each in rest), sum(each["time"] for each in rest)
            own.append([f"{len(rest):,} others", f"{count:,}", duration(seconds)])
        if gaps_s := sum(each["gaps"] for each in kernels):
            own.append(["between launches", "", duration(gaps_s)])
        rows += [["" if place else name, *cells] for place, cells in enumerate(own)]
    header = ["", "kernel", "count", "time", "grid", "block", "registers", "spills", "shared", "occupancy"]
    return header, [row + [""] * (len(header) - len(row)) for row in rows]


def _launch_cells(kernel: KernelLaunches) -> list[str]:
    cells = [shorten(kernel["name"], _NAME_WIDTH), f"{kernel['count']:,}", duration(kernel["time"])]
    if not kernel["grid"]:
        return cells
    grid, block = (
        "x".join(map(str, each)).removesuffix("x1").removesuffix("x1") for each in (kernel["grid"], kernel["block"])
    )
    spills = "?" if kernel["spills"] is None else sized(kernel["spills"])
    occupancy = "?" if kernel["occupancy"] is None else f"{kernel['occupancy']:.0%}"
    return [*cells, grid, block, str(kernel["registers"]), spills, sized(kernel["shared_memory"]), occupancy]


def shorten(value: object, most: int = 24) -> str:
    text = "".join(each if each.isprintable() else " " for each in str(value))
    return text if len(text) <= most else f"{text[: most - 1]}…"


def work_and_limits(roofline: Roofline) -> str:
    """Return the figures from which the share of the limit follows."""
    parts = []
    if roofline["bytes"] and roofline["bandwidth"]:
        parts.append(f"{sized(roofline['bytes'])} to move, at {sized(roofline['bandwidth'])}/s")
    if roofline["operations"] and roofline["rate"]:
        parts.append(
            f"{many(roofline['operations'])} {roofline['arithmetic']} operations, at {many(roofline['rate'])}/s"
        )
    return "; ".join(parts)


def sides_of(result: Result) -> dict[str, str]:
    """Return what to call the sides of a tuning's explanation. A default that is the pick is shown once."""
    is_one = result.kernels.get("pick") == result.kernels.get("baseline")
    return {"pick": "pick"} if is_one else {"pick": "pick", "baseline": "default"}
