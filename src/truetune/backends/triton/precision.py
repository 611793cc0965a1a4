from truetune.toolchain.triton.precision import MATRIX_ROUNDING

__all__ = ["MATRIX_ROUNDING"]
