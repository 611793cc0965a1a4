"""The element types that outputs are compared in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    """`kind` is f, i, u or b, as in NumPy. A float has `fraction` bits after its leading one.

    Two floats agree within `slack` machine epsilons: enough for a long sum taken in another order.
    """

    name: str
    size: int
    kind: str
    fraction: int = 0
    slack: float = 0

    @property
    def tolerance(self) -> float:
        return self.slack * 2.0**-self.fraction

    @property
    def wide(self) -> "DType":
        """The float type that holds any difference of two values."""
        return DTYPES["float32" if self.kind == "f" and self.size <= 4 else "float64"]

    @property
    def largest(self) -> float:
        """The largest finite value of a float type."""
        bias = 2 ** (self.size * 8 - self.fraction - 2) - 1
        return 448.0 if self.name == "float8_e4m3fn" else float((2 - 2.0**-self.fraction) * 2.0**bias)

    @property
    def smallest(self) -> float:
        """The gap between neighbouring values at zero."""
        bias = 2 ** (self.size * 8 - self.fraction - 2) - 1
        return float(2.0 ** (1 - bias - self.fraction)) if self.kind == "f" else 0.0


_ALL = [
    DType("float64", 8, "f", 52, 4096),
    DType("float32", 4, "f", 23, 256),
    DType("float16", 2, "f", 10, 4),
    DType("bfloat16", 2, "f", 7, 4),
    DType("float8_e4m3fn", 1, "f", 3, 1),
    DType("float8_e5m2", 1, "f", 2, 1),
    DType("bool", 1, "b"),
    *(DType(f"int{8 * size}", size, "i") for size in (1, 2, 4, 8)),
    *(DType(f"uint{8 * size}", size, "u") for size in (1, 2, 4, 8)),
]
DTYPES = {dtype.name: dtype for dtype in _ALL}
BYTE = DTYPES["uint8"]
_PAIRS = {"complex64": "float32", "complex128": "float64"}


def dtype_named(name: str) -> DType:
    """Return how to compare a type: a complex number as two floats, and an unknown one byte by byte."""
    return DTYPES.get(_PAIRS.get(name, name), BYTE)
