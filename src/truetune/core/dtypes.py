"""The element types that outputs are compared in."""

from dataclasses import dataclass
from enum import IntEnum


class Specials(IntEnum):
    """Which bits of a float type stand for no number."""

    IEEE = 0  # those with the highest exponent: infinity and NaN
    ALL_ONES = 1  # NaN has every bit of exponent and fraction set, and there is no infinity
    NEGATIVE_ZERO = 2  # NaN has the bits of a negative zero, and there is no infinity
    NONE = 3


@dataclass(frozen=True)
class DType:
    """`kind` is f, i, u or b, as in NumPy. A float has `exponent` bits, and `fraction` bits after its leading one.

    Two floats agree within `slack` machine epsilons: enough for a long sum taken in another order.
    """

    name: str
    size: int
    kind: str
    exponent: int = 0
    fraction: int = 0
    bias: int = 0
    slack: float = 0
    specials: Specials = Specials.IEEE

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next value of a float type."""
        return 2.0**-self.fraction if self.kind == "f" else 0.0

    @property
    def tolerance(self) -> float:
        return self.slack * self.epsilon

    @property
    def is_coarse(self) -> bool:
        """Whether neighbouring floats lie so far apart that a tolerance of one step would pass wrong results."""
        return self.kind == "f" and not self.slack

    @property
    def wide(self) -> "DType":
        """The float type that holds any difference of two values."""
        return DTYPES["float32" if self.kind == "f" and self.size <= 4 else "float64"]

    @property
    def largest(self) -> float:
        """The largest finite value of a float type."""
        reserved = {Specials.IEEE: 2**self.fraction, Specials.ALL_ONES: 1}.get(self.specials, 0)
        exponent, steps = divmod(2 ** (self.exponent + self.fraction) - 1 - reserved, 2**self.fraction)
        return float((1 + steps * self.epsilon) * 2.0 ** (exponent - self.bias))

    @property
    def lowest(self) -> float:
        """The lowest finite value of a float type. Some have no bit for a sign, and one has no zero either."""
        if self.exponent + self.fraction < 8 * self.size:
            return -self.largest
        return 0.0 if self.fraction else 2.0**-self.bias

    @property
    def smallest(self) -> float:
        """The gap between neighbouring values at zero."""
        return 2.0 ** (1 - self.bias) * self.epsilon


_ALL = [
    DType("float64", 8, "f", 11, 52, 1023, slack=4096),
    DType("float32", 4, "f", 8, 23, 127, slack=256),
    DType("float16", 2, "f", 5, 10, 15, slack=4),
    DType("bfloat16", 2, "f", 8, 7, 127, slack=4),
    DType("float8_e3m4", 1, "f", 3, 4, 3, slack=1),
    DType("float8_e4m3", 1, "f", 4, 3, 7, slack=1),
    DType("float8_e5m2", 1, "f", 5, 2, 15, slack=1),
    DType("float8_e4m3fn", 1, "f", 4, 3, 7, slack=1, specials=Specials.ALL_ONES),
    DType("float8_e5m3fnu", 1, "f", 5, 3, 15, slack=1, specials=Specials.ALL_ONES),
    DType("float8_e8m0fnu", 1, "f", 8, 0, 127, specials=Specials.ALL_ONES),
    DType("float8_e4m3fnuz", 1, "f", 4, 3, 8, slack=1, specials=Specials.NEGATIVE_ZERO),
    DType("float8_e4m3b11fnuz", 1, "f", 4, 3, 11, slack=1, specials=Specials.NEGATIVE_ZERO),
    DType("float8_e5m2fnuz", 1, "f", 5, 2, 16, slack=1, specials=Specials.NEGATIVE_ZERO),
    DType("float6_e2m3fn", 1, "f", 2, 3, 1, slack=1, specials=Specials.NONE),
    DType("float6_e3m2fn", 1, "f", 3, 2, 3, slack=1, specials=Specials.NONE),
    DType("float4_e2m1fn", 1, "f", 2, 1, 1, specials=Specials.NONE),
    DType("bool", 1, "b"),
    *(DType(f"int{8 * size}", size, "i") for size in (1, 2, 4, 8)),
    *(DType(f"uint{8 * size}", size, "u") for size in (1, 2, 4, 8)),
]
DTYPES = {dtype.name: dtype for dtype in _ALL}
BYTE = DTYPES["uint8"]

# These types are compared as others: a complex number as two floats, and the rest by their bits.
PAIRS = {"complex128": "float64", "complex64": "float32", "complex32": "float16", "bcomplex32": "bfloat16"}
PACKED = dict.fromkeys(["float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8"], "uint8") | {"bits16": "uint16"}
SHORT_INTEGERS = {f"{kind}{bits}": "uint8" for kind in ("int", "uint") for bits in range(1, 8)}  # one in each byte
_KNOWN = DTYPES | {name: DTYPES[other] for name, other in (PAIRS | PACKED | SHORT_INTEGERS).items()}

_NUMPYS = {"float64", "float32", "float16", "complex128", "complex64", *(e.name for e in _ALL if e.kind != "f")}
FOREIGN = _KNOWN.keys() - _NUMPYS  # the types of torch and `ml_dtypes` that NumPy lacks


def is_known(name: str) -> bool:
    return name in _KNOWN


def dtype_named(name: str) -> DType:
    """Return how to compare a type. An unknown one is compared byte by byte."""
    return _KNOWN.get(name, BYTE)
