"""The functions that replace Inductor's timing. Each takes the function that it replaces as its first argument."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pkgutil import resolve_name
from statistics import mean
from time import perf_counter
from typing import Any

import torch

from truetune.core.notices import Kind, Notice
from truetune.core.patching import replaced
from truetune.integrations.audit.record import Retiming, is_auditing
from truetune.integrations.audit.retiming import examine
from truetune.integrations.inductor import candidates, racing
from truetune.integrations.launches import Launches
from truetune.integrations.triton.outcome import warn
from truetune.stats.samples import center

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {"all": list, "min": min, "max": max, "mean": mean}
_Original = Callable[..., Any]

users: Counter[str] = Counter()  # how many are open for each purpose: "race" or "audit"
# For `bench`: `raced` has the times that a race has found, and `tried` gets the seconds spent on each launcher.
_thread = threading.local()


def _not_collecting(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Pause collecting during a tuning. A candidate can be a whole graph, whose kernels are tuned as it is launched."""

    def paused(*args: Any, **kwargs: Any) -> Any:
        with candidates.collecting(False):
            return wrapper(*args, **kwargs)

    return paused


def _is_racing() -> bool:
    return bool(users["race"])


def _warn_unraced() -> None:
    warn(Notice(Kind.INDUCTOR_UNRACED, version=torch.__version__))


@contextmanager
def _if_collected() -> Iterator[None]:
    try:
        yield
    except candidates.NotCollected:
        _warn_unraced()


def benchmark_cpu(original: _Original, launch: Any, *args: Any, **options: Any) -> Any:
    return candidates.keep(launch) if candidates.is_collecting() else original(launch, *args, **options)


def benchmark_gpu(original: _Original, launch: Any, *args: Any, **options: Any) -> Any:
    """Time one nameless callable, as for padding and fusion, so that its time compares with those of a race.

    It also replaces timing by a CUDA graph. That is meant to leave out the host's delays, and our timer does so too.
    """
    if not (_is_racing() or candidates.is_collecting()):
        return original(launch, *args, **options)
    if not options.get("is_vetted_benchmarking"):  # torch 2.8 has no such ban
        getattr(resolve_name("torch._inductor.runtime.benchmarking"), "may_ban_benchmarking", bool)()
    if candidates.is_collecting():
        return candidates.keep(launch)

    def restore() -> None:
        for tensor in options.get("grad_to_none") or ():
            tensor.grad = None

    launch()
    device = torch.device(torch.accelerator.current_accelerator().type, torch.accelerator.current_device_index())
    with suppress(torch.OutOfMemoryError):
        (samples,) = racing.samples_of(Launches(device, {0: launch}, restore)).values()
        return _SUMMARIES.get(options.get("return_mode", ""), center)([1e3 * each for each in samples])
    return original(launch, *args, **options)


def _race_launchers(tuner: Any, launchers: Sequence[Any], args: Any, kwargs: Any) -> dict[Any, float]:
    """Return nothing where memory is too short, since Inductor's own timing can keep its copies on the host."""
    with suppress(torch.OutOfMemoryError), _if_collected():
        launches, timings = candidates.of_kernel(tuner, launchers, args, kwargs)
        return timings | racing.milliseconds(launches)
    return {}


def bench(original: _Original, tuner: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
    """Time one launcher. Inside `all_configs`, its time is already known from the race."""
    if candidates.is_collecting() or kwargs.get("with_profiler"):
        return original(tuner, launcher, *args, **kwargs)
    start, raced = perf_counter(), getattr(_thread, "raced", None)
    if raced is None:
        raced = _race_launchers(tuner, [launcher], args, kwargs) if _is_racing() else {}
    timing = raced[launcher] if launcher in raced else original(tuner, launcher, *args, **kwargs)
    getattr(_thread, "tried", {})[launcher] = perf_counter() - start
    return timing


@_not_collecting
def all_configs(original: _Original, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Race all launchers at once. Inductor then asks `bench` for each time, and picks as usual."""
    retiming = _examine_launchers(tuner, tuner.launchers, args, kwargs)  # now, since Inductor unloads the losers
    start = perf_counter()
    raced = _race_launchers(tuner, tuner.launchers, args, kwargs) if _is_racing() else {}
    with replaced(_thread, "raced", raced):
        timings = original(tuner, *args, **kwargs)
    if any(timings.get(launcher) != time for launcher, time in raced.items()):
        _warn_unraced()
    if retiming:
        kind = "user" if tuner.custom_kernel else "generated"
        retiming.enter(kind, _kernel_name(tuner), min(timings, key=timings.get), perf_counter() - start)
    return timings


@_not_collecting
def descend(original: _Original, tuner: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
    """Audit a coordinate descent, against the launchers that it has tried."""
    tried = {launcher: 0.0}
    with replaced(_thread, "tried", tried):
        pick = original(tuner, launcher, *args, **kwargs)
    launchers = list({str(each.config): each for each in [*tried, pick]}.values())
    if retiming := _examine_launchers(tuner, launchers, args, kwargs):
        retiming.enter("descent", _kernel_name(tuner), pick, sum(tried.values()))
    return pick


def _examine_launchers(tuner: Any, launchers: Sequence[Any], args: Any, kwargs: Any) -> Retiming | None:
    if not is_auditing() or len(launchers) < 2:
        return None
    with _if_collected():
        return examine(candidates.of_kernel(tuner, launchers, args, kwargs)[0])
    return None


def _kernel_name(tuner: Any) -> str:
    name = str(tuner.inductor_meta.get("kernel_name") or tuner.fn.__name__)
    return "a trial fusion" if name.startswith("Placeholder.") else name


@_not_collecting
def all_choices(original: _Original, choices: Sequence[Any], tensors: Any, *args: Any, **options: Any) -> Any:
    """Race or audit the implementations of one operation, such as a matrix product."""
    benchmark = functools.partial(original, choices, tensors, *args, **options)
    if options.get("is_collective") or any(args):  # ranks must launch in step
        return benchmark()
    retiming = None
    if is_auditing() and len(choices) > 1:
        with _if_collected(), candidates.of_template(benchmark, choices, tensors) as (launches, _):
            retiming = examine(launches)
    start = perf_counter()
    raced = _race_choices(benchmark, choices, tensors) if _is_racing() else {}
    timings = raced or benchmark()
    if retiming:
        name = candidates.operation_name(choices, tensors)
        retiming.enter("template", name, min(timings, key=timings.__getitem__), perf_counter() - start)
    return timings


def _race_choices(benchmark: _Original, choices: Sequence[Any], tensors: Any) -> Mapping[Any, float]:
    with (
        suppress(torch.OutOfMemoryError),
        _if_collected(),
        candidates.of_template(benchmark, choices, tensors) as (launches, timings),
    ):
        return {**timings, **racing.milliseconds(launches)}
    return {}
