"""A program's own Triton kernels under `torch.compile`, which launches copies of them through Inductor's tuners.

The handler sees each such launch as an ordinary launch of the copy. Kernels that Inductor generates are left alone.
All of torch's names here are private.
"""

import functools
import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


class _Copy:
    """The kernel in one of Inductor's tuners, with the config that the tuner has settled on."""

    def __init__(self, runtime: ModuleType, theirs: Any) -> None:
        (self.launcher,) = theirs.launchers
        # A kernel that was compiled in another process has lost its Python function.
        self.function = theirs.fn if theirs.fn.fn else theirs._reload_kernel().fn
        config, self._extra = self.launcher.config, theirs.inductor_meta["extra_launcher_args"]
        self._names = list(inspect.signature(self.launcher).parameters)
        constants = {k: v for k, v in theirs.triton_meta["constants"].items() if k in self.function.arg_names}
        self._constants, self._settings = constants, config.all_kwargs()
        expression = runtime.GridExpr.from_meta(theirs.inductor_meta, runtime.config_to_dict(config))

        @functools.lru_cache(maxsize=1024)
        def grid(*sizes: int) -> Any:
            return expression.eval_slow({"math": math, **dict(zip(self._extra, sizes, strict=True))})

        self._grid = grid

    def call(self, args: Sequence[Any]) -> tuple[dict[str, Any], Any]:
        """Return a launch's arguments by name, and its grid."""
        named = dict(zip(self._names, args, strict=False))
        grid = self._grid(*[named.pop(name) for name in self._extra])
        return self._constants | named | self._settings, grid


def route_launches(runtime: ModuleType, handler: Callable[[], Any]) -> None:
    """Patch Inductor to pass each launch of a user's kernel to the handler that `handler` returns, if there is one."""
    original = runtime.CachingAutotuner.run
    copies: weakref.WeakKeyDictionary[Any, _Copy | None] = weakref.WeakKeyDictionary()

    def call_of(theirs: Any, args: Sequence[Any]) -> tuple[Any, ...] | None:
        """Return a launch's function, arguments, keywords and grid.

        Return None while Inductor is still tuning, in an export, and where this release of torch works another way.
        """
        if len(theirs.launchers) != 1 or theirs.launchers[0].store_cubin:
            return None
        try:
            copy = copies.get(theirs)
            if theirs not in copies or (copy and copy.launcher is not theirs.launchers[0]):
                copy = copies[theirs] = _Copy(runtime, theirs)
            return (copy.function, (), *copy.call(args)) if copy else None
        except Exception:
            copies[theirs] = None
            return None

    @functools.wraps(original)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = handler() if self.custom_kernel and kwargs.keys() == {"stream"} else None
        if found and (call := call_of(self, args)):
            return found.launch(*call, lambda *_, **__: original(self, *args, **kwargs))
        return original(self, *args, **kwargs)

    runtime.CachingAutotuner.run = run
