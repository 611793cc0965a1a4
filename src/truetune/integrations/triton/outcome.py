"""What the user is told about the configs that failed."""

import logging
import warnings
from collections import Counter
from collections.abc import Sequence

from triton.runtime.errors import AutotunerError

from truetune.core.result import Result
from truetune.core.timer import DISTURBANCES
from truetune.core.trial import Status, Trial
from truetune.engine.reuse import RETUNED
from truetune.engine.validate import CAVEAT

_log = logging.getLogger("truetune")
_SHOWN = 3


class TuningWarning(UserWarning):
    """A config gives wrong results, or a kernel could not be tuned."""


class TuningError(AutotunerError):  # type: ignore[misc]
    """No config can run or, in strict mode, one gives wrong results."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self._message = message

    def __str__(self) -> str:
        return self._message


def warn(message: str) -> None:
    warnings.warn(message, TuningWarning, stacklevel=2)


def listing(trials: Sequence[Trial]) -> str:
    """Count the failures by cause, and give the first few."""
    counts = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in trials).most_common())
    firsts = {each.status: each for each in reversed(trials)}
    shown = [each for each in trials if each in firsts.values()] + [
        each for each in trials if each not in firsts.values()
    ]
    return f"({counts})" + "".join(
        f"\n  {each.config.label}: {each.detail}" for each in shown[: max(_SHOWN, len(firsts))]
    )


def report(result: Result, strict: bool) -> None:
    """Warn of, or raise for, what a tuning found. A config that simply does not fit the device is only logged."""
    failed = [trial for trial in result.trials if trial.status is not Status.OK]
    for trial in failed:
        _log.info("%s: skipped %s (%s): %s", result.job, trial.config.label, trial.status, trial.detail)
    if wrong := [trial for trial in failed if not trial.status.never_finished]:
        action = f"Running {result.best.label}." if result.best else "None can be trusted; running the first."
        message = f"{result.job}: {len(wrong)} of {len(result.trials)} configs fail their check {listing(wrong)}"
        if strict:
            raise TuningError(message)
        warn(f"{message}\n{action}")
    for warning in result.warnings:
        if warning in DISTURBANCES or warning.startswith((CAVEAT, RETUNED)):
            warn(f"{result.job}: {warning}")
    broken = [trial for trial in failed if trial.status.never_finished and not _is_routine(trial)]
    if broken and len(failed) < len(result.trials):
        warn(f"{result.job}: skipped {len(broken)} of {len(result.trials)} configs {listing(broken)}")


def _is_routine(trial: Trial) -> bool:
    refusals = "CompileTimeAssertionFailure", "InterpreterError: AssertionError", "PTXASError"
    return trial.status is Status.SCREENED or trial.detail.startswith(refusals)
