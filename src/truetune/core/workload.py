"""The sizes and types that a kernel must serve, and how much each counts."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, TypeVar

from truetune.core.calls import call
from truetune.core.config import Config
from truetune.core.errors import InputError, suggest

MAX_WORKLOADS = 10_000
MAX_AXIS_ITEMS, MAX_AXIS_DEPTH = 10_000, 32  # of one value of an axis
ORDERED = "{io}"
COMPILE_TIME = "{ct}"  # in a suite, each value of such an axis is a job of its own

T = TypeVar("T")
Weights = Mapping[str, Sequence[float]] | Sequence[float] | Callable[..., float]


@dataclass(frozen=True)
class Workload:
    """One value from each axis."""

    values: Config = field(default_factory=Config)
    weight: float = 1.0
    # Its case without data, if the workload was added after the backend was made.
    case: Any = field(default=None, compare=False, repr=False)

    def __hash__(self) -> int:
        return hash(self.label)  # a value may be a list

    @cached_property
    def label(self) -> str:
        """Names the workload in results and in the store. Empty for a job without axes."""
        return " ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in self.values.items())


def canonical(value: Any) -> Any:
    """Return an axis's value as it is stored, shown and exported: a number, a text, None, or a list of those.

    >>> canonical((64, float)), canonical(2.5)
    ([64, 'float'], 2.5)
    """
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return [canonical(each) for each in value]
    if isinstance(value, Mapping):
        return {str(name): canonical(each) for name, each in value.items()}
    return getattr(value, "__name__", None) or str(value)


def spread_out(items: Sequence[T]) -> list[T]:
    """Return the items so that any first few cover the whole range: the two ends, and then ever finer steps between.

    >>> spread_out("abcdefg")
    ['a', 'g', 'e', 'c', 'b', 'd', 'f']
    """
    last = len(items) - 1  # below, `i & -i` is the largest power of two that divides `i`
    return [items[i] for i in sorted(range(last + 1), key=lambda i: (i not in (0, last), i != 0, -(i & -i)))]


def position_weight(index: int, count: int) -> float:
    """Return the weight of value `index` (from 0) on an `{io}` axis declared with `count` values.

    >>> [round(position_weight(i, 4), 6) for i in range(4)]
    [0.6, 0.910557, 0.98, 0.995528]
    """
    return float(1 - 0.4 * 0.0025 ** (index / count))


def suite_job_name(benchmark: str, point: Mapping[str, str]) -> str:
    """Return CCCL's name for a benchmark on one compile-time workload.

    >>> suite_job_name("cub.bench.sum", {"T{ct}": "I8", "OffsetT{ct}": "I32"})
    'cub.bench.sum[T{ct}=I8, OffsetT{ct}=I32]'
    """
    values = ", ".join(f"{name}={value}" for name, value in point.items())
    return f"{benchmark}[{values}]" if values else benchmark


def suite_workload(subbench: str | None, values: Mapping[str, str], declared: Mapping[str, Sequence[str]]) -> Workload:
    """Return a state of an NVBench benchmark, weighed by where its values stand on the axes as declared.

    `subbench` is None where the executable has only one.
    """
    weights = [_declared_weight(value, declared[name]) for name, value in values.items() if ORDERED in name]
    return Workload(Config({} if subbench is None else {"bench": subbench}, **values), float(math.prod(weights)))


def _declared_weight(value: str, declared: Sequence[str]) -> float:
    """Return a value's weight. An undeclared value weighs as the nearest declared number, or else as the last value."""
    index = len(declared) - 1
    if value in declared:
        index = declared.index(value)
    else:
        with suppress(ValueError):
            index = min(range(len(declared)), key=lambda each: abs(float(declared[each]) - float(value)))
    return position_weight(index, len(declared))


