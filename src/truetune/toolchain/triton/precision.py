"""How coarse a Triton kernel's arithmetic is, read from its IR."""

import functools
import re
from typing import NamedTuple

from truetune.core.dtypes import DTYPES

_FLOATS = {"f16": "float16", "bf16": "bfloat16", "f8E4M3": "float8_e4m3fn", "f8E5M2": "float8_e5m2"}
_NARROW = rf"(?:tensor<(?:\d+x)+)?({'|'.join(_FLOATS)})"
_PRODUCTS = "tt.dot", "ttng.warp_group_dot", "ttng.tc_gen5_mma"  # the last two are Gluon's
_TF32 = r"tt\.dot .*inputPrecision = tf32 :.*?xf32[^>]*>+ \*|ttng\.(?:warp_group_dot|tc_gen5_mma) [^<]*<\d+x\d+xf32"
_REPEATS = r"scf\.(?:for|while)|tt\.(?:reduce|scan)"
MATRIX_ROUNDING = 8 * DTYPES["float32"].tolerance  # matrix units cut their sums off rather than round them
_LOCKED_SLACK, _MOST = 8, 0.125  # under a lock, hundreds of blocks may add to an output in turn, in any order
PRODUCT_SLACK = 2  # where values that were cast to eight bits are multiplied and summed, many roundings add up
SUM_SLACK = 4  # a long sum in few bits rounds at every step


class Coarseness(NamedTuple):
    """The relative errors that a kernel's arithmetic may cause. `Artifact` explains the first three."""

    rounding: float
    narrowing: float
    drift: float
    stored: float  # the tolerance of the 8-bit floats that it only rounds to store them


def _multiplies_a_cast(ir: str) -> bool:
    casts = set(re.findall(r"(%[\w.$-]+) = tt\.fp_to_fp .*rounding", ir))
    return any(casts.intersection(pair) for pair in re.findall(r"tt\.dot (%[\w.$-]+), (%[\w.$-]+)", ir))


def _is_only_stored(value: str, ir: str) -> bool:
    uses = re.findall(rf"^.*[ ,(]{re.escape(value)}[ ,)].*$", ir, re.MULTILINE)
    return all("store " in line for line in uses if not line.lstrip().startswith(f"{value} ="))


@functools.lru_cache(maxsize=32)  # configs that differ only in warps or stages share their IR
def read_errors(ir: str) -> Coarseness:
    """Return the errors that a kernel's sums, products and casts may cause.

    A cast to 8 bits whose values are only stored is counted apart, since it costs the other outputs no precision.
    """

    def coarsest(pattern: str) -> float:
        return max((DTYPES[_FLOATS[name]].tolerance for name in re.findall(pattern + _NARROW, ir)), default=0.0)

    used = stored = 0.0
    for value, name in re.findall(r"(%[\w.$-]+) = tt\.fp_to_fp .*rounding.* -> " + _NARROW, ir):
        if name.startswith("f8") and _is_only_stored(value, ir):
            stored = max(stored, DTYPES[_FLOATS[name]].tolerance)
        else:
            used = max(used, DTYPES[_FLOATS[name]].tolerance)
    sums_in_memory = max(
        SUM_SLACK * coarsest(r"atomic_rmw fadd.* -> "),
        min(_LOCKED_SLACK * coarsest(r"tt\.store .*!tt\.ptr<"), _MOST) if "tt.atomic_cas" in ir else 0.0,
    )
    own_sums = max(
        SUM_SLACK * coarsest(r"tt\.dot.* -> "),
        SUM_SLACK * coarsest(r"arith\.addf [^:]*: ") if re.search(_REPEATS, ir) else 0.0,
    )
    rounding = max(
        MATRIX_ROUNDING if any(each in ir for each in _PRODUCTS) else 0.0,
        DTYPES["float16"].tolerance if re.search(_TF32, ir) else 0.0,  # TF32 has half's ten bits
        sums_in_memory,
    )
    narrowing = max(
        coarsest(r"arith\.truncf .* to "), used * (PRODUCT_SLACK if _multiplies_a_cast(ir) else 1), own_sums
    )
    return Coarseness(rounding, narrowing, max(sums_in_memory, own_sums) / SUM_SLACK, stored)
