"""A definition of SOL-ExecBench or FlashInfer: an op's axes, its tensors and its reference."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.core.errors import InputError, placed, suggest
from truetune.formats.files import brief, read_json
from truetune.formats.problems.members import Members, is_size
from truetune.space.expression import Expression

_FLOATS = "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2"
_TYPES = {name: name for name in (*_FLOATS, "int64", "int32", "int16", "int8", "bool")}  # torch's names, by theirs
_TYPES["float4_e2m1"] = "float4_e2m1fn_x2"
_READ = "name", "op_type", "axes", "inputs", "outputs", "reference", "constraints", "custom_inputs_entrypoint"
_ONLY_DESCRIBE = "description", "tags", "hf_id"
_AXIS_MEMBERS = {"const": ["value"], "var": [], "expr": ["expression"]}  # by the axis's type
_MOST_DIGITS = 18


@dataclass(frozen=True)
class Tensor:
    dtype: str  # as torch names it
    shape: tuple[str | int, ...] | None  # axes and sizes. A scalar has none
    description: str = ""

    def extents(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(axes[each] if isinstance(each, str) else each for each in self.shape or ())


@dataclass(frozen=True)
class Definition:
    name: str
    op_type: str
    constants: Mapping[str, int]
    variables: tuple[str, ...]  # the axes that each workload sets
    derived: Mapping[str, Expression]  # in order, since each may use those before it
    constraints: tuple[Expression, ...]  # those on the axes alone
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    reference: str  # Python that defines `run`
    custom_inputs: str  # the function of the reference that makes inputs, if it has one

    def axes(self, given: Mapping[str, int]) -> dict[str, int]:
        """Return the value of every axis, from those that a workload gives."""
        known = [*self.variables, *self.constants, *self.derived]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"{unknown[0]} is not an axis of {self.name}. {suggest(unknown[0], known)}")
        if missing := [name for name in self.variables if name not in given]:
            raise InputError(f"the axis {missing[0]} has no value.")
        axes = {**self.constants, **{name: given[name] for name in self.variables}}
        for name, expression in self.derived.items():
            if not is_size(value := _evaluated(expression, axes)):
                raise InputError(f"the axis {name}, which is {expression.text}, comes to {brief(value)}: not a size.")
            axes[name] = int(value)
        if others := [name for name in given if given[name] != axes[name]]:
            name = others[0]
            raise InputError(f"the axis {name} is {given[name]}, but the definition makes it {axes[name]}.")
        if broken := [each for each in self.constraints if not _evaluated(each, axes)]:
            raise InputError(f"the axes break the constraint {broken[0].text}.")
        return axes


def _evaluated(expression: Expression, axes: Mapping[str, int]) -> Any:
    try:
        return expression(axes)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{expression.text} cannot be computed: {error}.") from None


def read_definition(path: Path) -> Definition:
    with placed(path):
        document, _ = read_json(path)
        if "sources" in document and "axes" not in document:
            raise InputError("it is a solution. Give the definition first, and then the solution.")
        return definition_from(document)


def definition_from(document: Any) -> Definition:
    found = Members(document, "the definition", (*_READ, *_ONLY_DESCRIBE))
    constants, variables, derived = _axes(found.get("axes", dict))
    axes = [*constants, *variables, *derived]
    inputs = {name: _tensor(each, f"the input {name}", axes) for name, each in found.get("inputs", dict).items()}
    outputs = {name: _tensor(each, f"the output {name}", axes) for name, each in found.get("outputs", dict).items()}
    if not (inputs and outputs):
        raise InputError("the definition must have at least one input and one output.")
    if both := [name for name in outputs if name in inputs]:
        raise InputError(f"{both[0]} is both an input and an output. Rename one.")
    reference, custom_inputs = found.get("reference", str), found.get("custom_inputs_entrypoint", str, "")
    _check_reference(reference, list(inputs), custom_inputs)
    return Definition(
        found.get("name", str),
        found.get("op_type", str, ""),
        constants,
        tuple(variables),
        derived,
        _on_axes_alone(found.texts("constraints", []), axes),
        inputs,
        outputs,
        reference,
        custom_inputs,
    )


def _axes(declared: Mapping[str, Any]) -> tuple[dict[str, int], list[str], dict[str, Expression]]:
    """Return the axes that are constant, those that each workload sets, and those that are derived from others."""
    constants, variables, derived = {}, [], {}
    for name, value in declared.items():
        place = f"the axis {name}"
        axis = Members(value, place, ("type", "description", "value", "expression"))
        kind = axis.choice("type", _AXIS_MEMBERS, _implied_type(axis))
        if misplaced := [each for each in ("value", "expression") if each in axis and each not in _AXIS_MEMBERS[kind]]:
            raise InputError(f"{place} has {misplaced[0]}, which an axis of type {kind} does not take.")
        if kind == "const":
            constants[name] = axis.size("value")
        elif kind == "var":
            variables.append(name)
        else:
            with placed(place):
                derived[name] = Expression(axis.get("expression", str))
    known = [*constants, *variables]
    for name, expression in derived.items():
        if unknown := sorted(expression.names.difference(known)):
            raise InputError(
                f"the axis {name} uses {unknown[0]}, which is not set before it. {suggest(unknown[0], known)}"
            )
        known.append(name)
    return constants, variables, derived


def _implied_type(axis: Members) -> str:
    if "value" in axis:
        return "const"
    return "expr" if "expression" in axis else "var"


def _tensor(value: Any, place: str, axes: list[str]) -> Tensor:
    """Return an input or an output. An `optional` input is passed like any other, as both projects do."""
    found = Members(value, place, ("dtype", "shape", "description", "optional"))
    dtype, shape = _TYPES[found.choice("dtype", _TYPES)], found.get("shape", list, None)
    if "shape" not in value:
        raise InputError(f"{place} has no shape. It must be a list of axes, or null for a scalar.")
    extents = None if shape is None else tuple(_extent(each, place, axes) for each in shape)
    return Tensor(dtype, extents, found.get("description", str, ""))


def _extent(value: Any, place: str, axes: list[str]) -> str | int:
    if isinstance(value, str) and value in axes:
        return value
    if is_size(value) or (isinstance(value, str) and value.isdecimal() and len(value) <= _MOST_DIGITS):
        return int(value)
    raise InputError(f"the shape of {place} has {brief(value)}, which is not an axis. {suggest(str(value), axes)}")


def _on_axes_alone(constraints: list[str], axes: list[str]) -> tuple[Expression, ...]:
    """Return the constraints that use only axes.

    The others look into tensors, as `indptr[-1].item() == count` does. Neither project tests those.
    """
    kept = []
    for text in constraints:
        with suppress(InputError):
            if (expression := Expression(text)).names.issubset(axes):
                kept.append(expression)
    return tuple(kept)


def _check_reference(source: str, inputs: list[str], custom_inputs: str) -> None:
    try:
        module = ast.parse(source.encode())
    except SyntaxError as error:
        raise InputError(f"line {error.lineno or 1} of the reference: {error.msg}.") from None
    except (ValueError, RecursionError, MemoryError):
        raise InputError("the reference is not Python that can be parsed.") from None
    functions = {each.name: each.args for each in module.body if isinstance(each, ast.FunctionDef)}
    if missing := [name for name in ("run", custom_inputs) if name and name not in functions]:
        raise InputError(f"the reference defines no function {missing[0]}. {suggest(missing[0], functions)}")
    taken = [each.arg for each in (*functions["run"].posonlyargs, *functions["run"].args)]
    if taken != inputs and sorted(taken) == sorted(inputs):
        raise InputError(f"run takes {', '.join(taken)}, but the inputs are passed in the order {', '.join(inputs)}.")