def expand(axes: Mapping[str, Iterable[Any]], weights: Weights | None = None) -> tuple[Workload, ...]:
    """Return every combination of the axes' values, with its weight.

    `weights` is a list per axis, one list over all combinations, or a function of the axes.
    """
    declared = {name: _values(name, values) for name, values in axes.items()}
    if math.prod(map(len, declared.values())) > MAX_WORKLOADS:
        raise InputError(f"the workload axes make more than {MAX_WORKLOADS:,} combinations. Keep the ones that matter.")
    names = [name.replace(ORDERED, "") for name in declared]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{repeated[0]} is a workload axis twice, with and without {ORDERED}. Keep one.")
    points = [Config(zip(names, values, strict=True)) for values in itertools.product(*declared.values())]
    if weights is None or isinstance(weights, Mapping):
        weights = [math.prod(each) for each in itertools.product(*_axis_weights(declared, weights or {}))]
    return _weighed(points, weights, "a workload axis repeats a value. List each once.")


def listed(points: Sequence[Mapping[str, Any]], weights: Weights | None = None) -> tuple[Workload, ...]:
    """Return workloads that were given one by one. `weights` is one list over them all, or a function of the axes."""
    if len(points) > MAX_WORKLOADS:
        raise InputError(f"there are more than {MAX_WORKLOADS:,} workloads. Keep the ones that matter.")
    for number, point in enumerate(points, 1):
        if odd := ", ".join(sorted(map(str, point.keys() ^ points[0].keys()))):
            raise InputError(f"workloads 1 and {number} do not both set {odd}. Give every workload the same axes.")
    if isinstance(weights, Mapping) or any(ORDERED in str(name) for name in points[0]):
        raise InputError(f"a list of workloads takes weights as one list or a function, not by axis or {ORDERED}.")
    alike = [Config((name, _values(name, [point[name]])[0]) for name in points[0]) for point in points]
    return _weighed(alike, [1.0] * len(alike) if weights is None else weights, "a workload is listed twice. Keep one.")


def _weighed(points: Sequence[Config], weights: Any, if_repeated: str) -> tuple[Workload, ...]:
    given = [call(weights, point, "weights") for point in points] if callable(weights) else weights
    workloads = tuple(map(Workload, points, _checked(given, len(points), "weights")))
    if len({workload.label for workload in workloads}) < len(workloads):
        raise InputError(if_repeated)
    return workloads


def _values(name: str, values: Iterable[Any]) -> list[Any]:
    if not isinstance(name, str):
        raise InputError(f"a workload axis's name must be a string, not {name!r}.")
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"the workload axis {name} must be a list of values, such as [{values!r}].")
    given = list(itertools.islice(values, MAX_WORKLOADS + 1))
    if not given:
        raise InputError(f"the workload axis {name} has no values.")
    if any(map(_is_too_large, given)):
        raise InputError(
            f"the workload axis {name} has a value of more than {MAX_AXIS_ITEMS:,} items, or nested more than "
            f"{MAX_AXIS_DEPTH} deep. Give it a name, and use that as the value."
        )
    return [  # a scalar of NumPy's or torch's becomes a Python number
        value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value for value in given
    ]


def _is_too_large(value: Any) -> bool:
    level, items = [value], 0
    for _ in range(MAX_AXIS_DEPTH + 1):
        containers = [e.values() if isinstance(e, dict) else e for e in level if isinstance(e, tuple | list | dict)]
        items += sum(map(len, containers))
        if not containers:
            return False
        if items > MAX_AXIS_ITEMS:
            return True
        level = [item for each in containers for item in each]
    return True


def _axis_weights(axes: Mapping[str, list[Any]], weights: Mapping[str, Sequence[float]]) -> Iterable[Sequence[float]]:
    plain = {name.replace(ORDERED, ""): name for name in axes}
    given = {str(name).replace(ORDERED, ""): each for name, each in weights.items()}
    if unknown := given.keys() - plain.keys():
        name = min(unknown, key=str)
        raise InputError(f"weights names {name}, which is not a workload axis. {suggest(name, plain)}")
    for name, full in plain.items():
        count = len(axes[full])
        if name in given:
            yield _checked(given[name], count, f"the weights of {name}")
        else:
            yield [position_weight(i, count) if ORDERED in full else 1.0 for i in range(count)]


def _checked(weights: Any, count: int, what: str) -> list[float]:
    given = list(weights) if isinstance(weights, Iterable) else [weights]
    if len(given) != count or not all(isinstance(each, Real) and 0 < float(each) < math.inf for each in given):
        raise InputError(f"{what} must be {count} positive numbers, not {weights!r}.")
    return [float(each) for each in given]
