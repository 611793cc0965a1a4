"""Choosing benchmarks and jobs by name, as `-R` does."""

import re
from collections.abc import Sequence

from truetune.core.errors import InputError, suggest


def matching(pattern: str, names: Sequence[str], what: str) -> list[str]:
    """Return the names that start with a match. Raise `InputError` if there are none.

    >>> matching("cub.*sum", ["cub.reduce.sum", "thrust.cub.sum"], "benchmark")
    ['cub.reduce.sum']
    """
    try:
        chosen = list(filter(re.compile(pattern).match, names))
    except re.error as error:
        raise InputError(f"-R {pattern} is not a regular expression: {error}.") from None
    if not chosen:
        raise InputError(f"-R {pattern} matches the start of no {what}'s name. {suggest(pattern, names)}")
    return chosen
