"""Converting between `triton.Config` and the configs of a space."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import triton

from truetune.backends.triton import LAUNCH_OPTIONS
from truetune.backends.triton.identity import identity, plain
from truetune.core.config import Config
from truetune.keys.digest import code_of, digest
from truetune.space.space import Space


def to_triton(config: Mapping[str, Any]) -> Any:
    options = {name: config[name] for name in LAUNCH_OPTIONS if config.get(name) is not None}
    return triton.Config({name: value for name, value in config.items() if name not in LAUNCH_OPTIONS}, **options)


class ConfigList:
    """The configs of one tuning, as a space and as Triton's objects."""

    def __init__(self, configs: Sequence[Any], unpruned: Sequence[Any], space: Space | None = None) -> None:
        """With a `space`, that is searched instead of `configs`."""
        known = [*unpruned, *configs]
        self._names = list(space.parameters if space else {name: None for each in known for name in each.all_kwargs()})
        self._hooks_differ = len({code_of(each.pre_hook) for each in known}) > 1
        self._ambiguous = set() if space else _ambiguous_among(known)
        self._listed = {} if space else {self.describe(config): config for config in configs}
        self.space = space or Space.of(self._listed)

    def describe(self, config: Any) -> Config:
        """Return a `triton.Config` as a config of the space. Calling this object does the reverse."""
        values = config.all_kwargs()
        hook = {"pre_hook": config.pre_hook and digest(code_of(config.pre_hook))[:8]} if self._hooks_differ else {}
        return Config({name: self._shown(name, values.get(name)) for name in self._names} | hook)

    def completed(self, config: Config) -> Config:
        """Return the listed config that has all the values of another. `torch.compile` adds those of heuristics."""
        if config in self.space:
            return config
        return next((each for each in self._listed if config.items() <= each.items()), config)

    def _shown(self, name: str, value: Any) -> Any:
        """Keep apart values that are equal or look alike, such as 1 and 1.0, or two functions of one name."""
        shown = plain(value)
        if (name, shown) not in self._ambiguous or type(value) in (int, str):
            return shown
        return f"{shown}#{digest(identity(value))[:6]}" if isinstance(shown, str) else str(shown)

    def fingerprint(self) -> str:
        values = [(identity(tuple(each.kwargs.values())), code_of(each.pre_hook)) for each in self._listed.values()]
        return digest(self.space.fingerprint(), self.space.default, values)

    def __call__(self, config: Config) -> Any:
        return self._listed.get(config) or to_triton(config)

    def __getstate__(self) -> dict[str, Any]:
        """A worker only looks configs up, and the space's rules need not be picklable."""
        return {"_listed": self._listed}


def _ambiguous_among(configs: Sequence[Any]) -> set[tuple[str, Any]]:
    """Return each name and plain value that stands for more than one value in the configs."""
    alike: dict[tuple[str, Any], set[str]] = defaultdict(set)
    for config in configs:
        for name, value in config.kwargs.items():
            alike[name, plain(value)].add(identity(value))
    return {look for look, values in alike.items() if len(values) > 1}
