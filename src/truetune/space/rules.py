"""A space's rules, and a way to list the configs that keep them without testing every combination."""

import ast
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from truetune.core.calls import explain, names_taken, parameters_of
from truetune.core.config import Config
from truetune.core.errors import InputError, suggest
from truetune.space.expression import Expression

Rule = str | Callable[..., Any]
Parameters = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Clause:
    """A rule, or one side of its `and`, with the parameters and workload axes that it reads."""

    label: str
    names: tuple[str, ...]
    test: Expression | Callable[..., Any]

    def verdict(self, config: Mapping[str, Any]) -> bool | Exception:
        """Return whether the config keeps the clause or, if the clause raises, the exception."""
        try:
            if isinstance(self.test, Expression):
                return bool(self.test(config))
            return bool(self.test(**{name: config[name] for name in self.names}))
        except Exception as error:
            return error


def clauses_of(rule: Rule, parameters: Parameters) -> list[Clause]:
    """Split a rule at each `and`. A clause that reads fewer parameters can reject a partial config sooner."""
    if callable(rule):
        code = getattr(rule, "__code__", None)
        place = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        label = f"the rule {getattr(rule, '__name__', rule)}{place}"
        required = [each.name for each in parameters_of(rule) if _is_required(each)]
        others = _possible_axes(required, parameters, label)
        return [Clause(label, tuple(names_taken(rule, [*parameters, *others], label)), rule)]
    if not isinstance(rule, str):
        raise InputError(f'a rule must be a function or a string such as "TILE % UNROLL == 0", not {rule!r}.')
    label, whole = f'the rule "{rule}"', Expression(rule)
    known = [*parameters, *_possible_axes(whole.names, parameters, label)]
    sides = _sides(ast.parse(rule.strip(), mode="eval").body)
    parts = [Expression(ast.unparse(side)) for side in sides] if len(sides) > 1 else [whole]
    return [Clause(label, tuple(name for name in known if name in part.names), part) for part in parts]


def _is_required(parameter: Parameter) -> bool:
    starred = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    return parameter.default is parameter.empty and not starred


def _possible_axes(names: Iterable[str], parameters: Parameters, label: str) -> list[str]:
    """Return the names that are no parameters, and so may be workload axes. The job checks them later.

    A name that is a parameter without its last letter is taken for a typing error, and refused at once.
    """
    others = sorted(set(names) - set(parameters))
    for name in others:
        if len(name) > 2 and (meant := [each for each in parameters if each[:-1] == name and each[-1].isalpha()]):
            raise InputError(f"{label} uses {name}, which is not a parameter. {suggest(name, meant)}")
    return others


def _sides(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BoolOp(op=ast.And(), values=values):
            return [side for value in values for side in _sides(value)]
        case ast.Compare(left=left, ops=ops, comparators=rights):
            return [ast.Compare(a, [op], [b]) for a, op, b in zip([left, *rights], ops, rights, strict=False)]
    return [node]


def first_broken(clauses: Iterable[Clause], config: Mapping[str, Any]) -> Clause | None:
    """Return a clause that the config breaks, or None.

    A clause that raises is reported as an error only if no other clause rejects the config. So one rule can guard
    another against a division by zero.
    """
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
    if isinstance(error, InputError):  # a clause that stands for several has named the one at fault
        raise error
    cause = f"{type(error).__name__}: {error}" if isinstance(clause.test, Expression) else explain(error)
    at = Config({name: config[name] for name in clause.names}).label
    raise InputError(
        f"{clause.label} fails at {at}: {cause}. Fix the rule, or add one that leaves this out."
    ) from error


def groups_of(parameters: Parameters, clauses: Sequence[Clause]) -> list[tuple[Parameters, list[Clause]]]:
    """Split the parameters into groups, so that no clause reads two groups. Each can then be listed alone."""
    joined = [{name} for name in parameters]
    for clause in clauses:
        touched = set[str]().union(*(names for names in joined if not names.isdisjoint(clause.names)))
        joined = [names for names in joined if names.isdisjoint(touched)]
        if touched:
            joined.append(touched)
    return [
        (
            {name: values for name, values in parameters.items() if name in names},
            [clause for clause in clauses if not names.isdisjoint(clause.names)],
        )
        for names in joined
    ]


class TooMuchWorkError(Exception):
    """A `Walk` reached its limit on work."""


class Walk:
    """Lists the valid configs in space order, by backtracking.

    Each clause is tested as soon as its parameters have values. If no value of a parameter is valid, the walk goes back
    to the latest parameter that the failing clauses read. `work` limits the effort, in units of about one value set or
    read.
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
        """Yield each valid config. It is always the same dictionary, so copy it to keep it."""
        return self._extend({}, 0, has_raised=False)

    def _extend(
        self, config: dict[str, Any], level: int, has_raised: bool
    ) -> Generator[dict[str, Any], None, set[str]]:
        """Yield each valid config that starts with the first `level` values of `config`.

        Return the parameters for which another value could give more configs. `has_raised` says that a clause has
        raised on these values.
        """
        if level == len(self._parameters):
            if not has_raised or first_broken(self._clauses, config) is None:
                yield config
            return set(config)
        name, values = self._parameters[level]
        blamed: set[str] = set()
        for config[name] in values:
            self.work -= 3
            if self.work < 0:
                raise TooMuchWorkError
            raised = has_raised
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
