"""Faults that show only in where a function's outputs lie, or over several calls on the same objects."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from truetune.backends.function.calls import FunctionCall, FunctionLauncher
from truetune.cases.arrays import library_of
from truetune.core.arguments import GRADIENT, Role
from truetune.core.backend import Extra, Passed
from truetune.core.config import Config
from truetune.core.memory import LARGE, Change
from truetune.core.trial import CandidateError, Failure, Status
from truetune.verify.changes import Input, changes_for
from truetune.verify.checker import Checker
from truetune.verify.chunks import digest_of

_MOST_WORK = 100_000  # that NumPy may spend on telling whether two strided arrays have an element in common
_KEPT_SHARE = 0.25  # of the free memory, that the outputs of earlier calls may take


def check_in_a_row(
    launcher: FunctionLauncher, checker: Checker, config: Config, baseline: Config, limit_s: float, anywhere: bool
) -> Passed | Failure:
    """Refuse a config for a fault that the baseline lacks. The baseline runs only if the config has any.

    With `anywhere`, it is no fault where the outputs lie, so long as their values are right.
    """
    faults = list(_Calls(launcher, checker, config, limit_s).faults(anywhere))
    excused = set(_Calls(launcher, checker, baseline, limit_s).faults(anywhere)) if faults else set()
    return next((Failure(Status.WRONG, each) for each in faults if each not in excused), Passed(0.0))


class _Calls:
    """One config's calls, whose outputs are held on to as a caller would."""

    def __init__(self, launcher: FunctionLauncher, checker: Checker, config: Config, limit_s: float) -> None:
        self._launcher, self._checker, self._config, self._limit_s = launcher, checker, config, limit_s
        self._earlier: list[Mapping[str, Any]] = []  # what calls have returned
        self._misplaced: list[str] = []  # faults in where the outputs lie
        self._digests: list[list[str]] = []  # of each call's outputs, where they are asked for
        self._changes = _other_values(checker)

    def faults(self, anywhere: bool) -> Iterator[str]:
        """Describe each fault in words that are the same for any config that has it."""
        is_stale, is_backward_stale = self._is_stale(), self._is_backward_stale()
        if not anywhere:
            yield from self._misplaced
        if is_stale:
            yield "it gives a stale answer when the same arrays are refilled in place and passed again."
        if is_backward_stale:
            yield "its gradients are wrong if another call comes between the forward and the backward."

    def _is_stale(self) -> bool:
        """Return whether the function misses new values in the arrays that it was given before.

        It may keep what it derives from some inputs, such as repacked weights, until torch's version counters change.
        It may not keep its whole answer, since a kernel or a write through `.data` leaves those counters as they are.
        """
        if self._follows_refill():
            return False
        if not self._follows_refill(new_versions=True):
            return True
        self._follows_refill(with_digests=True)
        return len(self._digests) > 1 and self._digests[0] == self._digests[1]

    def _follows_refill(self, new_versions: bool = False, with_digests: bool = False) -> bool:
        """Call the function on other values, and return whether it then passes on the case's, in the same objects."""
        call = self._new_call()

        def launch(limit_s: float) -> float:
            given = call.given if call.given.can_be_refilled() else None
            if given:
                _reset_tensors(given.arrays.values(), new_versions)
            call.prepare(given)
            seconds = self._launcher.timer.once(call, limit_s)
            self._note_places(call)
            if with_digests:
                self._digests.append(self._digests_of(call))
            self._checker.receive(call.collect())
            return seconds

        if not self._on_other_values(launch):
            call.release()
        return isinstance(self._checker.check(launch, self._limit_s), Passed)

    def _is_backward_stale(self) -> bool:
        """Find a forward that saves what its backward needs where the next call overwrites it."""
        backward, checker = self._launcher.backward, self._checker
        if not (backward and backward.seeds and self._changes) or any(e.role is not Role.IN for e in checker.passed):
            return False

        def launch(limit_s: float) -> float:
            call, other = self._new_call(), self._new_call()
            seconds = self._forward(call, limit_s)
            self._launcher.latest = None  # or the next call would have this one let go of its outputs
            self._on_other_values(lambda limit_s: self._forward(other, limit_s))
            other.release()
            self._launcher.latest = call
            checker.receive(call.collect())
            return seconds

        return isinstance(checker.check(launch, self._limit_s), Failure)

    def _forward(self, call: FunctionCall, limit_s: float) -> float:
        call.includes_backward = False
        call.prepare()
        return self._launcher.timer.once(call, limit_s)

    def _new_call(self) -> FunctionCall:
        return FunctionCall(self._launcher, self._config, self._checker.arrays())

    def _on_other_values(self, launch: Callable[[float], float]) -> bool:
        """Launch on changed inputs, and return whether that ran. They may break what the function assumes."""
        if not self._changes:
            return False
        try:
            with self._checker.derived(self._changes) as derived:
                derived.restore()
                launch(self._limit_s)
                derived.collect()
        except CandidateError as error:
            if error.fatal:
                raise
            return False
        return True

    def _digests_of(self, call: FunctionCall) -> list[str]:
        memory, returned = self._launcher.memory, call.returned()
        regions = [
            e.region for name, e in returned.items() if not name.startswith(GRADIENT) and e.on_gpu != memory.on_host
        ]
        regions += [each.data for each in self._checker.outputs if not (each.spec.returned or each.pool)]
        return [digest_of(memory, each) for each in regions]

    def _note_places(self, call: FunctionCall) -> None:
        """Note each output that shares memory with an argument or another output. Scratch memory is fair to use."""
        outputs, arguments = call.own_returns(), call.given.arrays
        scratch = {each.name for each in self._launcher.case.arrays if each.role is Role.SCRATCH}
        own = {}
        for name, value in outputs.items():
            viewed = [each for each, array in arguments.items() if _share_memory(value, array)]
            if not viewed:
                own[name] = value
            elif not scratch.issuperset(viewed):
                self._misplaced.append(f"it returns {name} as a view of {viewed[0]}, where the baseline does not.")
        for one, other in itertools.combinations(sorted(own), 2):
            if _share_memory(own[one], own[other]):
                self._misplaced.append(f"it returns {one} and {other} in the same memory, where the baseline does not.")
        for earlier in self._earlier:
            for name, value in earlier.items():
                if any(_share_memory(value, each) for each in own.values()):
                    fault = f"it returns {name} in memory that a later call returns again, and so overwrites."
                    self._misplaced.append(fault)
        size = sum(each.layout.nbytes for each in self._launcher.outputs.values())
        if size < LARGE or (not self._earlier and size < _KEPT_SHARE * self._launcher.memory.room()):
            self._earlier.append(own)


