"""Between `triton.Config` and the configs of a space."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import triton

from truetune.backends.triton.kernel import LAUNCH_OPTIONS
from truetune.core.config import Config
from truetune.core.digest import code_of, digest
from truetune.space.space import Space


def plain(value: Any) -> Any:
    """Return a value as the store keeps it: the same in every process."""
    value = getattr(value, "value", value) if isinstance(value, triton.language.constexpr) else value
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if hasattr(value, "data_ptr"):
        return f"a tensor of shape {tuple(value.shape)}"
    return getattr(value, "__name__", None) or str(value)


def to_triton(config: Mapping[str, Any]) -> Any:
    options = {name: config[name] for name in LAUNCH_OPTIONS if config.get(name) is not None}
    return triton.Config({name: value for name, value in config.items() if name not in LAUNCH_OPTIONS}, **options)


class ConfigList:
    """The configs of one tuning, as a space and as Triton's objects."""

    def __init__(self, configs: Sequence[Any], everyone: Sequence[Any], space: Space | None = None) -> None:
        """`everyone` is the list before pruning. With a `space`, that is searched instead of the list."""
        known = [*everyone, *configs]
        self._names = list(space.parameters if space else {name: None for each in known for name in each.all_kwargs()})
        self._hooks = len({code_of(each.pre_hook) for each in known}) > 1
        self._listed = {} if space else {self.describe(config): config for config in configs}
        self.space = space or Space.of(self._listed)

    def describe(self, config: Any) -> Config:
        values = config.all_kwargs()
        hook = {"pre_hook": config.pre_hook and digest(code_of(config.pre_hook))[:8]} if self._hooks else {}
        return Config({name: plain(values.get(name)) for name in self._names} | hook)

    def __call__(self, config: Config) -> Any:
        return self._listed.get(config) or to_triton(config)
