"""The hard limits of each NVIDIA architecture, and how many blocks they let an SM hold."""

from dataclasses import dataclass
from typing import Any

from truetune.core.backend import Device
from truetune.core.errors import InputError
from truetune.resources.checks import whole
from truetune.resources.layout import ceil_div, round_up

WARP_THREADS = 32
BLOCK_THREADS = 1024

_KIB = 1024
_SCHEDULERS = 4  # each owns a quarter of an SM's registers, and a warp lives in one
_REGISTER_STEP = 8  # a thread's registers are handed out in such steps


@dataclass(frozen=True)
class Limits:
    """What every device of one compute capability allows."""

    threads_per_sm: int
    blocks_per_sm: int
    shared_bytes_per_sm: int
    shared_bytes_per_block: int
    """Static plus dynamic, for a kernel that opts in to the maximum."""
    reserved_shared_bytes: int
    """What the driver takes for each block, on top of the kernel's own."""
    shared_step_bytes: int
    static_shared_bytes_per_block: int = 48 * _KIB
    """For portable targets such as sm_90. Targets such as sm_90a allow more."""
    threads_per_block: int = BLOCK_THREADS
    registers_per_thread: int = 255
    registers_per_block: int = 65_536
    registers_per_sm: int = 65_536
    block: tuple[int, int, int] = (1024, 1024, 64)
    grid: tuple[int, int, int] = (2**31 - 1, 65_535, 65_535)


def _since_ampere(threads: int, blocks: int, shared_kib: int) -> Limits:
    return Limits(threads, blocks, shared_kib * _KIB, (shared_kib - 1) * _KIB, _KIB, shared_step_bytes=128)


_VOLTA = Limits(2048, 32, 96 * _KIB, 96 * _KIB, reserved_shared_bytes=0, shared_step_bytes=256)
_LIMITS = {
    "7.0": _VOLTA,
    "7.2": _VOLTA,
    "7.5": Limits(1024, 16, 64 * _KIB, 64 * _KIB, reserved_shared_bytes=0, shared_step_bytes=256),
    "8.0": _since_ampere(2048, 32, 164),
    "8.6": _since_ampere(1536, 16, 100),
    "8.7": _since_ampere(1536, 16, 164),
    "8.8": _since_ampere(1536, 16, 100),
    "8.9": _since_ampere(1536, 24, 100),
    "9.0": _since_ampere(2048, 32, 228),
    "10.0": _since_ampere(2048, 32, 228),
    "10.3": _since_ampere(2048, 32, 228),
    "10.7": _since_ampere(1024, 16, 228),
    "11.0": _since_ampere(1536, 24, 228),
    "12.0": _since_ampere(1536, 24, 100),
    "12.1": _since_ampere(1536, 24, 100),
}


def limits(cc: str) -> Limits | None:
    """Return the limits of a compute capability, or None if it is not known.

    >>> limits("9.0").shared_bytes_per_block, limits("99.0")
    (232448, None)
    """
    if not isinstance(cc, str):
        raise InputError(f'cc must be text such as "9.0", not {cc!r}.')
    return _LIMITS.get(cc)


def limits_of(device: Device | str) -> Limits | None:
    """Return the limits of a device or a compute capability. For a device that the table lacks, use its driver's."""
    if isinstance(device, str):
        return limits(device)
    told: dict[str, Any] = dict(device.limits) if device.arch else {}  # an OpenCL device's limits are of another kind
    return limits(device.arch) or (Limits(**told, shared_step_bytes=128) if told else None)


def known_limits(cc: str) -> Limits:
    """Return the limits of a compute capability, or refuse it."""
    if (device := limits(cc)) is None:
        raise InputError(f"the compute capability {cc!r} is not known. The choices are: {', '.join(_LIMITS)}.")
    return device


def blocks_per_sm(cc: str, threads: int, registers: int, shared_bytes: int) -> int:
    """Return how many blocks one SM holds at once, or 0 if the block cannot launch.

    `registers` is per thread. `shared_bytes` is per block, static plus dynamic.

    >>> blocks_per_sm("9.0", 256, 128, 0), blocks_per_sm("9.0", 256, 129, 0), blocks_per_sm("9.0", 1024, 65, 0)
    (2, 1, 0)
    """
    return resident_blocks(known_limits(cc), threads, registers, shared_bytes)


def resident_blocks(device: Limits, threads: int, registers: int, shared_bytes: int) -> int:
    """Do as `blocks_per_sm` does, for a device with these limits."""
    warps = ceil_div(whole("threads", threads, 1), WARP_THREADS)
    registers = round_up(whole("registers", registers, 0), _REGISTER_STEP)
    shared_bytes = whole("shared_bytes", shared_bytes, 0)
    if (
        threads > device.threads_per_block
        or registers > round_up(device.registers_per_thread, _REGISTER_STEP)
        or shared_bytes > device.shared_bytes_per_block
    ):
        return 0
    counts = [device.blocks_per_sm, device.threads_per_sm // WARP_THREADS // warps]
    if registers:
        warps_per_scheduler = device.registers_per_sm // _SCHEDULERS // (registers * WARP_THREADS)
        counts.append(warps_per_scheduler * _SCHEDULERS // warps)
    if taken_bytes := round_up(shared_bytes + device.reserved_shared_bytes, device.shared_step_bytes):
        counts.append(device.shared_bytes_per_sm // taken_bytes)
    return min(counts)
