"""An executable's axes, the values that `-a` flags give them, and the workloads that result."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from truetune.core.errors import InputError, suggest
from truetune.core.workload import COMPILE_TIME, MAX_WORKLOADS, Workload, suite_workload

Overrides = Mapping[str, Sequence[str]]  # by an axis's full name


@dataclass(frozen=True)
class Axis:
    """`name` is the full name, such as `Elements{io}[pow2]`. `declared` maps each input string to its C++ spelling."""

    name: str
    kind: str
    declared: Mapping[str, str]

    def values(self, overrides: Overrides) -> list[str]:
        return list(dict.fromkeys(map(self._canonical, overrides.get(self.name, self.declared))))

    def _canonical(self, value: str) -> str:
        """Return a value as it was declared, if it was: `1.0` may be the declared `1`."""
        if value in self.declared or self.kind == "string":
            return value
        if self.kind == "type":
            raise InputError(f"-a gives {self.name} the type {value}, which it lacks. {suggest(value, self.declared)}")
        parse = int if self.kind == "int64" else float
        try:
            number = parse(value)
        except ValueError:
            wanted = "whole numbers" if parse is int else "numbers"
            raise InputError(f"-a gives {self.name} the value {value}, but it takes {wanted}.") from None
        if self.name.endswith("[pow2]") and not 0 <= number < 63:
            raise InputError(f"-a gives {self.name} the value {value}, but it takes exponents, such as 20 for 2^20.")
        return next((each for each in self.declared if parse(each) == number), str(number))


@dataclass(frozen=True)
class Subbench:
    name: str
    axes: Sequence[Axis]


@dataclass(frozen=True)
class BenchmarkState:
    """A workload, and the arguments that make an executable run it and no other."""

    workload: Workload
    arguments: Sequence[str]


def parse_overrides(texts: Iterable[str]) -> dict[str, list[str]]:
    """Return the values that `-a` flags give.

    >>> parse_overrides(["T{ct}=I32", "Elements{io}[pow2]=[20, 24]"])
    {'T{ct}': ['I32'], 'Elements{io}[pow2]': ['20', '24']}
    """
    overrides = {}
    for text in texts:
        name, _, given = map(str.strip, text.partition("="))
        values = [value.strip() for value in given.removeprefix("[").removesuffix("]").split(",")]
        if not name or not all(values):
            raise InputError(f"-a must read 'AXIS=VALUE' or 'AXIS=[A,B]', not {text!r}.")
        if re.fullmatch(r"\[[-\d.\s]+(:[-\d.\s]+)+\]", given):
            raise InputError(f"-a takes no range such as {given}. List the values, as in '{name}=[16,20]'.")
        overrides[name] = values
    return overrides


def compile_time_axes(subbenches: Sequence[Subbench]) -> list[Axis]:
    first, *others = ([axis for axis in each.axes if COMPILE_TIME in axis.name] for each in subbenches)
    if any({axis.name: axis for axis in axes} != {axis.name: axis for axis in first} for axes in others):
        raise InputError("its NVBench benchmarks have different {ct} axes. Give each set of axes a file of its own.")
    return first


def points(axes: Sequence[Axis], overrides: Overrides) -> list[dict[str, str]]:
    """Return every combination of the axes' values."""
    values = {axis.name: axis.values(overrides) for axis in axes}
    if math.prod(map(len, values.values())) > MAX_WORKLOADS:
        raise InputError(f"the axes make more than {MAX_WORKLOADS:,} combinations. Narrow them with -a.")
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def macros_for(axes: Sequence[Axis], point: Mapping[str, str]) -> dict[str, str]:
    """Return the macros that fix a variant's compile-time workload."""
    return {
        "TUNE_" + re.sub(r"\{\w+\}|\[\w+\]", "", axis.name): axis.declared.get(point[axis.name], point[axis.name])
        for axis in axes
    }


def states(subbenches: Sequence[Subbench], point: Mapping[str, str], overrides: Overrides) -> list[BenchmarkState]:
    """Return the runtime workloads of all subbenches, on one compile-time workload."""
    found = []
    for index, subbench in enumerate(subbenches):
        axes = [axis for axis in subbench.axes if axis.name not in point]
        declared = {axis.name: list(axis.declared) for axis in axes}
        shared_name = sum(other.name == subbench.name for other in subbenches) > 1
        looks_like_an_index = subbench.name[:1].isdigit()  # to NVBench
        selector = str(index) if shared_name or looks_like_an_index else subbench.name
        for values in points(axes, overrides):
            arguments = [word for each in {**point, **values}.items() for word in ("-a", "=".join(each))]
            workload = suite_workload(selector if len(subbenches) > 1 else None, values, declared)
            found.append(BenchmarkState(workload, ["-b", selector, *arguments]))
    return found
