"""A register-tiled matrix product on the CPU, in 120 configs."""

import numpy as np

import truetune as tt


def arguments(n):
    a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32)
    return {"c": tt.Out(np.empty_like(a)), "a": a, "b": b, "n": np.int32(n)}


job = tt.Job(
    tt.CKernel("matmul.c", "matmul", flags=["-march=native"]),
    space=tt.Space(
        {"ROWS": [1, 2, 3, 4, 6, 8], "COLUMNS": [8, 16, 32, 64, 128], "DEPTH": [16, 48, 128, 384]},
        where=["n % ROWS == 0", "n % COLUMNS == 0", "n % DEPTH == 0"],  # the kernel handles no tails
        default={"ROWS": 1, "COLUMNS": 8, "DEPTH": 384},
    ),
    workloads={"n": [384]},
    arguments=arguments,
    reference=lambda a, b: {"c": a @ b},
)
