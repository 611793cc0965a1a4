"""Kernels under `torch.compile`, which takes an autotuner's configs and picks among them by time alone.

The patch is where Inductor launches, since only there are the tensors real. All names of torch's here are private.
"""

import functools
import inspect
import math
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from types import ModuleType
from typing import Any

from triton.runtime.autotuner import Autotuner

from truetune.backends.triton.identity import plain
from truetune.core.imports import when_imported
from truetune.core.patching import replaced
from truetune.integrations.triton import launching, state
from truetune.integrations.triton.outlines import outline_of
from truetune.integrations.triton.settings import TunerSettings
from truetune.toolchain.triton.kernels import innermost

_RUNTIME = "torch._inductor.runtime.triton_heuristics"
_TRACING = "torch._higher_order_ops.triton_kernel_wrap"

_patches: list[object] = []  # an entry for each patch in force that covers plain autotuners
_decorated: list[weakref.ref[Any]] = []
_kernels: weakref.WeakKeyDictionary[Any, "_Kernel | None"] = weakref.WeakKeyDictionary()  # by Inductor's tuner
_thread = threading.local()


def note_decorated(tuner: Any) -> None:
    _decorated.append(weakref.ref(tuner, _decorated.remove))
    _patch_torch()


def checking_plain_tuners() -> AbstractContextManager[Any]:
    """Have the kernels of `triton.autotune` checked too, from this call until the returned context ends."""
    _patch_torch()
    _patches.append(undo := ExitStack())
    undo.callback(_patches.remove, undo)
    return undo


@functools.cache
def _patch_torch() -> None:
    """Patch torch, whenever the program comes to import its compiler."""
    when_imported(_RUNTIME, _patch_launches)
    when_imported(_TRACING, _patch_tracing)


def _patch_launches(runtime: ModuleType) -> None:
    original = runtime.CachingAutotuner.run

    @functools.wraps(original)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.custom_kernel:
            if self not in _kernels:
                _kernels[self] = _Kernel.of(self)
            if kernel := _kernels[self]:
                kernel.prepare(self, args)
        return original(self, *args, **kwargs)

    runtime.CachingAutotuner.run = run


