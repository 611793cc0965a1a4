"""The configs that a kernel may take."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from truetune.model.calls import names_taken
from truetune.model.config import Config, Value
from truetune.model.digest import digest
from truetune.model.errors import InputError, suggest
from truetune.model.expression import Expression

Rule = str | Callable[..., Any]


class Space:
    """Parameters with their values, the rules that a config must keep, and the config to beat."""

    def __init__(
        self,
        parameters: Mapping[str, Iterable[Value]],
        where: Rule | Iterable[Rule] = (),
        default: Mapping[str, Value] | None = None,
    ) -> None:
        self.parameters = {name: tuple(values) for name, values in parameters.items()}
        self.where = (where,) if isinstance(where, str) or callable(where) else tuple(where)
        self.default = None if default is None else Config(default)
        self._rules = [self._rule(rule) for rule in self.where]
        if next(iter(self), None) is None:
            raise InputError("the space is empty.")

    @classmethod
    def of(cls, configs: Iterable[Mapping[str, Value]], default: Mapping[str, Value] | None = None) -> "Space":
        """Return the space that holds just these configs, in this order."""
        listed = dict.fromkeys(map(Config, configs))
        values = {name: dict.fromkeys(config[name] for config in listed) for name in next(iter(listed))}
        return cls(values, lambda **config: Config(config) in listed, default)

    def _rule(self, rule: Rule) -> Callable[[Mapping[str, Any]], Any]:
        if callable(rule):
            names = names_taken(rule, self.parameters, "a rule")
            return lambda config: rule(**{name: config[name] for name in names})
        expression = Expression(rule)
        for name in sorted(expression.names - set(self.parameters)):
            raise InputError(
                f'the rule "{rule}" uses {name}, which is not a parameter. {suggest(name, self.parameters)}'
            )
        return expression

    def __contains__(self, config: Mapping[str, Any]) -> bool:
        return (
            config.keys() == self.parameters.keys()
            and all(config[name] in values for name, values in self.parameters.items())
            and all(rule(config) for rule in self._rules)
        )

    def __iter__(self) -> Iterator[Config]:
        """Yield the configs lazily, in space order: the last parameter varies fastest."""
        for values in itertools.product(*self.parameters.values()):
            config = Config(zip(self.parameters, values, strict=True))
            if all(rule(config) for rule in self._rules):
                yield config

    def position(self, config: Config) -> tuple[int, ...]:
        """Return a key that sorts configs into space order."""
        return tuple(values.index(config[name]) for name, values in self.parameters.items())

    @property
    def size(self) -> int | None:
        """How many configs there are, or None if there are too many to count quickly."""
        return sum(1 for _ in self) if math.prod(map(len, self.parameters.values())) <= 100_000 else None

    def fingerprint(self) -> str:
        """Return a hash of the parameters and rules."""
        return digest(self.parameters, self.where)
