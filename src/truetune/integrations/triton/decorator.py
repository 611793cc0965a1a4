"""The decorator, and the launch that replaces that of Triton's autotuner."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import torch
import triton
from triton.runtime.autotuner import Autotuner as TritonsAutotuner

from truetune.backends.triton.internals import current_device, interpreting
from truetune.backends.triton.request import Checks
from truetune.core.config import Config
from truetune.core.errors import InputError, suggest
from truetune.engine.options import Options
from truetune.integrations.audit.record import is_auditing
from truetune.integrations.triton.choosing import Choice
from truetune.integrations.triton.configs import to_triton
from truetune.integrations.triton.outcome import warn
from truetune.integrations.triton.settings import Settings, next_power_of_two, tuning_is_on
from truetune.search import strategy_named
from truetune.search.strategy import SearchContext
from truetune.space.reach import first_configs
from truetune.space.space import Space

_MOST_LISTED = 512  # of a larger space, `configs` holds only so many, for pruning and for torch.compile
_INTERPRETER = threading.RLock()  # it keeps its state in globals, so its launches take turns
_DTYPE_NAMES: dict[Any, str] = {}


class _State:
    """What we keep beside an autotuner's own attributes."""

    def __init__(self, tuner: Any, settings: Settings) -> None:
        self.settings, self.listed = settings, tuner.configs
        self.names = frozenset(tuner.arg_names)
        self.lock = _INTERPRETER if interpreting() else threading.RLock()
        self.untuned: dict[Any, Any] = {}  # by key: what runs while tuning is off or not possible
        self.calls: dict[Any, int] = {}  # by key: how many calls there have been since memory was lacking
        self.picks: dict[Config, Any] = {}

    def is_due(self, key: Any) -> bool:
        """Return whether to try tuning now. After a lack of memory, the tries come ever more rarely."""
        if key not in self.calls:
            return True
        self.calls[key] += 1
        return self.calls[key].bit_count() == 1

    def __deepcopy__(self, memo: Any) -> "_State":
        return self


def _run(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Launch with the pick for the call's key, finding that first if need be."""
    state = self.__dict__.get("_truetune") or self.__dict__.setdefault("_truetune", _State(self, Settings()))
    if len(self.configs) > 1:
        names, buckets = state.names, state.settings.buckets
        named = dict(zip(self.arg_names, args, strict=False))
        for name in kwargs:
            if name in names:
                named[name] = kwargs[name]
        values = [buckets[name](named[name]) if name in buckets else named[name] for name in self.keys if name in named]
        for value in named.values():
            if (dtype := getattr(value, "dtype", None)) is not None:
                values.append(_DTYPE_NAMES.get(dtype) or _DTYPE_NAMES.setdefault(dtype, str(dtype)))
        key = tuple(values)
        config = self.cache.get(key) or _choose(self, state, key, named, args, kwargs)
    else:
        config = self.configs[0]
    self.best_config = config
    settings = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(self.arg_names, args, strict=False)), **kwargs, **settings})
    if state.lock is _INTERPRETER:
        with _INTERPRETER:
            return self.fn.run(*args, **kwargs, **settings)
    return self.fn.run(*args, **kwargs, **settings)


def _choose(tuner: Any, state: _State, key: Any, named: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
    may_tune = tuning_is_on() and not _is_capturing() and not kwargs.get("warmup")
    if key in state.untuned and not (may_tune and state.is_due(key)):
        return state.untuned[key]
    with state.lock:
        if key in tuner.cache:  # another thread has just tuned it
            return tuner.cache[key]
        start = time.time()
        labels = [name for name in tuner.keys if name in named]
        labels += [f"{name}.dtype" for name, value in named.items() if getattr(value, "dtype", None) is not None]
        settings = state.settings if tuner.configs is state.listed else replace(state.settings, space=None)
        choice = Choice(tuner, settings, dict(zip(labels, key, strict=True)), args, kwargs)
        if may_tune:
            with torch.no_grad():
                config, result = choice.tune(state.picks)
            tuner.bench_time, tuner.result = time.time() - start, result
            tuner.configs_timings = choice.timings(result) if result else {}
            if choice.lacked_memory:
                state.untuned[key], state.calls[key] = config, state.calls.get(key, 0)
            else:
                tuner.cache[key] = state.picks[choice.workload] = config
            if result and is_auditing():
                from truetune.integrations.audit.autotuners import enter_pick

                seconds = result.seconds.get("time", 0.0)
                enter_pick("truetune", tuner, tuner.configs_timings, config, args, kwargs, seconds)
            if triton.knobs.autotuning.print:
                _print(tuner, key, config)
        else:
            config = state.untuned[key] = choice.known() or choice.default()
    if not kwargs.get("warmup") and not state.calls.get(key):  # Triton resets on a key's first call alone
        tuner.pre_hook({**named, **kwargs, **config.all_kwargs()}, reset_only=True)
    return config


def _is_capturing() -> bool:
    device = current_device()
    return device.type != "cpu" and bool(
        getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)()
    )


