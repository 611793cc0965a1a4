"""`tt.autotune`, and `tt.patch_triton`, which makes Triton's own autotuners launch in the same way."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

from triton.runtime.autotuner import Autotuner as TritonsAutotuner

from truetune.backends.triton.request import Checks
from truetune.core.errors import InputError, kind_of, suggest
from truetune.core.notices import Kind, Notice
from truetune.core.users_code import is_device_function
from truetune.engine.session.options import Options
from truetune.integrations.triton import compiled, launching, state
from truetune.integrations.triton.configs import to_triton
from truetune.integrations.triton.outcome import TuningError, warn
from truetune.integrations.triton.settings import TunerSettings, next_power_of_two
from truetune.search import strategy_named
from truetune.search.strategy import SearchContext
from truetune.space.reach import first_configs
from truetune.space.space import Space
from truetune.toolchain.triton.internals import wrapped_timing
from truetune.verify.tolerance import ranges as stated_ranges

_MOST_LISTED = 512  # configs of a `Space` that go in the tuner's `configs`, which pruning and torch.compile read


class Autotuner(TritonsAutotuner):  # type: ignore[misc]
    """Triton's autotuner with our launch. `result` holds the latest tuning's `Result`."""

    result = None
    run = launching.run


def autotune(
    configs: Sequence[Any] | Space,
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    reference: Callable[..., Any] | None = None,
    tolerance: Any = None,
    ranges: Any = None,
    scratch: Sequence[str] = (),
    strict: bool | None = None,
    isolate: bool = False,
    bucket: Iterable[str] | Mapping[str, Callable[[Any], Any]] = (),
    budget: int | None = None,
    time_limit: float | None = None,
    trial_timeout: float | None = None,
    strategy: Any = "auto",
    seed: int | None = None,
    db: str | os.PathLike[str] | None = None,
    picks: str | os.PathLike[str] | None = None,
    background: bool | None = None,
    group: Any = None,
) -> Callable[[Any], Any]:
    """Tune a `triton.jit` function on its first call with each key, checking every config on copies of the tensors.

    The arguments up to `cache_results` are those of `triton.autotune`; `budget` to `db` are those of `tune`.

    Args:
        configs: a list of `triton.Config`, or a `Space` whose parameters may include `num_warps` and `num_stages`.
        reference: from the arguments that it names to the right outputs by name. Without it, configs must agree.
        tolerance: as for a `Job`. By default, it follows from the output's type and the kernel's arithmetic.
        ranges: as for a `Job`: the least and the greatest value that an input can hold.
        scratch: arguments whose contents may differ between configs, such as locks and partial sums.
        strict: True raises `TuningError` where any config fails its check. False goes on with a warning where no
            config can be trusted or checked. By default, `TRUETUNE_STRICT` decides.
        isolate: make each config's first launch in a worker process, so that a fault or a hang costs only it.
        bucket: key arguments to round up to a power of two; or a function for each, from its value to its bucket.
        picks: a file from `truetune export`, for when tuning is off. By default, `TRUETUNE_PICKS`.
        background: run a new key at once, and tune it during later calls. By default, `TRUETUNE_BACKGROUND` decides.
        group: the ranks that all take the same pick: "world", a process group, or a function that returns one.
    """
    checks = Checks(reference, tolerance, (scratch,) if isinstance(scratch, str) else tuple(scratch), isolate, ranges)
    buckets = _buckets(bucket, key)
    space = configs if isinstance(configs, Space) else None
    listed = _listed(space) if space else configs
    # Pruning works on the list. So where that holds the whole space, what is left of it is searched instead.
    searched = None if prune_configs_by and space and len(listed) == space.size else space  # type: ignore[arg-type]
    options = Options(budget, time_limit, trial_timeout, strategy, seed)
    settings = TunerSettings(checks, options, strict, buckets, searched, db, picks, background, group)

    def decorate(kernel: Any) -> Any:
        inner = kernel
        while hasattr(inner, "arg_names") and not is_device_function(inner):
            inner = getattr(inner, "fn", None)
        if not is_device_function(inner):
            raise InputError(f"autotune takes a function made by triton.jit, not {kind_of(kernel)}. Put it above that.")
        hooks = pre_hook, post_hook, prune_configs_by
        timing = warmup, rep, use_cuda_graph, do_bench, cache_results
        tuner = Autotuner(kernel, kernel.arg_names, listed, [], reset_to_zero, restore_value, *hooks, *timing)
        tuner.keys = key  # only now, since a later Triton refuses a name that 3.6 ignores
        setattr(tuner, state.STATE, state.State(tuner, settings))
        name, arguments = tuner.base_fn.__name__, f"Its arguments are: {', '.join(kernel.arg_names)}."
        if unknown := [each for each in checks.scratch if each not in kernel.arg_names]:
            raise InputError(f"scratch names {unknown[0]}, which is not an argument of {name}. {arguments}")
        stated_ranges(ranges, kernel.arg_names)  # refuses any that cannot be used
        if unknown := [each for each in key if each not in kernel.arg_names]:
            warn(Notice(Kind.UNKNOWN_KEYS, names=", ".join(unknown), kernel=name, arguments=arguments))
        compiled.note_decorated(tuner)
        return tuner

    return decorate


def _buckets(bucket: Iterable[str] | Mapping[str, Any], key: Sequence[str]) -> dict[str, Callable[[Any], Any]]:
    names = [bucket] if isinstance(bucket, str) else bucket
    buckets = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, next_power_of_two)
    if unkeyed := [name for name in buckets if name not in key]:
        raise InputError(f"bucket names {unkeyed[0]}, which is not in key. {suggest(unkeyed[0], key)}")
    return buckets


def _listed(space: Space) -> list[Any]:
    """Return a space's default and its first configs, each as a `triton.Config`."""
    first = first_configs(space, _MOST_LISTED)
    if len(first) < 2 and space.size is None:  # a tuner with one config is never tuned
        first += strategy_named("random")(SearchContext(space)).ask(2)
    configs = dict.fromkeys([*([] if space.default is None else [space.default]), *first])
    return [to_triton(config) for config in configs]


