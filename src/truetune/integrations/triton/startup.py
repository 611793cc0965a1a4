"""What a process's first new key costs besides its tuning, done side by side."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

import torch

from truetune.backends.triton.internals import compiler_identity, current_device, interpreting
from truetune.core.errors import InputError
from truetune.integrations.triton.settings import Settings

_SWITCH_S = 5e-5  # the hash needs the interpreter's lock for a moment after each megabyte, and should get it at once
_first = threading.Lock()


@contextmanager
def _beside(*work: threading.Thread) -> Iterator[None]:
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


def start(name: str, settings: Settings, may_tune: bool) -> None:
    """Triton's first compile hashes all of Triton, even to find a kernel in its cache. Load our own code meanwhile."""
    if interpreting() or not _first.acquire(blocking=False):
        return
    with _beside(threading.Thread(target=compiler_identity, name="truetune")):
        import_module("truetune.integrations.triton.choosing")
        if not may_tune or _has_stored(name, settings):
            current_device()
            return
        from truetune.devices.torch.instruments import prepare_instruments

        accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        device = torch.device(accelerator.type, torch.accelerator.current_device_index()) if accelerator else None

        def prepare() -> None:
            with suppress(Exception):  # it fails again where it is needed
                prepare_instruments(device, build=not settings.in_background)

        with _beside(threading.Thread(target=prepare, name="truetune")):
            current_device()
            import_module("truetune.integrations.triton.tuning")


def _has_stored(name: str, settings: Settings) -> bool:
    from truetune.store import Store

    with suppress(InputError), Store(settings.store_path, read_only=True) as store:
        return bool(store.jobs(name))
    return False
