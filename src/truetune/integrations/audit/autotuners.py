"""Auditing the picks of `triton.autotune` and `tt.autotune`."""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from triton.runtime.autotuner import Autotuner

from truetune.backends.triton.op import HookedLaunch
from truetune.backends.triton.users_timer import median_of
from truetune.capture.call import LiveCall
from truetune.capture.tables import followed
from truetune.core.config import Config
from truetune.core.patching import replaced
from truetune.integrations.audit.retiming import examine
from truetune.integrations.launches import Launches, on_copies
from truetune.toolchain.triton.internals import current_device, reset_arguments, wrapped_timing

_thread = threading.local()


def enter_pick(
    kind: str, tuner: Any, timings: Mapping[Any, Any], pick: Any, args: Sequence[Any], kwargs: Any, seconds: float
) -> None:
    """Audit a pick: time the configs again on copies of the call's tensors, except those with infinite `timings`."""
    device = current_device()
    call = followed(LiveCall.of(tuner.fn, args, {**kwargs, "warmup": False}, device))
    copies, keywords, renew = on_copies(call, device, {name for name, _ in call.pointers})
    usable = [config for config, each in timings.items() if median_of(each) < math.inf]
    launches = {config: HookedLaunch(tuner.fn, config, copies, keywords) for config in usable}
    if pick not in launches:
        return

    def restore() -> None:
        renew()
        reset_arguments(tuner, launches[pick].named)

    for launch in launches.values():
        restore()
        launch()
    examine(Launches(device, launches, restore, _label)).enter(kind, tuner.base_fn.__name__, pick, seconds)


def _label(config: Any) -> str:
    return Config(each for each in config.all_kwargs().items() if each != ("num_ctas", 1)).label


def watch_triton() -> ExitStack:
    """Audit Triton's own tuner. It has no hook for its pick, so that is worked out once its last config is timed."""
    prune = Autotuner.prune_configs

    def pruning(tuner: Any, kwargs: Any) -> Any:
        configs = prune(tuner, kwargs)
        _thread.left, _thread.timings, _thread.start = len(configs), {}, perf_counter()
        return configs

    def timing(tuner: Any, bench: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
        timings = getattr(_thread, "timings", {})
        found = timings[config] = bench(tuner, *args, config=config, **kwargs)
        _thread.left = getattr(_thread, "left", 0) - 1
        if _thread.left == 0:
            pick = min(timings, key=timings.__getitem__)
            enter_pick("triton", tuner, timings, pick, args, kwargs, perf_counter() - _thread.start)
        return found

    undo = ExitStack()
    undo.enter_context(replaced(Autotuner, "prune_configs", pruning))
    undo.enter_context(wrapped_timing(lambda bench: functools.partialmethod(timing, bench)))
    return undo
