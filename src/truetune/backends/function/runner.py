"""Checking and timing a Python function, whose outputs are known only once it has run."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from truetune.backends.function.backward import Backward, wrong
from truetune.backends.function.calls import FunctionCall, FunctionLauncher, shown
from truetune.backends.function.criterion import Criterion, CriterionOnDevice
from truetune.backends.function.first_call import limited_unless_compiling
from truetune.backends.function.implementations import PARAMETER, Implementations
from truetune.backends.function.in_a_row import check_in_a_row
from truetune.backends.function.numba_cache import numba_cached_in
from truetune.backends.function.operations import operations_of
from truetune.backends.function.precision import Precision, observed
from truetune.backends.function.widened import widened_outputs
from truetune.cases import sides
from truetune.cases.conversion import returned_as
from truetune.cases.gradients import reference_name
from truetune.cases.libraries import Returned
from truetune.cases.settings import Settings
from truetune.cases.storage import on_host
from truetune.core.arguments import GRADIENT, Array, Case, Layout, Role, Tolerance
from truetune.core.backend import OUT_OF_RANGE, Device, Disagreement, Extra, Passed, Runnable, Runner
from truetune.core.config import Config
from truetune.core.dtypes import DTYPES, dtype_named
from truetune.core.energy import Meter
from truetune.core.errors import InputError
from truetune.core.explanation import Profile
from truetune.core.memory import LARGE, Memory, Parts, Region
from truetune.core.notices import Kind, Notice
from truetune.core.patching import replaced
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.call_timer import CallTimer, instruments
from truetune.keys.digest import digest
from truetune.measure.runner import DeviceRunner, RefittedRunner
from truetune.toolchain.triton.precision import MATRIX_ROUNDING
from truetune.verify.checker import Checker
from truetune.verify.spec import Spec, specs_of
from truetune.verify.tolerance import tolerances
from truetune.verify.values import as_array
from truetune.verify.yardsticks import Widened

_STARTING_S = 3.0  # what a first call may spend on starting libraries such as cuBLAS


def open_runner(
    implementations: Implementations,
    settings: Settings,
    tolerance: Any,
    has_reference: bool,
    times_backward: bool,
    case: Case,
    device: Device,
) -> AbstractContextManager[Runner]:
    launcher = FunctionLauncher(implementations, settings, case, *_instruments(device, case, case.hot), times_backward)
    return closing(FunctionRunner(launcher, case, tolerance, has_reference))


def call_on_zeros(
    implementations: Implementations, settings: Settings, config: Config, case: Case, device: Device
) -> None:
    launcher = FunctionLauncher(implementations, settings, case, *_instruments(device, case, hot=True))
    arrays = {each.name: launcher.memory.allocate(each.layout.nbytes) for each in case.arrays}
    for region in arrays.values():
        launcher.memory.fill(region, 0)
    with launcher.errors():
        _first_call(launcher, config, arrays, 0.0)


def _instruments(device: Device, case: Case, hot: bool) -> tuple[Memory, CallTimer]:
    is_cuda = bool(device.arch)
    if is_cuda or not any(each.origin.on_gpu for each in case.arrays):
        return instruments(device, hot)
    from truetune.backends.function.through_torch import torch_instruments

    return torch_instruments(device, hot)


@contextmanager
def _leaving_sides() -> Iterator[None]:
    """Afterwards, nothing that a function has set or patched is in force."""
    try:
        yield
    finally:
        sides.leave()


@_leaving_sides()
def _first_call(
    launcher: FunctionLauncher, config: Config, arrays: Mapping[str, Region], limit_s: float
) -> FunctionCall:
    call = FunctionCall(launcher, config, arrays)
    folder = launcher.settings.numba_folder(digest(config.key, launcher.case.workload.label))
    with limited_unless_compiling(limit_s + _STARTING_S):
        call.prepare()
        with numba_cached_in(folder):
            call.run_whole()
        launcher.timer.finish()
    return call


class FunctionRunner(RefittedRunner):
    """Keeps a `DeviceRunner` that has an array for each one that the baseline returns."""

    def __init__(self, launcher: FunctionLauncher, case: Case, tolerance: Any, has_reference: bool) -> None:
        self._launcher, self._case, self._tolerance = launcher, case, tolerance
        marked = [each for each in case.held if each.role.is_output]
        self._has_reference = has_reference
        self._is_referenced = has_reference and all(each.expected is not None for each in marked)
        self._precisions: dict[Config, Precision] = {}  # of each config that has made its first call
        # What the checker's arrays were made for: the layout of each returned array, and the inputs updated in place.
        self._layouts: list[tuple[str, Layout]] | None = None
        self._updated: list[str] = []
        self._adopted: Runnable | None = None  # the config whose outputs were last taken as the right ones
        # The inputs that the baseline may update in place. If there is a reference, only those that it updates too.
        self._updatable = {
            each.name: each.expected
            for each in case.held
            if each.role is Role.IN and (each.expected is not None or not has_reference)
        }
        self._criterion = CriterionOnDevice(case.compare, launcher) if isinstance(case.compare, Criterion) else None
        self._use(specs_of(case))

    def close(self) -> None:
        self._launcher.latest = None
        vars(self).clear()

    @_leaving_sides()
    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        outcome = self._ready(runnable, limit_s).check(self._with_rtol(runnable), limit_s, adopt)
        if self._criterion:
            outcome = replace(outcome, figures=self._criterion.take_figures())
        if adopt:
            self._adopted = runnable
        updated = self._updated
        if isinstance(outcome, Failure) and outcome.status is Status.WRONG and updated:
            advice = f"The baseline updates {updated[0]} in place. If no caller needs that, pass it as tt.Scratch."
            return replace(outcome, detail=f"{outcome.detail} {advice}")
        return outcome

    @_leaving_sides()
    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        for runnable in {each.config: each for each in order}.values():
            self._ready(runnable, limit_s)
        return self._runner.time(order, limit_s)

    @_leaving_sides()
    def energy(self, runnable: Runnable, meter: Meter, span_s: float, limit_s: float) -> float:
        return super().energy(runnable, meter, span_s, limit_s)

    @_leaving_sides()
    def profile(self, runnable: Runnable, limit_s: float, counts_bytes: bool) -> Profile:
        launcher, runner = self._launcher, self._ready(runnable, limit_s)
        untimed = [name for name in launcher.outputs if name.startswith(GRADIENT) and not launcher.times_backward]
        found = runner.profile(self._with_rtol(runnable), limit_s, counts_bytes, untimed)
        if launcher.memory.on_host:
            return replace(found, is_warm=True)
        if self._precisions[runnable.config].has_own_kernels:
            return found
        with launcher.errors():
            self._checker.restore()
            operations = operations_of(launcher.op(runnable, self._checker.arrays()))
            self._checker.repair()
        return replace(found, operations=operations)

    @_leaving_sides()
    def check_extra(
        self, extra: Extra, runnable: Runnable, baseline: Runnable, limit_s: float
    ) -> Passed | Failure | Disagreement | None:
        if self._criterion and extra in OUT_OF_RANGE:  # it was written for the problem's own inputs
            return None
        if extra is Extra.OTHER_FIRST:
            return self._call_on_other_inputs(runnable, limit_s)
        self._ready(baseline, limit_s)
        runner = self._ready(runnable, limit_s)
        if extra is Extra.MOVED:
            with self._launcher.errors():
                for address in self._first_places.keys() - self._places().keys():
                    self._launcher.memory.fill(self._first_places[address], 0xFF)
        if extra is Extra.IN_A_ROW:
            return self._check_in_a_row(runnable, baseline.config, limit_s)
        return runner.check_extra(extra, self._with_rtol(runnable), baseline, limit_s)

    def relocate(self) -> None:
        if self._places():  # only small arrays move, and a function's code never does
            super().relocate()

    def _places(self) -> dict[int, Region]:
        return {each.place.region.address: each.place.region for each in self._checker.passed if each.spec.size < LARGE}

    def _check_in_a_row(self, runnable: Runnable, baseline: Config, limit_s: float) -> Passed | Failure | None:
        if runnable.config == baseline:
            return None
        self._checker.allow(self._with_rtol(runnable).rtol)
        limit_s, anywhere = limit_s + runnable.setup_s, self._criterion is not None  # a problem asks only for values
        with self._launcher.errors():
            return check_in_a_row(self._launcher, self._checker, runnable.config, baseline, limit_s, anywhere)

    def _use(self, specs: Sequence[Spec]) -> None:
        launcher = self._launcher
        for name in ("_runner", "_checker"):  # free the old arrays before making new ones
            vars(self).pop(name, None)
        # The memory of the movable arrays at each config's first call. A function that keeps those addresses, as a CUDA
        # graph does, would fault at random if it were freed. So it is kept. The check on new addresses poisons it.
        self._first_places: dict[int, Region] = {}
        with launcher.errors():
            self._checker = Checker(launcher.memory, specs, self._criterion or self._case.compare)
        launcher.poison = lambda: self._checker.poison
        self._runner = DeviceRunner(launcher.memory, launcher.timer, launcher, self._checker)
        self._runner.widened = self._widened

    def _widened(self, config: Config, limit_s: float) -> Widened | None:
        """Return the baseline's outputs in a wider type. None if it has kernels of its own, which fix their types."""
        if config != self._launcher.baseline or self._precisions[config].has_own_kernels:
            return None
        return widened_outputs(self._launcher, self._checker, config, limit_s)

    def _call_on_other_inputs(self, runnable: Runnable, limit_s: float) -> Passed | None:
        with self._launcher.errors(), self._runner.on_other_inputs() as changed:
            if changed:
                self._call(runnable.config, limit_s + runnable.setup_s, changed)
        return Passed(0.0) if changed else None

    def _call(self, config: Config, limit_s: float, checker: Checker) -> dict[str, Returned]:
        checker.restore()
        try:
            return _first_call(self._launcher, config, checker.arrays(), limit_s).returned()
        except CandidateError as error:
            if not error.fatal:
                checker.repair()
            raise

    def _ready(self, runnable: Runnable, limit_s: float) -> DeviceRunner:
        """See that the baseline's outputs are known, and that the candidate has made its first call."""
        baseline, limit_s = runnable.baseline or runnable.config, limit_s + runnable.setup_s
        self._launcher.limit_s = limit_s
        with self._launcher.errors():
            is_refitted = baseline != self._launcher.baseline
            if is_refitted:
                try:
                    self._follow(baseline, limit_s)
                except CandidateError as error:  # with a reference, a case may be one that the baseline cannot run
                    if error.fatal or baseline == runnable.config:
                        raise
                    self._follow(runnable.config, limit_s)
            if runnable.config not in self._precisions:
                with observed(in_torch=False) as precision:
                    self._call(runnable.config, limit_s, self._checker)
                self._checker.collect()
                self._precisions[runnable.config] = precision
                self._first_places |= self._places()
            is_refitted |= self._leave_out_unpaired(runnable.config)
        if is_refitted:
            self._adopt_gradients(runnable, limit_s)
        return self._runner

    def _leave_out_unpaired(self, config: Config) -> bool:
        """Stop comparing the gradients of weights that a config holds in another form. Return whether there are any."""
        launcher = self._launcher
        if not launcher.backward or not (unpaired := launcher.backward.unpaired(config)):
            return False
        launcher.backward.leave_out(unpaired)
        label = launcher.implementations.label(config)
        for name in unpaired:
            del launcher.outputs[GRADIENT + name]
            launcher.timer.notices.append(Notice(Kind.WEIGHT_UNMATCHED, name=name, config=label))
        self._fit(launcher.outputs, self._updated, launcher.backward)
        return True

    def _adopt_gradients(self, runnable: Runnable, limit_s: float) -> None:
        """Adopt the baseline's outputs if the engine will not ask: after a refit, or where a reference lacks some."""
        launcher = self._launcher
        assert launcher.baseline is not None
        lacking = [each.name for each in self._checker.outputs if each.spec.expected is None]
        if lacking and (self._is_referenced or (self._adopted and self._adopted.config == launcher.baseline)):
            self._runner.check(self._with_rtol(replace(runnable, config=launcher.baseline)), limit_s, adopt=True)

    def _follow(self, baseline: Config, limit_s: float) -> None:
        """Take from a config the outputs' types, the inputs that are updated in place, and the precision."""
        self._checker.repair()
        launcher = self._launcher
        with replaced(launcher, "backward", None):
            outputs, updated, precision, backward = self._observe(baseline, limit_s)
        if launcher.times_backward and not (backward or backward.is_inside):
            raise InputError(
                f"the backward is to be timed, but {launcher.implementations.label(baseline)} has none. "
                "Have an input or a weight require a gradient, with grad mode on."
            )
        self._fit(outputs, updated, backward)
        self._precisions[baseline] = precision
        launcher.outputs, launcher.baseline, launcher.backward = outputs, baseline, backward
        # A cast to 8 bits widens the tolerance only if no output has such a type, and no wider run measures its error.
        is_an_output = any(each.dtype.kind == "f" and each.dtype.size == 1 for each in self._checker.outputs)
        if precision.quantizing and not is_an_output and not self._widened(baseline, limit_s):
            precision.narrowing = max(precision.narrowing, precision.quantizing)

    def _fit(self, outputs: Mapping[str, Returned], updated: list[str], backward: Backward) -> None:
        """Make a new checker, unless the present one already has these outputs."""
        layouts = [(name, each.layout) for name, each in outputs.items()]
        if (layouts, updated) != (self._layouts, self._updated):
            self._use(self._specs(outputs, updated, backward))
        self._layouts, self._updated = layouts, updated

    def _observe(self, baseline: Config, limit_s: float) -> tuple[dict[str, Returned], list[str], Precision, Backward]:
        """Call the baseline. Return its outputs, the inputs that it updates, its precision and its backward."""
        checker = self._checker
        writable = [*self._updatable, *(each.spec.name for each in checker.outputs)]
        with checker.backed_up([checker.buffers[name] for name in writable]):
            with replaced(self._launcher, "following", None if self._has_reference else baseline):
                found = self._call(baseline, limit_s, checker).items()
            outputs = {name: each._replace(region=Region(0, 0)) for name, each in found}
            del found
            backward = self._launcher.latest.backward if self._launcher.latest else Backward()
            updated = checker.changed_among(list(self._updatable))
            with observed(in_torch=True) as precision, suppress(CandidateError):
                if sys.modules.keys() & {"torch", "triton"}:
                    self._call(baseline, limit_s, checker)
            checker.repair(trusted=writable)
        return outputs, updated, precision, backward

    def _specs(self, outputs: Mapping[str, Returned], updated: Sequence[str], backward: Backward) -> list[Spec]:
        right = self._right_returns([name for name in outputs if not name.startswith(GRADIENT)])
        kept = {each.name: each for each in self._case.returned}
        for name, each in outputs.items():
            gradient = kept.get(reference_name(name, backward.seeds))
            if gradient and gradient.layout.shape == each.layout.shape:
                right[name] = replace(gradient, name=name)
        specs = [
            replace(each, role=Role.IN_OUT, expected=self._updatable[each.name]) if each.name in updated else each
            for each in specs_of(self._case)
        ]
        specs += [
            Spec(name, Role.OUT, each.layout, None, self._expected(right.get(name), each), returned=True)
            for name, each in outputs.items()
        ]
        allowed = tolerances(self._tolerance, {each.name: each.layout.dtype for each in specs if each.role.is_output})
        if self._inputs_rtol():  # a Python float is a double, but no more exact than the inputs that it came from
            allowed = {name: Tolerance(self._inputs_rtol()) for name in outputs if outputs[name].is_pythons} | allowed
        return [replace(each, tolerance=allowed.get(each.name)) for each in specs]

    def _right_returns(self, names: Sequence[str]) -> dict[str, Array]:
        """Return what the reference gives for the values that the function returns."""
        right = {each.name: each for each in self._case.returned if not each.name.startswith(GRADIENT)}
        if len(right) == len(names) == 1:  # a name is needed only to tell outputs apart
            right = dict(zip(names, right.values(), strict=True))
        if (right or self._is_referenced) and right.keys() != set(names):
            said = f"it returns {', '.join(names) or 'nothing'}, but the reference gives {', '.join(right) or 'none'}."
            raise wrong(said)
        return right

    def _inputs_rtol(self) -> float:
        inputs = (dtype_named(each.layout.dtype) for each in self._case.arrays if each.role.is_input)
        return max((each.tolerance for each in inputs if each.size > 1), default=0.0)

    def _expected(self, right: Array | None, got: Returned) -> Any:
        """Return the reference's values in the type that the function returns, unless that type loses too much."""
        if right is None:
            return None
        if not self._can_hold(got.layout.dtype, right) or _extents(right.layout) != _extents(got.layout):
            raise wrong(
                f"it returns {right.name} as {shown(got.layout)}, but the reference gives {shown(right.layout)}."
            )
        return returned_as(right, got.layout.dtype)

    def _can_hold(self, dtype: str, right: Array) -> bool:
        """Return whether a type suits the reference's values. A float may be as coarse as the coarsest input."""
        ours, theirs = dtype_named(dtype), dtype_named(right.layout.dtype)
        if "complex" in right.layout.dtype and "complex" not in dtype:
            return False
        if ours.kind != "f":
            return theirs.kind != "f" and not _overflows(right, dtype)
        inputs = [dtype_named(each.layout.dtype) for each in self._case.arrays if each.role.is_input]
        coarsest = max(each.epsilon for each in (theirs, *inputs))
        return not coarsest or ours.epsilon <= coarsest

    def _with_rtol(self, runnable: Runnable) -> Runnable:
        """Return a candidate with the tolerance that its own sums and the baseline's precision call for.

        Another implementation may not be coarser than the baseline, beyond using the matrix units.
        """
        assert self._launcher.baseline is not None
        baseline = self._launcher.baseline
        own, base = self._precisions[runnable.config].rounding, self._precisions[baseline]
        if runnable.config.get(PARAMETER) != baseline.get(PARAMETER):
            own = min(own, MATRIX_ROUNDING)
        return replace(runnable, rtol=max(own, base.rounding, base.narrowing), drift=base.drift)


def _overflows(right: Array, dtype: str) -> bool:
    """Return whether whole numbers do not fit a narrower type. Converting them would hide the function's overflow.

    A type of the same size keeps every bit, as where int32 stands in for uint32.
    """
    ours, theirs = DTYPES.get(dtype), DTYPES.get(right.layout.dtype)
    if not ours or not theirs or ours == theirs or (ours.size >= theirs.size and ours.kind != "b"):
        return False
    assert right.expected is not None and not isinstance(right.expected, Parts)
    values = as_array(on_host(right.expected), right.layout)
    return bool((values.astype(dtype) != values).any())


def _extents(layout: Layout) -> list[int]:
    return [extent for extent in layout.shape if extent != 1]
