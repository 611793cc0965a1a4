"""Eager torch beside right fused kernels, for rewrites.py. Each kernel has faults that `FAULT` switches on."""

from . import attention, losses, norms, products, scans

PAIRS = {pair.name: pair for module in (attention, norms, losses, scans, products) for pair in module.PAIRS}