def _patch_tracing(tracing: ModuleType) -> None:
    """To apply heuristics or pruning, tracing copies our tuner into a plain one. Make that copy one of ours again.

    Backends other than Inductor launch the copy, which would then tune without any check.
    """
    original = tracing.TritonHOPifier.call_triton_kernel

    @functools.wraps(original)
    def call_triton_kernel(self: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        kernel, outer = variable.kernel, getattr(_thread, "tuner", None)
        if outer and type(kernel) is Autotuner:
            kernel.__class__, kernel.keys = type(outer), outer.keys
            setattr(kernel, state.STATE, state.State(kernel, replace(_settings_of(outer), space=None)))
        with replaced(_thread, "tuner", kernel if any(each() is kernel for each in _decorated) else outer):
            return original(self, variable, *args, **kwargs)

    tracing.TritonHOPifier.call_triton_kernel = call_triton_kernel


def _settings_of(tuner: Any) -> TunerSettings:
    own: state.State | None = getattr(tuner, state.STATE, None)
    return own.settings(tuner) if own else state.patch_settings


def _origin(function: Any, configs: Sequence[Any]) -> Any | None:
    """Return the user's autotuner that a function in Inductor's generated code is most like a copy of."""
    tuners = [each() for each in reversed(_decorated)]
    if _patches and (tracing := sys.modules.get(_TRACING)):
        tuners += [each for each in tracing.kernel_side_table.id_to_kernel.values() if isinstance(each, Autotuner)]

    def text(function: Any) -> str:
        """Inductor may rename a copy, and changes its blank lines and escapes."""
        return "".join(getattr(function, "src", "").partition("(")[2].split()).replace("\\", "")

    def lists_all(tuner: Any) -> bool:
        return all(any(own.kwargs.items() <= each.kwargs.items() for own in tuner.configs) for each in configs)

    alike = [each for each in tuners if each and text(innermost(each.fn)) == text(function)]
    return max(alike, key=lists_all, default=None)


class _Kernel:
    """Chooses among the configs of one of Inductor's tuners as the decorator does, and hands Inductor the launcher.

    Inductor tunes once for all sizes, so the values of the key are those of the first call. Later kinds are checked.
    """

    @classmethod
    def of(cls, theirs: Any) -> "_Kernel | None":
        listed = [each["config"] for each in theirs.inductor_meta.get("precomputed_grids", ())]
        configs = list(map(sys.modules[_RUNTIME].config_from_dict, listed))
        origin = _origin(theirs.fn, configs)
        return cls(theirs, configs, origin) if len(configs) > 1 and (origin or _patches) else None

    def __init__(self, theirs: Any, configs: Sequence[Any], origin: Any | None) -> None:
        if not theirs.launchers:
            theirs.precompile()
        if theirs.fn.fn is None:  # it was compiled in another process
            theirs.fn = theirs._reload_kernel().fn
        self._origin = origin  # the user's own autotuner, if it was found
        self._meta, self._compiled = theirs.inductor_meta, list(theirs.launchers)
        self._names = list(inspect.signature(theirs.launchers[0]).parameters)
        self._launchers: dict[int, Any] = {}  # by the `id` of a config
        self._config: Any = None
        set_by_configs = {name for config in configs for name in config.all_kwargs()}
        self._constants = {k: v for k, v in theirs.triton_meta["constants"].items() if k not in set_by_configs}
        zeroed = theirs.reset_to_zero_arg_names or None
        self._tuner = Autotuner(theirs.fn, theirs.fn.arg_names, configs, [], zeroed, None)

    def prepare(self, theirs: Any, args: Sequence[Any]) -> None:
        """Leave Inductor's tuner with one launcher: that of the config which this call is to run."""
        named = dict(zip(self._names, args, strict=False))
        sizes = {name: named.pop(name) for name in self._meta["extra_launcher_args"]}
        kwargs = self._constants | named | {"grid": self._grid(sizes), "warmup": False}
        tuner = self._tuner
        own = vars(tuner).get(state.STATE) or self._begin(kwargs)
        config = launching.config_for(tuner, own, (), kwargs)
        if self._compiled[0].store_cubin and not _holds_for_an_export(own, kwargs):
            config = next((each for each in tuner.configs if _passed(tuner, each)), config)
        if config is not self._config:
            theirs.launchers, theirs._cached_launcher = [self._launcher(theirs, config)], None
            self._config = config
            if self._origin:
                self._origin.best_config, self._origin.result = config, getattr(tuner, "result", None)

    def _begin(self, kwargs: Mapping[str, Any]) -> state.State:
        tuner, origin = self._tuner, self._origin
        settings = _settings_of(origin) if origin else state.patch_settings
        whole_numbers = [name for name in tuner.arg_names if type(kwargs.get(name)) is int]
        tuner.keys = [name for name in (origin.keys if origin else whole_numbers) if name in kwargs]
        firsts = {name: settings.buckets.get(name, plain)(kwargs[name]) for name in tuner.keys}
        buckets = {name: functools.partial(_first_of, value) for name, value in firsts.items()}
        # A tuning in the background would keep its copies in the memory pool of Inductor's CUDA graphs.
        settings = replace(settings, buckets=buckets, space=None, background=False, origin=(origin or tuner).fn)
        own = state.State(tuner, settings)
        setattr(tuner, state.STATE, own)
        return own

    def _grid(self, sizes: Mapping[str, int]) -> Callable[[Mapping[str, Any]], Any]:
        known: dict[int, Any] = {}

        def grid(arguments: Mapping[str, Any]) -> Any:
            for index, each in enumerate(self._meta["precomputed_grids"]):
                if all(arguments.get(name, value) == value for name, value in each["config"].items()):
                    if index not in known:
                        expression = sys.modules[_RUNTIME].GridExpr.from_meta(self._meta, each["config"])
                        known[index] = expression.eval_slow({"math": math, **sizes})
                    return known[index]
            raise LookupError("Inductor has no grid for this config")

        return grid

    def _launcher(self, theirs: Any, config: Any) -> Any:
        """Compile the config if Inductor has not. When its cache holds a pick, it compiles only that."""
        if id(config) not in self._launchers:
            as_dict = sys.modules[_RUNTIME].config_to_dict
            found = next((each for each in self._compiled if as_dict(each.config) == as_dict(config)), None)
            self._launchers[id(config)] = found or theirs._precompile_config(config).make_launcher()
        return self._launchers[id(config)]


def _first_of(first: Any, value: Any) -> Any:
    """A bucket that puts every value with that of the first call."""
    return first


def _passed(tuner: Any, config: Any) -> bool:
    return math.isfinite(getattr(tuner, "configs_timings", {}).get(config, [0.0])[0])


def _holds_for_an_export(own: state.State, kwargs: Mapping[str, Any]) -> bool:
    """Nobody can check an exported program's calls, so the one check must have had real values and its only shapes."""
    sizes = getattr(sys.modules["torch._inductor.virtualized"].V.graph, "sizevars", None)
    is_dynamic = sizes is None or sizes.shape_env.var_to_range
    return not is_dynamic and any(watch.passed(outline_of((), kwargs)) for watch in own.watches.values())
