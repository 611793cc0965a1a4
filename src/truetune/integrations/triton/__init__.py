"""`@tt.autotune`, a drop-in for `triton.autotune`."""

from truetune.core.errors import InputError

try:
    import torch  # noqa: F401

    from truetune.toolchain.triton.internals import require
except ImportError as error:
    raise InputError(f"this part of truetune needs torch and Triton ({error}). Install truetune[triton].") from None

require()

from truetune.integrations.triton.decorator import autotune, patch_triton  # noqa: E402
from truetune.integrations.triton.outcome import TuningError, TuningWarning  # noqa: E402

__all__ = ["TuningError", "TuningWarning", "autotune", "patch_triton"]
