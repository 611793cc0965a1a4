"""Checking and timing a function whose returned value is an output. Its type is known once the baseline has run."""

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.backends.c.launcher import CLauncher
from truetune.backends.c.slot import NOTHING
from truetune.core.arguments import RETURN, Case, Layout, Role, Tolerance
from truetune.core.backend import Disagreement, Extra, Passed, Runnable
from truetune.core.dtypes import dtype_named
from truetune.core.errors import InputError
from truetune.core.notices import Kind, Notice
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.host.memory import HostMemory
from truetune.devices.host.timer import NativeTimer
from truetune.measure.runner import DeviceRunner, Misfit, RefittedRunner
from truetune.verify.buffer import PASSES
from truetune.verify.checker import Checker
from truetune.verify.spec import Spec, specs_of
from truetune.verify.tolerance import tolerances
from truetune.verify.values import as_array

_CLOCKS = re.compile(rb"\0\w*(clock|time|getrusage|_second|chrono)\w*\0")  # among the names in a library
_LAUNCHES = 4  # that are compared to see whether the value varies
_SLOW_LAUNCH_S = 0.1  # of launches that take longer, only two are compared
_PAUSES_AT = (0.5, 0.25, 0.75)  # the moments at which a launch is paused, as shares of its time


class ReturningRunner(RefittedRunner):
    """Treats the returned value as one more output, unless the baseline's own varies, as an elapsed time does."""

    def __init__(self, launcher: CLauncher, timer: NativeTimer, case: Case, tolerance: Any) -> None:
        self._launcher, self._timer, self._case, self._tolerance = launcher, timer, case, tolerance
        self._given = next(  # the reference's value
            (as_array(e.expected, e.layout) for e in case.returned if isinstance(e.expected, np.ndarray)), None
        )
        self._adopted: Runnable | None = None
        self._spec: Spec | None = None  # of the returned value, while that is compared
        self._is_unreadable = False  # the function returns something that cannot be compared, such as a struct
        self._varying: set[str] = set()  # the digests of the baselines whose value varies
        self._refit()

    def close(self) -> None:
        vars(self).clear()

    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        first_s = 0.0
        if adopt or (self._given is not None and self._spec is None):
            self._adopted, first_s = runnable, self._follow(runnable, limit_s)
        outcome = self._runner.check(runnable, limit_s, adopt)
        if isinstance(outcome, Failure) and self._varies_after_all(runnable, limit_s):
            assert self._adopted
            self._use(None)
            self._runner.check(self._adopted, limit_s, adopt=True)
            outcome = self._runner.check(runnable, limit_s, adopt)
        if isinstance(outcome, Passed):
            is_unreferenced = self._spec is not None and self._given is None
            return replace(outcome, first_s=max(first_s, outcome.first_s), has_unreferenced_return=is_unreferenced)
        return outcome

    def check_extra(
        self, extra: Extra, runnable: Runnable, baseline: Runnable, limit_s: float
    ) -> Passed | Failure | Disagreement | None:
        if extra is not Extra.OTHER_FIRST and self._given is not None and self._spec is None:
            self._follow(runnable, limit_s)
        return self._runner.check_extra(extra, runnable, baseline, limit_s)

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        return self._runner.time(order, limit_s)

    def outputs(self) -> dict[str, Any]:
        return self._runner.outputs()

    def blind_spots(self) -> list[Notice] | None:
        found, outputs = self._runner.blind_spots(), self._runner.checker.outputs
        if self._is_unreadable:
            return [*(found or ()), Notice(Kind.RETURN_UNREADABLE)]
        is_lone_value = self._given is None and [each.spec for each in outputs] == [self._spec]
        if is_lone_value and not outputs[0].download(outputs[0].expected[0]).any():
            return None  # a lone 0 is likely a status, and shows nothing of the work
        return found

    def _follow(self, runnable: Runnable, limit_s: float) -> float:
        """Take the value's type from a config, and see whether it can be compared. Return its first launch's time."""
        self._launcher.slot.kind = NOTHING
        first, seconds = self._launch(runnable, limit_s + runnable.setup_s, 0)
        self._is_unreadable = first is None and self._launcher.slot.kind != NOTHING
        if self._given is not None and first is None:
            raise CandidateError(Failure(Status.WRONG, "the reference gives a value to return, but it returns none."))
        is_compared = first is not None and (self._given is not None or not self._varies(runnable, limit_s))
        self._use(first if is_compared else None)
        return seconds

    def _varies_after_all(self, runnable: Runnable, limit_s: float) -> bool:
        """Return whether a baseline that has failed its check did so only because its value varies.

        The expected value may have been adopted from another config, whose value does not vary.
        """
        is_baseline = runnable.baseline in (None, runnable.config)
        return is_baseline and self._spec is not None and self._given is None and self._varies(runnable, limit_s)

    def _varies(self, runnable: Runnable, limit_s: float) -> bool:
        """Return whether a config's value differs between launches.

        A time in whole milliseconds can read the same again and again, so a function that reads a clock is also paused.
        """
        has_clock = bool(_CLOCKS.search(runnable.artifact.code))
        if runnable.artifact.digest in self._varying:
            return True
        first, seconds = self._launch(runnable, limit_s + runnable.setup_s, 0)
        if first is None:
            return False
        tolerance = None if has_clock else self._tolerance_of(first)  # a loose one would hide a time's changes
        pauses = [0.0] * (_LAUNCHES - 1 if seconds < _SLOW_LAUNCH_S else 1)  # 0 is a launch without a pause
        if has_clock:
            pauses += _PAUSES_AT
        for turn, share in enumerate(pauses, 1):
            value, taken = self._launch(runnable, 4 * limit_s + 1, turn % len(PASSES), share * seconds)
            seconds = min(seconds, taken)
            if value is None or not _is_close(value, first, tolerance):
                self._varying.add(runnable.artifact.digest)
                if not has_clock:
                    self._timer.notices.append(Notice(Kind.RETURN_VARIES))
                return True
        return False

    def _launch(
        self, runnable: Runnable, limit_s: float, pass_: int, held_up_s: float = 0.0
    ) -> tuple[NDArray[Any] | None, float]:
        """Return what one launch returns, and its seconds."""
        checker = self._runner.checker
        arrays = {name: each for name, each in checker.arrays().items() if name != RETURN}
        try:
            step = self._launcher.op(runnable, arrays)
        except Misfit:  # the check meets the same, and reports it
            return None, 0.0
        for buffer in checker.buffers.values():
            buffer.prepare(pass_)
        with checker.backed_up(checker.outputs):
            with self._timer.holding_up(held_up_s):
                seconds = self._timer.once(step, limit_s)
            checker.repair(trusted=[each.spec.name for each in checker.outputs])
        return self._launcher.slot.value(arrays), seconds

    def _tolerance_of(self, value: NDArray[Any]) -> Tolerance | None:
        outputs = {each.name: each.layout.dtype for each in self._case.arrays if each.role.is_output}
        return tolerances(self._tolerance, outputs | {RETURN: value.dtype.name}).get(RETURN)

    def _use(self, model: NDArray[Any] | None) -> None:
        """From now on, compare returned values in the type of `model`. With None, do not compare them."""
        spec = None
        if model is not None:
            if self._given is not None:
                model = _wide_enough_for(self._given, model)
            layout = Layout(model.dtype.name, model.itemsize, model.shape, (1,) * model.ndim)
            right = None if self._given is None else self._as_returned(self._given, model)
            spec = Spec(RETURN, Role.OUT, layout, None, right, self._tolerance_of(model), shown="the returned value")
        if (spec and spec.layout) != (self._spec and self._spec.layout):
            self._spec, self._launcher.model = spec, model
            self._refit()

    def _as_returned(self, right: NDArray[Any], model: NDArray[Any]) -> NDArray[Any]:
        if right.size != 1 or model.ndim:
            raise InputError(f'the reference\'s "{RETURN}" must be one number, and the function must return one.')
        return np.reshape(right.astype(model.dtype), 1).view(np.uint8)

    def _refit(self) -> None:
        vars(self).pop("_runner", None)  # free the old arrays before making new ones
        memory, compare = HostMemory(), self._case.compare
        specs = [*specs_of(self._case), *([self._spec] if self._spec else [])]
        checker = Checker(memory, specs, _also_for_numbers(compare) if compare and self._spec else compare)
        self._runner = DeviceRunner(memory, self._timer, self._launcher, checker)


