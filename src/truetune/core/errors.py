"""The one way to refuse bad input. A bad variant is not an error: it is a `Failure`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """A job, file or option cannot be used. The message gives the place, the fact and the way out."""


class MachineError(InputError):
    """The machine is at fault, as with a full disk. That says nothing of any config, so it always ends the run."""


class MissingExtraError(InputError, AttributeError):
    """A name of the package needs a library that is not installed. To `help` and `hasattr`, the name is absent."""


@contextmanager
def placed(place: object) -> Iterator[None]:
    """Name the file that an error comes from."""
    try:
        yield
    except InputError as error:
        kind = MachineError if isinstance(error, MachineError) else InputError
        raise kind(f"{place}: {error}") from None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or lists them.

    >>> suggest("UNROL", ["TILE", "UNROLL"])
    'Did you mean UNROLL?'
    """
    names = list(dict.fromkeys(known))
    return nearest(name, names).strip() or (f"The choices are: {', '.join(names)}." if names else "There are none.")


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence, with a space before it, that offers a known name close to this one; or nothing."""
    names = {other.lower(): other for other in known}
    close = get_close_matches(name.lower(), names, n=1)
    return f" Did you mean {names[close[0]]}?" if close else ""


def kind_of(value: object) -> str:
    """Return what a message calls a value of the wrong type.

    >>> kind_of([]), kind_of(1), kind_of(None)
    ('a list', 'an int', 'None')
    """
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"
