"""The report's charts, as SVG to put inside a page."""

import io
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from truetune.core.config import Config
from truetune.core.explanation import KernelLaunches, Roofline
from truetune.core.result import WorkloadPick
from truetune.core.trial import Trial
from truetune.core.units import duration, energy
from truetune.report.wording import shorten
from truetune.stats.insight import front
from truetune.stats.verdict import Gain

_PICK, _OTHER, _FAINT, _BAD, _INK = "#0f766e", "#64748b", "#a5b4c8", "#c2410c", "#334155"
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#cbd5e1",
    "axes.axisbelow": True,
    "grid.color": "#eef2f6",
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("xtick.color", "ytick.color"), "#cbd5e1"),
}
_HALF, _WHOLE, _HEIGHT = 5.6, 11.6, 3.0  # inches
_MOST_MARKS = 1500  # more marks than this are drawn as a bitmap, to keep the page small
_MOST_LABELS = 16
_TIMES = FuncFormatter(lambda value, _: f"{value:.4g}x")
_SECONDS = FuncFormatter(lambda value, _: duration(value))


@contextmanager
def styled() -> Iterator[None]:
    """Draw inside this, so that the user's own settings neither apply nor change."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        yield


def _canvas(height: float = _HEIGHT, width: float = _HALF) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", dpi=160, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def progress(trials: Sequence[Trial]) -> str:
    """Plot the best score so far, against tuning time where that is known."""
    timed = all(trial.elapsed_s for trial in trials)
    places = [trial.elapsed_s if timed else number for number, trial in enumerate(trials, 1)]
    points = sorted(
        (x, trial.score) for x, trial in zip(places, trials, strict=True) if trial.score and not trial.partial
    )
    xs, scores = zip(*points, strict=True)
    best = list(itertools.accumulate(scores, max))
    figure, axes = _canvas()
    axes.scatter(xs, scores, s=10, color=_FAINT, linewidths=0, label="a config", rasterized=len(xs) > _MOST_MARKS)
    axes.step([*xs, max(places)], [*best, best[-1]], where="post", color=_PICK, linewidth=2, label="best so far")
    axes.axhline(1, color=_OTHER, linewidth=0.8, linestyle="--", label="baseline")
    axes.set(xlabel="tuning time (s)" if timed else "configs tried", ylabel="speedup", xlim=(0, None), ylim=(0, None))
    axes.yaxis.set_major_formatter(_TIMES)
    axes.grid(axis="y")
    figure.legend(loc="outside upper right", ncols=3)
    return _svg(figure)


def finalists(scores: Sequence[Gain], picked: int | None) -> str:
    """Plot scores with their intervals, numbered as in the table of finalists."""
    figure, axes = _canvas()
    for row, each in enumerate(scores):
        spread = [[max(0.0, each.value - each.low)], [max(0.0, each.high - each.value)]]
        axes.errorbar(each.value, row, xerr=spread, fmt="o", capsize=3, color=_PICK if row == picked else _OTHER)
    labels = [f"pick  #{row + 1}" if row == picked else f"#{row + 1}" for row in range(len(scores))]
    axes.set(yticks=range(len(scores)), yticklabels=labels, xlabel="speedup", ylim=(len(scores) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(_TIMES)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.grid(axis="x")
    return _svg(figure)


def _bars(values: Mapping[str, float], color: str, form: str) -> tuple[Figure, Any]:
    figure, axes = _canvas(0.9 + 0.26 * len(values))
    bars = axes.barh(range(len(values)), list(values.values()), height=0.62, color=color)
    axes.bar_label(bars, [form.format(value) for value in values.values()], padding=3)
    axes.set(yticks=range(len(values)), yticklabels=list(map(shorten, values)), ylim=(len(values) - 0.4, -0.6))
    axes.set_xlim(0, 1.15 * (max(values.values()) or 1))
    return figure, axes


def _distinctions(labels: Sequence[str]) -> list[str]:
    """Return labels without the words that all of them share."""
    shared = set.intersection(*(set(label.split()) for label in labels))
    return [" ".join(word for word in label.split() if word not in shared) or label or "all" for label in labels]


def workloads(picked: Mapping[str, float], best: Mapping[str, float]) -> str:
    """Plot the pick's speedup on each workload, beside the best that any config reached there."""
    figure, axes = _bars(picked, _PICK, "")
    axes.set_yticklabels([shorten(label, 36) for label in _distinctions(list(picked))])
    tops = [max(best[label], each) for label, each in picked.items()]
    axes.scatter([best[label] for label in picked], range(len(picked)), marker="D", s=22, color=_BAD, zorder=3)
    for row, (each, top) in enumerate(zip(picked.values(), tops, strict=True)):
        said = f"{each:.2f}x, best {top:.2f}x" if top > 1.005 * each else f"{each:.2f}x"
        axes.annotate(said, (top, row), (8, 0), textcoords="offset points", va="center")
    axes.axvline(1, color=_INK, linewidth=0.8, linestyle="--")
    axes.set(xlim=(0, 1.4 * max(tops)), xlabel="speedup")
    axes.xaxis.set_major_formatter(_TIMES)
    return _svg(figure)


