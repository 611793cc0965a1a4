"""The configs that a kernel may take."""

import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any

from truetune.core.config import Config, Value
from truetune.core.errors import InputError, suggest
from truetune.keys.digest import digest
from truetune.space.axis_rules import AxisRules
from truetune.space.rules import Clause, Parameters, Rule, TooMuchWorkError, Walk, clauses_of, first_broken, groups_of
from truetune.space.values import MAX_LISTED, MAX_LISTED_VALUES, checked_values, index_of, plain, require_few_values

MAX_PARAMETERS = 500
MAX_RULES = 10_000
# The next three count combinations of values.
_ALWAYS_COUNTED = 100_000  # up to so many, the configs are counted however long the rules take
_CHECKED_AT_ONCE = 2_000  # up to so many, all are tried when the space is made, so that a rule which raises shows then
_SAMPLED = 500  # so many are tested for the fingerprint of a rule that is a function
_SHOWN = 12  # the most values that a message lists
QUICK_WORK = 600_000  # what a `Walk` does in about a fifth of a second


class Space:
    """Parameters with their values, the rules that a config must keep, and the config to beat.

    A rule is an expression, or a function that takes the names it needs. It may name a job's workload axes too, and
    then applies once the job is tuned. Configs are made on demand, so a space may be of any size.

    >>> space = Space({"TILE": [8, 12], "UNROLL": range(1, 5)}, where="TILE % UNROLL == 0")
    >>> space.size, {"TILE": 8, "UNROLL": 3} in space, next(iter(space))
    (7, False, {'TILE': 8, 'UNROLL': 1})
    """

    parameters: dict[str, Sequence[Any]]
    where: tuple[Rule, ...]
    default: Config | None
    _on_axes = AxisRules()

    def __init__(
        self,
        parameters: Mapping[str, Iterable[Value]],
        where: Rule | Iterable[Rule] | None = (),
        default: Mapping[str, Value] | None = None,
    ) -> None:
        if not isinstance(parameters, Mapping):
            raise InputError(f'a space takes a dictionary such as {{"TILE": [8, 16]}}, not {reprlib.repr(parameters)}.')
        require_few_parameters(len(parameters))
        self.parameters = {}
        for name, values in parameters.items():
            self.parameters[name] = checked_values(name, values)
            require_few_values(self.parameters.values())
        self.where = _listed_rules(where)
        clauses = [clause for rule in self.where for clause in clauses_of(rule, self.parameters)]
        self._clauses = [each for each in clauses if self.parameters.keys() >= set(each.names)]
        self._on_axes = AxisRules([each for each in clauses if set(each.names) - self.parameters.keys()], parameters)
        self._refuse_if_empty()
        self.default = self._checked_default(default)

    @staticmethod
    def of(configs: Iterable[Mapping[str, Value]], default: Mapping[str, Value] | None = None) -> "Space":
        """Return the space that holds just these configs, in this order."""
        return ListedSpace(configs, default)

    def __contains__(self, config: object) -> bool:
        return (
            isinstance(config, Mapping)
            and config.keys() == self.parameters.keys()
            and all(index_of(config[name], values) is not None for name, values in self.parameters.items())
            and first_broken(self._clauses, config) is None
        )

    def __iter__(self) -> Iterator[Config]:
        """Yield the configs lazily, in space order: the last parameter varies fastest."""
        return map(Config, Walk(self.parameters, self._clauses))

    def __repr__(self) -> str:
        return f"Space({self.parameters!r}, where={list(self.where)!r}, default={self.default!r})"

    def position(self, config: Mapping[str, Any]) -> tuple[int, ...]:
        """Return a key that sorts configs into space order."""
        return tuple(values.index(config[name]) for name, values in self.parameters.items())

    @cached_property
    def size(self) -> int | None:
        """How many configs there are, or None if there are too many to count quickly."""
        size, work = 1, float(QUICK_WORK)
        for parameters, clauses in sorted(self._groups, key=lambda group: -_combinations(group[0])):
            if not clauses:
                size *= _combinations(parameters)
                continue
            small = _combinations(parameters) <= _ALWAYS_COUNTED
            walk = Walk(parameters, clauses, math.inf if small else work)
            try:
                size *= sum(1 for _ in walk)
            except TooMuchWorkError:
                return None
            work = min(work, walk.work)
        return size

    def fingerprint(self) -> str:
        """Return a hash of the parameters and rules.

        A function may read what no hash of its code covers, such as an environment variable. So it also counts by what
        it allows: how many configs, and which ones of a fixed sample.
        """
        if not any(map(callable, self.where)):
            return digest(self.parameters, self.where)
        return digest(self.parameters, self.where, self.size, self._sample_allowed)

    @cached_property
    def _sample_allowed(self) -> bytes:
        pick = Random(0).choice
        sample = ({name: pick(values) for name, values in self.parameters.items()} for _ in range(_SAMPLED))
        return bytes(all(clause.verdict(config) is True for clause in self._clauses) for config in sample)

    def _narrowed(self, clause: Clause) -> "Space":
        """Return the space with one more clause, which the default must keep."""
        narrowed = Space(self.parameters)
        narrowed.where, narrowed._clauses, narrowed._on_axes = self.where, [*self._clauses, clause], self._on_axes
        del narrowed._groups
        narrowed._refuse_if_empty()
        narrowed.default = self.default
        return narrowed

    def _with(self, configs: Iterable[Config], default: Config | None) -> "Space":
        """Return a list of configs under this space's rules on axes."""
        listed = ListedSpace(configs, default)
        listed._on_axes = self._on_axes
        return listed

    @cached_property
    def _groups(self) -> list[tuple[Parameters, list[Clause]]]:
        return groups_of(self.parameters, self._clauses)

    def _refuse_if_empty(self) -> None:
        """Refuse a space with no valid config. If that takes too long to find out, leave it to the search."""
        if constant := first_broken([clause for clause in self._clauses if not clause.names], {}):
            raise _empty([constant])
        for parameters, clauses in self._groups:
            combinations = _combinations(parameters)
            walk = Walk(parameters, clauses, math.inf if combinations <= _ALWAYS_COUNTED else QUICK_WORK / 4)
            with suppress(TooMuchWorkError):
                if clauses and not list(islice(walk, None if combinations <= _CHECKED_AT_ONCE else 1)):
                    raise _empty(clauses)

    def _checked_default(self, default: Mapping[str, Any] | None) -> Config | None:
        if default is None:
            return None
        if not isinstance(default, Mapping):
            raise InputError(f"the default must be a dictionary with a value for each parameter, not {default!r}.")
        for name in default:
            if name not in self.parameters:
                hint = suggest(str(name), self.parameters)
                raise InputError(f"the default sets {name}, which is not a parameter. {hint}")
        if missing := [name for name in self.parameters if name not in default]:
            raise InputError(f"the default leaves out {', '.join(missing)}. Give a value for every parameter.")
        config = Config({name: _default_value(name, default[name], values) for name, values in self.parameters.items()})
        if clause := first_broken(self._clauses, config):
            raise InputError(f"the default ({config.label}) breaks {clause.label}. Change one of them.")
        return config


