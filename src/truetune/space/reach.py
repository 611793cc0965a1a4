"""Listing the first configs of a space, within a limit on the work."""

from contextlib import suppress
from itertools import islice

from truetune.core.config import Config
from truetune.space.rules import TooMuchWorkError, Walk
from truetune.space.space import QUICK_WORK, Space


def sample_of(space: Space) -> Config:
    """Return the default, else the first config. If that takes too long to find, take each first value."""
    if space.default is not None:
        return space.default
    first = first_configs(space, 1)
    return first[0] if first else Config({name: values[0] for name, values in space.parameters.items()})


def first_configs(space: Space, count: int) -> list[Config]:
    """Return up to `count` configs in space order. If the rules make them slow to find, return fewer, or none."""
    if space.size is not None:
        return list(islice(space, count))
    found: list[Config] = []
    with suppress(TooMuchWorkError):
        for config in islice(Walk(space.parameters, space._clauses, QUICK_WORK), count):
            found.append(Config(config))
    return found
