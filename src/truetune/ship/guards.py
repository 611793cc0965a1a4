"""A job's rules on axes, as tests that an exported dispatch function makes before it returns a config.

Such a test is a guard. It is Python text in which input number i is called `_i`, or True or False if it is decided.
"""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.record import SizeRange
from truetune.ship.axes import DispatchInput
from truetune.space.expression import Expression

_C_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.And: "&&",
    ast.Or: "||",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Not: "!",
    ast.USub: "-",
    ast.UAdd: "+",
}


def guard(
    rules: Sequence[str], config: Config, inputs: Sequence[DispatchInput], known: Mapping[int, Any]
) -> str | bool:
    """Return the guard under which a config keeps the rules. `known` holds the values of the inputs that are not sizes.

    >>> guard(["n % TILE == 0", "TILE > 1"], Config(TILE=8), [DispatchInput("n", int, True)], {})
    '_0 % 8 == 0'
    """
    tests: list[str | bool] = []
    for rule in rules:
        names = Expression(rule).names
        if any(config.get(name, True) is None for name in names):  # a rule on an unset parameter does not apply
            continue
        values = {name: ast.Constant(config[name]) if name in config else _axis(name, inputs, known) for name in names}
        if None in values.values():
            return False
        test = _Filled(values).visit(ast.parse(rule.strip(), mode="eval").body)
        if not isinstance(test, ast.Constant):
            tests.append(ast.unparse(test))
        elif not test.value:
            return False
    return all_of(tests)


def reach_guard(reach: SizeRange, index: int) -> str | bool:
    """Return what must hold for input number `index` to lie within a reach.

    >>> reach_guard(SizeRange(Config(), "", "n", step=4, most=512), 0)
    '_0 % 4 == 0 and _0 <= 512'
    """
    if not reach.step:  # it serves no untuned size
        return False
    tests = []
    if reach.step > 1:
        tests.append(f"_{index} % {reach.step} == 0")
    if reach.least is not None:
        tests.append(f"_{index} >= {reach.least}")
    if reach.most is not None:
        tests.append(f"_{index} <= {reach.most}")
    return all_of(tests)


def all_of(guards: Sequence[str | bool]) -> str | bool:
    """Return one guard that holds where all of these do."""
    if False in guards:
        return False
    tests = [ast.parse(each, mode="eval").body for each in dict.fromkeys(guards) if isinstance(each, str)]
    if not tests:
        return True
    return ast.unparse(ast.BoolOp(ast.And(), tests) if len(tests) > 1 else tests[0])


def _axis(name: str, inputs: Sequence[DispatchInput], known: Mapping[int, Any]) -> ast.expr | None:
    """Return what stands for an axis in a guard, or None if it has a value that was not tuned and is not a size."""
    own = {index: each for index, each in enumerate(inputs) if each.axis == name}
    if not own or any(not each.ordered and index not in known for index, each in own.items()):
        return None
    parts = [ast.Name(f"_{index}") if each.ordered else ast.Constant(known[index]) for index, each in own.items()]
    return ast.Tuple([*parts]) if any(each.element is not None for each in own.values()) else parts[0]


