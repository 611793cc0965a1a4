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
from truetune.integrations.programs.calls import Kernel, quick_key, reason_for, whole_grid
from truetune.integrations.programs.clock import Tag, Times
from truetune.integrations.programs.files import launch_from, launch_json
from truetune.integrations.programs.journal import Journal
from truetune.integrations.programs.task import AsWritten, Task
from truetune.integrations.programs.trials import thread, trials
from truetune.integrations.triton.watch import MOST_REMEMBERED
from truetune.keys.digest import digest
from truetune.toolchain.triton import internals

_LATER = 8  # a kind is saved again after this many times as many launches, since a program's first are often a warm-up
_KEPT = 2  # launches of a kind. The earlier one is a further check
_FIRST_KINDS = 4  # of each kernel, which are saved whatever that costs
_SHARE, _GRACE_S = 0.1, 1.0  # of the program's time, for saving any others
_MOST_BYTES = 4 << 30  # that one process saves. Beyond them, a kind replaces those that have taken less time
_IN_GRAPHS = "it was launched only while a CUDA graph was captured, when no tensor can be read"
_PASSED_OVER = "there was no time or room left to save it"


@dataclass(eq=False)
class _Kind:
    kernel: Kernel
    name: str
    why_unsaved: str = _PASSED_OVER
    own: dict[str, Any] = field(default_factory=dict)
    saved: list[tuple[str, SavedLaunch]] = field(default_factory=list)  # with the name of its call, the latest first
    registers: int = 0
    launches: int = 0
    next_save: float = 1

    @property
    def has_real_values(self) -> bool:
        return bool(self.saved) and not self.saved[0][1].is_blank


