"""Recognising a launch that other processes take part in. On copies, or out of step with them, it would never end."""

import inspect
import multiprocessing
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from truetune.backends.triton.sources import functions_reached
from truetune.capture.call import LiveCall
from truetune.core.users_code import is_device_function
from truetune.keys.digest import code_of
from truetune.toolchain.triton.kernels import innermost

_SPINS = re.compile(r"(?s)^(?=.*\bwhile\b).*(atomic_|volatile)")
_WAITS = re.compile(r"atomic_poll|\bbra\b|multimem")  # the last two are in inline assembly
_COLLECTIVES = {"barrier", "all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor"}


def has_peers() -> bool:
    """Return whether this process may be one rank of several."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return bool(torch.distributed.get_world_size() > 1)
    return os.environ.get("WORLD_SIZE", "1") != "1" or multiprocessing.parent_process() is not None


def involves_peers(kernel: Any, call: LiveCall, hooks: Iterable[Any]) -> bool:
    """Return whether a hook holds a collective, or the kernel waits on memory that another process may write."""
    if any(_COLLECTIVES.intersection(getattr(code_of(hook), "co_names", ())) for hook in hooks):
        return True
    source = ""
    for root in [innermost(kernel), *filter(is_device_function, call.named().values())]:
        for function in functions_reached(root):
            with suppress(OSError):
                source += re.sub(r"#.*", "", inspect.getsource(function))
    if re.search(r"(nv|roc_?|lib)shmem", source):
        return True
    if not (_SPINS.search(source) or _WAITS.search(source)):
        return False
    from truetune.capture.tables import passed_addresses

    return bool(call.uncopied() or any(_is_shared(span.origin()) for span in call.spans) or passed_addresses(call))


def _is_shared(storage: Any) -> bool:
    """Return whether another process may write a storage. A peer's memory or a symmetric buffer is not resizable."""
    return not storage.resizable() or (storage.device.type == "cpu" and storage.is_shared())
