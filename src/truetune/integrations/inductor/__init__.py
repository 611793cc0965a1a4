"""`tt.patch_inductor`: the picks of `torch.compile`, raced with our timer."""

from truetune.integrations import triton as _needed  # noqa: F401  (it says what to install)
from truetune.integrations.inductor.patches import patch_inductor

__all__ = ["patch_inductor"]
