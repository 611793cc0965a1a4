"""`@tt.autotune`, a drop-in for `triton.autotune`."""

from truetune.core.errors import InputError

try:
    import torch
    import triton
except ImportError as error:
    raise InputError(f"this part of truetune needs torch and Triton ({error}). Install truetune[triton].") from None

from truetune.integrations.triton.decorator import autotune, patch_triton
from truetune.integrations.triton.outcome import TuningError, TuningWarning

__all__ = ["TuningError", "TuningWarning", "autotune", "patch_triton"]
del torch, triton