def sizes(picks: Sequence[WorkloadPick]) -> str:
    """Plot times along the numeric axis with the most values, with a line for each value of the other axes."""
    numeric = [name for name in picks[0].workload if all(type(e.workload.get(name)) in (int, float) for e in picks)]
    axis = max(numeric, key=lambda name: len({each.workload[name] for each in picks}), default=None)
    lines: dict[str, list[tuple[float, WorkloadPick]]] = {}
    for place, pick in enumerate(picks):
        others = " ".join(f"{name}={value}" for name, value in pick.workload.items() if axis not in (name, None))
        lines.setdefault(others, []).append((pick.workload[axis] if axis else place, pick))
    figure, axes = _canvas(1.2 * _HEIGHT, _WHOLE)
    for number, (name, points) in enumerate(lines.items()):
        xs, own = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        color = _PICK if len(lines) == 1 else f"C{number % 10}"
        axes.plot(xs, [each.time for each in own], "o-", markersize=4, color=color, label=shorten(name or "pick", 32))
        axes.plot(xs, [each.default_time or math.nan for each in own], ".--", linewidth=1, color=color, alpha=0.6)
    if axis and all(each.workload[axis] > 0 for each in picks):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    elif not axis and len(picks) <= _MOST_LABELS:
        axes.set_xticks(range(len(picks)), map(shorten, _distinctions([each.label for each in picks])))
    axes.set(xlabel=shorten(axis or "workload", 40), yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(_SECONDS)
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y")
    if 1 < len(lines) <= 10:
        figure.legend(loc="outside right upper")
    return _svg(figure)


def energy_front(trials: Sequence[Trial], pick: Config | None, default: Config | None) -> str:
    """Plot each config's time against its energy, with a line through those that none beats in both."""
    points = {each.config: (sum(each.times.values()), sum(each.joules.values())) for each in trials}
    figure, axes = _canvas(1.2 * _HEIGHT, _WHOLE)
    axes.scatter(*zip(*points.values(), strict=True), s=22, color=_FAINT, linewidths=0, label="a config")
    xs, ys = zip(*front(points.values()), strict=True)
    axes.step(xs, ys, "o-", where="post", markersize=5, color=_PICK, label="the front")
    if pick in points:
        axes.scatter(*points[pick], s=160, facecolors="none", edgecolors=_BAD, linewidths=2, label="the pick", zorder=3)
    if default in points:
        axes.scatter(*points[default], s=70, marker="s", facecolors="none", edgecolors=_INK, label="the default")
    axes.set(xlabel="time of a launch", ylabel="energy of a launch")
    axes.xaxis.set_major_formatter(_SECONDS)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: energy(value)))
    axes.grid()
    figure.legend(loc="outside upper right", ncols=4)
    return _svg(figure)


