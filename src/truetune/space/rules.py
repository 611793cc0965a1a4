"""A space's rules, and the walk that lists the configs which keep them without visiting the rest."""

import ast
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.core.calls import explain, names_taken
from truetune.core.config import Config
from truetune.core.errors import InputError, suggest
from truetune.space.expression import Expression

Rule = str | Callable[..., Any]
Parameters = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Clause:
    """A rule, or one side of its `and`, with the parameters it reads."""

    label: str
    names: tuple[str, ...]
    test: Expression | Callable[..., Any]

    def verdict(self, config: Mapping[str, Any]) -> bool | Exception:
        """Return whether the config keeps the clause, or what the clause raised."""
        try:
            if isinstance(self.test, Expression):
                return bool(self.test(config))
            return bool(self.test(**{name: config[name] for name in self.names}))
        except Exception as error:
            return error


def clauses_of(rule: Rule, parameters: Parameters) -> list[Clause]:
    """Split a rule as finely as possible: the fewer names a clause reads, the earlier it prunes."""
    if callable(rule):
        code = getattr(rule, "__code__", None)
        place = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        label = f"the rule {getattr(rule, '__name__', rule)}{place}"
        return [Clause(label, tuple(names_taken(rule, parameters, label)), rule)]
    if not isinstance(rule, str):
        raise InputError(f'a rule must be a function or a string such as "TILE % UNROLL == 0", not {rule!r}.')
    label, whole = f'the rule "{rule}"', Expression(rule)
    for name in sorted(whole.names - set(parameters)):
        raise InputError(f"{label} uses {name}, which is not a parameter. {suggest(name, parameters)}")
    sides = _sides(ast.parse(rule.strip(), mode="eval").body)
    parts = [Expression(ast.unparse(side)) for side in sides] if len(sides) > 1 else [whole]
    return [Clause(label, tuple(name for name in parameters if name in part.names), part) for part in parts]


def _sides(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BoolOp(op=ast.And(), values=values):
            return [side for value in values for side in _sides(value)]
        case ast.Compare(left=left, ops=ops, comparators=rights):
            return [ast.Compare(a, [op], [b]) for a, op, b in zip([left, *rights], ops, rights, strict=False)]
    return [node]


def first_broken(clauses: Iterable[Clause], config: Mapping[str, Any]) -> Clause | None:
    """Return a clause that the config breaks. One that raises is an error only if no other rejects the config."""
    raised = None
    for clause in clauses:
        verdict = clause.verdict(config)
        if verdict is False:
            return clause
        if isinstance(verdict, Exception):
            raised = raised or (clause, verdict)
    if raised is None:
        return None
    clause, error = raised
    cause = f"{type(error).__name__}: {error}" if isinstance(clause.test, Expression) else explain(error)
    at = Config({name: config[name] for name in clause.names}).label
    raise InputError(
        f"{clause.label} fails at {at}: {cause}. Fix the rule, or add one that leaves this out."
    ) from error


def groups_of(parameters: Parameters, clauses: Sequence[Clause]) -> list[tuple[Parameters, list[Clause]]]:
    """Split a space into groups of parameters that no rule joins. The space is the product of its groups."""
    joined = [{name} for name in parameters]
    for clause in clauses:
        touched = set[str]().union(*(names for names in joined if not names.isdisjoint(clause.names)))
        joined = [names for names in joined if names.isdisjoint(touched)] + [touched] * bool(touched)
    return [
        (
            {name: values for name, values in parameters.items() if name in names},
            [clause for clause in clauses if not names.isdisjoint(clause.names)],
        )
        for names in joined
    ]


class TooMuchWorkError(Exception):
    """A walk used up its allowance."""


class Walk:
    """Backtracks in space order, testing each clause once its names are set.

    At a dead end it jumps back to the latest parameter that had a part in it. `work` caps the effort, in
    units of about one value set or read.
    """

    def __init__(self, parameters: Parameters, clauses: Sequence[Clause], work: float = math.inf) -> None:
        self._parameters = list(parameters.items())
        self._clauses = clauses
        self.work = work
        self._due: dict[str, list[Clause]] = {name: [] for name in parameters}
        order = {name: level for level, name in enumerate(parameters)}
        for clause in clauses:
            if clause.names:
                self._due[max(clause.names, key=order.__getitem__)].append(clause)

    def __iter__(self) -> Generator[dict[str, Any], None, Any]:
        """Yield one dictionary again and again, changed in place."""
        return self._extend({}, 0, doubted=False)

    def _extend(self, config: dict[str, Any], level: int, doubted: bool) -> Generator[dict[str, Any], None, set[str]]:
        """Yield every completion of the first `level` values. Return the names whose change might give more."""
        if level == len(self._parameters):
            if not doubted or first_broken(self._clauses, config) is None:
                yield config
            return set(config)
        name, values = self._parameters[level]
        blamed: set[str] = set()
        for config[name] in values:
            self.work -= 3
            if self.work < 0:
                raise TooMuchWorkError
            raised = doubted
            for clause in self._due[name]:
                self.work -= 2 + len(clause.names)
                verdict = clause.verdict(config)
                if verdict is False:
                    blamed.update(clause.names)
                    break
                raised |= verdict is not True
            else:
                below = yield from self._extend(config, level + 1, raised)
                if name not in below:
                    return below
                blamed |= below
        return blamed
