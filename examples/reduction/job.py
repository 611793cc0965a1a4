"""A sum with atomics, as a template kernel, tuned for two sizes at once. The larger counts more."""

import math

import numpy as np

import truetune as tt


def arguments(n):
    values = np.random.default_rng(0).integers(0, 2**32, n, np.uint32)
    return {"total": tt.InOut(np.zeros(1, np.uint64)), "values": values, "n": np.int32(n)}


job = tt.Job(
    tt.CudaKernel(
        "reduction.cu",
        "sum<THREADS, ITEMS>",
        grid=lambda n, THREADS, ITEMS, BLOCKS: min(BLOCKS, math.ceil(n / (THREADS * ITEMS))),
        block=lambda THREADS: THREADS,
    ),
    space=tt.Space(
        {"THREADS": [64, 128, 256, 512, 1024], "ITEMS": [1, 2, 4, 8, 16], "BLOCKS": [128, 256, 1024, 4096]},
        default={"THREADS": 256, "ITEMS": 1, "BLOCKS": 256},
    ),
    workloads={"n{io}": [2**20, 2**24]},
    arguments=arguments,
    reference=lambda values: {"total": values.sum(dtype=np.uint64)},
    name="sum",
)