def importance(shares: Mapping[str, float]) -> str:
    figure, axes = _bars(shares, _PICK, "{:.0%}")
    if len(shares) > 1:  # as high as the heat map beside it
        figure.set_figheight(max(_HEIGHT, figure.get_figheight()))
    axes.set_xlabel("share of the variance explained")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def failures(counts: Mapping[str, int]) -> str:
    figure, axes = _bars(counts, _BAD, "{:,}")
    axes.set_xlabel("configs")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(figure)


def _ordered(trials: Sequence[Trial], name: str) -> dict[Any, int]:
    """Return the place of each value of a parameter along an axis: numbers first, and then the others by their text."""
    values = {trial.config.get(name) for trial in trials}
    ordered = sorted(values, key=lambda value: (0, value, "") if isinstance(value, int | float) else (1, 0, str(value)))
    return {value: place for place, value in enumerate(ordered)}


def heat_map(trials: Sequence[Trial], across: str, up: str, pick: Config | None) -> str:
    """Plot the best score seen for each pair of values of two parameters."""
    columns, rows = _ordered(trials, across), _ordered(trials, up)
    cells = np.full((len(rows), len(columns)), np.nan)
    for trial in trials:
        cell = rows[trial.config.get(up)], columns[trial.config.get(across)]
        cells[cell] = np.fmax(cells[cell], trial.score or np.nan)
    figure, axes = _canvas()
    many = cells.size > _MOST_MARKS
    mesh = axes.pcolormesh(cells, cmap="YlGnBu", edgecolors="white", linewidth=0 if many else 0.8, rasterized=many)
    figure.colorbar(mesh, format=_TIMES, label="best speedup").ax.spines[:].set_visible(False)
    for axis, name, values in ((axes.xaxis, across, columns), (axes.yaxis, up, rows)):
        step = math.ceil(len(values) / (_MOST_LABELS if name == up else _MOST_LABELS // 2))
        axis.set_ticks(np.arange(len(values))[::step] + 0.5, [shorten(value, 9) for value in values][::step])
        axis.set_label_text(shorten(name, 40))
    if len(columns) <= 8 and len(rows) <= 12:
        for row, column in np.argwhere(~np.isnan(cells)):
            color = "white" if mesh.norm(cells[row, column]) > 0.55 else _INK
            axes.text(column + 0.5, row + 0.5, f"{cells[row, column]:.2f}", ha="center", va="center", color=color)
    if pick and pick.get(across) in columns and pick.get(up) in rows:
        x, y = columns[pick.get(across)], rows[pick.get(up)]
        axes.plot([x, x + 1, x + 1, x, x], [y, y, y + 1, y + 1, y], color=_BAD, linewidth=2, clip_on=False)
    axes.spines[:].set_visible(False)
    return _svg(figure)


def usage(trials: Sequence[Trial], names: Sequence[str], workload: str, pick: Config | None) -> str:
    """Plot each of the compiler's figures against the time on one workload."""
    figure = Figure((_WHOLE, _HEIGHT), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), sharey=True, squeeze=False)[0], names, strict=True):
        known = [trial for trial in trials if name in trial.usage]
        for shown, color, size in ((known, _FAINT, 14), ([each for each in known if each.config == pick], _PICK, 60)):
            xs, ys = [each.usage[name] for each in shown], [each.times[workload] for each in shown]
            axes.scatter(xs, ys, s=size, color=color, linewidths=0, rasterized=len(xs) > _MOST_MARKS)
        axes.set_xlabel(shorten(name.replace("_", " "), 40))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.grid(axis="y")
    times = [trial.times[workload] for trial in trials]
    if (spread := max(times) / min(times)) > 20:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if spread < 300 else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(_SECONDS)
    return _svg(figure)