class ListedSpace(Space):
    """A space given config by config, as by `Space.of`."""

    def __init__(self, configs: Iterable[Mapping[str, Any]], default: Mapping[str, Any] | None) -> None:
        listed = _listed_configs(configs)
        self._places: dict[Config, int] = {}
        for config in listed:
            self._places.setdefault(_listed_config(config, listed[0]), len(self._places))
        self.parameters = {name: tuple({config[name]: None for config in self._places}) for name in listed[0]}
        self.where, self._clauses = (), []
        self.default = self._checked_default(default)
        if self.default is not None and self.default not in self:
            raise InputError(f"the default ({self.default.label}) is not among the listed configs. Add it to them.")

    def __contains__(self, config: object) -> bool:
        try:
            return isinstance(config, Mapping) and Config(config) in self._places
        except TypeError:  # a value with no hash
            return False

    def __iter__(self) -> Iterator[Config]:
        return iter(self._places)

    def __repr__(self) -> str:
        return f"Space.of({list(self)!r}, default={self.default!r})"

    def position(self, config: Mapping[str, Any]) -> tuple[int, ...]:
        return (self._places[Config(config)],)

    @cached_property
    def size(self) -> int:
        return len(self._places)

    def fingerprint(self) -> str:
        return self._fingerprint

    def _narrowed(self, clause: Clause) -> Space:
        if not (kept := [config for config in self if first_broken([clause], config) is None]):
            raise _empty([clause])
        return self._with(kept, self.default)

    @cached_property
    def _fingerprint(self) -> str:
        return digest([config.key for config in self._places])


def require_few_parameters(count: int) -> None:
    if count > MAX_PARAMETERS:
        raise InputError(f"the space has {count:,} parameters. The limit is {MAX_PARAMETERS}.")


def _listed_rules(where: Rule | Iterable[Rule] | None) -> tuple[Rule, ...]:
    if where is None:
        return ()
    if isinstance(where, str) or not isinstance(where, Iterable):
        return (where,)
    if len(rules := tuple(islice(where, MAX_RULES + 1))) > MAX_RULES:
        raise InputError(f"the space has more than {MAX_RULES:,} rules. Join them in one function.")
    return rules


def _listed_configs(configs: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return the configs as a list. They may come from a generator that never ends."""
    if not isinstance(configs, Iterable):
        raise InputError(f"Space.of takes a list of configs, not {reprlib.repr(configs)}.")
    listed: list[Mapping[str, Any]] = []
    values = 0
    for config in configs:
        if not isinstance(config, Mapping):
            raise InputError(f"a config must be a dictionary from names to values, not {reprlib.repr(config)}.")
        listed.append(config)
        values += len(config)
        if len(listed) > MAX_LISTED or values > MAX_LISTED_VALUES:
            raise InputError(
                f"the list has more than {MAX_LISTED:,} configs, or {MAX_LISTED_VALUES:,} values in all. "
                "Give parameters and rules instead, since that space may be of any size."
            )
    if not listed:
        raise InputError("the space is empty: its list of configs has none. Give at least one.")
    require_few_parameters(len(listed[0]))
    return listed


def _listed_config(config: Mapping[str, Any], first: Mapping[str, Any]) -> Config:
    if config.keys() != first.keys():
        odd = ", ".join(sorted(map(str, config.keys() ^ first.keys())))
        both = " and ".join(map(reprlib.repr, (first, config)))
        raise InputError(f"the configs {both} do not both set {odd}. Give every config the same names.")
    return Config((name, plain(config[name], name)) for name in first)


def _default_value(name: str, value: Any, values: Sequence[Any]) -> Any:
    index = index_of(plain(value, name), values)
    if index is None:
        shown = str(values) if isinstance(values, range) else ", ".join(map(repr, values[:_SHOWN]))
        if values[_SHOWN:] and not isinstance(values, range):
            shown += ", ..."
        raise InputError(
            f"the default has {name}={value!r}, which is not among its values ({shown}). Use one, or add it."
        )
    return values[index]


def _combinations(parameters: Parameters) -> int:
    return math.prod(map(len, parameters.values()))


def _empty(clauses: Iterable[Clause]) -> InputError:
    rules = " and ".join(dict.fromkeys(clause.label for clause in clauses))
    return InputError(f"the space is empty: no config keeps {rules}. Loosen the rules, or add values.")
