"""A tiled single-precision GEMM at 2048 cubed, in 216 configs.

Some need more registers or shared memory than a block has. A tuner that misses a refused launch finds those the
fastest of all.
"""

import numpy as np

import truetune as tt

WHOLE_TILES = "n % (BX * TN) == 0", "n % (BY * TM) == 0", "n % BK == 0"  # the kernel handles no tails


def arguments(n):
    a, b = np.random.default_rng(0).random((2, n, n), np.float32) - np.float32(0.5)
    return {"c": tt.Out(np.empty_like(a)), "a": a, "b": b, "n": np.int32(n)}


job = tt.Job(
    tt.CudaKernel(
        "gemm.cu",
        "gemm",
        grid=lambda n, BX, BY, TM, TN: (n // (BX * TN), n // (BY * TM)),
        block=lambda BX, BY: (BX, BY),
    ),
    space=tt.Space(
        {"BX": [8, 16, 32], "BY": [8, 16, 32], "TM": [2, 4, 8], "TN": [2, 4, 8], "BK": [8, 16, 32]},
        where=["BX * BY <= 512", *WHOLE_TILES],
        default={"BX": 16, "BY": 16, "TM": 2, "TN": 2, "BK": 16},
    ),
    workloads={"n": [2048]},
    arguments=arguments,
    reference=lambda a, b: {"c": a @ b},
)
