"""The start of a space, as far as it can be reached quickly."""

from contextlib import suppress
from itertools import islice

from truetune.core.config import Config
from truetune.space.rules import TooMuchWorkError, Walk, clauses_of
from truetune.space.space import Space

_WORK = 600_000  # about a fifth of a second


def first_configs(space: Space, count: int) -> list[Config]:
    """Return the first configs in space order: fewer, or none, where tight rules on a vast space hide them."""
    if space.size is not None:
        return list(islice(space, count))
    clauses = [clause for rule in space.where for clause in clauses_of(rule, space.parameters)]
    found: list[Config] = []
    with suppress(TooMuchWorkError):
        for config in islice(Walk(space.parameters, clauses, _WORK), count):
            found.append(Config(config))
    return found
