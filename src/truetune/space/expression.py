"""Expressions from users and data files, run from a short list of allowed forms and never by `eval`."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from truetune.core.errors import InputError

MAX_LENGTH = 10_000
MAX_DEPTH = 100
MAX_BITS = 4096
MAX_WORK = 2_000_000  # values made or read, in one run of an expression that builds lists
_WORK = "work left"  # the key of the remaining work in a scope. With a space in it, it is no name of a user's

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


def _product(left: Any, right: Any) -> Any:
    product = left * right
    if type(product) is int and product.bit_length() > 2 * MAX_BITS:
        raise OverflowError(f"a product has more than {2 * MAX_BITS} bits")
    return product


def _range(*bounds: int) -> tuple[int, ...]:
    values = range(*bounds)
    if values[MAX_WORK // _words(max(map(abs, bounds))) :]:
        raise OverflowError(f"a range has too many values (the limit is {MAX_WORK:,})")
    return tuple(values)


def _words(value: Any) -> int:
    """Return the cost of making or reading a value, in the units of `MAX_WORK`."""
    if isinstance(value, tuple | str):
        return 1 + len(value)
    return 1 + value.bit_length() // 64 if isinstance(value, int) else 1


def _metered(step: _Step) -> _Step:
    """Return a step that also counts its result against the work that is left."""

    def run(scope: Scope) -> Any:
        value, left = step(scope), scope[_WORK]
        left[0] -= _words(value)
        if left[0] < 0:
            raise OverflowError(f"it takes more than {MAX_WORK:,} steps")
        return value

    return run


def _single(value: Any) -> Any:
    if isinstance(value, tuple):  # nested lists can share their parts, and so grow huge without counting as work
        raise TypeError("a comprehension can neither make nor go through a list of lists")
    return value


def _deciding(operands: Sequence[_Step], stops_at: bool, scope: Scope) -> Any:
    """Return the operand that settles an `and` or an `or`, as Python does."""
    for operand in operands:
        if bool(value := operand(scope)) is stops_at:
            break
    return value


def _scopes(scope: dict[str, Any], loops: Sequence[tuple[str, _Step, list[_Step]]]) -> Iterator[Scope]:
    """Yield the scope for each turn of a comprehension's nested loops."""
    if not loops:
        yield scope
        return
    name, values, tests = loops[0]
    for value in values(scope):
        scope[name] = _single(value)
        if all(test(scope) for test in tests):
            yield from _scopes(scope, loops[1:])


PLAIN_OPERATORS: dict[type, Callable[..., Any]] = {  # these work on whole arrays of numbers too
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
_OPERATORS: dict[type, Callable[..., Any]] = PLAIN_OPERATORS | {
    ast.Mult: _numeric(_product),
    ast.Mod: _numeric(operator.mod),
    ast.Pow: _power,
    ast.LShift: _shift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "float": float,
    "int": int,
    "len": len,
    "list": tuple,
    "max": max,
    "min": min,
    "pow": _power,
    "range": _range,
    "sum": sum,
}


class Expression:
    """Arithmetic, comparisons and logic over named values, in Python's syntax.

    >>> rule = Expression("TILE % UNROLL == 0 and 4 <= TILE < 64")
    >>> sorted(rule.names), rule({"TILE": 8, "UNROLL": 3})
    (['TILE', 'UNROLL'], False)

    Lists, ranges and comprehensions give tuples, and raise `OverflowError` past a limit on the work.

    >>> Expression("[1] + [2**i for i in range(1, n) if i != 2]")({"n": 5})
    (1, 2, 8, 16)
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: set[str] = set()
        if len(text) > MAX_LENGTH:
            raise InputError(f'the expression "{text[:40]}..." is longer than {MAX_LENGTH:,} characters.')
        try:
            tree = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            hint = " Write and for &&, and or for ||." if "&&" in text or "||" in text else ""
            raise InputError(f'"{text}" is not a Python expression: {getattr(error, "msg", error)}.{hint}') from None
        self._builds_lists = any(
            isinstance(node, ast.comprehension) or (isinstance(node, ast.Name) and node.id == "range")
            for node in ast.walk(tree)
        )
        self._run = self._step(tree.body, 0, frozenset())

    def __call__(self, scope: Scope) -> Any:
        return self._run({**scope, _WORK: [MAX_WORK]} if self._builds_lists else scope)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.text,)

    def _step(self, node: ast.expr, depth: int, bound: frozenset[str]) -> _Step:
        if depth > MAX_DEPTH:
            raise InputError(f'the expression "{self.text[:40]}..." nests more than {MAX_DEPTH} deep.')
        step = self._translate(node, depth, bound)
        return _metered(step) if self._builds_lists else step

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp, depth: int, bound: frozenset[str]) -> _Step:
        loops = []
        for loop in node.generators:
            assert isinstance(loop.target, ast.Name)
            depth += 1
            values = self._step(loop.iter, depth, bound)
            bound |= {loop.target.id}
            loops.append((loop.target.id, values, [self._step(test, depth, bound) for test in loop.ifs]))
        element = self._step(node.elt, depth, bound)
        return lambda scope: tuple(_single(element(each)) for each in _scopes(dict(scope), loops))

    def _translate(self, node: ast.expr, depth: int, bound: frozenset[str]) -> _Step:
        def inner(child: ast.expr) -> _Step:
            return self._step(child, depth + 1, bound)

        match node:
            case ast.Constant(value=int() | float() | str() as value):
                return lambda scope: value
            case ast.Name(id=name):
                self.names.update({name} - bound)
                return operator.itemgetter(name)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                steps = [inner(item) for item in items]
                return lambda scope: tuple(step(scope) for step in steps)
            case ast.Set(elts=items):
                steps = [inner(item) for item in items]
                return lambda scope: tuple(dict.fromkeys(step(scope) for step in steps))
            case ast.UnaryOp(op=op) if type(op) in _OPERATORS:
                unary, operand = _OPERATORS[type(op)], inner(node.operand)
                return lambda scope: unary(operand(scope))
            case ast.BinOp(op=op) if type(op) in _OPERATORS:
                binary, left, right = _OPERATORS[type(op)], inner(node.left), inner(node.right)
                return lambda scope: binary(left(scope), right(scope))
            case ast.BoolOp(op=op, values=values):
                return partial(_deciding, [inner(value) for value in values], isinstance(op, ast.Or))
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
            case ast.Subscript():
                container, index = inner(node.value), inner(node.slice)
                return lambda scope: container(scope)[index(scope)]
            case ast.ListComp() | ast.GeneratorExp() if all(
                isinstance(loop.target, ast.Name) and not loop.is_async for loop in node.generators
            ):
                return self._comprehension(node, depth, bound)
        raise InputError(
            f'"{self.text}" uses {ast.get_source_segment(self.text.strip(), node)}, which an expression may not. '
            f"Use arithmetic, comparisons, and, or, not, lists, and {', '.join(_FUNCTIONS)}."
        )
