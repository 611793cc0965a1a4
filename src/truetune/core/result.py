"""What a tuning returns, and what it says on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from importlib import import_module
from typing import Any

from truetune.core.accuracy import Accuracy
from truetune.core.config import Config
from truetune.core.energy import TIME
from truetune.core.explanation import KernelLaunches, Roofline, explained
from truetune.core.notices import Notice, sentences
from truetune.core.trial import Failure, Figures, Trial
from truetune.core.units import duration, figure
from truetune.core.workload import Workload, canonical

_TRIALS_SHOWN = 10


@dataclass(frozen=True)
class WorkloadPick:
    """The verdict on one workload. `workload` holds the axes' values by name, and `detail` says what was wrong."""

    workload: Mapping[str, Any]
    best: Config | None
    verdict: str
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    detail: str = ""
    time: float | None = None  # in seconds
    default_time: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    # In a comparison: why the rewrite is wrong here, and what a problem's own check measured.
    failure: Failure | None = field(default=None, repr=False)
    figures: Mapping[str, float] = field(default_factory=dict, repr=False)

    @property
    def label(self) -> str:
        return Workload(Config(self.workload)).label

    def to_dict(self) -> dict[str, Any]:
        return {
            "workload": canonical(self.workload),
            "best": None if self.best is None else dict(self.best),
            "verdict": self.verdict,
            "speedup": self.speedup,
            "interval": self.interval and list(self.interval),
            "detail": self.detail,
            "time": self.time,
            "default_time": self.default_time,
        } | ({"metrics": self.metrics} if self.metrics else {})


