"""The user's own figures, such as GFLOP/s. They are worked out from what was measured, and never decide a pick."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any

from truetune.core.calls import call, names_taken, parameters_of
from truetune.core.config import Config
from truetune.core.errors import InputError, kind_of
from truetune.core.notices import Kind, Notice
from truetune.core.trial import JOULES, SECONDS, Figures
from truetune.core.workload import Workload


class Metrics:
    """Functions of `seconds`, `joules`, the parameters and the workload axes, by the name of their column."""

    def __init__(self, given: Any, parameters: Collection[str], workloads: Sequence[Workload]) -> None:
        if given is not None and not (isinstance(given, Mapping) and all(isinstance(e, str) and e for e in given)):
            raise InputError('metrics must map names to functions, such as {"GB/s": lambda seconds: 4 / seconds}.')
        self._functions: dict[str, Callable[..., Any]] = dict(given or {})
        self._workloads = {each.label: each.values for each in workloads}
        known = [*parameters, *workloads[0].values]
        clash = next((each for each in (SECONDS, JOULES) if each in known), None)
        if given and clash:
            raise InputError(
                f"metrics are given the measured {clash}, but a parameter or axis has that name. Rename it."
            )
        for name, function in self._functions.items():
            names_taken(function, [SECONDS, JOULES, *known], f"the metric {name}")
        self.notices: dict[str, Notice] = {}  # by metric: the first time that it gave no number

    def __bool__(self) -> bool:
        return bool(self._functions)

    def rehearse(self, config: Config) -> None:
        """Refuse a function that cannot work, before any time is spent on the tuning."""
        self.notices.clear()
        values = {**config, **next(iter(self._workloads.values())), SECONDS: 1e-3, JOULES: 0.1}
        for name in self._functions:
            try:
                self._value(name, values)
            except InputError as error:
                if not isinstance(error.__cause__, ArithmeticError | ValueError):  # these may be due to the values
                    raise

    def of(self, config: Config, times: Mapping[str, float], joules: Mapping[str, float]) -> Figures:
        """Return each metric on each workload. One that needs joules is left out where none were measured."""
        if not self._functions:
            return {}
        found: dict[str, dict[str, float]] = {}
        for label, seconds in times.items():
            values = {**config, **self._workloads[label], SECONDS: seconds}
            if label in joules:
                values[JOULES] = joules[label]
            for name in self._functions:
                if label not in joules and self._needs_joules(name):
                    continue
                try:
                    if math.isfinite(value := self._value(name, values)):
                        found.setdefault(name, {})[label] = value
                except InputError as error:
                    notice = Notice(Kind.NO_METRIC, config=config.label, name=name, error=str(error))
                    self.notices.setdefault(name, notice)
        return {name: found[name] for name in self._functions if name in found}

    def _needs_joules(self, name: str) -> bool:
        return any(each.name == JOULES and each.default is each.empty for each in parameters_of(self._functions[name]))

    def _value(self, name: str, values: Mapping[str, Any]) -> float:
        value = call(self._functions[name], values, f"the metric {name}")
        if not isinstance(value, Real):
            raise InputError(f"the metric {name} must return a number, not {kind_of(value)}.")
        return float(value)
