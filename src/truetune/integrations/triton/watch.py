"""A pick that a later call with the same key may have to check again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.backends.triton.call import Call
from truetune.backends.triton.internals import current_device
from truetune.integrations.triton.outcome import Outcome
from truetune.integrations.triton.outlines import outline_of, traits_of

# A program whose shapes or scalars keep changing cannot pay for a check on every call. After so many checks, only a
# call with a less divisible or a much smaller or larger number gets one, since that is where most configs go wrong.
_MOST_OUTLINES, _MOST_REMEMBERED = 16, 4096
_EVERY_CALL = 32  # after so many calls, blank inputs are looked at ever more rarely


@dataclass
class _Doubt:
    """A check that must be made again, since it had blank values or too little memory."""

    blanks: frozenset[str] = frozenset()  # the inputs that held only zeros and NaN
    calls: int = 0

    def is_due(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        self.calls += 1
        is_rare_call = self.calls.bit_count() == 1
        if not self.blanks:
            return is_rare_call
        return (is_rare_call or self.calls < _EVERY_CALL) and self._has_values(kernel, args, kwargs)

    def _has_values(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        from truetune.backends.triton.evidence import blank_among
        from truetune.devices.torch.instruments import instruments
        from truetune.devices.torch.modes import plain_torch

        device = current_device()
        with plain_torch(device), instruments(device, hot=True) as (memory, _):
            return blank_among(Call.of(kernel, args, kwargs, device), self.blanks, memory) != self.blanks


class Watch:
    """A stored pick is checked for other shapes and scalars, and one that was checked on blank values for real ones."""

    def __init__(self) -> None:
        self._outcome = Outcome(None)
        self._passed: set[Any] = set()  # the outlines that need no check
        self._doubts: dict[Any, _Doubt] = {}  # by outline
        self._retry = _Doubt()  # is shared by all with no blank input to look at, since each try is a whole check
        self._latest = self._retry  # serves the outlines that get no check of their own
        self._passed_traits: set[Any] = set()
        self._tried_traits: set[Any] = set()  # also of the checks that left a doubt
        self._doubted_calls = self._checks = 0
        self._minds_outlines = False

    def note(self, outcome: Outcome, checked: Any) -> bool:
        """Take the outcome for a call with the outline `checked`. Return whether there is more to watch for."""
        if self._checks and outcome.config != self._outcome.config:
            self._passed, self._passed_traits, self._tried_traits, self._doubts = set(), set(), set(), {}
        self._outcome, self._checks = outcome, self._checks + 1
        self._tried_traits.update(traits_of(checked))
        if has_doubt := bool(outcome.is_void or outcome.blanks or outcome.lacked_memory):
            calls = self._doubts.get(checked, _Doubt()).calls
            self._latest = self._doubts[checked] = _Doubt(outcome.blanks, calls) if outcome.blanks else self._retry
        else:
            self._passed.add(checked)
            self._passed_traits.update(traits_of(checked))
        is_verified = outcome.result is not None and outcome.result.verified != "none"
        self._minds_outlines = outcome.is_void or (is_verified and (outcome.is_stored or outcome.replaces_stored))
        return self._minds_outlines or has_doubt

    @property
    def is_unverified(self) -> bool:
        return self._outcome.is_void and self._outcome.result is not None and self._outcome.result.verified == "none"

    @property
    def is_stuck(self) -> bool:
        """Whether so many calls have proved nothing that the user should know."""
        return self.is_unverified and self._doubted_calls >= _EVERY_CALL

    def covers(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Return whether a call surely needs no check. This is asked on every launch."""
        return outline_of(args, kwargs) in self._passed

    def is_due(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if (given := outline_of(args, kwargs)) in self._passed:
            return False
        if self._minds_outlines and given not in self._doubts:
            traits = set(traits_of(given))
            if self._checks < _MOST_OUTLINES or not traits <= self._tried_traits:
                return True
            if traits <= self._passed_traits:
                if len(self._passed) < _MOST_REMEMBERED:
                    self._passed.add(given)
                return False
        self._doubted_calls += 1
        return self._doubts.get(given, self._latest).is_due(kernel, args, kwargs)
