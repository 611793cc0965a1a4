"""The rules that name workload axes, and so hold for a config on some workloads and not on others."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from truetune.core.config import Config, from_json
from truetune.core.errors import InputError, suggest
from truetune.core.workload import canonical
from truetune.space.expression import Expression
from truetune.space.rules import Clause, first_broken

Values = Mapping[str, Any]


class AxisRules:
    """A space's clauses that read a workload axis. One does not apply to a config in which a parameter of it is None.

    An expression sees an axis as an export does: a type such as `np.float32` is its name.
    """

    def __init__(self, clauses: Sequence[Clause] = (), parameters: Collection[str] = ()) -> None:
        self._clauses = clauses
        read = dict.fromkeys(name for clause in clauses for name in clause.names)
        self._parameters = tuple(name for name in read if name in parameters)
        self._axes = [name for name in read if name not in parameters]
        self._written = [clause for clause in clauses if isinstance(clause.test, Expression)]
        self._functions = [clause for clause in clauses if not isinstance(clause.test, Expression)]
        self.texts = [clause.test.text for clause in clauses if isinstance(clause.test, Expression)]

    def __bool__(self) -> bool:
        return bool(self._clauses)

    def check_names(self, parameters: Collection[str], axes: Collection[str]) -> None:
        known = [*parameters, *axes]
        for clause in self._clauses:
            if unknown := [name for name in clause.names if name not in known]:
                what = "neither a parameter nor a workload axis" if axes else "not a parameter"
                raise InputError(f"{clause.label} uses {unknown[0]}, which is {what}. {suggest(unknown[0], known)}")

    def functions_of(self, axes: Collection[str]) -> list[str]:
        """Return the labels of the rules that are functions and read one of these axes."""
        return [clause.label for clause in self._functions if any(name in axes for name in clause.names)]

    def broken(self, config: Values, workload: Values) -> Clause | None:
        """Return a clause that the config breaks on this workload, or None."""
        if not self._clauses:
            return None
        stored = {name: from_json(canonical(workload[name])) for name in self._axes}
        written = first_broken(self._applying(self._written, config), {**config, **stored})
        if written:  # expressions go first, since one may guard a function against a division by zero
            return written
        return first_broken(self._applying(self._functions, config), {**config, **workload})

    def over(self, workloads: Iterable[Values], on_all: bool) -> Clause:
        """Return one clause of the parameters alone: that the rules hold on all the workloads, or on any."""
        distinct = list({repr([each[name] for name in self._axes]): each for each in workloads}.values())
        answers: dict[Config, bool] = {}

        def holds(**values: Any) -> bool:
            if (config := Config(values)) not in answers:
                answers[config] = (all if on_all else any)(not self.broken(config, each) for each in distinct)
            return answers[config]

        rules = " and ".join(dict.fromkeys(clause.label for clause in self._clauses))
        return Clause(f"{rules} on {'every' if on_all else 'any'} workload", self._parameters, holds)

    @staticmethod
    def _applying(clauses: Sequence[Clause], config: Values) -> list[Clause]:
        return [each for each in clauses if all(config.get(name, True) is not None for name in each.names)]
