"""The functions that compete in one job, and which names each of them takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

from truetune.cases import sides
from truetune.cases.settings import Settings
from truetune.core.arguments import Case
from truetune.core.calls import call, names_taken, parameters_of
from truetune.core.config import Config
from truetune.core.errors import InputError, kind_of, suggest
from truetune.core.notices import Kind, Notice
from truetune.space.space import Space

PARAMETER = "implementation"
_MOST_CONFIGS = 200_000  # with several implementations, the configs are listed


class Deferred(ABC):
    """Stands for a function that only a worker may load, since loading it runs code that is not trusted."""

    @abstractmethod
    def new_side(self) -> sides.Side:
        """Run the function's file, and return a side that starts with what that has changed."""

    @abstractmethod
    def loaded(self) -> Callable[..., Any]:
        """Return the function. The side from `new_side` is in place while this runs."""

    def __call__(self, **values: Any) -> Any:
        """Call the function. This signature accepts any name, since the real one is unknown until it is loaded."""
        return call(self.loaded(), values, "the function")


class _Loaded(NamedTuple):
    function: Callable[..., Any]
    side: sides.Side
    switches: dict[str, dict[str, Any]]  # of torch and JAX, that loading it has set


class Implementations:
    def __init__(self, given: Any, setup: Callable[..., Any] | None) -> None:
        self.is_choice = isinstance(given, Mapping)
        self.by_name: dict[str, Callable[..., Any]] = dict(given) if self.is_choice else {"": given}
        self.setup = setup
        self._loaded: dict[str, _Loaded] = {}  # by name, in a worker
        if not self.by_name or not all(isinstance(name, str) for name in self.by_name):
            raise InputError('tt.Function takes a function, or a dictionary such as {"torch": f, "triton": g}.')
        for function in self.functions:
            if hasattr(function, "arg_names"):
                raise InputError("a Triton kernel needs a grid. Use tt.TritonKernel, or a function that launches it.")
            if not callable(function):
                raise InputError(f"tt.Function takes functions, not {kind_of(function)}.")
        self.name = "_or_".join(self.by_name) or _name_of(given)

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [*self.by_name.values(), *([] if self.setup is None else [self.setup])]

    def chosen(self, config: Config) -> Callable[..., Any]:
        return self._load(config).function

    def entered(self, config: Config, settings: Settings) -> Callable[..., Any]:
        """Return a config's function, with the caller's settings in place and its own changes on top of those."""
        sides.leave()
        if self._name_in(config) not in self._loaded:
            settings.apply()
        function, side, switches = self._load(config)
        if any(value is not None for name, value in config.items() if name != PARAMETER):
            side.values |= {name: dict(each) for name, each in switches.items()}  # other configs share the side
        settings.apply()
        sides.enter(side)
        return function

    def resume(self, config: Config) -> None:
        """Put a config's side back in place, to repeat a call."""
        sides.enter(self._load(config).side)

    def _name_in(self, config: Config) -> str:
        return str(config[PARAMETER]) if self.is_choice else ""

    def _load(self, config: Config) -> _Loaded:
        name = self._name_in(config)
        if name not in self._loaded:
            function = self.by_name[name]
            if isinstance(function, Deferred):
                side = function.new_side()
                with sides.loading(side):
                    function = function.loaded()
            else:
                side = sides.side_of(function)
            self._loaded[name] = _Loaded(function, side, {each: dict(side.values[each]) for each in ("torch", "jax")})
        return self._loaded[name]

    def label(self, config: Config) -> str:
        return str(config[PARAMETER]) if self.is_choice else self.name

    def needs_setup(self, function: Callable[..., Any], given: Iterable[str]) -> bool:
        """Return whether to run `setup` for a function. Among several, one that takes only `given` names is spared."""
        if self.setup is None:
            return False
        return not self.is_choice or _takes_all(function) or bool(_names(function) - set(given))

    def parameters_taken(self, space: Space) -> set[str]:
        taken = (name for each in self.functions for name in _among(each, space.parameters))
        return {*taken, PARAMETER} if self.is_choice else set(taken)

    def widened(self, space: Space, given: Callable[[], Collection[str]]) -> Space:
        """Add the choice of implementation. A parameter is None in the configs of a function that does not take it."""
        if not self.is_choice:
            return space
        if unknown := set(space.parameters.get(PARAMETER, ())) - self.by_name.keys():
            name = min(unknown, key=str)
            raise InputError(f"the space names the implementation {name!r}. {suggest(str(name), self.by_name)}")
        listed = list(islice(space, _MOST_CONFIGS + 1))
        if len(listed) > _MOST_CONFIGS:
            raise InputError(f"with several implementations, a space may have {_MOST_CONFIGS:,} configs. Narrow it.")
        known = given() if self.setup else ()
        own = {name: self._own_parameters(function, space, known) for name, function in self.by_name.items()}

        def as_taken(config: Config, name: str) -> Config:
            values = {each: config[each] if each in own[name] else None for each in config if each != PARAMETER}
            return Config({PARAMETER: name, **values})

        configs = [as_taken(each, name) for name in own for each in listed if each.get(PARAMETER, name) == name]
        default = space.default and as_taken(space.default, space.default.get(PARAMETER, next(iter(own))))
        return space._with(configs, default or configs[0])

    def _own_parameters(self, function: Callable[..., Any], space: Space, given: Collection[str]) -> set[str]:
        through_setup = self.setup if self.needs_setup(function, [*given, *space.parameters]) else None
        return {name for each in (function, through_setup) if each for name in _among(each, space.parameters)}

    def check_names(self, space: Space, case: Case) -> list[Notice]:
        """Refuse a function that takes what nothing gives, and return a notice for each parameter that none takes."""
        arguments = [each.name for each in case.arguments]
        if clashes := space.parameters.keys() & arguments:
            name = min(clashes)
            raise InputError(f"{name} is both a parameter and an argument. Rename one.")
        known = list(chain(arguments, space.parameters, case.workload.values))
        known = [name for name in known if not (self.is_choice and name == PARAMETER)]
        if self.setup:
            names_taken(self.setup, known, "setup")  # the functions may also take whatever names it returns
        else:
            for name, function in self.by_name.items():
                names_taken(function, known, name or self.name)
        taken = self.parameters_taken(space)
        idle = [name for name in space.parameters if name not in taken]
        return [Notice(Kind.UNUSED_BY_FUNCTIONS, name=name) for name in idle]


def _name_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__)).strip("<>")


def _names(function: Callable[..., Any]) -> set[str]:
    return {each.name for each in parameters_of(function)}


def _takes_all(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in parameters_of(function))


def _among(function: Callable[..., Any], names: Iterable[str]) -> set[str]:
    return set(names) if _takes_all(function) else _names(function).intersection(names)
