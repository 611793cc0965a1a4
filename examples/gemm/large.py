"""The same GEMM over a space too large to try in full."""

from job import WHOLE_TILES
from job import job as small

import truetune as tt

job = tt.Job(
    tt.CudaKernel("gemm.cu", "gemm", grid=small.kernel.grid, block=small.kernel.block, flags=["-DBOUNDED"]),
    space=tt.Space(
        {
            "BX": [4, 8, 16, 32, 64],
            "BY": [2, 4, 8, 16, 32],
            "TM": [1, 2, 4, 8, 16],
            "TN": [1, 2, 4, 8, 16],
            "BK": [4, 8, 16, 32],
            "VECTOR": [1, 2, 4],
            "PAD": [0, 1, 4],
            "UNROLL": [1, 4, 32],
        },
        where=["32 <= BX * BY <= 1024", "TM * TN <= 128", "BK * (BY * TM + PAD + BX * TN) <= 12288", *WHOLE_TILES],
        default={**small.space.default, "VECTOR": 1, "PAD": 4, "UNROLL": 32},
    ),
    workloads=small.workloads,
    arguments=small.arguments,
    reference=small.reference,
)
