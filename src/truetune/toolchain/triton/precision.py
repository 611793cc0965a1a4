"""How coarse a Triton kernel's arithmetic is, read from its IR."""

import functools
import re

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


def _multiplies_a_cast(ir: str) -> bool:
    casts = set(re.findall(r"(%[\w.$-]+) = tt\.fp_to_fp .*rounding", ir))
    return any(casts.intersection(pair) for pair in re.findall(r"tt\.dot (%[\w.$-]+), (%[\w.$-]+)", ir))


@functools.lru_cache(maxsize=32)  # configs that differ only in warps or stages share their IR
def read_errors(ir: str) -> tuple[float, float]:
    """Return the kernel's `Artifact.rounding` and `Artifact.narrowing`."""

    def coarsest(pattern: str) -> float:
        return max((DTYPES[_FLOATS[name]].tolerance for name in re.findall(pattern + _NARROW, ir)), default=0.0)

    rounding = max(
        MATRIX_ROUNDING if any(each in ir for each in _PRODUCTS) else 0.0,
        DTYPES["float16"].tolerance if re.search(_TF32, ir) else 0.0,  # TF32 has half's ten bits
        SUM_SLACK * coarsest(r"atomic_rmw fadd.* -> "),
        min(_LOCKED_SLACK * coarsest(r"tt\.store .*!tt\.ptr<"), _MOST) if "tt.atomic_cas" in ir else 0.0,
    )
    narrowing = max(
        coarsest(r"arith\.truncf .* to "),
        coarsest(r"tt\.fp_to_fp .*rounding.* -> ") * (PRODUCT_SLACK if _multiplies_a_cast(ir) else 1),
        SUM_SLACK * coarsest(r"tt\.dot.* -> "),
        SUM_SLACK * coarsest(r"arith\.addf [^:]*: ") if re.search(_REPEATS, ir) else 0.0,
    )
    return rounding, narrowing
