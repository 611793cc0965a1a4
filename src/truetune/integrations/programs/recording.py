"""`truetune capture`, inside the program: count each kind of call, and save a few launches of it."""

import json
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from truetune.backends.triton.collectives import involves_peers
from truetune.capture.access import Access, read_access
from truetune.capture.call import LiveCall
from truetune.capture.saved import SavedLaunch
from truetune.capture.saving import has_same_constants, save, was_blank
from truetune.capture.source import NotCapturable
from truetune.capture.tiles import Grid
from truetune.devices.torch.devices import is_capturing
from truetune.devices.torch.memory import TorchMemory
from truetune.devices.torch.modes import plain_torch
from truetune.integrations.programs.calls import JitKernel, quick_key, reason_for, whole_grid
from truetune.integrations.programs.clock import Durations, Tag
from truetune.integrations.programs.files import launch_from, launch_json
from truetune.integrations.programs.journal import Journal
from truetune.integrations.programs.task import AsWritten, ProgramTask
from truetune.integrations.programs.trials import thread, trials
from truetune.integrations.triton.watch import MOST_REMEMBERED
from truetune.keys.digest import digest
from truetune.toolchain.triton import internals

# A program's first launches are often a warm-up, so a kind is saved again once its launches have grown by a factor.
_GROWTH, _GROWTH_AFTER_WARM_UP = 8, 1.25  # the second applies while all its saved launches had constant values
_KEPT = 2  # launches of a kind. The later one is timed, and the earlier one is a further check
_FIRST_KINDS = 4  # of each kernel, which are saved whatever that costs
_SHARE, _GRACE_S = 0.1, 1.0  # any further saving may take this share of the program's time, plus this long
_MOST_BYTES = 4 << 30  # that one process saves. Beyond them, a kind replaces those that have taken less time
_IN_GRAPHS = "it was launched only while a CUDA graph was captured, when no tensor can be read"
_PASSED_OVER = "there was no time or room left to save it"


@dataclass(eq=False)
class _Kind:
    """A kind of call of one kernel, in this process."""

    kernel: JitKernel
    name: str
    why_unsaved: str = _PASSED_OVER
    own: dict[str, Any] = field(default_factory=dict)  # the program's setting of all that may be tuned
    saved: list[tuple[str, SavedLaunch]] = field(default_factory=list)  # with the name of its call, the latest first
    registers: int = 0
    launches: int = 0
    next_save: float = 1  # the count of launches at which to save one

    @property
    def has_real_values(self) -> bool:
        return bool(self.saved) and not self.saved[0][1].is_blank


