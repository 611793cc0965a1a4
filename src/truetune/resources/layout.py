"""The C++ rules for the size of structs, unions and arrays."""

from dataclasses import dataclass


def ceil_div(count: int, step: int) -> int:
    """Return how many steps cover `count`."""
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    """Return the least multiple of `step` that is not below `count`."""
    return ceil_div(count, step) * step


@dataclass(frozen=True)
class TypeSize:
    """A type's `sizeof` and `alignof`."""

    size_bytes: int
    align_bytes: int


EMPTY = TypeSize(1, 1)


def scalar(size_bytes: int) -> TypeSize:
    """Return the layout of a number, which is aligned to its size."""
    return TypeSize(size_bytes, size_bytes)


def array(element: TypeSize, elements: int) -> TypeSize:
    """Return the layout of `element[elements]`."""
    return TypeSize(element.size_bytes * elements, element.align_bytes)


def struct(*members: TypeSize, align_bytes: int = 1) -> TypeSize:
    """Return the layout of members that follow each other.

    >>> struct(scalar(1), scalar(8), scalar(2))
    TypeSize(size_bytes=24, align_bytes=8)
    """
    end_bytes = 0
    for member in members:
        end_bytes = round_up(end_bytes, member.align_bytes) + member.size_bytes
        align_bytes = max(align_bytes, member.align_bytes)
    return TypeSize(round_up(end_bytes, align_bytes), align_bytes)


def union(*members: TypeSize) -> TypeSize:
    """Return the layout of members that overlap."""
    align_bytes = max(member.align_bytes for member in members)
    return TypeSize(round_up(max(member.size_bytes for member in members), align_bytes), align_bytes)