class _Filled(ast.NodeTransformer):
    """Puts values in place of names, and works out each part that no longer reads a size."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            return self._values.get(node.id, node)
        match node := self.generic_visit(node):
            case ast.Subscript(ast.Tuple(items), ast.Constant(int() as index)) if -len(items) <= index < len(items):
                return items[index]
            case ast.Tuple() | ast.List() | ast.Set():
                return node
            case ast.expr() if not (part := Expression(ast.unparse(node))).names:
                # A part that raises is left as it is, since an earlier test may keep it from running.
                with suppress(ArithmeticError, LookupError, TypeError, ValueError):
                    return ast.Constant(part({}))
        return node


def in_python(test: str, names: Sequence[str]) -> str:
    """Return a guard with the inputs under these names."""
    tree = ast.parse(test, mode="eval")
    numbered = {f"_{index}": name for index, name in enumerate(names)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = numbered.get(node.id, node.id)
    return ast.unparse(tree)


def _is_true_or_false(node: ast.expr) -> bool:
    match node:
        case ast.BoolOp(values=values):
            return all(map(_is_true_or_false, values))
        case ast.Compare() | ast.UnaryOp(ast.Not()) | ast.Constant(bool()):
            return True
    return False


def in_c(test: str, names: Sequence[str], inputs: Sequence[DispatchInput]) -> str:
    """Return a guard as C, which rounds a quotient towards zero where Python rounds it down.

    >>> in_c("_0 / 2 >= 8 or _0 in (1, 2)", ["n"], [DispatchInput("n", int, True)])
    '((((double)n / 2LL) >= 8LL) || ((n == 1LL) || (n == 2LL)))'
    """
    numbered = {f"_{index}": name for index, name in enumerate(names)}
    floats = {f"_{index}" for index, each in enumerate(inputs) if each.kind is float}

    def is_whole(node: ast.expr) -> bool:
        return not any(
            isinstance(each, ast.Div) or getattr(each, "id", "") in floats or type(getattr(each, "value", 0)) is float
            for each in ast.walk(node)
        )

    def joined(operator: str, parts: Sequence[str]) -> str:
        return f"({f' {operator} '.join(parts)})"

    def c(node: ast.expr) -> str:
        match node:
            case ast.Constant(int() as value) if abs(value) < 2**63:
                return f"{int(value)}LL"
            case ast.Constant(float() as value):
                return repr(value)
            case ast.Name(name) if name in numbered:
                return numbered[name]
            case ast.UnaryOp(op, operand):
                return f"({_C_OPERATORS[type(op)]}{c(operand)})"
            case ast.BoolOp(op, values) if _is_true_or_false(node):
                return joined(_C_OPERATORS[type(op)], [*map(c, values)])
            case ast.BoolOp(op, [first, *others]):  # Python gives an operand, where C's && and || give 0 or 1
                rest = ast.BoolOp(op, others) if len(others) > 1 else others[0]
                return c(ast.IfExp(first, first, rest) if isinstance(op, ast.Or) else ast.IfExp(first, rest, first))
            case ast.BinOp(left, ast.Div(), right):
                return f"((double){c(left)} / {c(right)})"
            case ast.BinOp(left, ast.Mod(), right) if is_whole(node):
                return f"(({c(left)} % {c(right)} + {c(right)}) % {c(right)})"
            case ast.BinOp(left, ast.FloorDiv(), right) if is_whole(node):
                return f"(({c(left)} - {c(ast.BinOp(left, ast.Mod(), right))}) / {c(right)})"
            case ast.BinOp(left, ast.Pow(), ast.Constant(2 | 3 as power)):
                return joined("*", [c(left)] * (2 if power == 2 else 3))
            case ast.BinOp(left, op, right) if type(op) in _C_OPERATORS:
                return joined(_C_OPERATORS[type(op)], [c(left), c(right)])
            case ast.Compare(
                left, [ast.In() | ast.NotIn() as op], [ast.Tuple(items) | ast.List(items) | ast.Set(items)]
            ):
                among = joined("||", [f"({c(left)} == {c(each)})" for each in items] or ["0"])
                return among if isinstance(op, ast.In) else f"(!{among})"
            case ast.Compare(left, ops, rights) if all(type(op) in _C_OPERATORS for op in ops):
                links = zip([left, *rights], ops, rights, strict=False)
                tests = [joined(_C_OPERATORS[type(op)], [c(a), c(b)]) for a, op, b in links]
                return joined("&&", tests) if len(tests) > 1 else tests[0]
            case ast.IfExp(condition, yes, no):
                return f"({c(condition)} ? {c(yes)} : {c(no)})"
            case ast.Call(ast.Name("min" | "max" as name), [a, b]):
                return f"({c(a)} {'<' if name == 'min' else '>'} {c(b)} ? {c(a)} : {c(b)})"
            case ast.Call(ast.Name("abs"), [a]):
                return f"({c(a)} < 0 ? -{c(a)} : {c(a)})"
        part = in_python(ast.unparse(node), [each.name for each in inputs])
        raise InputError(f"a rule of the job needs {part}, which a header cannot test. Simplify it, or export Python.")

    return c(ast.parse(test, mode="eval").body)
