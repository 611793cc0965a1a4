"""Having Numba keep on disk what a builder compiles, as the other libraries do by themselves."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from truetune.core.patching import replaced

_DISPATCHERS = {"numba.core.dispatcher": "Dispatcher", "numba.cuda.dispatcher": "CUDADispatcher"}


@contextmanager
def numba_cached_in(folder: Path | None) -> Iterator[None]:
    """Have Numba cache in `folder` during a block.

    Each build needs a folder of its own, since Numba's index is not safe for two writers and misses edits to callees.
    """
    if folder is None:
        yield
        return
    with ExitStack() as stack:
        for module, name in _DISPATCHERS.items():
            kind = getattr(sys.modules.get(module), name, None)
            if kind and hasattr(kind, "enable_caching"):
                stack.enter_context(replaced(kind, "compile", _caching(kind.compile)))
        for module in ("numba.core.config", "numba.cuda.core.config"):
            if module in sys.modules:
                stack.enter_context(replaced(sys.modules[module], "CACHE_DIR", str(folder)))
        yield


def _caching(compile: Any) -> Any:
    def caching(dispatcher: Any, *arguments: Any, **options: Any) -> Any:
        with replaced(dispatcher, "_cache", dispatcher._cache), suppress(Exception):
            dispatcher.enable_caching()  # raises for a function that has no file
            return compile(dispatcher, *arguments, **options)
        return compile(dispatcher, *arguments, **options)

    return caching
