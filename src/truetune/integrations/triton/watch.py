"""Which calls of one key its pick has been checked on, and so which of them may run it without another check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.capture.call import LiveCall
from truetune.core.config import Config
from truetune.integrations.triton.outcome import Outcome
from truetune.integrations.triton.outlines import Outline, Signature, ValueTraits
from truetune.toolchain.triton.internals import current_device

# A program whose shapes or scalars keep changing cannot pay for a check on every call. After so many checks, only a
# call of a new kind gets one.
_MOST_OUTLINES = 16
MOST_REMEMBERED = 1 << 14  # entries in a cache of calls, which is then emptied
_EVERY_CALL = 32  # blank inputs are looked at on so many calls, and then only when the count is a power of two


@dataclass
class Doubt:
    """An inconclusive check, to be repeated on a later call. It had too little memory, or blank (constant) inputs."""

    outcome: Outcome
    outline: Outline
    calls: int = 0  # since the first such check

    @property
    def config(self) -> Any | None:
        """The config that later calls may run meanwhile, or None if the check proved nothing at all."""
        return None if self.outcome.is_void else self.outcome.config

    @property
    def is_stuck(self) -> bool:
        """Whether so many calls have proved nothing that the user should know."""
        return self.outcome.is_void and self.calls >= _EVERY_CALL

    def skips_look(self) -> bool:
        """Return whether a call may go without a look at its inputs, and if so, count it."""
        calls = self.calls + 1
        if calls.bit_count() == 1 or (calls < _EVERY_CALL and self.outcome.blanks):
            return False
        self.calls = calls
        return True

    def is_worth_a_check(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Count a call, and look at its inputs. It is worth a check unless the blank ones are as they were."""
        from truetune.capture.blanks import blanks_among
        from truetune.devices.torch.instruments import instruments
        from truetune.devices.torch.modes import plain_torch

        self.calls += 1
        if not (blanks := self.outcome.blanks):
            return True
        with plain_torch(device := current_device()), instruments(device, hot=True) as (memory, _):
            return blanks_among(LiveCall.of(kernel, args, kwargs, device), blanks, memory) != blanks


class _Kinds:
    """The kinds of call that some checks of one config have covered."""

    def __init__(self, signature: Signature, config: Any) -> None:
        self._signature, self._traits = signature, ValueTraits(config.kwargs.values())
        self._seen: set[Any] = set()  # traits
        self._covered: set[tuple[str, Any]] = set()  # the arguments whose traits have all been seen

    def add(self, outline: Outline) -> None:
        for name, entry in self._signature.parts(outline):
            self._seen.update(self._traits_of(name, entry))

    def cover(self, outline: Outline) -> bool:
        if len(self._covered) > MOST_REMEMBERED:
            self._covered.clear()
        for part in self._signature.parts(outline):
            if part not in self._covered:
                if not self._seen.issuperset(self._traits_of(*part)):
                    return False
                self._covered.add(part)
        return True

    def _traits_of(self, name: str, entry: Any) -> Any:
        return [(name, entry)] if name in self._signature.constants else self._traits.of(name, entry)


class Watch:
    """The checks of one key's `pick`: the `triton.Config` that was tuned for it or, with tuning off, the nearest."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self.pick: Any = None
        self.first: Any = None  # what runs where the pick has not been checked, once that is known
        self.refused: frozenset[Config] = frozenset()
        self.is_proved = False  # the pick was tuned and checked on real values, so a new kind needs no tuning
        self.has_launched = False
        self.was_looked_up = False  # with tuning off: the stored and shipped picks have been searched
        self._passed: dict[Outline, Any] = {}  # the config that passed on each, which may be an earlier pick
        self._doubts: dict[Outline, Doubt] = {}
        self._serves_all = False  # no check can be made

    def offer(self, pick: Any) -> None:
        """Take a pick that no check has covered yet."""
        self.pick, self._doubts = pick, {}
        self._checks = 0  # of distinct outlines
        self._passed_kinds, self._doubted_kinds = _Kinds(self._signature, pick), _Kinds(self._signature, pick)

    def note(self, outcome: Outcome, outline: Outline) -> None:
        """Take the outcome of a check or a tuning."""
        if self.pick is None or (outcome.config != self.pick and not outcome.lacked_memory):
            self.offer(outcome.config)
        if outcome.refused is not None:
            self.refused, self.first = outcome.refused, None
        if outcome.result:
            self.is_proved = not (outcome.is_void or outcome.is_unchecked)
        self._serves_all = outcome.is_unchecked and not outcome.lacked_memory
        # Once calls go by their kind, all share one count of calls, because each repeat is a whole check.
        earlier = self.doubt_on(outline) or (self._latest if self._checks >= _MOST_OUTLINES else None)
        if not self._doubts.pop(outline, None):
            self._checks += 1
        if not outcome.lacked_memory:  # so there may be room for other calls too
            self._doubts = {each: doubt for each, doubt in self._doubts.items() if not doubt.outcome.lacked_memory}
        if outcome.is_void or outcome.blanks or outcome.lacked_memory:
            self._doubts[outline] = Doubt(outcome, outline, earlier.calls if earlier else 0)
            self._doubted_kinds.add(outline)
        else:
            self._passed[outline] = outcome.config
            self._passed_kinds.add(outline)

    def passed(self, outline: Outline, by_kind: bool = False) -> Any | None:
        """Return the config that a call may run without a check, or None.

        A check of another call of its kind is enough after `_MOST_OUTLINES` checks, or at once with `by_kind`.
        """
        if self._serves_all:
            return self.pick
        if outline in self._passed or self.pick is None:
            return self._passed.get(outline)
        goes_by_kind = by_kind or self._checks >= _MOST_OUTLINES
        return self.pick if goes_by_kind and self._passed_kinds.cover(outline) else None

    def doubt_on(self, outline: Outline) -> Doubt | None:
        """Return this outline's doubt. Failing that, return the latest if it lacked memory or this kind has one."""
        if outline in self._doubts or not (latest := self._latest):
            return self._doubts.get(outline)
        goes_by_kind = self._checks >= _MOST_OUTLINES and self._doubted_kinds.cover(outline)
        return latest if goes_by_kind or latest.outcome.lacked_memory else None

    @property
    def _latest(self) -> Doubt | None:
        return next(reversed(self._doubts.values()), None)
