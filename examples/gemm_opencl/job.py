"""A tiled single-precision GEMM in OpenCL: 216 configs at 2048 cubed, for a GPU. Its tiles are `__local` arguments."""

import numpy as np

import truetune as tt


def arguments(n):
    a, b = np.random.default_rng(0).random((2, n, n), np.float32) - np.float32(0.5)
    return {"c": tt.Out(np.empty_like(a)), "a": a, "b": b, "n": np.int32(n)}


def gemm_job(device, size, parameters):
    kernel = tt.OpenCLKernel(
        "gemm.cl",
        "gemm",
        grid=lambda n, BX, BY, TM, TN: (n // (BX * TN), n // (BY * TM)),
        block=lambda BX, BY: (BX, BY),
        shared_bytes=lambda BX, BY, TM, TN, BK: [4 * BY * TM * BK, 4 * BK * BX * TN],
        device=device,
    )
    rules = "BX * BY <= 512", "n % (BX * TN) == 0", "n % (BY * TM) == 0", "n % BK == 0"  # it handles no tails
    return tt.Job(
        kernel,
        tt.Space(parameters, where=rules, default={"BX": 16, "BY": 16, "TM": 2, "TN": 2, "BK": 16}),
        workloads={"n": [size]},
        arguments=arguments,
        reference=lambda a, b: {"c": a @ b},
        metrics={"GFLOP/s": lambda seconds, n: 2 * n**3 / seconds / 1e9},
    )


job = gemm_job("gpu", 2048, {"BX": [8, 16, 32], "BY": [8, 16, 32], "TM": [2, 4, 8], "TN": [2, 4, 8], "BK": [8, 16, 32]})
