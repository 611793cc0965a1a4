"""What a CUDA kernel needs and what a device offers, worked out with no device and no compiler."""

from truetune.resources.cub import radix_sort_bytes, reduce_bytes, scan_bytes
from truetune.resources.devices import Limits, blocks_per_sm, limits
from truetune.resources.operations import Argsort, Reduce, Scan, TopK
from truetune.resources.planner import Footprint, Plan, footprint, plan

__all__ = [
    "Argsort",
    "Footprint",
    "Limits",
    "Plan",
    "Reduce",
    "Scan",
    "TopK",
    "blocks_per_sm",
    "footprint",
    "limits",
    "plan",
    "radix_sort_bytes",
    "reduce_bytes",
    "scan_bytes",
]
