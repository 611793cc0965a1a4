"""The wording of what a check finds."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import RETURN, Role
from truetune.core.memory import CHUNK, Region, Tally
from truetune.core.notices import Kind, Notice
from truetune.core.trial import Failure, Status
from truetune.verify.buffer import Buffer
from truetune.verify.chunks import Chunks
from truetune.verify.limits import allowed
from truetune.verify.spec import SharedView
from truetune.verify.values import decode

_FEW_INTEGERS = 0.01  # where a smaller share than this differs, they may be floats that were rounded the other way


def _extent(buffer: Buffer, tally: Tally) -> str:
    size = buffer.dtype.size if buffer.layout.record is None else buffer.layout.itemsize
    count = math.ceil(tally.count * buffer.dtype.size / size)
    return f"{count:,} of {buffer.spec.size // size:,} elements of {buffer.name}"


def place(buffer: Buffer, tally: Tally) -> str:
    return buffer.name + buffer.layout.index_at(buffer.byte_in_whole(tally.first * buffer.dtype.size))


def out_of_bounds(buffer: Buffer, after: bool, tally: Tally) -> Failure:
    byte = buffer.spec.size + tally.first if after else tally.first - buffer.place.guards[0].size
    size, side = buffer.layout.itemsize, "past the end" if after else "before the start"
    detail = f"it wrote {side} of {buffer.name}, at element {byte // size:,} of {buffer.spec.size // size:,}."
    return Failure(Status.OUT_OF_BOUNDS, detail)


def modified_input(buffer: Buffer, tally: Tally) -> Failure:
    detail = f"{_extent(buffer, tally)} were changed, starting at {place(buffer, tally)}. {_to_write(buffer)}"
    return Failure(Status.MODIFIED_INPUT, detail)


def strayed(buffer: Buffer, strays: Chunks) -> Failure:
    """Describe a change to a pool that only its digests show."""
    start = buffer.name + buffer.layout.index_at(int(strays[0]) * CHUNK)
    changed = f"it changed {len(strays):,} of the {CHUNK:,}-byte chunks of {buffer.name}, starting with that of {start}"
    if buffer.is_fixed:
        return Failure(Status.MODIFIED_INPUT, f"{changed}. That is the program's own array, as no copy fitted.")
    if buffer.role is Role.IN:
        return Failure(Status.MODIFIED_INPUT, f"{changed}. {_to_write(buffer)}")
    return Failure(Status.WRONG, f"{changed}, which should have stayed as they were.")


def _to_write(buffer: Buffer) -> str:
    return f"If the kernel is meant to write {buffer.name}, pass it as tt.Out, tt.InOut or tt.Scratch."


def unwritten(buffer: Buffer, tally: Tally) -> Failure:
    advice = f"If the kernel adds into {buffer.name} or is meant to write only part of it, pass it as tt.InOut."
    detail = f"{_extent(buffer, tally)} were never written, starting at {place(buffer, tally)}. {advice}"
    return Failure(Status.UNWRITTEN, detail)


def covers_less(buffer: Buffer, tally: Tally, by_adopted: bool) -> Failure:
    detail = f"it leaves {_extent(buffer, tally)} unwritten that other configs write, from {place(buffer, tally)}."
    return Failure(Status.UNWRITTEN, detail, covers_more=by_adopted)


def difference(buffer: Buffer, tally: Tally, got: Region, want: Region) -> str:
    """Describe the first element that is outside the tolerance, with its error beside the limit."""
    size = buffer.dtype.size
    seen, right = (
        decode(buffer.memory.download(side.part(tally.first * size, size)), buffer.dtype)[0].item()
        for side in (got, want)
    )
    text = f"{_extent(buffer, tally)} differ, starting at {place(buffer, tally)}: "
    if buffer.spec.name == RETURN:
        text = f"{buffer.name} differs: "
    if buffer.dtype.kind != "f":
        return f"{text}{seen} instead of {right}.{_advice_on_rounding(buffer, tally, abs(seen - right))}"
    digits = 15 if size == 8 else 8
    text += f"{seen:.{digits}g} instead of {right:.{digits}g}"
    wide, moves = buffer.dtype.wide, buffer.scale.moves
    move = moves and decode(buffer.memory.download(moves.part(tally.first * wide.size, wide.size)), wide)
    with np.errstate(all="ignore"):
        error, limit = abs(seen - right), allowed(np.array([right]), buffer.limit, move)[0]
    return f"{text} (error {error:.2g}, limit {limit:.2g})." if error < float("inf") else f"{text}."


def view_difference(view: SharedView, tally: Tally) -> str:
    layout = view.layout
    first = view.name + layout.index_at((layout.offset + tally.first) * layout.itemsize)
    return f"{tally.count:,} of {math.prod(layout.shape):,} elements of {view.name} differ, starting at {first}."


def biased(buffer: Buffer, gain: float, offset: float) -> str:
    if abs(gain) >= abs(offset):
        return f"{buffer.name} is {abs(gain):.1%} too {'large' if gain > 0 else 'small'} as a whole."
    return f"{buffer.name} is too {'high' if offset > 0 else 'low'} as a whole, by {abs(offset):.1%} of its size."


def _advice_on_rounding(buffer: Buffer, tally: Tally, error: int) -> str:
    """Return advice where an output of small integers looks like floats that were rounded the other way."""
    size = buffer.dtype.size
    is_small_integer = size <= 2 and buffer.dtype.kind != "b"
    are_few = tally.count < _FEW_INTEGERS * buffer.spec.size / size
    if is_small_integer and are_few and error == 1 and not buffer.limit.atol:
        return f" If they are rounded floats, tolerance={{{buffer.name!r}: (0, 1)}} lets them differ by one."
    return ""


def field_difference(buffer: Buffer, field: str, got: NDArray[Any], want: NDArray[Any], wrong: NDArray[Any]) -> str:
    """Describe the first wrong field. Each array has a row for each struct, and a column for each value in it."""
    size, rows, first = buffer.layout.itemsize, wrong.any(axis=1), wrong.argmax()
    tally = Tally(int(rows.sum()) * size, int(rows.argmax()) * size, 0.0)
    first_place = buffer.name + buffer.layout.index_at(tally.first)
    values = f"{got.flat[first]!s} instead of {want.flat[first]!s}"
    return f"{_extent(buffer, tally)} differ, starting at {first_place}{field}: {values}."


def unstable(difference: str) -> Failure:
    return Failure(Status.UNSTABLE, f"its result varies between launches on the same input: {difference}")


def reads_poison(buffer: Buffer, difference: str) -> Failure:
    cause = "It reads memory outside its arrays."
    if buffer.role is Role.OUT:
        cause = (
            f"It reads {buffer.name} before writing it, or reads outside its arrays. "
            f"If it adds into {buffer.name}, pass zeros as tt.InOut."
        )
    return Failure(Status.WRONG, f"{difference} {cause}")


def blind(name: str, by_compare: bool, corruption: str) -> Notice:
    return Notice(Kind.BLIND_COMPARE if by_compare else Kind.BLIND_TOLERANCE, name=name, corruption=corruption)
