"""Expressions from users and data files, run from a short list of allowed forms and never by `eval`."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

from truetune.model.errors import InputError

MAX_LENGTH = 10_000
MAX_DEPTH = 100
MAX_BITS = 4096

Scope = Mapping[str, Any]
_Step = Callable[[Scope], Any]


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and base.bit_length() * exponent > MAX_BITS:
        raise OverflowError(f"a power has more than {MAX_BITS} bits")
    return base**exponent


def _shift(value: int, places: int) -> int:
    return value * int(_power(2, places)) if places >= 0 else value << places


def _numeric(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        if isinstance(left, str | tuple) or isinstance(right, str | tuple):
            raise TypeError("* and % take numbers")
        return function(left, right)

    return apply


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _numeric(operator.mul),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _numeric(operator.mod),
    ast.Pow: _power,
    ast.LShift: _shift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "int": int, "max": max, "min": min}


class Expression:
    """Arithmetic, comparisons and logic over named values, in Python's syntax.

    >>> rule = Expression("TILE % UNROLL == 0 and 4 <= TILE < 64")
    >>> sorted(rule.names), rule({"TILE": 8, "UNROLL": 3})
    (['TILE', 'UNROLL'], False)
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: set[str] = set()
        if len(text) > MAX_LENGTH:
            raise InputError(f'the expression "{text[:40]}..." is longer than {MAX_LENGTH:,} characters.')
        try:
            tree = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f'"{text}" is not a Python expression: {getattr(error, "msg", error)}.') from None
        self._run = self._translate(tree.body, 0)

    def __call__(self, scope: Scope) -> Any:
        return self._run(scope)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.text,)

    def _translate(self, node: ast.expr, depth: int) -> _Step:
        if depth > MAX_DEPTH:
            raise InputError(f'the expression "{self.text[:40]}..." nests more than {MAX_DEPTH} deep.')

        def inner(child: ast.expr) -> _Step:
            return self._translate(child, depth + 1)

        match node:
            case ast.Constant(value=int() | float() | str() as value):
                return lambda scope: value
            case ast.Name(id=name):
                self.names.add(name)
                return operator.itemgetter(name)
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                steps = [inner(item) for item in items]
                return lambda scope: tuple(step(scope) for step in steps)
            case ast.UnaryOp(op=op) if type(op) in _OPERATORS:
                unary, operand = _OPERATORS[type(op)], inner(node.operand)
                return lambda scope: unary(operand(scope))
            case ast.BinOp(op=op) if type(op) in _OPERATORS:
                binary, left, right = _OPERATORS[type(op)], inner(node.left), inner(node.right)
                return lambda scope: binary(left(scope), right(scope))
            case ast.BoolOp(op=op, values=values):
                steps, combine = [inner(value) for value in values], all if isinstance(op, ast.And) else any
                return lambda scope: combine(step(scope) for step in steps)
            case ast.Compare(ops=ops) if all(type(op) in _OPERATORS for op in ops):
                sides = [inner(side) for side in (node.left, *node.comparators)]
                links = [(_OPERATORS[type(op)], *sides[i : i + 2]) for i, op in enumerate(ops)]
                return lambda scope: all(test(a(scope), b(scope)) for test, a, b in links)  # type: ignore
            case ast.IfExp():
                test, yes, no = inner(node.test), inner(node.body), inner(node.orelse)
                return lambda scope: yes(scope) if test(scope) else no(scope)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
                function, steps = _FUNCTIONS[name], [inner(argument) for argument in arguments]
                return lambda scope: function(*(step(scope) for step in steps))
        raise InputError(
            f'"{self.text}" uses {ast.unparse(node)}, which an expression may not. '
            f"Use arithmetic, comparisons, and, or, not, and {', '.join(_FUNCTIONS)}."
        )
