"""The one-time work before a process's first tuning, overlapped on threads."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any

import torch

from truetune.core.errors import InputError
from truetune.integrations.triton.settings import TunerSettings
from truetune.toolchain.triton.internals import compiler_identity, interpreting, prepare_backend, prepare_binding
from truetune.toolchain.triton.kernels import innermost

_SWITCH_S = 5e-5  # hashing needs Python's lock for a moment after each megabyte, and should not wait for it
_first = threading.Lock()


@contextmanager
def _beside(thread: threading.Thread) -> Iterator[None]:
    """Run a thread during a block, and wait for it at the block's end."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_S)
    try:
        thread.start()
        yield
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def start(tuner: Any, settings: TunerSettings, may_tune: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Triton's first compile hashes all of Triton, even to find a kernel in its cache. Load the rest meanwhile."""
    if interpreting() or not _first.acquire(blocking=False):
        return
    with _beside(threading.Thread(target=compiler_identity, name="truetune")):
        import_module("truetune.integrations.triton.choosing")
        will_tune = may_tune and not _has_stored(tuner.base_fn.__name__, settings)
        # What fails here fails again where it is needed, unless it only lacks what a heuristic sets.
        with _preparing_to_tune(settings) if will_tune else nullcontext(), suppress(Exception):
            function = innermost(tuner.fn)
            prepare_backend(function)
            prepare_binding(function, args, {**kwargs, **tuner.configs[0].kwargs})


@contextmanager
def _preparing_to_tune(settings: TunerSettings) -> Iterator[None]:
    from truetune.devices.torch.instruments import build_instruments, load_instruments

    if not settings.in_background:
        _thread_for(build_instruments).start()  # it takes longer than the rest, and goes on while the configs compile
    with _beside(_thread_for(load_instruments)):
        yield
        import_module("truetune.integrations.triton.tuning")


def _thread_for(work: Callable[[Any], None]) -> threading.Thread:
    """Return a thread that calls `work` with the caller's device."""
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    device = torch.device(accelerator.type, torch.accelerator.current_device_index()) if accelerator else None

    def attempt() -> None:
        with suppress(Exception):  # it fails again where it is needed
            work(device)

    return threading.Thread(target=attempt, name="truetune")


def _has_stored(name: str, settings: TunerSettings) -> bool:
    from truetune.store import Store

    with suppress(InputError), Store(settings.store_path, read_only=True) as store:
        return bool(store.jobs(name, limit=1))
    return False
