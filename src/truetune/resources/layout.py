"""The C++ rules for the size of structs, unions and arrays."""

from dataclasses import dataclass


def ceil_div(count: int, step: int) -> int:
    """Return how many steps cover `count`."""
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    """Return the least multiple of `step` that is not below `count`."""
    return ceil_div(count, step) * step


@dataclass(frozen=True)
class Layout:
    """A type's `sizeof` and `alignof`."""

    size_bytes: int
    align_bytes: int


EMPTY = Layout(1, 1)


def scalar(size_bytes: int) -> Layout:
    """Return the layout of a number, which is aligned to its size."""
    return Layout(size_bytes, size_bytes)


def array(element: Layout, elements: int) -> Layout:
    """Return the layout of `element[elements]`."""
    return Layout(element.size_bytes * elements, element.align_bytes)


def struct(*members: Layout, align_bytes: int = 1) -> Layout:
    """Return the layout of members that follow each other.

    >>> struct(scalar(1), scalar(8), scalar(2))
    Layout(size_bytes=24, align_bytes=8)
    """
    end_bytes = 0
    for member in members:
        end_bytes = round_up(end_bytes, member.align_bytes) + member.size_bytes
        align_bytes = max(align_bytes, member.align_bytes)
    return Layout(round_up(end_bytes, align_bytes), align_bytes)


def union(*members: Layout) -> Layout:
    """Return the layout of members that overlap."""
    align_bytes = max(member.align_bytes for member in members)
    return Layout(round_up(max(member.size_bytes for member in members), align_bytes), align_bytes)