def roofline(by_workload: Mapping[str, Roofline]) -> str:
    """Plot each workload's operations a second against its operations for each byte, under the device's limits."""
    figure, axes = _canvas()
    points = {
        label: (each, each["operations"], each["operations"] / each["bytes"])
        for label, each in by_workload.items()
        if each["operations"] and each["bytes"]
    }
    roofs = {each["arithmetic"]: (each["bandwidth"], each["rate"] or 0.0) for each in by_workload.values()}
    across = [*(x for _, _, x in points.values()), *(rate / bandwidth for bandwidth, rate in roofs.values())]
    least, most = min(across) / 4, max(across) * 4
    for arithmetic, (bandwidth, rate) in roofs.items():
        axes.plot([least, rate / bandwidth, most], [least * bandwidth, rate, rate], color=_INK, linewidth=1.2)
        axes.annotate(arithmetic, (most, rate), (0, 4), textcoords="offset points", ha="right")
    for side, key, color in (("default", "baseline_time", _FAINT), ("pick", "time", _PICK)):
        timed = [(x, count / each[key]) for each, count, x in points.values() if each[key]]  # type: ignore[literal-required]
        axes.plot([x for x, _ in timed], [y for _, y in timed], "o", color=color, label=side)
    for label, (each, count, x) in list(points.items())[:_MOST_LABELS]:
        axes.annotate(shorten(label), (x, count / each["time"]), (6, -9), textcoords="offset points", fontsize=8)
    axes.set(xscale="log", yscale="log", xlabel="operations for each byte", ylabel="operations a second")
    for axis in (axes.xaxis, axes.yaxis):
        steps = (1, 2, 5) if most < 300 * least else (1,)
        axis.set(major_locator=LogLocator(subs=steps), major_formatter=EngFormatter(), minor_formatter=NullFormatter())
    axes.margins(y=0.15)
    axes.grid()
    figure.legend(loc="outside upper right", ncols=2)
    return _svg(figure)


def shares_of_limit(by_workload: Mapping[str, Roofline]) -> str:
    """Plot how near each workload comes to its limit, where there are no operations to draw a roofline with."""
    figure, axes = _canvas(min(_HEIGHT, 1.2 + 0.5 * len(by_workload)))
    rows = np.arange(len(by_workload))
    axes.barh(rows - 0.2, [each["share"] or 0 for each in by_workload.values()], 0.38, color=_PICK, label="pick")
    defaults = [each["baseline_share"] or 0 for each in by_workload.values()]
    axes.barh(rows + 0.2, defaults, 0.38, color=_FAINT, label="default")
    axes.axvline(1, color=_INK, linewidth=1.2)
    axes.set(yticks=rows, yticklabels=list(map(shorten, by_workload)), ylim=(len(rows) - 0.4, -0.6), xlim=(0, 1.03))
    axes.set_xlabel("share of the device's limit")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x")
    figure.legend(loc="outside upper right", ncols=2)
    return _svg(figure)


def timeline(by_side: Mapping[str, Sequence[KernelLaunches]]) -> str:
    """Plot when each kernel ran, with the sides on one axis of time."""
    rows = [(side, each) for side, kernels in by_side.items() for each in kernels[:_MOST_LABELS]]
    figure, axes = _canvas(1.0 + 0.26 * len(rows), _WHOLE)
    for row, (side, kernel) in enumerate(rows):
        bars = [(start, end - start) for start, end in kernel["spans"]]
        axes.broken_barh(bars, (row - 0.35, 0.7), color=_PICK if side == "pick" else _OTHER, linewidth=0.3)
    labels = [f"{side}: {shorten(kernel['name'], 36)}" for side, kernel in rows]
    axes.set(yticks=range(len(rows)), yticklabels=labels, ylim=(len(rows) - 0.4, -0.6), xlim=(0, None))
    axes.xaxis.set_major_formatter(_SECONDS)
    axes.grid(axis="x")
    return _svg(figure)
