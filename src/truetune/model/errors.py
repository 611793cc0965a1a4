"""The one way to refuse bad input. A bad variant is not an error: it is a `Failure`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """A job, file or option cannot be used. The message gives the place, the fact and the way out."""


@contextmanager
def placed(place: object) -> Iterator[None]:
    """Name the file that an error comes from."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or lists them.

    >>> suggest("UNROL", ["TILE", "UNROLL"])
    'Did you mean UNROLL?'
    """
    names = {other.lower(): other for other in known}
    if close := get_close_matches(name.lower(), names, n=1):
        return f"Did you mean {names[close[0]]}?"
    return f"The choices are: {', '.join(names.values())}." if names else "There are none."
