"""Testing one clause on many configs at once."""

import ast
import inspect
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.model.expression import Expression
from truetune.model.rules import Clause

Columns = Mapping[str, NDArray[np.object_]]  # Python's own numbers, so that nothing overflows or rounds
_Step = Callable[[Columns], Any]

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def column_test(clause: Clause, numeric: bool) -> Callable[[Columns], NDArray[np.bool_]]:
    """Return a function that says which configs the clause does not reject. One that makes it raise passes."""
    quick = _quick_test(clause, numeric)

    def test(columns: Columns) -> NDArray[np.bool_]:
        with suppress(Exception):
            return np.asarray(quick(columns), dtype=bool)
        return np.array([clause.verdict(config) is not False for config in _configs(columns)], dtype=bool)

    return test


def _configs(columns: Columns) -> "map[dict[str, Any]]":
    return map(
        dict, map(zip, repeat(tuple(columns)), zip(*(column.tolist() for column in columns.values()), strict=True))
    )


def _quick_test(clause: Clause, numeric: bool) -> _Step:
    test = clause.test
    if isinstance(test, Expression):
        tree = ast.parse(test.text.strip(), mode="eval").body
        return _translate(tree) if numeric else _one_by_one(tree)
    leading = list(inspect.signature(test, follow_wrapped=False).parameters.values())[: len(clause.names)]
    if tuple(item.name for item in leading if item.kind is item.POSITIONAL_OR_KEYWORD) == clause.names:
        return lambda columns: list(map(bool, map(test, *(columns[name].tolist() for name in clause.names))))
    return lambda columns: [bool(test(**config)) for config in _configs(columns)]


def _translate(node: ast.expr) -> _Step:
    """Return the node as operations on whole columns where that is simple, and leave the rest to `Expression`."""
    match node:
        case ast.Name(id=name):
            return operator.itemgetter(name)
        case ast.Constant(value=int() | float() as value):
            return lambda columns: np.array([value], dtype=object)
        case ast.BinOp(left=a, op=op, right=b) | ast.Compare(left=a, ops=[op], comparators=[b]) if _numeric(node, op):
            apply, left, right = _OPERATORS[type(op)], _translate(a), _translate(b)
            return lambda columns: apply(left(columns), right(columns)).astype(object, copy=False)
        case ast.BoolOp(op=joint, values=values) if all(isinstance(value, ast.Compare) for value in values):
            sides = [_translate(value) for value in values]
            join = np.logical_and if isinstance(joint, ast.And) else np.logical_or
            return lambda columns: reduce(join, (side(columns) for side in sides))
    return _one_by_one(node)


def _numeric(node: ast.expr, op: ast.AST) -> bool:
    """`Expression` refuses to repeat a string or a list, which could fill the memory. So must this."""
    return type(op) in _OPERATORS and not any(
        isinstance(part, ast.List | ast.Tuple | ast.Set | ast.ListComp) or isinstance(getattr(part, "value", 0), str)
        for part in ast.walk(node)
    )


def _one_by_one(node: ast.expr) -> _Step:
    expression = Expression(ast.unparse(node))

    def step(columns: Columns) -> NDArray[np.object_]:
        read = {name: columns[name] for name in expression.names} or columns
        return np.fromiter(map(expression, _configs(read)), dtype=object)

    return step
