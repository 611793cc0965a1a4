"""Workloads as points: a value for each input of a dispatch function."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.core.workload import Workload, canonical


@dataclass(frozen=True)
class DispatchInput:
    """A value that the dispatch function tests. One that is `ordered` is a size; any other must match exactly."""

    axis: str | None  # None for the architecture
    kind: type
    ordered: bool
    element: int | None = None  # its place in the axis's value, if that is a tuple
    from_text: bool = False  # a size that was tuned as digits

    @property
    def parameter(self) -> str:
        return "arch" if self.axis is None else self.axis

    @property
    def name(self) -> str:
        return self.parameter if self.element is None else f"{self.parameter}_{self.element}"

    @property
    def is_exponent(self) -> bool:
        """Whether it was tuned as the exponent of a power of two, so that no size in between can be named."""
        return self.from_text and self.parameter.endswith("[pow2]")

    @property
    def label(self) -> str:
        """Its name as a rule would write it, such as `shape[0]`. Unlike `name`, this is unique among the inputs."""
        return self.parameter if self.element is None else f"{self.parameter}[{self.element}]"


def size_axes(workloads: Sequence[Workload]) -> set[str]:
    """Return the axes that hold a size."""
    inputs, _ = points_of([canonical(each.values) for each in workloads])
    return {each.parameter for each in inputs if each.ordered}


def family_of(workload: Mapping[str, Any]) -> str:
    """Return a text that is equal for workloads that differ only in their sizes.

    >>> family_of({"shape": (64, 8), "dtype": float, "causal": True})
    '{"causal": true, "dtype": "float", "shape": [0, 0]}'
    """

    def blank(value: Any) -> Any:
        if isinstance(value, list):
            return [blank(each) for each in value]
        return 0 if kind_of([value]) in (int, float) or str(value).isdigit() else value

    return json.dumps({axis: blank(value) for axis, value in canonical(workload).items()}, sort_keys=True)


def points_of(workloads: Sequence[Mapping[str, Any]]) -> tuple[list[DispatchInput], list[tuple[Any, ...]]]:
    """Return the inputs, and each workload's values of them: None for an axis that it lacks.

    The workloads must be in the form that the store keeps, which `canonical` gives.
    """
    inputs, columns = [], []
    for axis in dict.fromkeys(axis for workload in workloads for axis in workload):
        whole = {i: workload[axis] for i, workload in enumerate(workloads) if axis in workload}
        for element, part in _elements(whole).items():
            values = _sizes(axis, part)
            kind = kind_of(list(values.values()))
            inputs.append(DispatchInput(axis, kind, kind in (int, float), element, values is not part))
            columns.append([kind(values[i]) if i in values else None for i in range(len(workloads))])
    return inputs, [tuple(column[i] for column in columns) for i in range(len(workloads))]


def _elements(values: dict[int, Any]) -> dict[int | None, dict[int, Any]]:
    """Split an axis of tuples of one length, which the store keeps as lists, into an axis for each element."""
    lengths = {len(value) if isinstance(value, list) else 0 for value in values.values()}
    if len(lengths) > 1 or lengths == {0}:
        return {None: values}
    return {element: {key: value[element] for key, value in values.items()} for element in range(lengths.pop())}


def _sizes(axis: str, values: dict[int, Any]) -> dict[int, Any]:
    """Return NVBench's sizes as numbers. It gives them as text, and as exponents on a `[pow2]` axis."""
    exponents = axis.endswith("[pow2]")
    digits = r"[0-5]?[0-9]" if exponents else r"0|[1-9][0-9]{0,17}"
    if not all(isinstance(value, str) and re.fullmatch(digits, value) for value in values.values()):
        return values
    return {key: 2 ** int(value) if exponents else int(value) for key, value in values.items()}


def kind_of(values: Sequence[Any]) -> type:
    """Return the narrowest of bool, int, float and str that holds all the values."""
    if all(isinstance(value, bool) for value in values):
        return bool
    if not all(
        isinstance(value, int | float) and abs(value) < (2**63 if isinstance(value, int) else math.inf)
        for value in values
    ):
        return str
    return int if all(isinstance(value, int) for value in values) else float
