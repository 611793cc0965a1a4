"""What comes of a tuning, and what the user is told about it."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import quantiles
from typing import Any

from triton.runtime import errors

from truetune.core.config import Config
from truetune.core.notices import CAVEATS, DISTURBANCES, RETUNINGS, Kind, Notice
from truetune.core.result import Result
from truetune.core.trial import Cause, Status, Trial
from truetune.integrations.triton.settings import TunerSettings

_log = logging.getLogger("truetune")
_SHOWN = 3
_WAY_OUT = (
    "Remove or mend the wrong configs, or pass reference= to tell them from the right ones. If an output may rightly "
    "differ, list it in scratch=. To run the first config all the same, pass strict=False or set TRUETUNE_STRICT=0."
)
_PASSED_ON = DISTURBANCES | CAVEATS | RETUNINGS  # the notices of a result that are also warned of


class TuningWarning(UserWarning):
    """A config gives wrong results, or a kernel could not be tuned."""


class TuningError(getattr(errors, "AutotunerError", errors.TritonError)):  # type: ignore[misc]  # 3.4 has only the base
    """No config can run, none can be trusted or, in strict mode, one gives wrong results."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self._message = message

    def __str__(self) -> str:
        return self._message


@dataclass
class Outcome:
    """`config` is the `triton.Config` to run. There is no `result` if nothing was timed."""

    config: Any
    result: Result | None = None
    timings: dict[Any, list[float]] = field(default_factory=dict)  # as Triton's `configs_timings`
    notices: Sequence[Notice] = ()  # besides those of the result
    is_void: bool = False  # the call's values could not show a wrong config
    blanks: Mapping[str, float] = field(default_factory=dict)  # the inputs that held one value, with that value
    refused: frozenset[Config] | None = None  # the configs that failed, where all were tried
    is_unchecked: bool = False  # no check could be made
    lacked_memory: bool = False
    on_live_tensors: bool = False  # its configs could not run on copies
    seconds: float = 0.0

    @property
    def is_stored(self) -> bool:
        return self.result is not None and not self.result.measured


def refused_among(trials: Iterable[Trial]) -> frozenset[Config]:
    return frozenset(trial.config for trial in trials if trial.status is not Status.OK)


def timings_of(result: Result, samples: Mapping[Config, Sequence[float]]) -> dict[Config, list[float]]:
    """Return the median and the 20th and 80th percentiles in milliseconds, as Triton's tuner keeps them."""
    found = {}
    for trial in result.trials:
        seconds = list(samples.get(trial.config) or trial.times.values())
        if trial.status is Status.OK and seconds:
            deciles = quantiles(seconds, n=10, method="inclusive") if len(seconds) > 1 else seconds * 9
            found[trial.config] = [1e3 * deciles[index] for index in (4, 1, 7)]
        else:
            found[trial.config] = [math.inf] * 3
    return found


def warn(notice: Notice, about: str = "") -> None:
    warnings.warn(f"{about}: {notice}" if about else str(notice), TuningWarning, stacklevel=2)


def listing(trials: Sequence[Trial]) -> str:
    """Count the failures by status. Then give the first of each status and, if those are few, others that differ."""
    counts = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in trials).most_common())
    by_detail: dict[str, Trial] = {}
    for trial in trials:
        by_detail.setdefault(trial.detail, trial)
    by_status: dict[Status, Trial] = {}
    for trial in by_detail.values():
        by_status.setdefault(trial.status, trial)
    firsts = list(by_status.values())
    others = [each for each in by_detail.values() if each not in firsts]
    shown = [*firsts, *others][: max(_SHOWN, len(firsts))]
    return f"({counts})" + "".join(f"\n  {each.config.label}: {each.detail}" for each in shown)


def report(result: Result, settings: TunerSettings) -> None:
    """Warn of, or raise for, what a tuning found. A config that simply does not fit the device is only logged."""
    failed = [trial for trial in result.trials if trial.status is not Status.OK]
    tried = len(result.trials)
    for trial in failed:
        _log.info("%s: skipped %s (%s): %s", result.job, trial.config.label, trial.status, trial.detail)
    if wrong := [trial for trial in failed if not trial.status.never_finished]:
        message = Notice(Kind.WRONG_CONFIGS, kernel=result.job, wrong=len(wrong), tried=tried, listing=listing(wrong))
        if result.best is None and not settings.is_lenient:
            raise TuningError(f"{message}\nNone can be trusted. {_WAY_OUT}")
        if settings.is_strict:
            raise TuningError(str(message))
        if result.best:
            warn(Notice(Kind.WRONG_CONFIGS_SKIPPED, **message.values, config=result.best.label))
        else:
            warn(Notice(Kind.NONE_TRUSTED, **message.values))
    for notice in result.notices:
        if notice.kind in _PASSED_ON:
            warn(notice, about=result.job)
    broken = [trial for trial in failed if trial.status.never_finished and not _is_routine(trial)]
    if broken and len(failed) < tried:
        warn(Notice(Kind.BROKEN_CONFIGS, kernel=result.job, broken=len(broken), tried=tried, listing=listing(broken)))


def _is_routine(trial: Trial) -> bool:
    return trial.status is Status.SCREENED or trial.cause is Cause.REJECTED
