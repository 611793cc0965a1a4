"""Testing one clause on many configs at once."""

import ast
import inspect
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from itertools import product, repeat, starmap
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.calls import signature_of
from truetune.space.expression import PLAIN_OPERATORS, Expression
from truetune.space.rules import Clause

Columns = Mapping[str, NDArray[np.object_]]  # Python's own numbers, so that nothing overflows or rounds
_Step = Callable[[Columns], Any]


def column_test(clause: Clause, numeric: bool) -> Callable[[Columns], NDArray[np.bool_]]:
    """Return a function that tests the clause on columns of configs. A config on which it raises passes."""
    quick = _quick_test(clause, numeric)

    def test(columns: Columns) -> NDArray[np.bool_]:
        with suppress(Exception):
            return np.asarray(quick(columns), dtype=bool)
        return np.array([clause.verdict(config) is not False for config in _configs(columns)], dtype=bool)

    return test


def pair_test(clause: Clause) -> Callable[[Columns, Columns], NDArray[np.bool_]] | None:
    """Return a function that tests every config combined with every set of changes, or None if that is no quicker.

    It is quicker only for a rule that takes `**config`: merging two dictionaries takes a third of the time of filling
    one.
    """
    rule = _on_a_dictionary(clause.test)

    def test(configs: Columns, changes: Columns) -> NDArray[np.bool_]:
        pairs = list(_configs(configs)), list(_configs(changes))
        assert rule is not None
        with suppress(Exception):
            return np.fromiter(map(bool, map(rule, starmap(operator.or_, product(*pairs)))), bool)
        return np.array([clause.verdict(a | b) is not False for a, b in product(*pairs)], dtype=bool)

    return test if rule else None


def _on_a_dictionary(rule: Any) -> Callable[[dict[str, Any]], Any] | None:
    """Turn `f(**config)` into `f(config)`. Unpacking the keywords and packing them again costs more than most rules."""
    if not isinstance(rule, FunctionType):
        return None
    code, starred = rule.__code__, inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    if code.co_argcount or code.co_kwonlyargcount or code.co_flags & starred != inspect.CO_VARKEYWORDS:
        return None
    plain = code.replace(co_argcount=1, co_flags=code.co_flags & ~starred)
    return FunctionType(plain, rule.__globals__, closure=rule.__closure__)


def _configs(columns: Columns) -> "map[dict[str, Any]]":
    return map(
        dict, map(zip, repeat(tuple(columns)), zip(*(column.tolist() for column in columns.values()), strict=True))
    )


def _quick_test(clause: Clause, numeric: bool) -> _Step:
    """Return the quickest way to test a clause on columns. Unlike `Clause.verdict`, it may raise."""
    test = clause.test
    if isinstance(test, Expression):
        tree = ast.parse(test.text.strip(), mode="eval").body
        return _translate(tree) if numeric else _one_by_one(tree)
    if rule := _on_a_dictionary(test):
        return lambda columns: list(map(bool, map(rule, _configs(columns))))
    leading = list(signature_of(test, follow_wrapped=False).parameters.values())[: len(clause.names)]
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
            apply, left, right = PLAIN_OPERATORS[type(op)], _translate(a), _translate(b)
            return lambda columns: apply(left(columns), right(columns)).astype(object, copy=False)
        case ast.BoolOp(op=joint, values=values) if all(isinstance(value, ast.Compare) for value in values):
            sides = [_translate(value) for value in values]
            join = np.logical_and if isinstance(joint, ast.And) else np.logical_or
            return lambda columns: reduce(join, (side(columns) for side in sides))
    return _one_by_one(node)


def _numeric(node: ast.expr, op: ast.AST) -> bool:
    """Return whether an operation reads only numbers. Repeating a string or a list could fill the memory."""
    return type(op) in PLAIN_OPERATORS and not any(
        isinstance(part, ast.List | ast.Tuple | ast.Set | ast.ListComp) or isinstance(getattr(part, "value", 0), str)
        for part in ast.walk(node)
    )


def _one_by_one(node: ast.expr) -> _Step:
    expression = Expression(ast.unparse(node))

    def step(columns: Columns) -> NDArray[np.object_]:
        read = {name: columns[name] for name in expression.names} or columns
        return np.fromiter(map(expression, _configs(read)), dtype=object)

    return step