class Recording:
    """The handler of launches under `truetune capture`."""

    def __init__(self, task: ProgramTask, journal: Journal) -> None:
        assert journal.clock
        self._folder, self._journal, self._clock = Path(task.folder), journal, journal.clock
        self._kernels: dict[int, JitKernel] = {}  # by the `id` of the function
        self._kinds: dict[tuple[JitKernel, str], _Kind] = {}
        self._seen: dict[Any, tuple[_Kind, Tag]] = {}  # by kernel, grid and `quick_key`
        self._started, self._spent_s = time.monotonic(), 0.0  # the second is the time that saving has taken
        self._file_numbers, self._lock = count(), threading.Lock()
        journal.kernels = self._summary

    def launch(self, function: Any, args: Any, kwargs: dict[str, Any], grid: Any, as_written: AsWritten) -> Any:
        def launch() -> Any:
            return as_written(function, *args, grid=grid, warmup=False, **kwargs)

        if thread.is_in_a_trial:
            return launch()
        try:
            kernel = self._kernels.get(id(function)) or self._kernels.setdefault(id(function), JitKernel(function))
            grid = grid(kernel.named(args, kwargs)) if callable(grid) else grid
            sizes = whole_grid(grid)
            key = kernel, sizes, quick_key((*args, *kwargs.values()), kwargs)
            kind, tag = self._seen.get(key) or self._first_seen(key, kernel, args, kwargs, sizes)
        except Exception:  # if the program is at fault, the launch raises its own error
            return launch()
        kind.launches += 1
        if kind.launches < kind.next_save or 0 in sizes or not self._is_worth_saving(kind):
            return self._clock.timed(tag, launch)
        with self._lock:
            saved = self._save(kind, args, kwargs, sizes, as_written)
        returned = self._clock.timed(tag, launch)
        if saved:
            with self._lock:
                self._keep(kind, *saved)
        self._journal.write()
        return returned

    def _first_seen(self, key: Any, kernel: JitKernel, args: Any, kwargs: Any, grid: Grid) -> tuple[_Kind, Tag]:
        try:
            call = kernel.call(args, kwargs, grid)
            new = _Kind(kernel, call.kind, own=call.own)
        except Exception as error:
            new = _Kind(kernel, "", reason_for(error), next_save=float("inf"))
        kind = self._kinds.setdefault((kernel, new.name), new)
        compiled = kernel.function.run(*args, grid=grid, warmup=True, **kwargs)
        if len(self._seen) >= MOST_REMEMBERED:
            self._seen.clear()
        return self._seen.setdefault(key, (kind, Tag.of(kind, compiled, grid)))

    def _is_worth_saving(self, kind: _Kind) -> bool:
        """Return whether to save this launch. If the budget forbids that, the kind waits for twice the launches."""
        if is_capturing(internals.current_device()):
            if kind.next_save == 1:  # it has never been launched outside a graph
                kind.why_unsaved = _IN_GRAPHS
            return False
        kind.why_unsaved, kind.next_save = _PASSED_OVER, 2 * kind.launches
        others = [each for each in list(self._kinds.values()) if each.kernel is kind.kernel and each is not kind]
        is_needed = not kind.has_real_values and sum(bool(each.saved) for each in others) < _FIRST_KINDS
        return is_needed or self._spent_s <= _GRACE_S + _SHARE * (time.monotonic() - self._started)

    def _save(
        self, kind: _Kind, args: Sequence[Any], kwargs: dict[str, Any], grid: Grid, as_written: AsWritten
    ) -> tuple[str, SavedLaunch, LiveCall] | None:
        """Write a call's tensors to a file, before its launch changes them. Return None if nothing was saved."""
        kernel, started = kind.kernel, time.monotonic()
        path = self._folder / f"{self._journal.name}-{next(self._file_numbers)}.npz"
        try:
            with plain_torch(device := internals.current_device()), trials():
                call = kernel.call(args, kwargs, grid)
                live = LiveCall.of(kernel.function, (), call.values, device)
                if kind.saved and not kind.has_real_values and has_same_constants(live, kind.saved[0][1]):
                    kind.next_save = _GROWTH_AFTER_WARM_UP * kind.launches
                    return None
                if involves_peers(kernel.function, live, ()):
                    raise NotCapturable("other processes take part in its launches")
                if not self._has_room_for(kind):
                    return None
                compiled = internals.loaded(kernel.function, call.values)
                if compiled:
                    access, narrowing = read_access(internals.ir_of(compiled), live.passed), 0.0
                    kind.registers = internals.usage_of(compiled)["registers"]
                else:
                    access, narrowing = _traced(kernel.function, live, grid, as_written)
                return call.name, replace(save(live, access, grid, call.tiles, path), narrowing=narrowing), live
        except Exception as error:
            path.unlink(missing_ok=True)
            kind.why_unsaved = reason_for(error)
            kind.next_save = float("inf") if isinstance(error, NotCapturable) else _GROWTH * kind.launches
            return None
        finally:
            self._spent_s += time.monotonic() - started

    def _keep(self, kind: _Kind, name: str, launch: SavedLaunch, live: LiveCall) -> None:
        """Add a saved launch to its kind. This follows the launch, whose outputs show whether it was a warm-up."""
        try:
            with plain_torch(live.device), trials():
                launch = replace(launch, is_blank=was_blank(live, launch))
            (self._folder / f"{digest(kind.kernel.source)}.py").write_text(kind.kernel.source, encoding="utf-8")
            text = json.dumps(launch_json(launch))
            launch_from(json.loads(text), name)  # one that cannot be read back is dropped now, and spoils no job
            (self._folder / launch.values).with_suffix(".json").write_text(text)
        except Exception as error:
            kind.why_unsaved = reason_for(error)
            return
        every = [(name, launch), *kind.saved]
        with_real_values = [each for each in every if not each[1].is_blank]
        self._replace_saved(kind, with_real_values[:_KEPT] or every[:1])
        if launch.is_blank and kind.has_real_values:
            (self._folder / launch.values).unlink()
        kind.next_save = (_GROWTH if kind.has_real_values else _GROWTH_AFTER_WARM_UP) * kind.launches

    def _replace_saved(self, kind: _Kind, kept: list[tuple[str, SavedLaunch]]) -> None:
        dropped = [each for each in kind.saved if each not in kept]
        kind.saved = kept
        self._journal.write()  # first, since the journal must never name a file that is gone
        for _, launch in dropped:
            (self._folder / launch.values).unlink()

    def _has_room_for(self, kind: _Kind) -> bool:
        """Make room if need be, by dropping the saved launches of kinds that have taken less time than this one."""
        while sum(each.stat().st_size for each in self._folder.glob(f"{self._journal.name}-*.npz")) > _MOST_BYTES:
            least = min((each for each in list(self._kinds.values()) if each.saved), key=self._seconds)
            if self._seconds(least) >= self._seconds(kind):
                return False
            self._replace_saved(least, [])
        return True

    def _seconds(self, kind: _Kind) -> float:
        return self._clock.times.get(kind, Durations()).seconds

    def _summary(self) -> list[dict[str, Any]]:
        return [
            {
                "name": kind.kernel.name,
                "file": kind.kernel.function.fn.__code__.co_filename,
                "source": digest(kind.kernel.source),
                "kind": kind.name,
                "own": kind.own,
                "registers": kind.registers,
                "launches": max(kind.launches, self._clock.times.get(kind, Durations()).count),
                "seconds": self._seconds(kind),
                "saved": [[name, launch.values] for name, launch in kind.saved],
                "why_unsaved": kind.why_unsaved,
            }
            for kind in list(self._kinds.values())
        ]


def _traced(function: Any, call: LiveCall, grid: Grid, as_written: AsWritten) -> tuple[Access, float]:
    """Find what a launch reads and writes by running it on copies. Triton's interpreter has no IR that would tell."""
    from truetune.capture.trace import trace_access

    def launch(arguments: Any) -> None:
        as_written(function, grid=grid, warmup=False, **arguments[1])

    return trace_access(function, call, call.copies(TorchMemory(call.device)), launch)
