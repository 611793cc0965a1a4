"""The GPU memory that torch and CuPy have freed, and keep for their next arrays."""

import sys

from truetune.devices.cuda.driver import cu, ok


def cached_bytes() -> int:
    torch, cupy, total = sys.modules.get("torch"), sys.modules.get("cupy"), 0
    if torch and torch.cuda.is_initialized():
        total += torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if cupy:
        total += cupy.get_default_memory_pool().free_bytes()
    return total


def release_cached() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()


def make_room(size: int) -> None:
    """Have the cached memory given back, if an allocation of this size would take most of what is free."""
    if 2 * size > ok(cu.cuMemGetInfo())[0]:
        release_cached()
