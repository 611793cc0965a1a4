"""T1, the open format for tuning jobs: its space, launch shape and budget."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.core.errors import InputError, placed, suggest
from truetune.formats.files import are_whole, brief, member, read_json
from truetune.space.expression import Expression
from truetune.space.space import Space, require_few_parameters
from truetune.space.values import require_few_values

KERNEL = "KernelSpecification"
_SPACE = "ConfigurationSpace"
_AXES = "XYZ"
_SIZE_TYPES = ("CUDA", "OpenCL", "Vulkan")
_BUDGETS = ("ConfigurationCount", "ConfigurationFraction", "TuningDuration")


def read_t1(path: Path) -> dict[str, Any]:
    document, _ = read_json(path)
    if _SPACE not in document and ("results" in document or "cache" in document):
        raise InputError("it holds results, not a job. Give it to truetune analyze, report or replay.")
    for name in (_SPACE, KERNEL):
        member(document, name, dict, "the T1 job")
    return document


class Formula:
    """A value of the file that may be an expression. Its errors name its place."""

    def __init__(self, given: Any, known: Collection[str], place: str) -> None:
        self._place = place
        with placed(place):
            self._expression = Expression(given if isinstance(given, str) else repr(given))
        if unknown := sorted(self._expression.names - set(known)):
            raise InputError(f"{place} uses {unknown[0]}, which is not known there. {suggest(unknown[0], known)}")

    def __repr__(self) -> str:
        return self._expression.text

    def __call__(self, scope: Mapping[str, Any]) -> Any:
        try:
            return self._expression(scope)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{self._place}, {brief(repr(self))}, cannot be worked out: {error}. Fix it.") from None

    def count(self, scope: Mapping[str, Any]) -> int:
        """Return the value as a whole number, rounded down."""
        value = self(scope)
        if not isinstance(value, int | float) or not 0 <= value < 2**63:
            raise InputError(f"{self._place}, {brief(repr(self))}, must give a count of 0 or more, below 2**63.")
        return int(value)


def space_of(document: dict[str, Any]) -> tuple[Space, list[str]]:
    """Return the space, with warnings. Defaults that are no config of the space are left out."""
    parameters, default = {}, {}
    declared = member(document[_SPACE], "TuningParameters", list, _SPACE)
    require_few_parameters(len(declared))
    for number, each in enumerate(declared, 1):
        name = member(each, "Name", str, f"parameter {number}")
        if name in parameters:
            raise InputError(f"the parameter {name} is declared twice. Keep one.")
        values = parameters[name] = _values(each, name)
        require_few_values(parameters.values())
        if (given := _default(each, values)) is not None:
            default[name] = given
    conditions = enumerate(member(document[_SPACE], "Conditions", list, _SPACE, []), 1)
    space = Space(parameters, [member(each, "Expression", str, f"condition {number}") for number, each in conditions])
    # A parameter with one value always has a default. If only those do, the file names none.
    if all(len(parameters[name]) == 1 for name in default) and len(default) < len(parameters):
        return space, []
    try:
        return Space(parameters, space.where, default), []
    except InputError as error:
        return space, [f"The job is tuned with no default, as {error}"]


def _default(parameter: dict[str, Any], values: tuple[Any, ...]) -> Any:
    """Return a parameter's default, or None. Files write it as a value, a list of one value, or a value's text."""
    given = values[0] if len(values) == 1 else parameter.get("Default")
    if isinstance(given, list) and len(given) == 1:
        given = given[0]
    if given is None or given in values:
        return given
    return next((value for value in values if str(value) == given), given)


def _values(parameter: dict[str, Any], name: str) -> tuple[Any, ...]:
    words = {"true": True, "false": False}
    given = member(parameter, "Values", (str, list), f"the parameter {name}")
    values = Formula(given, words, f"Values of {name}")(words) if isinstance(given, str) else tuple(given)
    values = values if isinstance(values, tuple) else (values,)
    is_integer = str(parameter.get("Type")).lower() in ("int", "uint")
    return tuple(map(int, values)) if is_integer and are_whole(values) else values


def problem_size(kernel: dict[str, Any]) -> tuple[int, ...]:
    given = member(kernel, "ProblemSize", (list, int), KERNEL, [])
    return tuple(Formula(each, (), "ProblemSize").count({}) for each in (given if isinstance(given, list) else [given]))


@dataclass(frozen=True)
class Extents:
    """Three sizes as a function of the parameters, each divided by some factors and rounded up."""

    sizes: list[Formula]
    divisors: list[list[Formula]]
    problem: tuple[int, ...]

    def __call__(self, /, **config: Any) -> tuple[int, ...]:
        scope = config | {"ProblemSize": self.problem}
        products = [math.prod(each.count(scope) for each in factors) for factors in self.divisors]
        return tuple(-(-size.count(scope) // by) if by else 0 for size, by in zip(self.sizes, products, strict=True))


def launch_of(kernel: dict[str, Any], space: Space) -> tuple[Extents, Extents]:
    """Return the grid and the block. As in Kernel Tuner, a `ProblemSize` overrules `GlobalSize`."""
    known, problem = [*space.parameters, "ProblemSize"], problem_size(kernel)

    def sizes(name: str) -> list[Formula]:
        given = member(kernel, name, dict, KERNEL)
        return [Formula(given.get(axis, 1), known, f"{name} {axis}") for axis in _AXES]

    local = sizes("LocalSize")
    block = Extents(local, [[], [], []], problem)
    if not problem:
        divisors = [[each] if _counts_threads(kernel) else [] for each in local]
        return Extents(sizes("GlobalSize"), divisors, problem), block
    divisors = [
        [Formula(each, known, f"GridDiv{axis}") for each in member(kernel, f"GridDiv{axis}", list, KERNEL, [])] or [own]
        for axis, own in zip(_AXES, local, strict=True)
    ]
    return Extents([Formula(each, (), "ProblemSize") for each in (*problem, 1, 1)[:3]], divisors, problem), block


def _counts_threads(kernel: dict[str, Any]) -> bool:
    """Return whether `GlobalSize` counts threads rather than blocks. By default, it counts as its language does."""
    word: str = member(kernel, "GlobalSizeType", str, KERNEL, None) or member(kernel, "Language", str, KERNEL, "CUDA")
    if word.strip().lower() not in map(str.lower, _SIZE_TYPES):
        raise InputError(f"the GlobalSizeType is {brief(word)}. {suggest(word, _SIZE_TYPES)}")
    return word.strip().lower() == "opencl"


def budget_of(document: dict[str, Any], space: Space) -> tuple[int | None, float | None]:
    """Return the most configs and the most seconds that the job allows."""
    counts, seconds = [], []
    for each in member(document, "Budget", list, "the T1 job", []):
        kind, value = member(each, "Type", str, "Budget"), member(each, "BudgetValue", (int, float), "Budget")
        if kind not in _BUDGETS:
            raise InputError(f"the Budget's Type is {brief(kind)}. {suggest(kind, _BUDGETS)}")
        if not 0 < value < 2**63:
            raise InputError(f"the {kind} is {brief(value)}. It must be a positive number.")
        if kind == "TuningDuration":
            seconds.append(float(value))
        elif kind == "ConfigurationCount":
            counts.append(math.ceil(value))
        else:
            counts.append(math.ceil(value * (space.size or math.prod(map(len, space.parameters.values())))))
    return min(counts, default=None), min(seconds, default=None)
