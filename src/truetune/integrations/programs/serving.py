"""`truetune run`, inside the program: launch each call with its pick, if it has one, and else as written."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from operator import itemgetter
from random import Random
from typing import Any, NamedTuple

from truetune.capture.source import source_hash
from truetune.capture.tiles import Grid, changes_of, grid_for, holds_for_a_kind, why_unsafe
from truetune.devices.torch.devices import name_of
from truetune.integrations.programs.calls import JitKernel, NamedCall, kind_in, quick_key, reason_for, whole_grid
from truetune.integrations.programs.clock import Durations, Tag
from truetune.integrations.programs.journal import Journal
from truetune.integrations.programs.task import AsWritten, ProgramTask
from truetune.integrations.programs.trials import thread
from truetune.integrations.triton.watch import MOST_REMEMBERED
from truetune.toolchain.triton import internals

_PAIRS = 251  # after which the turns repeat


def _turns() -> Iterator[bool]:
    """Give the pick to one of each two calls, at random, so that no pattern in the program's calls can favour it."""
    random = Random()
    return cycle([each for _ in range(_PAIRS) for each in random.sample([True, False], 2)])


@dataclass(eq=False)
class _Pick:
    number: int  # its index in the task's picks
    device: str
    call: str
    config: dict[str, Any]
    served: int = 0
    turns: Iterator[bool] = field(default_factory=_turns)  # while measuring: whether each call gets it


class _Launch(NamedTuple):
    """A compiled kernel with its grid. Calling it directly skips Triton's own look-up, which pays for ours."""

    start: Callable[..., Any]
    arguments: Callable[[tuple[Any, ...]], Any]  # takes the call's values and then `constants`, and orders them
    constants: tuple[Any, ...]  # the kernel's default arguments, and what the pick changes
    tag: Tag


class _Plan(NamedTuple):
    """How the calls of one quick key are launched."""

    own: _Launch
    returned: Any  # the compiled kernel for the program's own setting, since the program may launch it with its grid
    pick: _Pick | None
    picked: _Launch


@dataclass
class _Served:
    """A kernel with its picks. `as_written` counts its launches without one, and `trouble` is the latest error."""

    kernel: JitKernel
    picks: list[_Pick]
    plans: dict[Any, _Plan | None] = field(default_factory=dict)
    as_written: int = 0
    trouble: str = ""