class Recording:
    def __init__(self, task: Task, journal: Journal) -> None:
        assert journal.clock
        self._folder, self._journal, self._clock = Path(task.folder), journal, journal.clock
        self._kernels: dict[int, Kernel] = {}  # by the `id` of the function
        self._kinds: dict[tuple[Kernel, str], _Kind] = {}
        self._seen: dict[Any, tuple[_Kind, Tag]] = {}
        self._started, self._spent_s, self._numbers, self._lock = time.monotonic(), 0.0, count(), threading.Lock()
        journal.kernels = self._summary

    def launch(self, function: Any, args: Any, kwargs: dict[str, Any], grid: Any, as_written: AsWritten) -> Any:
        def launch() -> Any:
            return as_written(function, *args, grid=grid, warmup=False, **kwargs)

        if thread.is_in_a_trial:
            return launch()
        try:
            kernel = self._kernels.get(id(function)) or self._kernels.setdefault(id(function), Kernel(function))
            grid = grid(kernel.named(args, kwargs)) if callable(grid) else grid
            key = kernel, (sizes := whole_grid(grid)), quick_key((*args, *kwargs.values()), kwargs)
            kind, tag = self._seen.get(key) or self._first_seen(key, kernel, args, kwargs, sizes)
        except Exception:  # the launch raises the same, if that is the program's fault
            return launch()
        kind.launches += 1
        if kind.launches < kind.next_save or 0 in sizes or not self._is_worth_saving(kind):
            return self._clock.timed(tag, launch)
        with self._lock:
            before = self._saved(kind, args, kwargs, sizes, as_written)
        returned = self._clock.timed(tag, launch)
        if before:
            with self._lock:
                self._keep(kind, *before)
        self._journal.write()
        return returned

    def _first_seen(self, key: Any, kernel: Kernel, args: Any, kwargs: Any, grid: Grid) -> tuple[_Kind, Tag]:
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
        if is_capturing(internals.current_device()):
            kind.why_unsaved = _IN_GRAPHS if kind.next_save == 1 else kind.why_unsaved
            return False
        kind.why_unsaved, kind.next_save = _PASSED_OVER, 2 * kind.launches
        others = sum(bool(e.saved) for e in list(self._kinds.values()) if e.kernel is kind.kernel and e is not kind)
        is_needed = not kind.has_real_values and others < _FIRST_KINDS
        return is_needed or self._spent_s <= _GRACE_S + _SHARE * (time.monotonic() - self._started)

    def _saved(
        self, kind: _Kind, args: Sequence[Any], kwargs: dict[str, Any], grid: Grid, as_written: AsWritten
    ) -> tuple[str, SavedLaunch, LiveCall] | None:
        """Save a call ahead of its launch."""
        kernel, started = kind.kernel, time.monotonic()
        path = self._folder / f"{self._journal.name}-{next(self._numbers)}.npz"
        try:
            with plain_torch(device := internals.current_device()), trials():
                call = kernel.call(args, kwargs, grid)
                live = LiveCall.of(kernel.function, (), call.values, device)
                if kind.saved and not kind.has_real_values and has_same_constants(live, kind.saved[0][1]):
                    kind.next_save = 1.25 * kind.launches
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
            kind.next_save = float("inf") if isinstance(error, NotCapturable) else _LATER * kind.launches
            return None
        finally:
            self._spent_s += time.monotonic() - started

    def _keep(self, kind: _Kind, name: str, launch: SavedLaunch, live: LiveCall) -> None:
        """Once it has run, its outputs show whether it was a warm-up."""
        try:
            with plain_torch(live.device), trials():
                launch = replace(launch, is_blank=was_blank(live, launch))
            (self._folder / f"{digest(kind.kernel.source)}.py").write_text(kind.kernel.source, encoding="utf-8")
            text = json.dumps(launch_json(launch))
            launch_from(json.loads(text), name)  # so that one which cannot be read back costs only itself
            (self._folder / launch.values).with_suffix(".json").write_text(text)
        except Exception as error:
            kind.why_unsaved = reason_for(error)
            return
        every = [(name, launch), *kind.saved]
        self._replace_saved(kind, [each for each in every if not each[1].is_blank][:_KEPT] or every[:1])
        if launch.is_blank and kind.has_real_values:
            (self._folder / launch.values).unlink()
        kind.next_save = (_LATER if kind.has_real_values else 1.25) * kind.launches

    def _replace_saved(self, kind: _Kind, kept: list[tuple[str, SavedLaunch]]) -> None:
        dropped, kind.saved = [each for each in kind.saved if each not in kept], kept
        self._journal.write()  # it must never name a file that is gone
        for _, launch in dropped:
            (self._folder / launch.values).unlink()

    def _has_room_for(self, kind: _Kind) -> bool:
        while sum(each.stat().st_size for each in self._folder.glob(f"{self._journal.name}-*.npz")) > _MOST_BYTES:
            least = min((each for each in list(self._kinds.values()) if each.saved), key=self._seconds)
            if self._seconds(least) >= self._seconds(kind):
                return False
            self._replace_saved(least, [])
        return True

    def _seconds(self, kind: _Kind) -> float:
        return self._clock.times.get(kind, Times()).seconds

    def _summary(self) -> list[dict[str, Any]]:
        return [
            {
                "name": kind.kernel.name,
                "file": kind.kernel.function.fn.__code__.co_filename,
                "source": digest(kind.kernel.source),
                "kind": kind.name,
                "own": kind.own,
                "registers": kind.registers,
                "launches": max(kind.launches, self._clock.times.get(kind, Times()).count),
                "seconds": self._seconds(kind),
                "saved": [[name, launch.values] for name, launch in kind.saved],
                "why_unsaved": kind.why_unsaved,
            }
            for kind in list(self._kinds.values())
        ]


def _traced(function: Any, call: LiveCall, grid: Grid, as_written: AsWritten) -> tuple[Access, float]:
    from truetune.capture.trace import trace_access

    def launch(arguments: Any) -> None:
        as_written(function, grid=grid, warmup=False, **arguments[1])

    return trace_access(function, call, call.copies(TorchMemory(call.device)), launch)