def _reset_tensors(arrays: Iterable[Any], new_versions: bool) -> None:
    """Drop the gradients of torch's tensors and, if asked, tell torch that their values have changed."""
    for each in arrays:
        if library_of(each) == "torch":
            each.grad = None
            if new_versions:
                sys.modules["torch"].autograd.graph.increment_version(each)


def _other_values(checker: Checker) -> dict[Input, Change]:
    """Both rescale and shuffle the inputs, since normalizing hides a rescaling, and summing hides a shuffle."""
    inputs = checker.changeable_inputs()
    shuffled = changes_for(Extra.SHUFFLED, inputs, may_fault=False)
    rescaled = changes_for(Extra.RESCALED, inputs, may_fault=True)
    return {each: how._replace(step=shuffled.get(each, how).step) for each, how in rescaled.items()}


def _share_memory(one: Any, other: Any) -> bool:
    first, second = _addresses(one), _addresses(other)
    if first is None or second is None:
        return False
    with suppress(np.exceptions.TooHardError):
        return bool(np.shares_memory(first, second, max_work=_MOST_WORK))  # type: ignore[arg-type]
    return True


def _addresses(value: Any) -> Any:
    """Return a NumPy array at the same addresses, which must not be read. None for what cannot be written.

    A process's addresses on the host and on its GPUs never meet.
    """
    library = library_of(value)
    if isinstance(value, np.ndarray):
        return value
    if library == "torch":
        start, strides = value.data_ptr(), tuple(step * value.itemsize for step in value.stride())
    elif library == "cupy":
        start, strides = value.data.ptr, value.strides
    else:
        return None
    interface = {"data": (start, True), "shape": tuple(value.shape), "strides": strides, "version": 3}
    described = SimpleNamespace(__array_interface__=interface | {"typestr": f"|V{value.itemsize}"})
    return np.asarray(described) if start else None
