"""60 variants, of which a third take about a second where the best takes under 5 ms."""

import numpy as np

import truetune as tt


def arguments(n):
    x = np.random.default_rng(0).random(n, np.float32)
    return {"y": tt.Out(x), "x": x, "n": np.int32(n)}


job = tt.Job(
    tt.CudaKernel(
        "slow.cu", "iterate", grid=lambda n, THREADS, ITEMS: n // (THREADS * ITEMS), block=lambda THREADS: THREADS
    ),
    tt.Space(
        {"THREADS": [32, 64, 256, 512, 1024], "ITEMS": [1, 2, 4, 8], "STEPS": [2, 8], "REDUNDANT": [0, 1]},
        where=["STEPS == 8 or not REDUNDANT"],
        default={"THREADS": 256, "ITEMS": 1, "STEPS": 8, "REDUNDANT": 0},
    ),
    workloads={"n": [2**24]},
    arguments=arguments,
)
