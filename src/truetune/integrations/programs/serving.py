"""`truetune run`, inside the program: launch each call with its pick, if it has one, and else as written."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from operator import itemgetter
from random import Random
from typing import Any, NamedTuple

from truetune.capture.source import source_hash
from truetune.capture.tiles import Grid, changes_of, grid_for, holds_for_a_kind, why_unsafe
from truetune.devices.torch.devices import name_of
from truetune.integrations.programs.calls import Call, Kernel, kind_in, quick_key, reason_for, whole_grid
from truetune.integrations.programs.clock import Tag, Times
from truetune.integrations.programs.journal import Journal
from truetune.integrations.programs.task import AsWritten, Task
from truetune.integrations.programs.trials import thread
from truetune.integrations.triton.watch import MOST_REMEMBERED
from truetune.toolchain.triton import internals

_PAIRS = 251  # after which the turns repeat


def _turns() -> Iterator[bool]:
    """Of each two calls, one gets the pick. Chance says which, so that no rhythm of the program's can favour it."""
    random = Random()
    return cycle([each for _ in range(_PAIRS) for each in random.sample([True, False], 2)])


@dataclass(eq=False)
class _Pick:
    number: int  # among the task's
    device: str
    call: str
    config: dict[str, Any]
    served: int = 0
    turns: Iterator[bool] = field(default_factory=_turns)  # while measuring: whether each call gets it


class _Launch(NamedTuple):
    """A compiled kernel and its grid. Calling that directly wins back the time that finding it has cost."""

    start: Callable[..., Any]
    arguments: Callable[[tuple[Any, ...]], Any]  # from the call's values, followed by the `constants`
    constants: tuple[Any, ...]
    tag: Tag


class _Plan(NamedTuple):
    """How the calls of one quick key are launched."""

    own: _Launch
    returned: Any  # a program may launch this again by itself, so it is the kernel for its own setting
    pick: _Pick | None
    picked: _Launch


@dataclass
class _Served:
    kernel: Kernel
    picks: list[_Pick]
    plans: dict[Any, _Plan | None] = field(default_factory=dict)
    as_written: int = 0
    trouble: str = ""


class Serving:
    def __init__(self, task: Task, journal: Journal) -> None:
        self._clock = journal.clock
        self._picks: dict[str, list[_Pick]] = defaultdict(list)  # by source
        for number, each in enumerate(task.picks):
            self._picks[each["source"]].append(_Pick(number, each["device"], each["call"], each["config"]))
        self._kernels: dict[int, _Served] = {}  # by the `id` of the function
        self._device = int if internals.interpreting() else internals.active_driver().get_current_device
        journal.kernels = self._summary

    def launch(self, function: Any, args: Any, kwargs: dict[str, Any], grid: Any, as_written: AsWritten) -> Any:
        served, plan = self._kernels.get(id(function)) or self._first_seen(function), None
        if served.picks and not internals.has_hooks(function):
            if callable(grid):
                grid = grid(served.kernel.named(args, kwargs))
            values = (*args, *kwargs.values())
            try:
                key = quick_key(values, kwargs), whole_grid(grid), self._device()
                plan = served.plans.get(key) or self._planned(served, key, args, kwargs, as_written)
            except Exception as error:  # the launch raises the same, if that is the program's fault
                served.trouble = reason_for(error)
        is_counted = not thread.is_in_a_trial
        if plan is None:
            served.as_written += is_counted
            return as_written(function, *args, grid=grid, warmup=False, **kwargs)
        own, returned, pick, launch = plan
        if self._clock and is_counted:  # a launch without a pick has a tag too, or its record might pass for another's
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
        kernel = Kernel(function)
        picks = self._picks.get(source_hash(kernel.source), []) if kernel.source else []
        return self._kernels.setdefault(id(function), _Served(kernel, picks))

    def _planned(self, served: _Served, key: Any, args: Any, kwargs: Any, as_written: AsWritten) -> _Plan | None:
        """Return None if the call is left to its usual way, as after an attempt that failed."""
        if key in served.plans:
            return None
        if len(served.plans) >= MOST_REMEMBERED:
            served.plans.clear()
        kernel, grid, served.plans[key] = served.kernel, key[1], None
        call = kernel.call(args, kwargs, grid)
        pick = _pick_for(call, served.picks)
        if kernel.is_inductors and not (pick or self._clock):  # which has a binary and a quick launch of its own
            return None

        def prepared(changes: dict[str, Any], key: Any) -> tuple[_Launch, Any]:
            compiled = internals.loaded(kernel.function, call.values | changes)
            sizes, constants = grid_for(changes, call.tiles, call.numbers, grid), kernel.defaults | changes
            places = {name: index for index, name in enumerate([*kernel.names[: len(args)], *kwargs])}
            later = {name: index for index, name in enumerate(constants, len(args) + len(kwargs))}
            order = [later[name] if name in changes or name not in places else places[name] for name in kernel.names]
            arguments = itemgetter(*order) if len(order) > 1 else itemgetter(slice(order[0], order[0] + 1))
            start = compiled[sizes] if compiled else _interpreted(kernel.function, sizes, as_written)
            return _Launch(start, arguments, tuple(constants.values()), Tag.of(key, compiled, sizes)), compiled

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
        for side, is_picked in (("own", False), ("picked", True)) if self._clock else ():
            times = self._clock.times.get((pick, is_picked), Times()) if self._clock else Times()
            found[side] = {"count": times.count, "seconds": times.seconds, "recent": list(times.recent.copy())}
        return found


def _pick_for(call: Call, picks: Sequence[_Pick]) -> _Pick | None:
    """A pick for this very call comes first, even one that keeps the program's own setting."""
    device = name_of(internals.current_device())
    alike = [each for each in picks if each.device == device and kind_in(each.call) == call.kind]
    pick = next((each for each in alike if each.call == call.name), alike[0] if alike else None)
    if pick is None or not (changes := changes_of(pick.config, call.numbers)):
        return None
    holds = pick.call == call.name or holds_for_a_kind(list(changes), call.tiles)
    return pick if holds and not why_unsafe(pick.config, call.tiles, call.numbers) else None


def _interpreted(function: Any, grid: Grid, as_written: AsWritten) -> Callable[..., Any]:
    return lambda *values: as_written(function, *values, grid=grid, warmup=False)