@dataclass(frozen=True)
class Result:
    """The pick and the evidence for it. Times are in seconds, keyed by workload label."""

    job: str
    device: str
    best: Config | None
    verdict: str
    speedup: float | None
    interval: tuple[float, float] | None
    ties: Sequence[Config]
    verified: str
    error: float  # the pick's worst error, as a share of the tolerance
    times: Mapping[str, float]
    default_times: Mapping[str, float]
    tick: float
    search: str
    warnings: Sequence[str]
    trials: Sequence[Trial] = field(repr=False)
    measured: int = 0
    reused: int = 0
    seconds: Mapping[str, float] = field(default_factory=dict)  # where this run's time went
    checked: str = ""  # on which cases, and by which tests, the pick was validated
    picks: Sequence[WorkloadPick] = ()  # of a comparison, or of a job with `each`
    short_names: Mapping[str, str] = field(default_factory=dict, repr=False)  # of a suite's parameters
    objective: str = TIME  # with "energy", `verdict`, `speedup` and `interval` compare joules
    joules: Mapping[str, float] = field(default_factory=dict)
    default_joules: Mapping[str, float] = field(default_factory=dict)
    metrics: Figures = field(default_factory=dict)  # of the pick
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict)  # by output, of the pick or of a wrong rewrite
    notices: Sequence[Notice] = field(default=(), repr=False)  # what `warnings` says, as data
    timer: str = ""  # "cupti", "events", "averaged events" or "clock"; several are joined by " and "
    kernels: Mapping[str, Sequence[KernelLaunches]] = field(
        default_factory=dict, repr=False
    )  # of "pick" and "baseline"
    roofline: Mapping[str, Roofline] = field(default_factory=dict, repr=False)  # by workload

    @property
    def explanation(self) -> dict[str, list[str]]:
        """By workload, a sentence or two on what stands out in `kernels` and `roofline`."""
        return explained(self.kernels, self.roofline)

    @property
    def is_picked(self) -> bool:
        """Whether every workload has a config."""
        return all(each.best is not None for each in self.picks) if self.picks else self.best is not None

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `--json` prints it."""
        return {
            "job": self.job,
            "device": self.device,
            "best": None if self.best is None else dict(self.best),
            "verdict": self.verdict,
            "speedup": self.speedup,
            "interval": self.interval and list(self.interval),
            "ties": [dict(tie) for tie in self.ties],
            "verified": self.verified,
            "checked": self.checked,
            "error": self.error,
            "accuracy": self.accuracy,
            "times": self.times,
            "default_times": self.default_times,
            "objective": self.objective,
            "joules": self.joules,
            "default_joules": self.default_joules,
            "metrics": self.metrics,
            "tick": self.tick,
            "timer": self.timer,
            "kernels": self.kernels,
            "roofline": self.roofline,
            "explanation": self.explanation,
            "search": self.search,
            "warnings": list(self.warnings),
            "trials": [trial.to_dict() for trial in self.trials],
            "measured": self.measured,
            "reused": self.reused,
            "seconds": self.seconds,
        } | ({"picks": [each.to_dict() for each in self.picks]} if self.picks else {})

    def to_frame(self) -> Any:
        """Return the trials as a pandas data frame, in the order tried: parameters, outcome, times and usage."""
        try:
            pandas = import_module("pandas")
        except ImportError:
            raise ImportError("to_frame needs pandas: pip install pandas. to_dict needs nothing.") from None
        return pandas.DataFrame([_row(trial) for trial in self.trials])

    def _repr_html_(self) -> str:
        gain = f", {self.speedup:.3f}x" if self.speedup else ""
        gain += " (interval {:.3f} to {:.3f})".format(*self.interval) if self.interval else ""
        passed = [trial for trial in self.trials if trial.score is not None]
        passed.sort(key=lambda trial: (trial.config != self.best, trial.partial, -(trial.score or 0)))
        lines = [
            f"verdict{'' if self.objective == TIME else ' by energy'}: {self.verdict}{gain}",
            f"pick: {'none' if self.best is None else self.best.label}",
            f"verified: {self.verified}; {len(passed):,} of {len(self.trials):,} configs passed",
            *(f"{name}: {', '.join(map(figure, each.values()))}" for name, each in self.metrics.items()),
            *([f"checked: {self.checked}"] if self.checked else []),
            *(f"{each.label}: {each.verdict}, {each.best.label if each.best else 'no pick'}" for each in self.picks),
            *(sentence for said in self.explanation.values() for sentence in said),
            *(f"warning: {warning}" for warning in self.warnings),
        ]
        table = _html_row("th", ["config", "score", *(label or "time" for label in self.times)]) if passed else ""
        for trial in passed[:_TRIALS_SHOWN]:
            times = [duration(trial.times[label]) if label in trial.times else "" for label in self.times]
            table += _html_row("td", [trial.config.label, f"{trial.score:.3f}", *times])
        title = escape(f"{self.job} on {self.device}")
        return f"<div><p><b>{title}</b><br>{'<br>'.join(map(escape, lines))}</p><table>{table}</table></div>"


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def with_notices(result: Result, notices: Sequence[Notice]) -> Result:
    """Return a result that has these notices, and their sentences as its warnings."""
    return replace(result, notices=list(dict.fromkeys(notices)), warnings=sentences(notices))


def _row(trial: Trial) -> dict[str, Any]:
    """Return a trial's columns. A metric or a parameter gets a prefix if another column has its name."""
    own = {"status": trial.status.value, "score": trial.score, "partial": trial.partial, "detail": trial.detail}
    own |= {f"seconds {label}".strip(): seconds for label, seconds in trial.times.items()} | dict(trial.usage)
    for name, values in {"joules": trial.joules, **trial.metrics}.items():
        column = f"metric {name}" if name in own else name
        own |= {f"{column} {label}".strip(): value for label, value in values.items()}
    return {f"parameter {name}" if name in own else name: value for name, value in trial.config.items()} | own


@dataclass(frozen=True)
class Progress:
    job: str
    done: int
    total: int | None
    failed: int
    best: Config | None
    score: float | None
    elapsed_s: float
    remaining_s: float | None
    status: str
    devices: Mapping[str, int]  # trials ended in this run, by device label
    workloads: Mapping[str, float] = field(default_factory=dict)  # with `each`: the best speedup on each so far
