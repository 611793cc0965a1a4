"""Replacing an attribute of another library's object for a while."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from inspect import getattr_static, isdatadescriptor

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of an instance, class or module, and afterwards leave the owner exactly as it was.

    An attribute that was inherited is inherited again, and one that was absent is absent again.
    """
    if isdatadescriptor(getattr_static(type(owner), name, None)):  # a slot or a property, which `vars` does not hold
        before = getattr(owner, name, _ABSENT)
    else:
        before = vars(owner).get(name, _ABSENT)  # `getattr` would unwrap a staticmethod or a classmethod
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            with suppress(AttributeError):  # the block removed it
                delattr(owner, name)
        else:
            setattr(owner, name, before)
