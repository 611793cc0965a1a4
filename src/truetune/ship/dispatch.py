"""A shipment as a numbered list of configs and a tree of tests, which each exporter writes in its language."""

import keyword
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.ship.shipment import Shipment

_OBJECT = re.compile(r"<[^<>]* at 0x[0-9a-f]+>")  # how Python prints an object that has no name
_Point = tuple[tuple[Any, ...], int]  # a value for each input, and the number of its config


@dataclass(frozen=True)
class Input:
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


@dataclass(frozen=True)
class Branch:
    """Takes the first case whose value the input equals or, if it is ordered, is below."""

    input: int
    cases: Sequence[tuple[Any, "Branch | int"]]
    otherwise: "Branch | int"


@dataclass(frozen=True)
class Dispatch:
    name: str
    configs: Sequence[Config]  # the first is the fallback
    inputs: Sequence[Input]
    tree: Branch | int
    devices: Sequence[str]


def dispatch(shipment: Shipment) -> Dispatch:
    """Send a size to the nearest one tuned, by ratio, and any other value that was not tuned to the fallback."""
    picks = shipment.picks
    configs = list(dict.fromkeys([shipment.fallback, *(pick.config for pick in picks)]))
    inputs = [Input(None, int, False)] * any(pick.arch for pick in picks)
    columns: list[list[Any]] = [[arch_number(pick.arch) for pick in picks]] * len(inputs)
    for axis in dict.fromkeys(axis for pick in picks for axis in pick.workload):
        whole = {i: pick.workload[axis] for i, pick in enumerate(picks) if axis in pick.workload}
        if found := _OBJECT.search(str(whole)):
            raise InputError(
                f"the axis {axis} of {shipment.name} has the value {found[0]}, which no other process can match. "
                "Use numbers, text, types or tuples of them, and tune again."
            )
        for element, part in _elements(whole).items():
            values = _sizes(axis, part)
            kind = kind_of(list(values.values()))
            inputs.append(Input(axis, kind, kind in (int, float), element, values is not part))
            columns.append([kind(values[i]) if i in values else None for i in range(len(picks))])
    points = [(tuple(column[i] for column in columns), configs.index(pick.config)) for i, pick in enumerate(picks)]
    order = sorted(range(len(inputs)), key=lambda index: inputs[index].ordered)
    devices = list(dict.fromkeys(pick.device for pick in picks))
    return Dispatch(shipment.name, configs, inputs, _tree(points, inputs, order), devices)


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


def arch_number(arch: str) -> int:
    """Return a compute capability as in `sm_90`, or 0 for a device that has none.

    >>> arch_number("9.0"), arch_number("12.1"), arch_number("")
    (90, 121, 0)
    """
    return int(arch.replace(".", "")) if re.fullmatch(r"[0-9]{1,3}\.[0-9]", arch) else 0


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


def _tree(points: Sequence[_Point], inputs: Sequence[Input], order: Sequence[int]) -> Branch | int:
    if not order:
        return points[0][1]
    index, groups = order[0], dict[Any, list[_Point]]()
    for point in points:
        groups.setdefault(point[0][index], []).append(point)
    lacking = groups.pop(None, [])  # the benchmarks of one executable can have different axes
    rest = _tree(lacking, inputs, order[1:]) if lacking else 0
    if not groups:
        return rest
    below = [(value, _tree(groups[value], inputs, order[1:])) for value in sorted(groups)]
    if inputs[index].ordered:
        cases = [(_between(low, high), tree) for (low, tree), (high, above) in pairwise(below) if tree != above]
        otherwise = below[-1][1]
    else:
        cases, otherwise = [(value, tree) for value, tree in below if tree != rest], rest
    return Branch(index, cases, otherwise) if cases else otherwise


def _between(low: Any, high: Any) -> Any:
    """Return the least value that belongs with `high`.

    >>> _between(100, 10_000), _between(1, 2), _between(0, 10), _between(0.5, 2.0)
    (1001, 2, 6, 1.0)
    """
    if isinstance(low, int):
        return (math.isqrt(low * high) if low > 0 else (low + high) // 2) + 1
    middle = math.sqrt(low * high) if low > 0 else (low + high) / 2
    return middle if low < middle <= high else high


def identifiers(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    """Return names that are safe in C and Python, and differ even in upper case.

    >>> identifiers(["x.dtype", "x dtype", "2d", "lambda"])
    ['x_dtype', 'x_dtype_2', 'x2d', 'lambda_2']
    """
    taken, found = {name.upper() for name in reserved}, []
    for name in names:
        plain = re.sub(r"(\{io\}|\[pow2\]|[^A-Za-z0-9])+", "_", name).strip("_")
        plain = spelt = plain if plain[:1].isalpha() else f"x{plain}"
        count = 1
        while spelt.upper() in taken or keyword.iskeyword(spelt):
            count += 1
            spelt = f"{plain}_{count}"
        taken.add(spelt.upper())
        found.append(spelt)
    return found