def _wide_enough_for(right: NDArray[Any], model: NDArray[Any]) -> NDArray[Any]:
    """Return the model in a type that keeps the reference's fraction or imaginary part. Else 2 would pass for 2.5."""
    if right.dtype.kind == "c":
        return model.astype(np.result_type(model.dtype, np.complex64))
    if right.dtype.kind == "f" and model.dtype.kind in "iu" and not all(float(x).is_integer() for x in right.flat):
        return model.astype(np.float64)
    return model


def _is_close(actual: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance | None = None) -> bool:
    if expected.dtype.kind in "iu" and tolerance is None:
        return np.array_equal(actual, expected)
    rtol, atol = (tolerance.rtol, tolerance.atol) if tolerance else (dtype_named(expected.dtype.name).tolerance, 0.0)
    return bool(np.allclose(actual, expected, rtol, atol or 0.0, equal_nan=True))


def _also_for_numbers(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A user's comparison may count on the shape of the arrays. If it cannot take a number, the tolerance decides."""

    @functools.wraps(compare)
    def compared(actual: Any, expected: Any, **named: Any) -> Any:
        if expected.ndim:
            return compare(actual, expected, **named)
        with suppress(LookupError, ValueError, TypeError):
            return compare(actual, expected, **named)
        return _is_close(actual, expected)

    return compared