def patch_triton(
    *, strict: bool | None = None, background: bool | None = None, group: Any = None
) -> AbstractContextManager[Any]:
    """Have every `triton.autotune` kernel in this process, already defined or not, tune as `tt.autotune` does.

    It holds from this call on. Used in a `with` statement, it is undone at the end. The arguments are as for
    `autotune`.
    """
    undo = ExitStack()
    settings = TunerSettings(strict=strict, background=background, group=group)
    for owner, name, value in (state, "patch_settings", settings), (TritonsAutotuner, "run", launching.run):
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
    undo.enter_context(compiled.checking_plain_tuners())
    undo.enter_context(wrapped_timing(_warning_of_own_runs))
    if not _launches_reach_us():
        undo.close()
        warn(Notice(Kind.TRITON_UNPATCHED))
    return undo


def _warning_of_own_runs(time_config: Callable[..., Any]) -> Callable[..., Any]:
    """Our launch never has Triton time a config. So a tuner that does has a `run` of its own, which we cannot check."""
    told: WeakSet[Any] = WeakSet()

    def timed(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tuner not in told:
            notice = Notice(Kind.TUNER_HAS_OWN_RUN, kernel=tuner.base_fn.__name__, tuner=type(tuner).__name__)
            if state.patch_settings.is_strict:
                raise TuningError(str(notice))
            told.add(tuner)
            warn(notice)
        return time_config(tuner, *args, **kwargs)

    return timed


def _launches_reach_us() -> bool:
    """Launch a stand-in kernel through Triton's autotuner, to see whether the patch has taken effect."""
    kernel = SimpleNamespace(fn=lambda: None, arg_names=[], run=lambda **_: None)
    tuner = TritonsAutotuner(kernel, [], [], [], None, None, do_bench=print)
    tuner[(1,)]()
    return state.STATE in vars(tuner)
