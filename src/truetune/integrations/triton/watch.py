"""A pick that a later call with the same key may have to check again."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from truetune.backends.triton.call import Call
from truetune.backends.triton.internals import current_device
from truetune.integrations.triton.keys import outline
from truetune.integrations.triton.outcome import Outcome

# A program whose shapes or scalars keep changing cannot pay for a check on every call. After so many checks, only a
# call with a less divisible or a much smaller or larger number gets one, since that is where most configs go wrong.
_MOST_OUTLINES, _MOST_REMEMBERED, _WIDEST_BLOCK = 16, 4096, 1 << 13
_EVERY_CALL = 32  # after so many calls, blank inputs are looked at ever more rarely


def outline_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return outline((*args, *kwargs.values()))


def _traits(outline: Any, place: tuple[int, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Yield, for each whole number in an outline, its magnitude and each power of two that does not divide it."""
    if isinstance(outline, tuple):
        for index, each in enumerate(outline):
            yield from _traits(each, (*place, index))
    elif isinstance(outline, int):
        yield place, "digits", outline.bit_length() // 2
        yield from ((place, 1 << bits) for bits in range(_WIDEST_BLOCK.bit_length()) if outline % (1 << bits))


class Watch:
    """A stored pick is checked for other shapes and scalars, and one that was checked on blank values for real ones."""

    def __init__(self) -> None:
        self._outcome = Outcome(None)
        self._outlines: set[Any] = set()  # those that need no check
        self._traits: set[Any] = set()  # of those that were checked
        self._calls = self._checks = 0
        self._minds_outlines = self._minds_values = False

    def note(self, outcome: Outcome, checked: Any) -> bool:
        """Take the outcome for a call with the outline `checked`. Return whether there is more to watch for."""
        if outcome.config is not self._outcome.config:
            self._outlines, self._traits = set(), set()
        self._outlines.add(checked)
        self._traits.update(_traits(checked))
        self._outcome, self._checks = outcome, self._checks + 1
        was_checked = outcome.is_stored and outcome.result is not None and outcome.result.verified != "none"
        self._minds_outlines = was_checked or outcome.is_void
        self._minds_values = bool(outcome.is_void or outcome.blanks or outcome.lacked_memory)
        return self._minds_outlines or self._minds_values

    @property
    def is_unverified(self) -> bool:
        return self._outcome.is_void and self._outcome.result is not None and self._outcome.result.verified == "none"

    @property
    def is_stuck(self) -> bool:
        """Whether so many calls have proved nothing that the user should know."""
        return self.is_unverified and self._calls >= _EVERY_CALL

    def covers(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Return whether a call surely needs no check. This is asked on every launch."""
        return not self._minds_values and outline_of(args, kwargs) in self._outlines

    def is_due(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if self._minds_outlines and (given := outline_of(args, kwargs)) not in self._outlines:
            if self._checks < _MOST_OUTLINES or not self._traits.issuperset(_traits(given)):
                return True
            if len(self._outlines) < _MOST_REMEMBERED:
                self._outlines.add(given)
        self._calls += 1
        is_rare_call = self._calls.bit_count() == 1
        if not self._outcome.blanks:
            return self._minds_values and is_rare_call
        return (is_rare_call or self._calls < _EVERY_CALL) and self._has_values(kernel, args, kwargs)

    def _has_values(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        from truetune.backends.triton.evidence import blank_among
        from truetune.devices.torch.instruments import instruments
        from truetune.devices.torch.modes import plain_torch

        device, blanks = current_device(), self._outcome.blanks
        with plain_torch(device), instruments(device, hot=True) as (memory, _):
            return blank_among(Call.of(kernel, args, kwargs, device), blanks, memory) != blanks
