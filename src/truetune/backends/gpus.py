"""What the backends that run on NVIDIA GPUs share."""

from dataclasses import replace

from truetune.core.backend import Backend, Device
from truetune.core.energy import Meter
from truetune.core.errors import InputError
from truetune.devices.cuda.devices import find_gpus, limits_from_driver
from truetune.devices.cuda.versions import why_unusable
from truetune.resources.devices import limits


def require_gpus() -> list[Device]:
    """Return the visible GPUs. Where `resources` does not know an architecture, its limits come from the driver."""
    if not (found := find_gpus()):
        raise InputError("no NVIDIA GPU was found. Check the driver and CUDA_VISIBLE_DEVICES, or try --dry-run.")
    return [each if limits(each.arch) else replace(each, limits=limits_from_driver(each)) for each in found]


def usable_gpus() -> list[Device]:
    """Return the GPUs, or say why the installed CUDA cannot use any of them."""
    found = require_gpus()
    reasons = [why_unusable(each.arch) for each in found]
    if all(reasons):
        raise InputError(reasons[0])
    return found


class GpuBackend(Backend):
    """A backend whose runners work in the primary context of an NVIDIA GPU."""

    def devices(self) -> list[Device]:
        return usable_gpus()

    def free_bytes(self, device: Device) -> int:
        from truetune.devices.cuda.context import gpu_for
        from truetune.devices.cuda.driver import cu, ok

        gpu_for(device)
        return int(ok(cu.cuMemGetInfo())[0])

    def meter(self, device: Device) -> Meter | None:
        from truetune.devices.energy import meter_for

        return meter_for(device)