class Serving:
    """The handler of launches under `truetune run` and `tt.apply`."""

    def __init__(self, task: ProgramTask, journal: Journal) -> None:
        self._clock = journal.clock
        self._picks: dict[str, list[_Pick]] = defaultdict(list)  # by source
        for number, each in enumerate(task.picks):
            self._picks[each["source"]].append(_Pick(number, each["device"], each["call"], each["config"]))
        self._kernels: dict[int, _Served] = {}  # by the `id` of the function
        self._device = (lambda: 0) if internals.interpreting() else internals.active_driver().get_current_device
        journal.kernels = self._summary

    def launch(self, function: Any, args: Any, kwargs: dict[str, Any], grid: Any, as_written: AsWritten) -> Any:
        served = self._kernels.get(id(function)) or self._first_seen(function)
        plan = None
        if served.picks and not internals.has_hooks(function):
            if callable(grid):
                grid = grid(served.kernel.named(args, kwargs))
            values = (*args, *kwargs.values())
            try:
                key = quick_key(values, kwargs), whole_grid(grid), self._device()
                plan = served.plans.get(key) or self._planned(served, key, args, kwargs, as_written)
            except Exception as error:  # if the program is at fault, the launch raises its own error
                served.trouble = reason_for(error)
        is_counted = not thread.is_in_a_trial
        if plan is None:
            served.as_written += is_counted
            return as_written(function, *args, grid=grid, warmup=False, **kwargs)
        own, returned, pick, launch = plan
        if self._clock and is_counted:  # launches without a pick are timed too, or their records could be mismatched
            launch = launch if pick and next(pick.turns) else own
            self._clock.timed(launch.tag, lambda: launch.start(*launch.arguments(values + launch.constants)))
        else:
            launch.start(*launch.arguments(values + launch.constants))
        if pick:
            pick.served += is_counted
        else:
            served.as_written += is_counted
        return returned

    def _first_seen(self, function: Any) -> _Served:
        kernel = JitKernel(function)
        picks = self._picks.get(source_hash(kernel.source), []) if kernel.source else []
        return self._kernels.setdefault(id(function), _Served(kernel, picks))

    def _planned(self, served: _Served, key: Any, args: Any, kwargs: Any, as_written: AsWritten) -> _Plan | None:
        """Return None if the call is to run as written, as it does once planning it has failed."""
        if key in served.plans:
            return None
        if len(served.plans) >= MOST_REMEMBERED:
            served.plans.clear()
        served.plans[key] = None  # stays if the rest raises
        kernel, grid = served.kernel, key[1]
        if len(args) > len(kernel.names):  # Triton says what is wrong
            return None
        call = kernel.call(args, kwargs, grid)
        pick = _pick_for(call, served.picks)
        if kernel.is_inductors and not (pick or self._clock):  # Inductor has its own binary, and a quick launch
            return None

        def prepared(changes: dict[str, Any], tag_key: Any) -> tuple[_Launch, Any]:
            compiled = internals.loaded(kernel.function, call.values | changes)
            sizes = grid_for(changes, call.tiles, call.numbers, grid)
            start = compiled[sizes] if compiled else _interpreted(kernel.function, sizes, as_written)
            constants = kernel.defaults | changes
            arguments = _ordering(kernel.names, [*kernel.names[: len(args)], *kwargs], constants, changes)
            return _Launch(start, arguments, tuple(constants.values()), Tag.of(tag_key, compiled, sizes)), compiled

        own, returned = prepared({}, pick and (pick, False))
        picked = prepared(changes_of(pick.config, call.numbers), (pick, True))[0] if pick else own
        plan = served.plans[key] = _Plan(own, returned, pick, picked)
        return plan

    def _summary(self) -> list[dict[str, Any]]:
        """Two functions of one source share their picks, and those are reported once."""
        found, reported = [], set[_Pick]()
        for served in list(self._kernels.values()):
            picks = [self._of_pick(each) for each in served.picks if each not in reported]
            reported.update(served.picks)
            counts = {"as_written": served.as_written, "has_picks": bool(served.picks), "picks": picks}
            found.append({"name": served.kernel.name, "trouble": served.trouble, **counts})
        untuned = self._clock.times.get(None) if self._clock else None
        return [*found, {"seconds": untuned.seconds}] if untuned else found

    def _of_pick(self, pick: _Pick) -> dict[str, Any]:
        found: dict[str, Any] = {"number": pick.number, "served": pick.served}
        if self._clock:
            for side, is_picked in ("own", False), ("picked", True):
                times = self._clock.times.get((pick, is_picked), Durations())
                found[side] = {"count": times.count, "seconds": times.seconds, "recent": list(times.recent.copy())}
        return found


def _ordering(names: Sequence[str], passed: Sequence[str], constants: Iterable[str], changed: Container[str]) -> Any:
    """Return a function from the values of `passed` and then `constants` to a tuple of the values of `names`.

    What the call passed counts, unless the pick has `changed` it.
    """
    in_call = {name: index for index, name in enumerate(passed)}
    in_constants = {name: index for index, name in enumerate(constants, len(passed))}
    order = [in_constants[name] if name in changed or name not in in_call else in_call[name] for name in names]
    return itemgetter(*order) if len(order) > 1 else itemgetter(slice(order[0], order[0] + 1))


def _pick_for(call: NamedCall, picks: Sequence[_Pick]) -> _Pick | None:
    """Return the pick that may serve a call, or None if the call is to keep the program's own setting.

    Only one pick is considered: that for this very call or, failing that, the latest for a call of its kind.
    """
    device = name_of(internals.current_device())
    alike = [each for each in picks if each.device == device and kind_in(each.call) == call.kind]
    if not alike:
        return None
    pick = next((each for each in alike if each.call == call.name), alike[0])
    changes = changes_of(pick.config, call.numbers)
    if not changes or why_unsafe(pick.config, call.tiles, call.numbers):
        return None
    return pick if pick.call == call.name or holds_for_a_kind(list(changes), call.tiles) else None


def _interpreted(function: Any, grid: Grid, as_written: AsWritten) -> Callable[..., Any]:
    return lambda *values: as_written(function, *values, grid=grid, warmup=False)
