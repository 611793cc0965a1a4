"""The one-time work before a process's first tuning, overlapped on threads."""

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
def _beside(*work: threading.Thread) -> Iterator[None]:
    """Run threads during a block, and wait for them at its end."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_S)
    try:
        for thread in work:
            thread.start()
        yield
    finally:
        sys.setswitchinterval(interval)
        for thread in work:
            thread.join()


def start(tuner: Any, settings: TunerSettings, may_tune: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Triton's first compile hashes all of Triton, even to find a kernel in its cache. Load the rest meanwhile."""
    if interpreting() or not _first.acquire(blocking=False):
        return
    with _beside(threading.Thread(target=compiler_identity, name="truetune")):
        import_module("truetune.integrations.triton.choosing")
        will_tune = may_tune and not _has_stored(tuner.base_fn.__name__, settings)
        threads = [_preparing_instruments(settings)] if will_tune else []
        with _beside(*threads):
            with suppress(Exception):  # it fails again where it is needed, or lacks what a heuristic sets
                function = innermost(tuner.fn)
                prepare_backend(function)
                prepare_binding(function, args, {**kwargs, **tuner.configs[0].kwargs})
            if will_tune:
                import_module("truetune.integrations.triton.tuning")


def _preparing_instruments(settings: TunerSettings) -> threading.Thread:
    from truetune.devices.torch.instruments import prepare_instruments

    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    device = torch.device(accelerator.type, torch.accelerator.current_device_index()) if accelerator else None

    def prepare() -> None:
        with suppress(Exception):  # it fails again where it is needed
            prepare_instruments(device, build=not settings.in_background)

    return threading.Thread(target=prepare, name="truetune")


def _has_stored(name: str, settings: TunerSettings) -> bool:
    from truetune.store import Store

    with suppress(InputError), Store(settings.store_path, read_only=True) as store:
        return bool(store.jobs(name, limit=1))
    return False