def _print(tuner: Any, key: Any, config: Any) -> None:
    name = tuner.base_fn.__name__
    for trial in tuner.result.trials if tuner.result else ():
        print(f"Autotuning kernel {name} with config {trial.config.label}: {trial.status} {trial.detail}".rstrip())
    print(f"Triton autotuning for function {name},\nwith key as {key},")
    print(f"finished after {tuner.bench_time:.2f}s,\nbest config selected: {config};")


class Autotuner(TritonsAutotuner):  # type: ignore[misc]
    """Triton's autotuner with our launch. `result` holds the latest tuning's `Result`."""

    result = None
    run = _run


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
) -> Callable[[Any], Any]:
    """Tune a `triton.jit` function on its first call with each key, checking every config on copies of the tensors.

    The arguments up to `cache_results` are those of `triton.autotune`; `budget` to `db` are those of `tune`.

    Args:
        configs: a list of `triton.Config`, or a `Space` whose parameters may include `num_warps` and `num_stages`.
        reference: from the arguments that it names to the right outputs by name. Without it, configs must agree.
        tolerance: as for a `Job`. By default, it follows from the output's type and the kernel's arithmetic.
        scratch: arguments whose contents may differ between configs, such as locks and partial sums.
        strict: raise `TuningError` where a config fails its check. By default, `TRUETUNE_STRICT` decides.
        isolate: make each config's first launch in a worker process, so that a fault or a hang costs only it.
        bucket: key arguments to round up to a power of two; or a function for each, from its value to its bucket.
        picks: a file from `truetune export`, for when tuning is off. By default, `TRUETUNE_PICKS`.
    """
    names = [bucket] if isinstance(bucket, str) else bucket
    buckets = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, next_power_of_two)
    for name in buckets.keys() - set(key):
        raise InputError(f"bucket names {name}, which is not in key. {suggest(name, key)}")
    checks = Checks(reference, tolerance, (scratch,) if isinstance(scratch, str) else tuple(scratch), isolate)
    space = configs if isinstance(configs, Space) else None
    listed = _listed(space) if space else configs
    searched = None if prune_configs_by and space and len(listed) == space.size else space  # type: ignore[arg-type]
    settings = Settings(
        checks, Options(budget, time_limit, trial_timeout, strategy, seed), strict, buckets, searched, db, picks
    )

    def decorate(kernel: Any) -> Any:
        hooks = pre_hook, post_hook, prune_configs_by
        timing = warmup, rep, use_cuda_graph, do_bench, cache_results
        tuner = Autotuner(kernel, kernel.arg_names, listed, [], reset_to_zero, restore_value, *hooks, *timing)
        tuner.keys = key  # only now, since a later Triton refuses a name that 3.6 ignores
        tuner._truetune = _State(tuner, settings)
        arguments = f"Its arguments are: {', '.join(kernel.arg_names)}."
        for name in set(checks.scratch) - set(kernel.arg_names):
            raise InputError(f"scratch names {name}, which is not an argument of {tuner.base_fn.__name__}. {arguments}")
        if unknown := [name for name in key if name not in kernel.arg_names]:
            warn(f"key names {', '.join(unknown)}, which {tuner.base_fn.__name__} does not take. {arguments}")
        return tuner

    return decorate


def _listed(space: Space) -> list[Any]:
    first = first_configs(space, _MOST_LISTED)
    if len(first) < 2 and space.size is None:  # Triton tunes only what lists two
        first += strategy_named("random")(SearchContext(space)).ask(2)
    configs = dict.fromkeys([*([] if space.default is None else [space.default]), *first])
    return [to_triton(config) for config in configs]


def patch_triton() -> AbstractContextManager[Any]:
    """Have every `triton.autotune` kernel in this process, already defined or not, tune as `tt.autotune` does.

    It holds from this call on. Used in a `with` statement, it is undone at the end.
    """
    undo = ExitStack()
    undo.callback(setattr, TritonsAutotuner, "run", TritonsAutotuner.run)
    TritonsAutotuner.run = _run
    return undo
