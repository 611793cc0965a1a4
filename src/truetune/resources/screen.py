"""Refusing a launch that exceeds a device's hard limits. Estimates are not used, as one could drop the best config."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from truetune.core.backend import Device
from truetune.core.errors import InputError, suggest
from truetune.core.trial import Failure, Status
from truetune.resources.devices import WARP_THREADS, limits_of, resident_blocks
from truetune.resources.layout import round_up

_NEEDS = {
    "threads": "threads a block",
    "blocks": "blocks",
    "shared_bytes": "bytes of shared memory a block",
    "static_shared_bytes": "bytes of static shared memory a block",
}


def _over(need: int, what: str, limit: int) -> Failure:
    return Failure(Status.SCREENED, f"it needs {need:,} {what}, and the device allows {limit:,}.")


def over_limit(target: Device | str, needs: Mapping[str, Any]) -> Failure | None:
    """Return why a launch with these needs cannot run, or None if it can or the device is not known."""
    if not isinstance(needs, Mapping) or not all(isinstance(need, Integral) for need in needs.values()):
        raise InputError(f'needs must return whole numbers by name, such as {{"threads": 256}}, not {needs!r}.')
    if unknown := [name for name in needs if name not in _NEEDS]:
        raise InputError(f"needs returns {unknown[0]}, which is not a resource. {suggest(str(unknown[0]), _NEEDS)}")
    if not needs or (device := limits_of(target)) is None:
        return None
    allowed = {
        "threads": device.threads_per_block,
        "blocks": device.grid[0] * device.grid[1] * device.grid[2],
        "shared_bytes": device.shared_bytes_per_block,
        "static_shared_bytes": device.static_shared_bytes_per_block,
    }
    for name, need in needs.items():
        if need > allowed[name]:
            return _over(need, _NEEDS[name], allowed[name])
    return None


def launch_over_limit(
    target: Device | str, grid: Sequence[int], block: Sequence[int], shared_bytes: int, registers: int = 0
) -> Failure | None:
    """Return why a launch of this shape cannot run. `registers` is the count for each thread, once it is known."""
    threads = block[0] * block[1] * block[2]
    if min(*grid, *block) < 1:
        return Failure(Status.SCREENED, f"its grid {tuple(grid)} or its block {tuple(block)} is empty.")
    failure, device = over_limit(target, {"threads": threads, "shared_bytes": shared_bytes}), limits_of(target)
    if failure or device is None:
        return failure
    for what, extents, most in (("threads", block, device.block), ("blocks", grid, device.grid)):
        for axis, extent, limit in zip("xyz", extents, most, strict=True):
            if extent > limit:
                return _over(extent, f"{what} along {axis}", limit)
    if registers and not resident_blocks(device, threads, registers, 0):
        detail = (
            f"{threads:,} threads of {registers} registers each do not fit a block's {device.registers_per_block:,}."
        )
        return Failure(Status.SCREENED, detail)
    return None


def with_occupancy(
    usage: Mapping[str, int], target: Device | str, threads: int, dynamic_shared_bytes: int = 0
) -> Mapping[str, int]:
    """Add to the compiler's figures the share of an SM's threads that a launch can keep resident."""
    device = limits_of(target)
    if device is None or threads < 1 or "registers" not in usage:
        return usage
    shared_bytes = usage.get("shared_bytes", 0) + dynamic_shared_bytes
    resident = resident_blocks(device, threads, usage["registers"], shared_bytes) * round_up(threads, WARP_THREADS)
    return {**usage, "occupancy_percent": round(100 * resident / device.threads_per_sm)}
